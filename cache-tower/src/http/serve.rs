//! One HTTP request's way through the cache.

use std::sync::Arc;

use cache_core::adapter::{Call, Hit, Step};
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response, header};
use http_body::Body;

use super::key::Key;
use super::load::Fetch;
use super::vary::Search;
use super::{Http, Keeps, Tags, conditional, matched_route, rfc, write};
use crate::cache::{Bound, Serve, Shared, drive};
use crate::web::{CacheControl, Origin, Payload, Who, answer, replay};
use crate::{CacheBody, CachedResponse, ResponseFuture};

impl<S, R, B> Serve<S, Request<R>> for Http
where
    S: Origin<R, B> + tower::Service<Request<R>, Response = Response<B>>,
    R: Body + Send + 'static,
    B: Payload,
{
    type Response = Response<CacheBody<B>>;
    type Error = S::Error;

    #[inline(always)]
    fn serve(
        shared: &Shared<Self>,
        inner: &S,
        request: Request<R>,
    ) -> ResponseFuture<Self::Response, S::Error> {
        let (head, body) = request.into_parts();
        serve(&shared.on(matched_route(&head).unwrap_or("*")), || inner.clone(), head, body)
    }
}

#[inline(always)]
pub(crate) fn serve<S, R, B>(
    bound: &Arc<Bound<Http>>,
    inner: impl FnOnce() -> S,
    head: Parts,
    body: R,
) -> ResponseFuture<Response<CacheBody<B>>, S::Error>
where
    S: Origin<R, B>,
    R: Body + Send + 'static,
    B: Payload,
{
    // A response is large, so it is made in the place that it is returned from.
    let mut hit = None;
    if is_empty(&body)
        && let Some(key) = &mut Key::new(&head, &bound.protocol)
    {
        local_hit(bound, key, &head, &mut hit);
    }
    hit.unwrap_or_else(|| forward(bound, inner(), head, body))
}

/// A request's body is not in the key, and no header need announce it.
#[inline(always)]
fn is_empty(body: &impl Body) -> bool {
    body.is_end_stream() || body.size_hint().exact() == Some(0)
}

#[inline(never)]
fn forward<S, R, B>(
    bound: &Arc<Bound<Http>>,
    inner: S,
    head: Parts,
    body: R,
) -> ResponseFuture<Response<CacheBody<B>>, S::Error>
where
    S: Origin<R, B>,
    R: Body + Send + 'static,
    B: Payload,
{
    match head.method.is_safe() {
        true => ResponseFuture::within(&bound.backend, read(bound.clone(), inner, head, body)),
        false => {
            ResponseFuture::within(&bound.backend, write::write(bound.clone(), inner, head, body))
        }
    }
}

#[inline(always)]
fn local_hit<B: Payload, E>(
    bound: &Bound<Http>,
    key: &mut Key<'_>,
    request: &Parts,
    hit: &mut Option<ResponseFuture<Response<CacheBody<B>>, E>>,
) {
    let mut search = Search::default();
    loop {
        let found = bound.engine.hit(&*key, Tags::TAGGER, |kept, age| {
            search.suits(kept, &request.headers).then(|| {
                *hit = Some(ResponseFuture::ready(match key.is_special {
                    true => conditional::tailor(
                        kept,
                        age.get(),
                        request.method == Method::HEAD,
                        &request.headers,
                    ),
                    false => replay(kept, age.get()),
                }));
            })
        });
        if found.is_some() || !search.advance(bound.protocol.max_variants) {
            return;
        }
        key.slot = search.slot;
    }
}

async fn read<S, R, B>(
    bound: Arc<Bound<Http>>,
    inner: S,
    head: Parts,
    body: R,
) -> Result<Response<CacheBody<B>>, S::Error>
where
    S: Origin<R, B>,
    R: Body + Send + 'static,
    B: Payload,
{
    let is_rfc = bound.protocol.keeps == Keeps::Rfc;
    let (step, who) = match begin(&bound, &head, is_empty(&body)).await {
        Some(begun) => begun,
        None => (bound.engine.pass(), Who::Anyone),
    };
    let is_needed = !matches!(&step, Step::Load(ticket) if ticket.is_uncached());
    let (headers, is_head) = (
        Arc::new(if is_needed { head.headers.clone() } else { HeaderMap::new() }),
        head.method == Method::HEAD,
    );
    let fetch = Fetch {
        bound,
        inner,
        request: Request::from_parts(head, body),
        headers: headers.clone(),
        who,
    };
    let may_stand_in = |hit: &Hit<CachedResponse>| {
        Search::default().suits(&hit.value, &headers) && (!is_rfc || rfc::may_serve(hit))
    };
    let served = drive(step, fetch, may_stand_in).await;
    answer(served, false, |kept, age| conditional::tailor(kept, age, is_head, &headers))
}

/// Finds the request's slot. `None` if it has none.
async fn begin(
    bound: &Bound<Http>,
    request: &Parts,
    is_empty: bool,
) -> Option<(Step<CachedResponse>, Who)> {
    let http = &bound.protocol;
    let (mut key, mut search) = (Key::new(request, http).filter(|_| is_empty)?, Search::default());
    let (tags, is_rfc) =
        (http.tags.of(key.path).into_iter().collect::<Option<Vec<_>>>()?, http.keeps == Keeps::Rfc);
    // The origin's answer to these is not the whole response, or is not to be kept.
    let only_reads = !bound.may_lead(request, key.who)
        || request.method == Method::HEAD
        || request.headers.contains_key(header::RANGE)
        || (is_rfc && CacheControl::of(&request.headers).no_store);
    loop {
        let call =
            Call::new(&key).tagged(Tags::TAGGER, &tags).store_if(!only_reads).may_time_out(true);
        let suits = |hit: &Hit<CachedResponse>| {
            search.suits(&hit.value, &request.headers) && (!is_rfc || rfc::may_serve(hit))
        };
        if let Ok(step) = bound.engine.begin_if(&call, suits).await {
            return Some((step, key.who));
        }
        if !search.advance(http.max_variants) {
            return None;
        }
        key.slot = search.slot;
    }
}
