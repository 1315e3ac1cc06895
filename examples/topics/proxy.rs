//! A reverse proxy that caches by RFC 9111:
//! `cargo run --release --example proxy -- 127.0.0.1:8080 http://127.0.0.1:8000`.

use axum::body::Body;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use cache_tower::{Audience, CacheLayer};
use clap::Parser;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

#[derive(Parser)]
struct Args {
    /// Where to listen, such as 127.0.0.1:8080.
    address: std::net::SocketAddr,
    /// The origin, such as http://127.0.0.1:8000.
    #[arg(value_parser = origin)]
    origin: Authority,
}

fn origin(url: &str) -> Result<Authority, &'static str> {
    let url =
        url.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("http") && url.path() == "/");
    url.and_then(|url| url.into_parts().authority).ok_or("the form is http://HOST[:PORT]")
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { address, origin } = Args::parse();
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let app = axum::Router::new()
        .fallback(move |request| async move {
            forward(&client, origin, request)
                .await
                .unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
        })
        .layer(CacheLayer::by_headers(Audience::Public).follow_cdn_cache_control());

    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("The proxy is at http://{}", listener.local_addr()?);
    Ok(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), app).await?)
}

async fn forward(
    client: &Client<HttpConnector, Body>,
    origin: Authority,
    mut request: Request,
) -> anyhow::Result<Response> {
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    *request.uri_mut() =
        Uri::builder().scheme("http").authority(origin).path_and_query(target).build()?;
    remove_hop_by_hop(request.headers_mut());
    request.headers_mut().append(header::VIA, "1.1 cache-tower".parse()?);
    let mut response = client.request(request).await?;
    remove_hop_by_hop(response.headers_mut());
    Ok(response.map(Body::new))
}

/// RFC 9110, section 7.6.1.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lines: Vec<_> = headers.get_all(header::CONNECTION).iter().cloned().collect();
    let named = lines.iter().flat_map(|line| line.to_str().unwrap_or_default().split(','));
    for name in named.chain([
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "transfer-encoding",
        "upgrade",
    ]) {
        headers.remove(name.trim());
    }
}
