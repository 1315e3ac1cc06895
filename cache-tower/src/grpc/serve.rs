//! One gRPC call's way through the cache.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cache_core::adapter::{Call, Hit};
use futures::TryFutureExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName};
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use serde::Serialize;
use tonic::Code;
use tower::ServiceExt;

use super::{Grpc, is_one_message, method_tag};
use crate::cache::{Bound, Exchange, Loaded, Serve, Turn, drive};
use crate::http::vary;
use crate::web::{
    Buffered, CacheControl, Caller, End, Freshness, Origin, Payload, RawBytes, Reason, Refusal,
    Rules, Who, answer, forwarded, is_fault, is_grpc, note_tags, replay,
};
use crate::{CacheBody, CacheService, CachedResponse, ReplayBody, ResponseFuture};

const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
const TAGGER: u32 = 1;

/// The statuses that say the server is in trouble, rather than anything about the request.
const FAULTS: [Code; 7] = [
    Code::ResourceExhausted,
    Code::Cancelled,
    Code::Unknown,
    Code::DeadlineExceeded,
    Code::Internal,
    Code::Unavailable,
    Code::DataLoss,
];

/// An error comes in the headers, and success in the trailers.
pub(super) fn status(headers: &HeaderMap, trailers: Option<&HeaderMap>) -> Option<Code> {
    let status =
        trailers.and_then(|trailers| trailers.get("grpc-status")).or(headers.get("grpc-status"))?;
    Some(Code::from_bytes(status.as_bytes()))
}

impl<S, R, B> Serve<S, Request<R>> for Grpc
where
    S: Origin<R, B> + tower::Service<Request<R>, Response = Response<B>>,
    R: ReplayBody + Payload,
    B: Payload,
{
    type Response = Response<CacheBody<B>>;
    type Error = S::Error;

    fn serve(
        CacheService { shared, inner, id }: &CacheService<S, Self>,
        request: Request<R>,
    ) -> ResponseFuture<Self::Response, S::Error> {
        let (head, body) = request.into_parts();
        match shared
            .spec
            .protocol
            .methods
            .iter()
            .find(|method| *method == head.uri.path())
            .filter(|_| is_grpc(&head))
        {
            Some(method) => {
                serve(shared.on(&method[1..]).into_owned(), (inner.clone(), *id), head, body)
            }
            None => {
                let response = inner.clone().oneshot(Request::from_parts(head, body));
                ResponseFuture::within(
                    shared.spec.binding.get(),
                    response.map_ok(|response| response.map(CacheBody::untouched)),
                )
            }
        }
    }
}

/// How long the caller waits at most.
fn timeout(request: &HeaderMap) -> Option<Duration> {
    let text = request.get("grpc-timeout")?.to_str().ok()?;
    let (amount, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let nanos = [3_600_000_000_000, 60_000_000_000, 1_000_000_000, 1_000_000, 1000, 1]
        [["H", "M", "S", "m", "u", "n"].iter().position(|known| *known == unit)?];
    Some(Duration::from_nanos(amount.parse::<u64>().ok()?.saturating_mul(nanos)))
}

fn key<'a>(
    rules: &Rules,
    service: u64,
    request: &'a Parts,
    message: &'a Bytes,
) -> Option<(impl Serialize + use<'a>, Who)> {
    let header = |name: &str| request.headers.get(name).map(|value| RawBytes(value.as_bytes()));
    let (who, accepted) = (
        rules.who(request, request.headers.contains_key(AUTHORIZATION))?,
        header(ACCEPT_ENCODING).filter(|_| !rules.reads_body),
    );
    let subtype =
        RawBytes(request.headers.get(CONTENT_TYPE)?.as_bytes().get("application/grpc".len()..)?);
    let (host, authority) = Rules::hosts(request)?;
    // A channel adds its authority, and perhaps credentials, after this layer. The service stands for those.
    let is_from_a_client =
        host.is_empty() || request.extensions.get::<tonic::GrpcMethod<'static>>().is_some();
    let mut authority = authority.to_owned();
    if is_from_a_client && service != 0 {
        authority += &service.to_string();
    }
    authority.extend(std::iter::repeat_n('*', rules.lenience().into()));
    if request.headers.keys().any(forwarded::may_name_a_site) {
        authority += &forwarded::site(&request.headers);
    }
    Some((
        (
            (host, authority),
            request.uri.path(),
            who,
            RawBytes(message),
            subtype,
            header("grpc-encoding"),
            accepted,
        ),
        who,
    ))
}

/// The headers that could tell one caller of the audience from another, if the request has none of them.
fn absent_credentials(rules: &Rules, request: &HeaderMap) -> Option<Vec<HeaderName>> {
    Some(rules.personal_headers(request))
        .filter(|names| !names.iter().any(|name| request.contains_key(name)))
}

/// A reply has a variant if it is `private`, and so only for callers without credentials.
fn suits(rules: &Rules, kept: &CachedResponse, request: &HeaderMap) -> bool {
    kept.0.variant.is_none() || absent_credentials(rules, request).is_some()
}

