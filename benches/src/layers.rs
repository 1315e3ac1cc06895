//! Local hits through the layers, without a socket.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Router;
use axum::body::Body;
use axum::routing::{MethodRouter, get};
use bytes::Bytes;
use cache_core::{Backend, Policy};
use cache_tower::{Audience, CacheLayer, Route, Routes};
use hitbox_http::extractors::path::PathExtractor;
use hitbox_http::predicates::{NeutralRequestPredicate, NeutralResponsePredicate};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::functions::{SIZES, moka};
use crate::measure::{HOUR, Workload, in_tasks, leak};
use crate::row::{Row, Table, Target};

const PATHS: u64 = 1000;

static LOADS: AtomicUsize = AtomicUsize::new(0);

pub fn headers() -> HeaderMap {
    [
        (header::CONTENT_TYPE, "application/json"),
        (header::CACHE_CONTROL, "max-age=3600"),
        (header::ETAG, "\"abc\""),
    ]
    .map(|(name, value)| (name, HeaderValue::from_static(value)))
    .into_iter()
    .collect()
}

fn respond<B>(body: B, headers: HeaderMap) -> Ready<Result<Response<B>, Infallible>> {
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    ready(Ok(response))
}

fn origin<R, B: From<Bytes> + Send>(
    size: usize,
) -> impl Service<Request<R>, Response = Response<B>, Error = Infallible, Future: Send> + Clone {
    service_fn(move |_| async move {
        LOADS.fetch_add(1, Relaxed);
        respond(Bytes::from(vec![b'x'; size]).into(), headers()).await
    })
}

