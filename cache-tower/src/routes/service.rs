//! The service of a table of routes.

use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use super::Routes;
use super::table::Cached;
use crate::http::{Side, Target, path_tags};
use crate::web::{Origin, Payload};
use crate::{CacheBody, ConcurrencyLimit, LimitedBody, ReplayBody, ResponseFuture};

/// The service that [`Routes`] makes. It is always ready, and readies the inner service only for
/// a request that reaches it.
#[derive(Clone, Debug)]
pub struct RoutesService<S> {
    pub(crate) inner: S,
    pub(super) routes: Routes,
    /// Stands for the server, or the client, where a request does not tell them apart.
    pub(super) id: u64,
}

impl<S, R, B> Service<Request<R>> for RoutesService<S>
where
    S: Origin<R, B> + Service<Request<R>, Response = Response<B>>,
    R: ReplayBody + Payload,
    B: Payload,
{
    type Response = Response<CacheBody<LimitedBody<B>>>;
    type Error = S::Error;
    type Future = ResponseFuture<Self::Response, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<R>) -> Self::Future {
        let ((mut head, body), table) = (request.into_parts(), self.routes.0.table.load());
        let route = table.find(&head);
        let gate = || route.and_then(|route| route.limit.as_ref()).map(|limit| limit.0.clone());
        let limited = || ConcurrencyLimit::<S> { inner: self.inner.clone(), gate: gate() };
        match route
            .filter(|route| !route.is_shadowed(&head))
            .and_then(|route| Some((route, route.cache.as_ref()?)))
        {
            Some((route, Cached::Http(shared))) => {
                // A file of routes describes a server, unless the request shows otherwise.
                let side = match Side::of(&head) {
                    Side::Client if shared.spec.name.is_none() => Side::Client,
                    _ => Side::Server,
                };
                side.mark(&mut head, self.id);
                crate::http::serve(&shared.on(&route.pattern), limited, head, body)
            }
            #[cfg(feature = "grpc")]
            Some((route, Cached::Grpc(shared))) if crate::web::is_grpc(&head) => {
                crate::grpc::serve(
                    shared.on(&route.pattern[1..]).into_owned(),
                    (limited(), self.id),
                    head,
                    body,
                )
            }
            _ => {
                // A write to a path that is not cached may make one that is.
                let write =
                    (!head.method.is_safe()).then(|| (Target::of(&head), self.routes.clone()));
                let response = limited().call(Request::from_parts(head, body));
                ResponseFuture::within(self.routes.0.source.binding.get(), async move {
                    let response = response.await?;
                    if let Some((target, routes)) = write {
                        let cached = target
                            .also_changed(&response)
                            .into_iter()
                            .filter(|path| routes.0.table.load().caches_path(path));
                        let tags: Vec<_> = cached.flat_map(|path| path_tags(&path)).collect();
                        // One that Redis does not confirm is retried, and the client can do nothing about it.
                        if !tags.is_empty() {
                            let _ = routes.invalidate_tags(&tags).await;
                        }
                    }
                    Ok(response.map(CacheBody::untouched))
                })
            }
        }
    }
}
