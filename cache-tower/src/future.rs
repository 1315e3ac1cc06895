//! The future of every service in this crate.

use std::fmt;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{Context, Poll};

use cache_core::Backend;
use futures::future::BoxFuture;
use pin_project::pin_project;

use crate::binding::within;

/// A response that is on its way. A local hit is ready at once, and needs no allocation.
#[pin_project]
#[must_use = "futures do nothing unless they are polled"]
pub struct ResponseFuture<T, E>(#[pin] State<Result<T, E>>);

#[pin_project(project = Projection)]
enum State<T> {
    Ready(#[pin] Ready<T>),
    Pending(BoxFuture<'static, T>),
}

impl<T, E> ResponseFuture<T, E> {
    #[inline(always)]
    pub(crate) fn ready(response: T) -> Self {
        Self(State::Ready(ready(Ok(response))))
    }

    pub(crate) fn boxed(future: impl Future<Output = Result<T, E>> + Send + 'static) -> Self {
        Self(State::Pending(Box::pin(future)))
    }

    pub(crate) fn within(
        backend: &Backend,
        future: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Self {
        Self::boxed(within(backend, future))
    }
}

impl<T, E> Future for ResponseFuture<T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().0.project() {
            Projection::Ready(response) => response.poll(cx),
            Projection::Pending(future) => future.as_mut().poll(cx),
        }
    }
}

impl<T, E> fmt::Debug for ResponseFuture<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