/// Requests for this many paths, under this many routes.
#[derive(Clone, Copy)]
struct Client(&'static [Uri]);

impl Client {
    fn new(paths: u64, routes: u64) -> Self {
        Self(
            (0..paths)
                .map(|n| {
                    Uri::from_static(format!("/products{}/{n}?currency=eur", n % routes).leak())
                })
                .collect::<Vec<_>>()
                .leak(),
        )
    }

    /// Each call makes a request, and reads the first frame of its response.
    fn time<S, R, B>(
        self,
        service: S,
        prepare: fn(&mut Request<R>),
    ) -> impl FnMut() -> f64 + use<S, R, B>
    where
        S: Service<Request<R>, Response = Response<B>, Error: std::fmt::Debug> + Clone + Sync,
        R: Default,
        B: BodyExt,
    {
        let mut measure =
            Workload::new(self.0.len() as u64, 1).time(move |n| {
                let mut request = Request::new(R::default());
                *request.uri_mut() = self.0[n as usize].clone();
                request
                    .headers_mut()
                    .insert(header::HOST, const { HeaderValue::from_static("shop.test") });
                prepare(&mut request);
                let response = service.clone().oneshot(request);
                async move {
                    std::pin::pin!(response.await.unwrap().into_body()).frame().await.is_some()
                }
            });
        move || {
            let (loads, time) = (LOADS.load(Relaxed), measure());
            assert_eq!(LOADS.load(Relaxed), loads, "{} does not hit", std::any::type_name::<S>());
            time
        }
    }
}

pub fn cache(audience: Audience) -> CacheLayer {
    CacheLayer::http(audience, Policy::ttl(HOUR))
}

fn http(paths: u64, size: usize) -> Row {
    let client = Client::new(paths, 1);
    let ours = cache(Audience::Public).name(format!("{size}")).layer(origin::<Body, Body>(size));
    let axum =
        axum_response_cache::CacheLayer::with_lifespan(HOUR).layer(origin::<Body, Body>(size));
    let tower =
        tower_http_cache::CacheLayer::new_in_memory(10_000)
            .with_ttl(HOUR)
            .layer(origin::<Body, Full<Bytes>>(size));
    let config =
        hitbox::Config::builder()
            .request_predicate(NeutralRequestPredicate::<Full<Bytes>>::new())
            .response_predicate(NeutralResponsePredicate::<Full<Bytes>>::new())
            .extractor(
                hitbox_http::extractors::Method::<
                    hitbox_http::extractors::NeutralExtractor<Full<Bytes>>,
                >::new()
                .path("/products0/{id}"),
            )
            .policy(hitbox::policy::PolicyConfig::builder().ttl(HOUR).build());
    let hitbox = hitbox_tower::Cache::builder()
        .backend(hitbox_moka::MokaBackend::builder().max_entries(10_000).build())
        .config(config.build());
    let kept = leak(
        client
            .0
            .iter()
            .map(|uri| (uri.path(), (Bytes::from(vec![b'x'; size]), headers())))
            .collect::<foldhash::HashMap<_, _>>(),
    );
    let bare = service_fn(move |request: Request<Body>| {
        let (body, headers) = kept[request.uri().path()].clone();
        respond(Full::new(body), headers)
    });
    Row::ours(client.time(ours, |_| {}))
        .peer("axum-response-cache", client.time(axum, |_| {}))
        .peer("tower-http-cache", client.time(tower, |_| {}))
        .peer(
            "hitbox",
            client.time(
                hitbox
                    .build()
                    .layer(origin::<hitbox_http::BufferedBody<Full<Bytes>>, Full<Bytes>>(size)),
                |_| {},
            ),
        )
        .limit("lookup and header clone", client.time(bare, |_| {}))
}

fn as_grpc(request: &mut Request<Body>) {
    *request.method_mut() = http::Method::POST;
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
    *request.body_mut() = Bytes::from_static(&[0, 0, 0, 0, 2, 8, 7]).into();
}

/// A router with one route, whose handler is wrapped by `wrap`.
fn router(wrap: impl FnOnce(MethodRouter) -> MethodRouter) -> Router {
    let handler = get(async || {
        LOADS.fetch_add(1, Relaxed);
        (headers(), Bytes::from_static(&[b'x'; 1024]))
    });
    Router::new().route("/products0/{id}", wrap(handler)).with_state(())
}

fn as_anyone(_: &mut Request<Body>) {}

fn as_user(request: &mut Request<Body>) {
    let token = const { HeaderValue::from_static("Bearer 0123456789abcdef0123456789abcdef") };
    request.headers_mut().insert(header::AUTHORIZATION, token);
}

fn grpc_origin()
-> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send> + Clone
{
    service_fn(|_: Request<Body>| {
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let message = Full::new(Bytes::from([&[0, 0, 0, 4, 0][..], &[0; 1024]].concat()));
        respond(Body::new(message.with_trailers(ready(Some(Ok(trailers))))), HeaderMap::new())
    })
}

const METHOD: &str = "/shop.Catalog/GetProduct";

/// Each call is a request that has not been seen before, and reads the whole response.
fn misses<S, B>(service: S, request: fn(u64) -> Request<Body>) -> impl FnMut() -> f64
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: BodyExt<Data: Send> + Send,
{
    in_tasks(1, move |n| {
        let response = service.clone().oneshot(request(n));
        async move { response.await.unwrap().into_body().collect().await.is_ok() }
    })
}

fn miss_rows(table: &mut Table) {
    table.add("HTTP miss in a `Router`, in the process", || {
        let request = |n| Request::get(format!("/products0/{n}")).body(Body::empty()).unwrap();
        let ours = cache(Audience::Public).backend(Backend::memory());
        let theirs = cached_1::LruTtlCache::with_size_and_ttl(40_000, HOUR);
        let theirs = axum_response_cache::CacheLayer::with(theirs);
        Row::ours(misses(router(|route| route.layer(ours)), request))
            .peer("axum-response-cache", misses(router(|route| route.layer(theirs)), request))
            .limit("no cache", misses(router(|route| route), request))
    });
    table.add("gRPC miss, in the process", || {
        let request = |n: u64| {
            let mut request = Request::post(METHOD).body(Body::empty()).unwrap();
            as_grpc(&mut request);
            request.map(|_| [&[0, 0, 0, 0, 9, 9][..], &n.to_le_bytes()].concat().into())
        };
        let layer = CacheLayer::grpc([METHOD], Audience::Public, Policy::ttl(HOUR))
            .backend(Backend::memory());
        Row::ours(misses(layer.layer(grpc_origin()), request))
            .limit("no cache", misses(grpc_origin(), request))
    });
}

pub fn rows(table: &mut Table) {
    let client = Client::new(PATHS, 1);
    let public = |name: &str| router(|route| route.layer(cache(Audience::Public).name(name)));
    table.add("HTTP hit in a `Router`, with a parameter and a query", || {
        let theirs = axum_response_cache::CacheLayer::with_lifespan(HOUR);
        let bare = get(|| respond(Body::from(Bytes::from_static(&[b'x'; 1024])), headers()));
        Row::ours(client.time(public("router"), as_anyone))
            .peer(
                "axum-response-cache",
                client.time(router(|route| route.layer(theirs)), as_anyone),
            )
            .limit("static handler", client.time(router(|_| bare), as_anyone))
            .must(Target::Peers(1.1))
    });
    table.add("HTTP hit in a `Router`, for each user", || {
        let each = cache(Audience::header("authorization"));
        Row::ours(client.time(router(|route| route.layer(each)), as_user))
            .limit("public hit", client.time(public("baseline"), as_anyone))
            .must(Target::Against("public hit", 1.0 / 1.5))
    });
    table.add("HTTP layer hit, 1 KiB", || http(PATHS, 1024));
    for (name, size) in SIZES {
        table.add(format!("HTTP layer hit, {name}"), || http(50, size).rounds(5));
    }
    table.add("HTTP layer hit, for each user", || {
        let service = cache(Audience::header("authorization")).layer(origin::<Body, Body>(1024));
        let public =
            cache(Audience::Public).name("bare baseline").layer(origin::<Body, Body>(1024));
        Row::ours(client.time(service, as_user)).limit("public hit", client.time(public, |_| {}))
    });
    for count in [10, 1000] {
        table.add(format!("`Routes` hit, {count} routes"), || {
            let route =
                |n| Route::path(format!("/products{n}/{{id}}")).cache(cache(Audience::Public));
            let routes =
                (0..count).map(route).fold(Routes::builder(), |routes, route| routes.route(route));
            Row::ours(
                Client::new(PATHS, count)
                    .time(routes.build().unwrap().layer(origin::<Body, Body>(1024)), |_| {}),
            )
        });
    }
    table.add("gRPC hit, 1 KiB", || {
        let layer = CacheLayer::grpc([METHOD], Audience::Public, Policy::ttl(HOUR));
        let measure =
            Client(leak([Uri::from_static(METHOD)])).time(layer.layer(grpc_origin()), as_grpc);
        assert_eq!(layer.handle().stats().entries, 1);
        Row::ours(measure)
    });
    miss_rows(table);
    table.add("`by_key` hit", || {
        let layer = CacheLayer::by_key("by key", |id: &u64| Some(*id), Policy::ttl(HOUR));
        let (work, service) = (
            Workload::new(10_000, 1),
            layer.layer(service_fn(|id| ready(Ok::<u64, Infallible>(id)))),
        );
        let moka = leak(moka(100_000));
        Row::ours(work.time(move |id| service.clone().oneshot(id))).peer(
            "moka",
            work.time(move |id| async move { moka.get_with_by_ref(&id, ready(id)).await }),
        )
    });
}
