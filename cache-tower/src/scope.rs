//! Gives a whole service a backend of its own.

use std::task::{Context, Poll};

use cache_core::Backend;
use tower::{Layer, Service, ServiceExt};

use crate::ResponseFuture;

/// Runs each request in a backend's [scope](Backend::scope), and so every layer and cached function
/// that it reaches. `axum::serve` spawns a task for each connection, which a scope around it does
/// not enter, so this is how a test keeps its server's entries apart from those of other tests.
///
/// ```
/// # let router: axum::Router = axum::Router::new();
/// let app = router.layer(cache_tower::BackendLayer::new(cache_core::Backend::for_tests()));
/// ```
#[derive(Clone, Debug)]
pub struct BackendLayer(Backend);

impl BackendLayer {
    /// The layer for this backend. Put it outside all that caches.
    pub fn new(backend: Backend) -> Self {
        Self(backend)
    }
}

impl<S> Layer<S> for BackendLayer {
    type Service = BackendService<S>;

    fn layer(&self, inner: S) -> BackendService<S> {
        BackendService { inner, backend: self.0.clone() }
    }
}

/// The service that a [`BackendLayer`] makes. It is always ready.
#[derive(Clone, Debug)]
pub struct BackendService<S> {
    pub(crate) inner: S,
    backend: Backend,
}

impl<S: Service<R, Future: Send> + Clone + Send + 'static, R: Send + 'static> Service<R>
    for BackendService<S>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Response, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        ResponseFuture::within(&self.backend, self.inner.clone().oneshot(request))
    }
}
