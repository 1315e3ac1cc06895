//! Takes one request through the engine's steps, whatever its protocol.

use cache_core::Value;
use cache_core::adapter::{Hit, Step, Ticket};

/// One request to the origin that has not been sent yet.
pub(crate) trait Exchange: Send + 'static {
    type Value: Value;
    /// What the caller gets from the origin, error or not.
    type Output: Send;

    fn load(
        self,
        ticket: &Ticket<Self::Value>,
    ) -> impl Future<Output = (Self::Output, Loaded<Self::Value>)> + Send;
}

/// What a response from the origin means for the cache.
pub(crate) enum Loaded<V> {
    /// It is for the policy to judge.
    Value(V),
    /// It may not be kept or shared, and replaces what was.
    Declined,
    /// It is an error, which leaves a stale entry in place.
    Failed,
    /// It says nothing about what the key is worth.
    Ignored,
}

pub(crate) enum Served<X: Exchange> {
    Cached(Hit<X::Value>),
    Origin {
        output: X::Output,
        passed: bool,
        stored: bool,
    },
    /// With the request, which was not sent.
    TimedOut(X),
}

/// `may_stand_in` has the last word on an expired value.
pub(crate) async fn drive<X: Exchange>(
    step: Step<X::Value>,
    exchange: X,
    may_stand_in: impl Fn(&Hit<X::Value>) -> bool,
) -> Served<X> {
    match step {
        Step::Hit(hit) => Served::Cached(hit),
        Step::Stale(hit, refresh) => {
            // The caller has its answer, so its request is free to become the refresh.
            refresh.spawn(|ticket| async { drop(settle(ticket, exchange, |_| false).await) });
            Served::Cached(hit)
        }
        Step::Load(ticket) => settle(ticket, exchange, may_stand_in).await,
        Step::TimedOut => Served::TimedOut(exchange),
    }
}

async fn settle<X: Exchange>(
    ticket: Ticket<X::Value>,
    exchange: X,
    may_stand_in: impl Fn(&Hit<X::Value>) -> bool,
) -> Served<X> {
    let (passed, mut stored) = (ticket.is_pass(), false);
    let (output, loaded) = match ticket.watch_if(exchange.load(&ticket), &may_stand_in).await {
        Ok(done) => done,
        Err(stand_in) => return Served::Cached(stand_in),
    };
    match loaded {
        Loaded::Value(value) => stored = ticket.fill(&value).await,
        Loaded::Declined => ticket.decline().await,
        Loaded::Failed => {
            if let Some(stand_in) = ticket.fail().filter(may_stand_in) {
                return Served::Cached(stand_in);
            }
        }
        Loaded::Ignored => {}
    }
    Served::Origin { output, passed, stored }
}
