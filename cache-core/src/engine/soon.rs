//! A result that is most often there at once.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::future::BoxFuture;

/// A future that needs no allocation if it has nothing to wait for, as a miss without Redis has not.
#[must_use = "futures do nothing unless they are polled"]
pub struct Soon<T>(State<T>);

enum State<T> {
    Ready(Option<T>),
    Later(BoxFuture<'static, T>),
}

impl<T> Soon<T> {
    #[inline]
    pub(crate) fn ready(value: T) -> Self {
        Self(State::Ready(Some(value)))
    }

    pub(super) fn later(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(State::Later(Box::pin(future)))
    }
}

impl<T> Unpin for Soon<T> {}

impl<T> Future for Soon<T> {
    type Output = T;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match &mut self.0 {
            State::Ready(value) => value.take().map_or(Poll::Pending, Poll::Ready),
            State::Later(future) => future.as_mut().poll(cx),
        }
    }
}

impl<T> std::fmt::Debug for Soon<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Soon").finish_non_exhaustive()
    }
}
