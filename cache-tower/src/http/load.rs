//! Sends a request to the origin, and judges the response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{self, HeaderName};
use http::response::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use tower::ServiceExt;

use super::{Http, Keeps, conditional, rfc, vary};
use crate::cache::{Bound, Exchange, Loaded, Turn};
use crate::web::{CacheControl, Caller, Freshness, Origin, Payload, Refusal, is_fault, note_tags};
use crate::{CacheBody, CachedResponse};

pub(super) struct Fetch<S, R> {
    pub(super) bound: Arc<Bound<Http>>,
    pub(super) inner: S,
    pub(super) request: (http::request::Parts, R),
    /// As the client sent them.
    pub(super) headers: Arc<HeaderMap>,
    pub(super) caller: Caller,
}

impl<S, R, B> Exchange for Fetch<S, R>
where
    S: Origin<R, B> + tower::Service<Request<R>, Response = Response<B>>,
    R: Send + 'static,
    B: Payload,
{
    type Value = CachedResponse;
    type Response = Response<CacheBody<B>>;
    type Error = S::Error;

    fn is_unchanged(&self) -> bool {
        self.bound.protocol.rules.is_from(&self.request.0, self.caller)
    }

    fn revalidates(&self) -> bool {
        self.bound.protocol.keeps == Keeps::Rfc
    }

    async fn load(
        self,
        mut turn: Turn<CachedResponse>,
    ) -> (Result<Self::Response, S::Error>, Loaded<CachedResponse>) {
        let Self { bound, inner, request: (head, body), headers, caller } = self;
        let mut request = Request::from_parts(head, body);
        let http = &bound.protocol;
        if !turn.is_pass {
            bound.note_loading(request.extensions_mut());
            // The response is for everyone who waits, so it must be whole.
            for name in [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE] {
                request.headers_mut().remove(name);
            }
        }
        let expired = turn.expired.take().filter(|hit| vary::suits(&hit.value, &headers));
        let may_stand_in = expired.as_ref().is_some_and(rfc::may_serve);
        let revalidating = expired
            .filter(|hit| !hit.is_made_from_caches())
            .filter(|hit| rfc::add_validators(request.headers_mut(), &hit.value));
        if http.rules.reads_body && !turn.is_uncached {
            request.headers_mut().remove(header::ACCEPT_ENCODING);
        }

        let sent = Instant::now();
        let mut response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => return (Err(error), Loaded::Failed),
        };
        let judge = Judge { bound: &bound, caller, request: &headers, delay: sent.elapsed() };
        if http.keeps == Keeps::Rfc {
            rfc::add_date(response.headers_mut());
        }
        let status = response.status();
        let (response, mut loaded) = match revalidating {
            Some(hit) if status == StatusCode::NOT_MODIFIED => {
                bound.engine.inherit_tags(&hit);
                let expired = hit.value;
                let freshened = rfc::freshen(&expired, response.into_parts().0.headers);
                let (mut head, body) = http.rules.restore(&expired, freshened).into_parts();
                let kept = judge.head(&mut head).map(|terms| {
                    judge.keep(terms, &head, expired.body().clone(), expired.trailers())
                });
                (Response::from_parts(head, body), kept.unwrap_or(Loaded::Declined))
            }
            _ => {
                let is_fault = is_fault(status) || response.extensions().get::<Refusal>().is_some();
                let is_eligible =
                    !(turn.is_uncached || is_fault && (may_stand_in || turn.is_refresh));
                let (mut head, body) = response.into_parts();
                let terms = judge.head(&mut head).filter(|_| is_eligible);
                let response = Response::from_parts(head, body);
                match terms {
                    Some(terms) => {
                        let keep = |head: &Parts, body, trailers: Option<_>| {
                            judge.keep(terms, head, body, trailers.as_ref())
                        };
                        http.rules.buffer(&turn, response, keep).await
                    }
                    None if is_fault => (response.map(CacheBody::untouched), Loaded::Failed),
                    None if status == StatusCode::NOT_MODIFIED => {
                        (response.map(CacheBody::untouched), Loaded::Withheld)
                    }
                    None => (response.map(CacheBody::untouched), Loaded::Declined),
                }
            }
        };
        if caller.is_stranger && matches!(loaded, Loaded::Declined) {
            loaded = Loaded::Withheld;
        }
        let is_unchanged = !turn.is_pass
            && !matches!(loaded, Loaded::Failed)
            && conditional::is_unchanged(&headers, &response);
        (Ok(if is_unchanged { conditional::not_modified(response) } else { response }), loaded)
    }
}

struct Judge<'a> {
    bound: &'a Bound<Http>,
    caller: Caller,
    request: &'a HeaderMap,
    delay: Duration,
}

/// What a response varies by, and how fresh it is.
type Terms = (Vec<HeaderName>, Freshness);

impl Judge<'_> {
    /// `None` if the response may not be kept, whatever its body.
    fn head(&self, Parts { status, headers, extensions, .. }: &mut Parts) -> Option<Terms> {
        let http = &self.bound.protocol;
        note_tags(headers);
        if !http.keeps.status(*status) || is_stream(headers) {
            return None;
        }
        let targeted =
            http.follows_cdn_cache_control.then(|| CacheControl::targeted(headers)).flatten();
        let control = targeted.unwrap_or_else(|| CacheControl::of(headers));
        let sharing =
            http.rules.check_sharing(self.caller, headers, &control, http.keeps == Keeps::Rfc);
        self.bound.note_sharing(self.caller, sharing, extensions);
        sharing.ok()?;
        let freshness = match http.keeps {
            Keeps::Rfc => rfc::freshness(*status, headers, &control, self.delay)?,
            _ if headers.contains_key(header::CONTENT_RANGE) => return None,
            _ => Freshness::of_age(headers),
        };
        let personal =
            if control.private { http.rules.personal_headers(self.request) } else { Vec::new() };
        Some((vary::names(headers, personal)?, freshness))
    }

    fn keep(
        &self,
        (names, freshness): Terms,
        head: &Parts,
        body: bytes::Bytes,
        trailers: Option<&HeaderMap>,
    ) -> Loaded<CachedResponse> {
        let (variant, extensions) = (
            vary::variant(names, self.request),
            self.bound.protocol.rules.pack_extensions(&head.extensions),
        );
        Loaded::Value(CachedResponse::new(
            head.status,
            &head.headers,
            body,
            trailers,
            variant,
            freshness,
            extensions,
        ))
    }
}

fn is_stream(headers: &HeaderMap) -> bool {
    let media_type = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.as_bytes().split(|byte| *byte == b';').next());
    media_type.is_some_and(|given| {
        ["text/event-stream", "multipart/x-mixed-replace"]
            .iter()
            .any(|stream| given.trim_ascii().eq_ignore_ascii_case(stream.as_bytes()))
    })
}
