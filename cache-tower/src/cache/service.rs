//! The caching service.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower::Service;

use super::{Protocol, Shared};
use crate::ResponseFuture;

/// How a protocol answers a request of type `R`, with `S` as its origin.
pub trait Serve<S, R>: Protocol {
    /// What the caching service gives.
    type Response;
    /// The origin's error.
    type Error;

    /// Answers from the local tier, or else with a future that owns a clone of the inner service.
    fn serve(
        service: &CacheService<S, Self>,
        request: R,
    ) -> ResponseFuture<Self::Response, Self::Error>;
}

/// The service that a [`StrategyLayer`](super::StrategyLayer) makes.
#[derive(Clone)]
pub struct CacheService<S, P: Protocol> {
    pub(crate) inner: S,
    pub(crate) shared: Arc<Shared<P>>,
    /// Stands for the server or the client, where a request does not tell them apart.
    pub(crate) id: u64,
}

impl<S, R, P: Serve<S, R>> Service<R> for CacheService<S, P> {
    type Response = P::Response;
    type Error = P::Error;
    type Future = ResponseFuture<P::Response, P::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), P::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        P::serve(self, request)
    }
}

impl<S: fmt::Debug, P: Protocol> fmt::Debug for CacheService<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheService").field("inner", &self.inner).finish_non_exhaustive()
    }
}
