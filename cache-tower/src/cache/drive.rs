//! Takes one request through the engine's steps, whatever its protocol.

use std::any::Any;

use cache_core::Value;
use cache_core::adapter::{Hit, Kept, Step, Ticket};

/// One request to the origin that has not been sent yet.
pub(crate) trait Exchange: Send + 'static {
    type Value: Value;
    type Response: Send + 'static;
    type Error: Send + 'static;

    /// Whether it is still for the same key in the background, where a task-local may be missing.
    fn is_unchanged(&self) -> bool {
        true
    }

    /// Whether it has a use for [`Turn::expired`].
    fn revalidates(&self) -> bool {
        false
    }

    fn load(
        self,
        turn: Turn<Self::Value>,
    ) -> impl Future<Output = (Output<Self>, Loaded<Self::Value>)> + Send;
}

/// What the caller gets from the origin.
type Output<X> = Result<<X as Exchange>::Response, <X as Exchange>::Error>;

/// What the [`Ticket`]'s methods of these names say.
pub(crate) struct Turn<V> {
    pub(crate) is_pass: bool,
    pub(crate) is_refresh: bool,
    pub(crate) is_check: bool,
    pub(crate) is_uncached: bool,
    pub(crate) expired: Option<Hit<V>>,
}

/// What a response from the origin means for the cache.
pub(crate) enum Loaded<V> {
    /// It is for the policy to judge.
    Value(V),
    /// It may not be kept or shared, and replaces what was.
    Declined,
    /// It is the caller's alone, and leaves the entry as it is.
    Withheld,
    /// It is an error, which leaves a stale entry in place.
    Failed,
}

pub(crate) enum Served<X: Exchange> {
    Cached(Hit<X::Value>),
    Origin {
        output: Output<X>,
        passed: bool,
        kept: Kept,
    },
    /// With the request, which was not sent.
    TimedOut(X),
}

/// `may_stand_in` has the last word on an expired value.
pub(crate) async fn drive<X: Exchange>(
    step: Step,
    exchange: X,
    may_stand_in: impl Fn(&Hit<X::Value>) -> bool + Send + Sync + 'static,
) -> Served<X> {
    let hit = match step {
        Step::Hit(hit) => hit,
        Step::Stale(hit, refresh) if let Some(hit) = hit.typed() => {
            // The caller has its answer, so its request is free to become the refresh.
            refresh.spawn(Box::new(|ticket| {
                Box::pin(async {
                    if exchange.is_unchanged() {
                        drop(settle(ticket, exchange, |_| false).await)
                    }
                })
            }));
            return Served::Cached(hit);
        }
        Step::Load(ticket) => {
            return ticket.hand_on(|ticket| Box::pin(settle(ticket, exchange, may_stand_in))).await;
        }
        Step::Stale(..) | Step::TimedOut => return Served::TimedOut(exchange),
    };
    hit.typed().map_or(Served::TimedOut(exchange), Served::Cached)
}

async fn settle<X: Exchange>(
    mut ticket: Ticket,
    exchange: X,
    may_stand_in: impl Fn(&Hit<X::Value>) -> bool + Send + Sync,
) -> Served<X> {
    let suiting = |hit: &Hit| hit.typed().filter(&may_stand_in);
    let (passed, mut kept) = (ticket.is_pass(), Kept::No);
    let expired = exchange.revalidates().then(|| ticket.expired()?.typed()).flatten();
    let turn = Turn {
        // A check needs the whole response, as a load does.
        is_pass: passed && !ticket.is_check(),
        is_refresh: ticket.is_refresh(),
        is_check: ticket.is_check(),
        is_uncached: ticket.is_uncached(),
        expired,
    };
    let (output, loaded) = match ticket.run(exchange.load(turn), &suiting).await {
        Ok(done) => done,
        Err(stand_in) => return Served::Cached(stand_in),
    };
    match loaded {
        Loaded::Value(value) => kept = ticket.fill(&value).await,
        Loaded::Declined => kept = ticket.decline().await,
        Loaded::Withheld => ticket.withhold(),
        Loaded::Failed => {
            let is_transient = output
                .as_ref()
                .err()
                .is_none_or(|error| ticket.engine().allows_stand_in(Some(error as &dyn Any)));
            if let Some(stand_in) = ticket.fail(is_transient).as_ref().and_then(suiting) {
                return Served::Cached(stand_in);
            }
        }
    }
    Served::Origin { output, passed, kept }
}
