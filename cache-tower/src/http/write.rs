//! A successful write invalidates its path, and its route's tags.

use std::sync::Arc;

use cache_core::Invalidation;
use http::header::{CONTENT_LOCATION, LOCATION};
use http::request::Parts;
use http::{HeaderMap, Request, Response, Uri};
use tower::ServiceExt;

use super::tags::path_tag;
use super::{Http, Keeps, original_path};
use crate::CacheBody;
use crate::cache::Bound;
use crate::web::{Origin, Payload, Rules};

pub(super) async fn write<S: Origin<R, B>, R, B: Payload>(
    bound: Arc<Bound<Http>>,
    inner: S,
    head: Parts,
    body: R,
) -> Result<Response<CacheBody<B>>, S::Error> {
    let (path, host) =
        (original_path(&head).to_owned(), Rules::hosts(&head).unwrap_or_default().0.to_owned());
    let guard = |tag: String| bound.engine.tag_invalidation(&tag);
    // If the request is cancelled or its response is lost, the write may still have happened.
    let mut guards: Vec<Invalidation> =
        bound.protocol.tags.of(&path).into_iter().flatten().map(guard).collect();
    let response = inner.oneshot(Request::from_parts(head, body)).await?;
    if response.status().is_client_error() || response.status().is_server_error() {
        guards.into_iter().for_each(Invalidation::dismiss);
    } else {
        if bound.protocol.keeps == Keeps::Rfc {
            guards.extend(also_changed(response.headers(), &host, &path).map(guard));
        }
        // One that Redis does not confirm is retried, and the client can do nothing about it.
        futures::future::join_all(guards.into_iter().map(Invalidation::finish)).await;
    }
    Ok(response.map(CacheBody::untouched))
}

/// The tags of the URLs on the same host that the response points to (RFC 9111, section 4.4).
fn also_changed(response: &HeaderMap, host: &str, path: &str) -> impl Iterator<Item = String> {
    [LOCATION, CONTENT_LOCATION].into_iter().filter_map(move |name| {
        let target = response.get(name)?.to_str().ok()?;
        let uri: Uri = match target.starts_with('/') || target.contains("://") {
            true => target.parse().ok()?,
            false => format!("{}/{target}", path.rsplit_once('/')?.0).parse().ok()?,
        };
        uri.authority().is_none_or(|authority| authority == host).then(|| path_tag(uri.path()))
    })
}
