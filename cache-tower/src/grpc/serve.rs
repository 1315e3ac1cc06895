//! One gRPC call's way through the cache.

use std::sync::Arc;

use bytes::Bytes;
use cache_core::adapter::{Call, Ticket};
use futures::TryFutureExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use serde::Serialize;
use tonic::Code;
use tower::ServiceExt;

use super::{Grpc, is_one_message, method_tag};
use crate::cache::{Bound, Exchange, Loaded, Serve, Shared, drive};
use crate::web::{
    Buffered, CacheControl, End, Freshness, Origin, Payload, RawBytes, Refused, Rules, Who, answer,
    is_grpc, replay,
};
use crate::{CacheBody, CachedResponse, ReplayBody, ResponseFuture};

const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
const TAGGER: u32 = 1;

/// The statuses that say the server is in trouble, rather than anything about the request.
const FAULTS: [Code; 6] = [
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
        shared: &Shared<Self>,
        inner: &S,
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
            Some(method) => serve(shared.on(&method[1..]).into_owned(), inner.clone(), head, body),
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

fn key<'a>(
    rules: &Rules,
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
    Some((
        (
            Rules::hosts(request)?,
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

pub(crate) fn serve<S, R, B>(
    bound: Arc<Bound<Grpc>>,
    inner: S,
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
            && let Some((key, who)) = key(&grpc.rules, &head, message)
        {
            if let Some(response) =
                engine.hit(&key, TAGGER, |kept, age| Some(replay(kept, age.get())))
            {
                return Ok(response);
            }
            let tags = grpc.tagger.as_ref().map_or(Some(Vec::new()), |tagger| tagger(message));
            call = tags.map(|tags| {
                (
                    Call::new(&key)
                        .tagged(TAGGER, tags.iter().chain([&method_tag(head.uri.path())]))
                        .store_if(bound.may_lead(&head, who))
                        .may_time_out(true),
                    who,
                )
            });
        }
        // Boxed, so that the future of a hit stays small.
        Box::pin(async move {
            let (step, who) = match call {
                Some((call, who)) => (bound.engine.begin(&call).await, who),
                None => (bound.engine.pass(), Who::Anyone),
            };
            let exchange =
                Unary { bound, inner, request: Request::from_parts(head, R::replay(body)), who };
            answer(drive(step, exchange, |_| true).await, true, replay)
        })
        .await
    })
}

struct Unary<S, R> {
    bound: Arc<Bound<Grpc>>,
    inner: S,
    request: Request<R>,
    who: Who,
}

impl<S, R, B> Exchange for Unary<S, R>
where
    S: Origin<R, B> + tower::Service<Request<R>, Response = Response<B>>,
    R: Send + 'static,
    B: Payload,
{
    type Value = CachedResponse;
    type Output = Result<Response<CacheBody<B>>, S::Error>;

    async fn load(self, ticket: &Ticket<CachedResponse>) -> (Self::Output, Loaded<CachedResponse>) {
        let Self { bound, inner, mut request, who } = self;
        let grpc = &bound.protocol;
        if grpc.rules.reads_body && !ticket.is_uncached() {
            request.headers_mut().remove(ACCEPT_ENCODING);
        }
        if !ticket.is_pass() {
            bound.note_loading(request.extensions_mut());
        }
        if ticket.is_refresh() {
            // The caller has its answer, so its deadline no longer applies.
            request.headers_mut().remove("grpc-timeout");
        }
        let response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => return (Err(error), Loaded::Failed),
        };
        if response.status() != StatusCode::OK || response.extensions().get::<Refused>().is_some() {
            let is_fault = !response.status().is_client_error();
            return (
                Ok(response.map(CacheBody::untouched)),
                if is_fault { Loaded::Failed } else { Loaded::Declined },
            );
        }
        if ticket.is_uncached() {
            return (Ok(response.map(CacheBody::untouched)), Loaded::Ignored);
        }
        let judge = |head: &http::response::Parts, body: Bytes, trailers: Option<HeaderMap>| {
            let Some(code) =
                status(&head.headers, trailers.as_ref()).filter(|code| !FAULTS.contains(code))
            else {
                return Loaded::Failed;
            };
            let control = CacheControl::of(&head.headers);
            let is_unary = if code == Code::Ok { is_one_message(&body) } else { body.is_empty() };
            if is_unary
                && grpc.keeps.contains(&code)
                && Rules::is_shareable(who, &head.headers, &control, false)
                && !control.no_store
                && !control.no_cache
            {
                Loaded::Value(CachedResponse::new(
                    head.status,
                    &head.headers,
                    body,
                    trailers.as_ref(),
                    None,
                    Freshness::of_age(&head.headers),
                ))
            } else {
                Loaded::Declined
            }
        };
        let (response, loaded) = grpc.rules.buffer(ticket, response, judge).await;
        (Ok(response), loaded)
    }
}