pub(crate) fn serve<S, R, B>(
    bound: Arc<Bound<Grpc>>,
    (inner, service): (S, u64),
    head: Parts,
    body: R,
) -> ResponseFuture<Response<CacheBody<B>>, S::Error>
where
    S: Origin<R, B>,
    R: ReplayBody + Payload,
    B: Payload,
{
    ResponseFuture::within(&bound.backend.clone(), async move {
        let (grpc, engine) = (&bound.protocol, &bound.engine);
        let Buffered { body, end } =
            Buffered::read(body, grpc.rules.max_body, grpc.rules.time_for(false)).await;
        let mut call = None;
        if let End::Whole(message, None) = &end
            && is_one_message(message)
            && let Some((key, who)) = key(&grpc.rules, service, &head, message)
        {
            let mut hit = None;
            engine.lend(&key, &|_| {}, TAGGER, &mut |kept, age| {
                hit = kept
                    .downcast_ref()
                    .filter(|kept| suits(&grpc.rules, kept, &head.headers))
                    .map(|kept| grpc.rules.restore(kept, replay(kept, age.get())));
                hit.is_some()
            });
            if let Some(response) = hit {
                return Ok(response);
            }
            let (tags, caller) = (
                grpc.tagger.as_ref().map_or(Some(Vec::new()), |tagger| tagger(message)),
                grpc.rules.caller(&head, who),
            );
            call = tags.filter(|_| !bound.is_inside_itself(&head)).map(|tags| {
                let tags =
                    [tags, vec![method_tag(head.uri.path())], grpc.rules.tags_of(&head)].concat();
                (
                    Call::new(&key)
                        .tagged(TAGGER, tags)
                        .store_if(bound.may_lead(caller))
                        .may_time_out(true),
                    caller,
                )
            });
        }
        // Boxed, so that the future of a hit stays small.
        Box::pin(async move {
            // The timer of a channel or a server is inside this layer, so it does not cover a wait here.
            let patience = timeout(&head.headers).unwrap_or(Duration::MAX);
            let mut begun = None;
            if let Some((call, caller)) = call {
                let mut suits = |hit: &Hit| {
                    hit.value
                        .get()
                        .is_some_and(|kept| suits(&bound.protocol.rules, kept, &head.headers))
                };
                match tokio::time::timeout(patience, bound.engine.begin_if(call, &mut suits)).await
                {
                    Ok(step) => begun = step.map(|step| (step, caller)),
                    Err(_) => return Ok(Refusal::DeadlinePassed.response(true)),
                }
            }
            let (step, caller) = begun.unwrap_or_else(|| (bound.engine.pass(), Caller::PASSING));
            let is_anonymous = absent_credentials(&bound.protocol.rules, &head.headers).is_some();
            let may_stand_in =
                move |hit: &Hit<CachedResponse>| is_anonymous || hit.value.0.variant.is_none();
            let exchange =
                Unary { bound: bound.clone(), inner, request: (head, R::replay(body)), caller };
            answer(drive(step, exchange, may_stand_in).await, true, |kept, age| {
                bound.protocol.rules.restore(kept, replay(kept, age))
            })
        })
        .await
    })
}

struct Unary<S, R> {
    bound: Arc<Bound<Grpc>>,
    inner: S,
    request: (Parts, R),
    caller: Caller,
}

impl<S, R, B> Exchange for Unary<S, R>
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

    async fn load(
        self,
        turn: Turn<CachedResponse>,
    ) -> (Result<Self::Response, S::Error>, Loaded<CachedResponse>) {
        let Self { bound, inner, request: (head, body), caller } = self;
        let mut request = Request::from_parts(head, body);
        let grpc = &bound.protocol;
        if grpc.rules.reads_body && !turn.is_uncached {
            request.headers_mut().remove(ACCEPT_ENCODING);
        }
        if !turn.is_pass {
            bound.note_loading(request.extensions_mut());
        }
        if turn.is_refresh {
            // The caller has its answer, so its deadline no longer applies.
            request.headers_mut().remove("grpc-timeout");
        }
        let personal = absent_credentials(&grpc.rules, request.headers());
        let declined = || if caller.is_stranger { Loaded::Withheld } else { Loaded::Declined };
        let mut response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => return (Err(error), Loaded::Failed),
        };
        if response.status() != StatusCode::OK || response.extensions().get::<Refusal>().is_some() {
            let is_fault = is_fault(response.status()) || !response.status().is_client_error();
            return (
                Ok(response.map(CacheBody::untouched)),
                if is_fault { Loaded::Failed } else { declined() },
            );
        }
        note_tags(response.headers());
        let control = CacheControl::of(response.headers());
        let sharing = grpc.rules.check_sharing(caller, response.headers(), &control, false);
        let sharing = sharing.and(if control.private && personal.is_none() {
            Err(Reason::Private)
        } else {
            Ok(())
        });
        bound.note_sharing(caller, sharing, response.extensions_mut());
        if turn.is_uncached {
            return (Ok(response.map(CacheBody::untouched)), Loaded::Withheld);
        }
        let variant = personal
            .filter(|_| control.private)
            .and_then(|names| vary::variant(names, &HeaderMap::new()));
        let judge = |head: &http::response::Parts, body: Bytes, trailers: Option<HeaderMap>| {
            let Some(code) =
                status(&head.headers, trailers.as_ref()).filter(|code| !FAULTS.contains(code))
            else {
                return Loaded::Failed;
            };
            let is_unary = if code == Code::Ok { is_one_message(&body) } else { body.is_empty() };
            if is_unary && grpc.keeps.contains(&code) && sharing.is_ok() {
                Loaded::Value(CachedResponse::new(
                    head.status,
                    &head.headers,
                    body,
                    trailers.as_ref(),
                    variant,
                    Freshness::of_age(&head.headers),
                    grpc.rules.pack_extensions(&head.extensions),
                ))
            } else {
                declined()
            }
        };
        let (response, loaded) = grpc.rules.buffer(&turn, response, judge).await;
        (Ok(response), loaded)
    }
}
