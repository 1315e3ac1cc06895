//! `strategy = "http"`: what a shared cache may store by RFC 9111, and for how long.

use std::time::{Duration, SystemTime};

use cache_core::Policy;
use cache_core::adapter::{Hit, Lifetime, Source, exact_lifetimes};
use http::header::{self, HeaderName, HeaderValue};
use http::{HeaderMap, Response, StatusCode};

use super::conditional::date;
use crate::CachedResponse;
use crate::web::{CacheControl, Freshness, replay};

const HOUR: Duration = Duration::from_secs(3600);

/// The statuses that may be kept without explicit freshness (RFC 9110, section 15.1).
const HEURISTIC: [u16; 11] = [200, 203, 204, 300, 301, 308, 404, 405, 410, 414, 501];

pub(super) fn policy() -> Policy<CachedResponse> {
    exact_lifetimes(Policy::ttl(24 * HOUR).stale_if_error(HOUR), |response: &CachedResponse| {
        let Freshness { fresh, usable, if_error, .. } = response.0.freshness;
        // An expired response is worth keeping for as long as a 304 could bring it back.
        let if_error = if has_validator(response.headers()) {
            Duration::MAX
        } else {
            if_error.saturating_sub(usable)
        };
        Some(Lifetime { fresh, usable, if_error })
    })
}

fn has_validator(headers: &HeaderMap) -> bool {
    headers.contains_key(header::ETAG) || headers.contains_key(header::LAST_MODIFIED)
}

/// The engine knows only how long a response is kept. This is whether it may be served.
pub(super) fn may_serve(hit: &Hit<CachedResponse>) -> bool {
    let freshness = &hit.value.0.freshness;
    match hit.source {
        Source::Local | Source::Shared => true,
        Source::Load => !freshness.usable.is_zero(),
        Source::StandIn => hit.age < freshness.usable.max(freshness.if_error),
    }
}

/// `None` if the response may not be stored (section 3). `delay` is how long the origin took.
pub(super) fn freshness(
    status: StatusCode,
    headers: &HeaderMap,
    control: &CacheControl,
    delay: Duration,
) -> Option<Freshness> {
    let understood = status.canonical_reason().is_some();
    if if control.must_understand { !understood } else { control.no_store } {
        return None;
    }
    let now = SystemTime::now();
    let between =
        |earlier: SystemTime, later: SystemTime| later.duration_since(earlier).unwrap_or_default();
    let sent = date(headers, header::DATE).unwrap_or(now);

    // Section 4.2.1. An `Expires` that is not a date is in the past.
    let expires = (headers.contains_key(header::EXPIRES) && !control.ignores_expires)
        .then(|| date(headers, header::EXPIRES).map_or(Duration::ZERO, |at| between(sent, at)));
    let lifetime = match control.s_maxage.or(control.max_age).or(expires) {
        Some(explicit) => explicit,
        None if control.public || HEURISTIC.contains(&status.as_u16()) => {
            date(headers, header::LAST_MODIFIED)
                .map_or(Duration::ZERO, |modified| between(modified, sent) / 10)
        }
        None => return None,
    };

    // Section 4.2.3. `Date` counts whole seconds, so the part of one says nothing about age.
    let apparent = Duration::from_secs(between(sent, now).as_secs());
    let age = apparent.max(Freshness::of_age(headers).age + delay);
    let lifetime = if control.no_cache { Duration::ZERO } else { lifetime };

    // Section 4.2.4, and RFC 5861.
    let may_be_stale = !(control.no_cache
        || control.must_revalidate
        || control.proxy_revalidate
        || control.s_maxage.is_some());
    let left = |extra: Option<Duration>| {
        (lifetime + extra.filter(|_| may_be_stale).unwrap_or_default()).saturating_sub(age)
    };
    Some(Freshness {
        age,
        fresh: left(None),
        usable: left(control.stale_while_revalidate),
        if_error: left(control.stale_if_error),
    })
}

/// A cache must date a response that has no `Date` (RFC 9110, section 6.6.1).
pub(super) fn add_date(headers: &mut HeaderMap) {
    if !headers.contains_key(header::DATE)
        && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()))
    {
        headers.insert(header::DATE, now);
    }
}

/// Makes the request conditional on `expired` (section 4.3.1), and says whether it could.
pub(super) fn add_validators(request: &mut HeaderMap, expired: &CachedResponse) -> bool {
    for (validator, condition) in
        [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)]
    {
        request.extend(expired.headers().get(validator).map(|value| (condition, value.clone())));
    }
    has_validator(expired.headers())
}

/// The expired response, with the headers of the 304 that confirmed it (section 3.2).
pub(super) fn freshen<B: http_body::Body>(
    expired: &CachedResponse,
    mut update: HeaderMap,
) -> Response<crate::CacheBody<B>> {
    let mut response = replay(expired, Duration::ZERO);
    for ours in [header::AGE.as_str(), "cache-status"] {
        response.headers_mut().remove(ours);
    }
    // These describe the body that is kept, which has not changed.
    for name in [
        header::CONTENT_LENGTH,
        header::CONTENT_ENCODING,
        header::CONTENT_RANGE,
        header::TRANSFER_ENCODING,
        header::ETAG,
        HeaderName::from_static("content-md5"),
        HeaderName::from_static("content-digest"),
    ] {
        update.remove(name);
    }
    response.headers_mut().extend(update);
    response
}
