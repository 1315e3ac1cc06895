//! The typed front of the engine. Apart from the hit, this is all that is compiled for each loader.

mod batch;

use std::any::Any;
use std::convert::Infallible;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;

pub use self::batch::{Many, Reload, Turns};
use crate::WaitTimeout;
use crate::engine::{Call, Driver, End, Engine, Loaded, Origin, Refresh, Soon, Step, Ticket};
use crate::value::Value;

/// What a loader of `V` may return: `V`, or `Result<V, E>`.
#[diagnostic::on_unimplemented(
    message = "the cache holds `{V}`, but this returns `{Self}`",
    label = "expected `{V}` or `Result<{V}, _>`"
)]
pub trait Returns<V>: Sized {
    /// What it holds in place of a value.
    type Error;

    /// Splits off the error.
    fn into_result(self) -> Result<V, Self::Error>;

    /// The inverse of [`into_result`](Self::into_result).
    fn from_result(result: Result<V, Self::Error>) -> Self;
}

impl<V> Returns<V> for V {
    type Error = Infallible;

    #[inline(always)]
    fn into_result(self) -> Result<V, Infallible> {
        Ok(self)
    }

    #[inline(always)]
    fn from_result(Ok(value): Result<V, Infallible>) -> V {
        value
    }
}

impl<V, E> Returns<V> for Result<V, E> {
    type Error = E;

    #[inline(always)]
    fn into_result(self) -> Self {
        self
    }

    #[inline(always)]
    fn from_result(result: Self) -> Self {
        result
    }
}

/// Says whether an expired value may stand in for this error.
pub type StaleIf<E> = fn(&Engine, &E) -> bool;

/// Leaves that to the cache's policy.
pub fn by_policy<E: 'static>(engine: &Engine, error: &E) -> bool {
    engine.allows_stand_in(Some(error))
}

pin_project_lite::pin_project! {
    /// One call's way from a miss to its result. The loader's future lies in it, and is never moved.
    struct Load<F, V, E> {
        driver: Driver,
        // An error is never held, so this is `Send` even if errors are not.
        value: Option<V>,
        stale_if: StaleIf<E>,
        on_timeout: Option<fn(WaitTimeout) -> E>,
        #[pin]
        future: F,
    }
}

/// The loader, for the length of one poll.
struct Lent<'a, F, V, E> {
    future: Pin<&'a mut F>,
    value: &'a mut Option<V>,
    error: Option<E>,
    stale_if: StaleIf<E>,
}

impl<F: Future<Output: Returns<V, Error = E>>, V: 'static, E> Origin for Lent<'_, F, V, E> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.future.as_mut().poll(cx).map(|result| match result.into_result() {
            Ok(value) => *self.value = Some(value),
            Err(error) => self.error = Some(error),
        })
    }

    fn result(&self, engine: &Engine) -> Loaded<'_> {
        match (&*self.value, &self.error) {
            (Some(value), _) => Loaded::Value(value as &dyn Any),
            (None, error) => Loaded::Failed {
                may_stand_in: error.as_ref().is_some_and(|error| (self.stale_if)(engine, error)),
            },
        }
    }
}

impl<F: Future<Output: Returns<V, Error = E>>, V: 'static, E> Future for Load<F, V, E> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let mut lent =
            Lent { future: this.future, value: this.value, error: None, stale_if: *this.stale_if };
        let result = match ready!(this.driver.poll(cx, &mut lent)) {
            End::Cached(value) => value.into_value().map(Ok),
            End::Own => lent.value.take().map(Ok).or(lent.error.map(Err)),
            End::TimedOut => this.on_timeout.map(|error| Err(error(WaitTimeout))),
        };
        Poll::Ready(Returns::from_result(
            result.expect(
                "a cache has one type of value, and only a call that agreed to it times out",
            ),
        ))
    }
}

/// A call that found no fresh local copy, and has gone to the engine.
pub struct Miss<V>(Soon<Step>, PhantomData<fn() -> V>);

/// What a caller that refreshes in the background does next.
pub enum Begun<V> {
    /// Return the value, and spawn the refresh.
    Stale(V, Box<Refresh>),
    /// Go on as any other caller.
    Other(Box<Miss<V>>),
}

impl<V> Miss<V> {
    /// Sends the call on its way.
    #[inline]
    pub fn new(engine: &Arc<Engine>, call: Call) -> Self {
        Self(engine.begin(call), PhantomData)
    }

    /// For a caller who has the turn already.
    pub fn of_ticket(ticket: Ticket) -> Self {
        Self::of_step(Step::Load(ticket))
    }

    fn of_step(step: Step) -> Self {
        Self(Soon::ready(step), PhantomData)
    }

    /// Lets an expansion fix `V`, which it cannot always name.
    pub fn like(self, _: PhantomData<fn() -> V>) -> Self {
        self
    }

    /// The call's result, for which `future` may or may not run. It is boxed, so that the future of a
    /// hit stays small.
    #[inline]
    pub fn load<R: Returns<V>, F: Future<Output = R>>(
        self,
        future: F,
        stale_if: StaleIf<R::Error>,
        on_timeout: Option<fn(WaitTimeout) -> R::Error>,
    ) -> impl Future<Output = R>
    where
        V: 'static,
    {
        Box::pin(Load::<_, V, _> {
            driver: Driver::Beginning(self.0),
            value: None,
            stale_if,
            on_timeout,
            future,
        })
    }

    /// Finds out whether there is a stale value to return at once.
    pub fn or_stale(self) -> BoxFuture<'static, Begun<V>>
    where
        V: Value,
    {
        Box::pin(self.0.map(|step| match step {
            Step::Stale(hit, refresh) if let Some(typed) = hit.typed() => {
                Begun::Stale(typed.value, refresh)
            }
            step => Begun::Other(Box::new(Self::of_step(step))),
        }))
    }

    /// Like [`load`](Self::load), for a loader that a waiter can take on if this caller leaves.
    pub(crate) async fn hand_on<E: 'static>(
        self,
        future: impl Future<Output = Result<V, E>> + Send + 'static,
    ) -> Result<V, E>
    where
        V: Value,
    {
        match self.0.await {
            Step::Load(ticket) => {
                ticket
                    .hand_on(|ticket| {
                        Box::pin(Self::of_ticket(ticket).load(future, by_policy, None))
                    })
                    .await
            }
            step => Self::of_step(step).load(future, by_policy, None).await,
        }
    }
}

impl<V> std::fmt::Debug for Miss<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Miss").finish_non_exhaustive()
    }
}

impl<V> std::fmt::Debug for Begun<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Begun").finish_non_exhaustive()
    }
}
