//! A write invalidates its path and its route's tags, unless it was refused.

use std::sync::Arc;

use cache_core::Invalidation;
use futures::future::join_all;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_LOCATION, LOCATION};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use iri_string::format::ToDedicatedString;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use tower::ServiceExt;

use super::{Http, Side, original_path};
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
    let guard = |tag: &String| bound.engine.tag_invalidation(tag);
    let who = http.rules.who(&head, head.headers.contains_key(AUTHORIZATION));
    let own = http.own_tags(&target.path, who);
    let paths = if own.is_empty() { super::tags::path_tags(&target.path) } else { own };
    // If the request is cancelled or its response is lost, the write may still have happened.
    let mut tags: Vec<_> = paths
        .into_iter()
        .chain(http.tags.of(&target.path).into_iter().flatten())
        .chain(http.rules.tags_of(&head))
        .collect();
    let mut guards: Vec<Invalidation> = tags.iter().map(guard).collect();
    // A client often drops a body unread, which says nothing about its write.
    let may_be_serving = Side::of(&head) != Side::Client;
    let response = inner.oneshot(Request::from_parts(head, body)).await?;
    let (status, is_refused) =
        (response.status(), response.extensions().get::<Refusal>().is_some());
    if !is_refused && (status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT) {
        join_all(guards.into_iter().map(Invalidation::in_doubt)).await;
    } else if is_refused || status.is_client_error() {
        guards.into_iter().for_each(Invalidation::dismiss);
    } else {
        let others = target.also_changed(&response);
        tags.extend(others.iter().flat_map(|path| super::tags::path_tags(path)));
        guards.extend(tags[guards.len()..].iter().map(guard));
        join_all(guards.into_iter().map(Invalidation::committed)).await;
        if may_be_serving && is_streamed(&response) {
            let guards = tags.iter().map(guard).collect();
            return Ok(response.map(|body| CacheBody::writing(body, guards)));
        }
    }
    Ok(response.map(CacheBody::untouched))
}

/// Whether the handler may go on working while its body is sent.
fn is_streamed(response: &Response<impl Payload>) -> bool {
    let body = response.body();
    !(body.is_end_stream()
        || body.size_hint().exact().is_some()
        || response.status() == StatusCode::NO_CONTENT
        || response.headers().contains_key(CONTENT_LENGTH))
}

/// Real URLs have bytes that RFC 3986 does not allow. They are escaped while a reference is resolved.
const ESCAPED: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'%')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED.add(b'[').add(b']');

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
        let references = [LOCATION, CONTENT_LOCATION].map(|name| response.headers().get(name));
        references
            .into_iter()
            .flatten()
            .filter(|_| response.status().as_u16() < 400)
            .filter_map(|reference| self.resolve(reference.as_bytes()))
            .filter(|path| *path != self.path)
            .collect()
    }

    /// The path that a reference leads to from here, if it is on the same host.
    fn resolve(&self, reference: &[u8]) -> Option<String> {
        let reference = reference.split(|byte| matches!(byte, b'?' | b'#')).next()?;
        let has_ipv6_host = reference.windows(3).any(|bytes| bytes == b"//[");
        let reference =
            percent_encode(reference, if has_ipv6_host { ESCAPED } else { ESCAPED_IN_PATHS })
                .to_string();
        let base = format!("http://{}", percent_encode(self.path.as_bytes(), ESCAPED_IN_PATHS));
        let uri = UriReferenceStr::new(&reference)
            .ok()?
            .resolve_against(UriAbsoluteStr::new(&base).ok()?)
            .to_dedicated_string();
        let authority = uri.authority_str()?;
        (authority.is_empty() || self.hosts.iter().any(|host| host.eq_ignore_ascii_case(authority)))
            .then(|| percent_decode_str(uri.path_str()).decode_utf8_lossy().into())
    }
}
