//! Sends a request to the origin, and judges the response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cache_core::adapter::Ticket;
use http::header::{self, HeaderName};
use http::{HeaderMap, Request, Response, StatusCode};
use tower::ServiceExt;

use super::{Http, Keeps, conditional, rfc, vary};
use crate::cache::{Bound, Exchange, Loaded};
use crate::web::{CacheControl, Freshness, Origin, Payload, Refused, Rules, Who};
use crate::{CacheBody, CachedResponse};

pub(super) struct Fetch<S, R> {
    pub(super) bound: Arc<Bound<Http>>,
    pub(super) inner: S,
    pub(super) request: Request<R>,
    /// As the client sent them.
    pub(super) headers: Arc<HeaderMap>,
    pub(super) who: Who,
}

impl<S, R, B> Exchange for Fetch<S, R>
where
    S: Origin<R, B> + tower::Service<Request<R>, Response = Response<B>>,
    R: Send + 'static,
    B: Payload,
{
    type Value = CachedResponse;
    type Output = Result<Response<CacheBody<B>>, S::Error>;

    async fn load(self, ticket: &Ticket<CachedResponse>) -> (Self::Output, Loaded<CachedResponse>) {
        let Self { bound, inner, mut request, headers, who } = self;
        let http = &bound.protocol;
        let mut expired = None;
        if !ticket.is_pass() {
            bound.note_loading(request.extensions_mut());
            // The response is for everyone who waits, so it must be whole.
            for name in [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE] {
                request.headers_mut().remove(name);
            }
            expired = ticket.expired().filter(|hit| {
                http.keeps == Keeps::Rfc && vary::Search::default().suits(&hit.value, &headers)
            });
        }
        let may_stand_in = expired.as_ref().is_some_and(rfc::may_serve);
        let revalidating = expired
            .map(|hit| hit.value)
            .filter(|expired| rfc::add_validators(request.headers_mut(), expired));
        if http.rules.reads_body && !ticket.is_uncached() {
            request.headers_mut().remove(header::ACCEPT_ENCODING);
        }

        let sent = Instant::now();
        let mut response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => return (Err(error), Loaded::Failed),
        };
        let judge = Judge { http, who, request: &headers, delay: sent.elapsed() };
        if http.keeps == Keeps::Rfc {
            rfc::add_date(response.headers_mut());
        }
        let status = response.status();
        let (response, loaded) = match revalidating {
            Some(expired) if status == StatusCode::NOT_MODIFIED => {
                let response = rfc::freshen(&expired, response.into_parts().0.headers);
                let (status, headers) = (response.status(), response.headers());
                let kept = judge.head(status, headers).map(|terms| {
                    judge.keep(terms, status, headers, expired.body().clone(), expired.trailers())
                });
                (response, kept.unwrap_or(Loaded::Declined))
            }
            _ => {
                let is_fault =
                    status.is_server_error() || response.extensions().get::<Refused>().is_some();
                let is_eligible =
                    !(ticket.is_uncached() || is_fault && (may_stand_in || ticket.is_refresh()));
                match judge.head(status, response.headers()).filter(|_| is_eligible) {
                    Some(terms) => {
                        let keep = |head: &http::response::Parts, body, trailers: Option<_>| {
                            judge.keep(terms, status, &head.headers, body, trailers.as_ref())
                        };
                        http.rules.buffer(ticket, response, keep).await
                    }
                    None if is_fault => (response.map(CacheBody::untouched), Loaded::Failed),
                    None if status == StatusCode::NOT_MODIFIED => {
                        (response.map(CacheBody::untouched), Loaded::Ignored)
                    }
                    None => (response.map(CacheBody::untouched), Loaded::Declined),
                }
            }
        };
        let is_unchanged = !ticket.is_pass()
            && !matches!(loaded, Loaded::Failed)
            && conditional::is_unchanged(&headers, &response);
        (Ok(if is_unchanged { conditional::not_modified(response) } else { response }), loaded)
    }
}

struct Judge<'a> {
    http: &'a Http,
    who: Who,
    request: &'a HeaderMap,
    delay: Duration,
}

/// What a response varies by, and how fresh it is.
type Terms = (Vec<HeaderName>, Freshness);

impl Judge<'_> {
    /// `None` if the response may not be kept, whatever its body.
    fn head(&self, status: StatusCode, headers: &HeaderMap) -> Option<Terms> {
        let control = CacheControl::of(headers);
        if !self.http.keeps.status(status)
            || !Rules::is_shareable(self.who, headers, &control, self.http.keeps == Keeps::Rfc)
            || is_stream(headers)
        {
            return None;
        }
        let freshness = match self.http.keeps {
            Keeps::Rfc => rfc::freshness(status, headers, &control, self.delay)?,
            _ if control.no_store
                || control.no_cache
                || headers.contains_key(header::CONTENT_RANGE) =>
            {
                return None;
            }
            _ => Freshness::of_age(headers),
        };
        Some((vary::names(headers)?, freshness))
    }

    fn keep(
        &self,
        (names, freshness): Terms,
        status: StatusCode,
        headers: &HeaderMap,
        body: bytes::Bytes,
        trailers: Option<&HeaderMap>,
    ) -> Loaded<CachedResponse> {
        Loaded::Value(CachedResponse::new(
            status,
            headers,
            body,
            trailers,
            vary::variant(names, self.request),
            freshness,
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
