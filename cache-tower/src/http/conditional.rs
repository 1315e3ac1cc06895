//! Requests that want less than the whole response: HEAD, `If-None-Match`, `If-Modified-Since`
//! and `Range`.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use http::header::{self, AsHeaderName, HeaderValue};
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;

use crate::web::{list, replay};
use crate::{CacheBody, CachedResponse};

pub(super) fn date(headers: &HeaderMap, name: impl AsHeaderName) -> Option<SystemTime> {
    let mut lines = headers.get_all(name).iter();
    let only = lines.next().filter(|_| lines.next().is_none())?;
    httpdate::parse_http_date(only.to_str().ok()?).ok()
}

/// The kept response, or as much of it as the request wants.
pub(super) fn tailor<B: Body>(
    kept: &CachedResponse,
    age: Duration,
    is_head: bool,
    request: &HeaderMap,
) -> Response<CacheBody<B>> {
    let mut response = replay(kept, age);
    if is_unchanged(request, &response) {
        return not_modified(response);
    }
    let length = kept.body().len();
    if is_head {
        *response.body_mut() = CacheBody::default();
        if kept.status() != StatusCode::NO_CONTENT {
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
    } else if let Some(range) = range(request, kept)
        && let Ok(described) =
            HeaderValue::try_from(format!("bytes {}-{}/{length}", range.start, range.end - 1))
    {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        response.headers_mut().insert(header::CONTENT_RANGE, described);
        response.headers_mut().insert(header::CONTENT_LENGTH, range.len().into());
        *response.body_mut() = CacheBody::whole(kept.body().slice(range), None);
    }
    response
}

/// Whether the client has this response already (RFC 9110, section 13.2.2).
pub(super) fn is_unchanged<B>(request: &HeaderMap, response: &Response<B>) -> bool {
    fn opaque(tag: &[u8]) -> &[u8] {
        tag.strip_prefix(b"W/").unwrap_or(tag)
    }

    let headers = response.headers();
    if response.status() != StatusCode::OK {
        false
    } else if request.contains_key(header::IF_NONE_MATCH) {
        let current = headers.get(header::ETAG).map(|tag| opaque(tag.as_bytes()));
        list(request, header::IF_NONE_MATCH).any(|tag| tag == b"*" || Some(opaque(tag)) == current)
    } else {
        let modified =
            || date(headers, header::LAST_MODIFIED).or_else(|| date(headers, header::DATE));
        date(request, header::IF_MODIFIED_SINCE)
            .is_some_and(|since| modified().is_some_and(|modified| modified <= since))
    }
}

pub(super) fn not_modified<B: Default>(mut response: Response<B>) -> Response<B> {
    *response.status_mut() = StatusCode::NOT_MODIFIED;
    *response.body_mut() = B::default();
    for name in [
        header::CONTENT_LENGTH,
        header::CONTENT_TYPE,
        header::CONTENT_ENCODING,
        header::TRANSFER_ENCODING,
        header::TRAILER,
    ] {
        response.headers_mut().remove(name);
    }
    response
}

/// The one range of bytes that the request asks for. Any other request gets the whole response.
fn range(request: &HeaderMap, kept: &CachedResponse) -> Option<Range<usize>> {
    let (first, last) =
        request.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
    let strong_tag =
        kept.headers().get(header::ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"));
    if kept.status() != StatusCode::OK
        || request.get(header::IF_RANGE).is_some_and(|tag| Some(tag) != strong_tag)
    {
        return None;
    }
    let length = kept.body().len();
    let range = match (first, last) {
        ("", suffix) => length.saturating_sub(suffix.parse().ok()?)..length,
        (first, "") => first.parse().ok()?..length,
        (first, last) => {
            first.parse().ok()?..length.min(last.parse::<usize>().ok()?.saturating_add(1))
        }
    };
    (!range.is_empty()).then_some(range)
}
