//! Drives a loader that returns a value or a `Result` through the engine's steps.

use std::convert::Infallible;
use std::sync::Arc;

use super::{Call, Engine, Refresh, Step, Ticket, Value};
use crate::WaitTimeout;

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

impl<V: Value> Ticket<V> {
    /// Runs the loader and settles the ticket with its result.
    pub async fn load<R: Returns<V>>(self, load: impl Future<Output = R>) -> R {
        // No error is held across an await, so the future is `Send` even if errors are not.
        let value = match self.watch(load).await.map(R::into_result) {
            Ok(Ok(value)) => value,
            Ok(Err(error)) => {
                return R::from_result(self.fail().map(|stand_in| stand_in.value).ok_or(error));
            }
            Err(stand_in) => return R::from_result(Ok(stand_in.value)),
        };
        self.fill(&value).await;
        R::from_result(Ok(value))
    }
}

impl<V: Value> Refresh<V> {
    /// [`spawn`](Self::spawn) for a loader that returns a value or a `Result`.
    pub fn spawn_load<R: Returns<V> + 'static>(
        self,
        load: impl Future<Output = R> + Send + 'static,
    ) {
        self.spawn(|ticket| async { drop(ticket.load(load).await) });
    }
}

/// Turns a timeout into the loader's error. Without one, a caller under `lock` waits its turn.
pub type OnTimeout<R, V> = Option<fn(WaitTimeout) -> <R as Returns<V>>::Error>;

impl<V: Value> Engine<V> {
    /// The whole slow path.
    pub(crate) async fn get<R: Returns<V>>(
        self: &Arc<Self>,
        call: Call,
        load: impl Future<Output = R>,
        on_timeout: OnTimeout<R, V>,
    ) -> R {
        let step = self.begin(&call.may_time_out(on_timeout.is_some())).await;
        self.follow(step, load, on_timeout).await
    }

    /// Takes a step in the foreground, even if it is a refresh.
    pub(crate) async fn follow<R: Returns<V>>(
        self: &Arc<Self>,
        step: Step<V>,
        load: impl Future<Output = R>,
        on_timeout: OnTimeout<R, V>,
    ) -> R {
        if let (Step::TimedOut, Some(error)) = (&step, on_timeout) {
            return R::from_result(Err(error(WaitTimeout)));
        }
        match self.value_or_ticket(step).await {
            Ok(value) => R::from_result(Ok(value)),
            Err(ticket) => ticket.load(load).await,
        }
    }

    /// For a caller that refreshes in the foreground, and did not agree to time out.
    pub(super) async fn value_or_ticket(self: &Arc<Self>, step: Step<V>) -> Result<V, Ticket<V>> {
        match step {
            Step::Hit(hit) => Ok(hit.value),
            Step::Stale(hit, refresh) => match Box::pin(refresh.acquire()).await {
                Ok(ticket) => Err(ticket),
                Err(newer) => Ok(newer.unwrap_or(hit).value),
            },
            Step::Load(ticket) => Err(ticket),
            Step::TimedOut => Err(Ticket::uncached(self)),
        }
    }
}
