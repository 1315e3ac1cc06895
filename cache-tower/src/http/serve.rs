//! One HTTP request's way through the cache.

use std::sync::Arc;

use cache_core::adapter::{Hit, Step};
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response, header};
use http_body::Body;

use super::key::Key;
use super::load::Fetch;
use super::vary::{self, Search};
use super::{Http, Keeps, Side, Tags, conditional, matched_route, path_tags, rfc, write};
use crate::cache::{Bound, Serve, Served, drive};
use crate::web::{CacheControl, Caller, Origin, Payload, Reason, answer, replay};
use crate::{CacheBody, CacheService, CachedResponse, ResponseFuture};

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
        CacheService { shared, inner, id }: &CacheService<S, Self>,
        request: Request<R>,
    ) -> ResponseFuture<Self::Response, S::Error> {
        let (mut head, body) = request.into_parts();
        // Layers of one name share their entries, whichever side they are on.
        let side = if shared.spec.name.is_some() { Side::Server } else { Side::of(&head) };
        side.mark(&mut head, *id);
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
        let found = bound.engine.lend(
            &*key,
            &|identity| key.identify(identity),
            Tags::TAGGER,
            &mut |kept, age| {
                let Some(kept) =
                    kept.downcast_ref().filter(|kept| search.suits(kept, &request.headers))
                else {
                    return false;
                };
                let response = match key.is_special {
                    true => conditional::tailor(
                        kept,
                        age.get(),
                        request.method == Method::HEAD,
                        &request.headers,
                    ),
                    false => replay(kept, age.get()),
                };
                *hit = Some(ResponseFuture::ready(bound.protocol.rules.restore(kept, response)));
                true
            },
        );
        if found || !search.advance(bound.protocol.max_variants) {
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
    let begun = begin(&bound, &head, is_empty(&body)).await;
    let lacks_identity = begun.is_none() && bound.protocol.rules.who(&head, false).is_none();
    let (step, caller) = begun.unwrap_or_else(|| (bound.engine.pass(), Caller::PASSING));
    let is_needed = !matches!(&step, Step::Load(ticket) if ticket.is_uncached());
    let (headers, is_head) = (
        Arc::new(if is_needed { head.headers.clone() } else { HeaderMap::new() }),
        head.method == Method::HEAD,
    );
    let fetch = Fetch {
        bound: bound.clone(),
        inner,
        request: (head, body),
        headers: headers.clone(),
        caller,
    };
    let asked = headers.clone();
    let may_stand_in = move |hit: &Hit<CachedResponse>| {
        vary::suits(&hit.value, &asked) && (!is_rfc || rfc::may_serve(hit))
    };
    let mut served = drive(step, fetch, may_stand_in).await;
    if let (true, Served::Origin { output: Ok(response), .. }) = (lacks_identity, &mut served) {
        bound.note_sharing(caller, Err(Reason::NoIdentity), response.extensions_mut());
    }
    answer(served, false, |kept, age| {
        bound.protocol.rules.restore(kept, conditional::tailor(kept, age, is_head, &headers))
    })
}

/// Finds the request's slot. `None` if it has none.
async fn begin(bound: &Bound<Http>, request: &Parts, is_empty: bool) -> Option<(Step, Caller)> {
    let http = &bound.protocol;
    let (mut key, mut search) = (
        Key::new(request, http).filter(|_| is_empty && !bound.is_inside_itself(request))?,
        Search::default(),
    );
    let (caller, is_rfc) = (http.rules.caller(request, key.who), http.keeps == Keeps::Rfc);
    let mut tags = path_tags(key.path);
    tags.extend(http.tags.of(key.path).into_iter().collect::<Option<Vec<_>>>()?);
    tags.extend(http.own_tags(key.path, Some(key.who)));
    tags.extend(http.rules.tags_of(request));
    // The origin's answer to these is not the whole response, or is not to be kept.
    let only_reads = !bound.may_lead(caller)
        || request.method == Method::HEAD
        || request.headers.contains_key(header::RANGE)
        || (is_rfc && CacheControl::of(&request.headers).no_store);
    loop {
        let call = bound.engine.call(&key, &|identity| key.identify(identity));
        let call = call.tagged(Tags::TAGGER, &tags).store_if(!only_reads).may_time_out(true);
        let mut suits = |hit: &Hit| {
            hit.typed().is_some_and(|hit| {
                search.suits(&hit.value, &request.headers) && (!is_rfc || rfc::may_serve(&hit))
            })
        };
        if let Some(step) = bound.engine.begin_if(call, &mut suits).await {
            return Some((step, caller));
        }
        if !search.advance(http.max_variants) {
            return None;
        }
        key.slot = search.slot;
    }
}
