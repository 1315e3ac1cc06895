//! The service.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use cache_core::LimitError;
use http::{Request, Response};
use tower::{Service, ServiceExt};

use super::gate::Gate;
use super::layer::Subject;
use super::{LimitByKey, LimitWeb, LimitedBody};
use crate::ResponseFuture;
use crate::web::{Origin, Refusal, is_grpc};

/// The service that a [`LimitLayer`](super::LimitLayer) makes. It is always
/// ready, and readies the inner service once it has a permit.
pub struct ConcurrencyLimit<S, P: Subject = LimitWeb> {
    pub(crate) inner: S,
    /// A route without a limit has none.
    pub(crate) gate: Option<Arc<Gate<P::Request>>>,
}

impl<S, R, B> Service<Request<R>> for ConcurrencyLimit<S, LimitWeb>
where
    S: Origin<R, B> + Service<Request<R>, Response = Response<B>>,
    R: Send + 'static,
    B: http_body::Body,
{
    type Response = Response<LimitedBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<Self::Response, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<R>) -> Self::Future {
        let ((head, body), inner) = (request.into_parts(), self.inner.clone());
        let gate = self.gate.as_ref().filter(|gate| gate.methods.include(&head));
        let limit = gate.map(|gate| (gate.limits(&head), gate.wait));
        let future = async move {
            let mut permit = None;
            if let Some((limits, wait)) = limit {
                match limits.acquire(wait).await {
                    Ok(granted) => permit = granted,
                    Err(error) => return Ok(refusal_for(&error).response(is_grpc(&head))),
                }
            }
            Ok(inner
                .oneshot(Request::from_parts(head, body))
                .await?
                .map(|body| LimitedBody::new(body, permit)))
        };
        match &self.gate {
            Some(gate) => ResponseFuture::within(gate.binding.get(), future),
            None => ResponseFuture::boxed(future),
        }
    }
}

fn refusal_for(error: &LimitError) -> Refusal {
    match error {
        LimitError::Full | LimitError::QueueFull | LimitError::Timeout => Refusal::Full,
        LimitError::RateExceeded { retry_after } => Refusal::TooOften(*retry_after),
        LimitError::Unavailable(_) => Refusal::Unavailable,
        _ => {
            tracing::error!(%error, "the limit is misconfigured, so it refuses the request");
            Refusal::Unavailable
        }
    }
}

impl<S, R> Service<R> for ConcurrencyLimit<S, LimitByKey<R>>
where
    S: Service<R, Error: From<LimitError>, Future: Send> + Clone + Send + 'static,
    R: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Response, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        let inner = self.inner.clone();
        let Some(gate) = &self.gate else { return ResponseFuture::boxed(inner.oneshot(request)) };
        let (limits, wait) = (gate.limits(&request), gate.wait);
        ResponseFuture::within(gate.binding.get(), async move {
            let _permit = limits.acquire(wait).await?;
            inner.oneshot(request).await
        })
    }
}

impl<S: Clone, P: Subject> Clone for ConcurrencyLimit<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), gate: self.gate.clone() }
    }
}

impl<S: fmt::Debug, P: Subject> fmt::Debug for ConcurrencyLimit<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrencyLimit").field("inner", &self.inner).finish_non_exhaustive()
    }
}
