//! The layers, with real clients and servers on loopback.

mod admin;
mod budgets;
mod by_key;
mod grpc;
mod leaks;
mod limits;
mod nested;
mod replay;
mod rfc;
mod routes;
mod sharing;
mod strategies;
mod writes;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, any};
use bytes::Bytes;
use cache_core::{Backend, Policy};
use cache_tower::{Audience, CacheLayer};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::sync::mpsc;

use crate::harness::*;

type Headers<'a> = &'a [(&'a str, &'a str)];

/// A server, and a client of it.
#[derive(Clone)]
struct Site {
    address: SocketAddr,
    client: Client<HttpConnector, Body>,
}

impl Site {
    async fn serve(app: Router) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { address, client: Client::builder(TokioExecutor::new()).build_http() }
    }

    /// Serves one route at `/`.
    async fn of(route: MethodRouter) -> Self {
        Self::serve(Router::new().route("/", route)).await
    }

    /// The nodes of a fleet have one host name, as they do behind a load balancer.
    fn request(&self, method: &str, path: &str, headers: Headers<'_>) -> Request<Body> {
        let mut request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut request = request.body(Body::empty()).unwrap();
        request.headers_mut().entry("host").or_insert("shop.test".parse().unwrap());
        request
    }

    async fn open(&self, method: &str, path: &str, headers: Headers<'_>) -> Response<Body> {
        self.client.request(self.request(method, path, headers)).await.unwrap().map(Body::new)
    }

    async fn send(&self, method: &str, path: &str, headers: Headers<'_>) -> Reply {
        Reply::read(self.open(method, path, headers).await).await
    }

    async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[]).await
    }

    /// The body of a GET.
    async fn text(&self, path: &str, headers: Headers<'_>) -> String {
        self.send("GET", path, headers).await.text()
    }

    async fn get_at_once(&self, path: &str, n: usize) -> Vec<Reply> {
        futures::future::join_all((0..n).map(|_| self.get(path))).await
    }
}

#[derive(Debug)]
struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Bytes,
    trailers: Option<HeaderMap>,
}

impl Reply {
    async fn read(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.to_bytes(),
            trailers,
        }
    }

    fn text(&self) -> String {
        String::from_utf8(self.body.to_vec()).unwrap()
    }

    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The `detail` of `Cache-Status`.
    fn outcome(&self) -> &str {
        self.header("cache-status").rsplit('=').next().unwrap()
    }
}

/// Counts the runs of a handler.
#[derive(Clone, Default)]
struct Runs(Arc<AtomicUsize>);

impl Runs {
    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn next(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    /// A handler of every method, which is given the number of its run, from 1.
    fn handler<F, R>(
        &self,
        respond: impl Fn(usize, Request<Body>) -> F + Clone + Send + Sync + 'static,
    ) -> MethodRouter
    where
        F: Future<Output = R> + Send + 'static,
        R: IntoResponse + 'static,
    {
        let runs = self.clone();
        any(move |request: Request<Body>| respond(runs.next(), request))
    }
}

/// A handler that answers with the number of its run, and with these headers.
fn numbered(headers: Headers<'static>) -> MethodRouter {
    Runs::default().handler(move |run, _| async move {
        (axum::response::AppendHeaders(headers.iter().copied()), run.to_string())
    })
}

fn cache(audience: Audience) -> CacheLayer {
    CacheLayer::http(audience, Policy::ttl(MINUTE)).backend(Backend::memory())
}

fn public() -> CacheLayer {
    cache(Audience::Public)
}

type Chunk = Result<Frame<Bytes>, std::io::Error>;

fn data(text: impl Into<Bytes>) -> Chunk {
    Ok(Frame::data(text.into()))
}

/// A body of unknown length.
fn chunked(frames: impl IntoIterator<Item = Chunk, IntoIter: Send + 'static>) -> Body {
    Body::new(StreamBody::new(futures::stream::iter(frames)))
}

/// A body that starts with "first", and ends when the sender is dropped.
fn open_ended() -> (mpsc::UnboundedSender<&'static str>, Body) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    sender.send("first").unwrap();
    let chunks = futures::stream::poll_fn(move |cx| {
        receiver.poll_recv(cx).map(|chunk| chunk.map(Ok::<_, Infallible>))
    });
    (sender, Body::from_stream(chunks))
}

/// A handler whose bodies stay open until the list that comes with it is cleared.
fn streaming(
    content_type: &'static str,
) -> (MethodRouter, Arc<std::sync::Mutex<Vec<mpsc::UnboundedSender<&'static str>>>>) {
    let senders = Arc::<std::sync::Mutex<Vec<_>>>::default();
    let held = senders.clone();
    let handler = any(move || {
        let (sender, body) = open_ended();
        held.lock().unwrap().push(sender);
        std::future::ready(([("content-type", content_type)], body))
    });
    (handler, senders)
}
