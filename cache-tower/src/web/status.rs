//! The responses that the caching layers make, and what they say in `Cache-Status` (RFC 9211) and `Age`.

use std::sync::LazyLock;
use std::time::Duration;

use cache_core::adapter::{Hit, Kept, Outcome, Source};
use http::Response;
use http::header::{Entry, HeaderName, HeaderValue};
use http_body::Body;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{CacheBody, CachedResponse, Reason, Refusal};
use crate::cache::{Exchange, Served};

pub(super) const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub(super) const LOCAL_HIT: HeaderValue =
    HeaderValue::from_static("cache-tower; hit; detail=local_hit");

/// The kept response, as a local hit.
#[inline(always)]
pub(crate) fn replay<B: Body>(kept: &CachedResponse, age: Duration) -> Response<CacheBody<B>> {
    let mut response = Response::new(CacheBody::whole(
        kept.0.body.clone(),
        kept.0.trailers.as_ref().map(|trailers| trailers.clone().into()),
    ));
    *response.status_mut() = kept.0.status;
    *response.headers_mut() = kept.0.headers.clone();
    if let Some(value) = response.headers_mut().values_mut().next() {
        *value = age_value((kept.0.freshness.age + age).as_secs());
    }
    response
}

/// Most ages are slices of one static string, and so cost no allocation.
#[inline]
fn age_value(seconds: u64) -> HeaderValue {
    static DIGITS: LazyLock<String> =
        LazyLock::new(|| (0..10_000).map(|n| format!("{n:4}")).collect());
    let digits =
        usize::try_from(seconds).ok().and_then(|n| DIGITS.get(n.checked_mul(4)?..)?.get(..4));
    digits.map_or_else(
        || seconds.into(),
        |digits| HeaderValue::from_static(digits.trim_ascii_start()),
    )
}

/// The response for whatever became of a request. `from_cache` makes one of a kept response.
pub(crate) fn answer<X, B: Body, E>(
    served: Served<X>,
    is_grpc: bool,
    from_cache: impl FnOnce(&CachedResponse, Duration) -> Response<CacheBody<B>>,
) -> Result<Response<CacheBody<B>>, E>
where
    X: Exchange<Value = CachedResponse, Response = Response<CacheBody<B>>, Error = E>,
{
    let (mut response, status) = match served {
        Served::Cached(hit) => {
            let mut response = from_cache(&hit.value, hit.age);
            if let Entry::Occupied(statuses) = response.headers_mut().entry(CACHE_STATUS)
                && let Some(ours) = statuses.into_iter().last()
            {
                *ours = HeaderValue::from_static(status_of(&hit));
            }
            return Ok(response);
        }
        Served::Origin { output, kept: Kept::Yes, .. } => (
            output?,
            const { HeaderValue::from_static("cache-tower; fwd=miss; stored; detail=miss") },
        ),
        Served::Origin { output, passed, kept } => {
            let mut response = output?;
            let status = not_stored(passed, response.extensions_mut().remove(), &kept);
            response.headers_mut().append(CACHE_STATUS, status);
            return Ok(response);
        }
        Served::TimedOut(_) => (
            Refusal::Unavailable.response(is_grpc),
            HeaderValue::from_static("cache-tower; fwd=miss; collapsed; detail=timeout"),
        ),
    };
    response.headers_mut().append(CACHE_STATUS, status);
    Ok(response)
}

fn not_stored(passed: bool, reason: Option<Reason>, kept: &Kept) -> HeaderValue {
    const NOT_IN_STRINGS: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');
    let (forwarded, detail) = if passed { ("bypass", "pass") } else { ("miss", "miss") };
    let why = match (reason, kept) {
        (Some(reason), _) => format!("reason={}; ", reason.texts().0),
        (None, Kept::NotAfterReading(cache)) => {
            format!("reason=dependency; cause=\"{}\"; ", utf8_percent_encode(cache, NOT_IN_STRINGS))
        }
        (None, _) => String::new(),
    };
    format!("cache-tower; fwd={forwarded}; {why}detail={detail}")
        .try_into()
        .unwrap_or(HeaderValue::from_static("cache-tower"))
}

fn status_of(hit: &Hit<CachedResponse>) -> &'static str {
    match hit.outcome() {
        Outcome::Wait => "cache-tower; fwd=miss; collapsed; detail=wait",
        _ if hit.source == Source::StandIn => "cache-tower; fwd=stale; detail=stale_hit",
        Outcome::StaleHit => "cache-tower; hit; detail=stale_hit",
        Outcome::SharedHit => "cache-tower; hit; detail=shared_hit",
        _ => "cache-tower; hit; detail=local_hit",
    }
}
