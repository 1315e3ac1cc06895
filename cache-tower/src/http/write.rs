//! A write invalidates its path and its route's tags, unless it was refused.

use std::sync::Arc;

use cache_core::Invalidation;
use futures::future::join_all;
use http::header::{AUTHORIZATION, CONTENT_LOCATION, LOCATION};
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri};
use tower::ServiceExt;

use super::{Http, original_path};
use crate::CacheBody;
use crate::cache::Bound;
use crate::web::{Origin, Payload, Refusal, Rules};

pub(super) async fn write<S: Origin<R, B>, R, B: Payload>(
    bound: Arc<Bound<Http>>,
    inner: S,
    head: Parts,
    body: R,
) -> Result<Response<CacheBody<B>>, S::Error> {
    let (target, http) = (Target::of(&head), &bound.protocol);
    let guard = |tag: String| bound.engine.tag_invalidation(&tag);
    let who = http.rules.who(&head, head.headers.contains_key(AUTHORIZATION));
    let own = http.own_tags(&target.path, who);
    let paths = if own.is_empty() { super::tags::path_tags(&target.path) } else { own };
    // If the request is cancelled or its response is lost, the write may still have happened.
    let tags = paths
        .into_iter()
        .chain(http.tags.of(&target.path).into_iter().flatten())
        .chain(http.rules.tags_of(&head));
    let mut guards: Vec<Invalidation> = tags.map(guard).collect();
    let response = inner.oneshot(Request::from_parts(head, body)).await?;
    let (status, is_refused) =
        (response.status(), response.extensions().get::<Refusal>().is_some());
    if !is_refused && (status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT) {
        join_all(guards.into_iter().map(Invalidation::in_doubt)).await;
    } else if is_refused || status.is_client_error() {
        guards.into_iter().for_each(Invalidation::dismiss);
    } else {
        let others = target.also_changed(&response);
        guards.extend(others.iter().flat_map(|path| super::tags::path_tags(path)).map(guard));
        join_all(guards.into_iter().map(Invalidation::committed)).await;
    }
    Ok(response.map(CacheBody::untouched))
}

/// What a write was sent to.
pub(crate) struct Target {
    /// Its `Host`, and what a proxy in front said of that.
    hosts: [String; 2],
    path: String,
}

impl Target {
    pub(crate) fn of(request: &Parts) -> Self {
        let forwarded = request.headers.get("x-forwarded-host").and_then(|host| host.to_str().ok());
        let hosts = [Rules::hosts(request).unwrap_or_default().0, forwarded.unwrap_or_default()];
        Self { hosts: hosts.map(Into::into), path: original_path(request).into() }
    }

    /// The other paths on the same host that a response points to (RFC 9111, section 4.4).
    pub(crate) fn also_changed<B>(&self, response: &Response<B>) -> Vec<String> {
        let path = |name| {
            let target = response
                .headers()
                .get(name)
                .filter(|_| response.status().as_u16() < 400)?
                .to_str()
                .ok()?;
            let uri: Uri = match target.starts_with('/') || target.contains("://") {
                true => target.parse().ok()?,
                false => format!("{}/{target}", self.path.rsplit_once('/')?.0).parse().ok()?,
            };
            let is_ours = uri
                .authority()
                .is_none_or(|authority| self.hosts.iter().any(|host| authority == host));
            (is_ours && uri.path() != self.path).then(|| uri.path().to_owned())
        };
        [LOCATION, CONTENT_LOCATION].into_iter().filter_map(path).collect()
    }
}
