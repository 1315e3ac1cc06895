//! Sends the same traffic to the shop with and without caching, and prints what it measured.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::ensure;
use axum::body::Body;
use axum::http::Request;
use cache_core::Stats;
use cache_tower::Routes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tower::ServiceExt;

use crate::app::{Layers, Shop, router};
use crate::cached::{self, Cached};
use crate::db::{Db, PRODUCTS, USERS};

const REQUESTS: usize = 12_000;
const CLIENTS: usize = 16;

/// One kind of read.
struct Row {
    label: &'static str,
    /// The names of its queries, and a request for an id, of which there are `ids`.
    queries: &'static [&'static str],
    path: fn(u32) -> String,
    ids: u32,
    stats: fn(&Cached, &Layers) -> Stats,
}

#[rustfmt::skip]
const ROWS: [Row; 12] = [
    Row { label: "ttl", queries: &["product"], path: |id| format!("/products/{id}"), ids: PRODUCTS, stats: |repo, _| repo.products.stats() },
    Row { label: "ttl, batch", queries: &["prices"], path: |id| format!("/prices/{id},{},{}", id + 1, id + 2), ids: PRODUCTS, stats: |repo, _| repo.prices.stats() },
    Row { label: "refresh", queries: &["revenue"], path: |id| format!("/categories/{id}/revenue"), ids: 20, stats: |_, _| cached::revenue_cache().stats() },
    Row { label: "quota", queries: &["stock"], path: |id| format!("/products/{id}/stock"), ids: 200, stats: |_, _| cached::stock_cache().stats() },
    Row { label: "lock", queries: &["report"], path: |day| format!("/reports/{day}"), ids: 29, stats: |_, _| cached::report_cache().stats() },
    Row { label: "negative", queries: &["coupons"], path: |_| "/me/coupons".into(), ids: 200, stats: |_, _| cached::coupons_cache().stats() },
    Row { label: "preload", queries: &["categories"], path: |id| format!("/categories/{id}"), ids: 20, stats: |_, _| cached::categories_cache().stats() },
    Row { label: "PreloadedSet", queries: &["testers"], path: |id| format!("/users/{id}/tester"), ids: USERS, stats: |repo, _| repo.testers.stats() },
    Row { label: "CacheLayer", queries: &["related"], path: |id| format!("/products/{id}/related"), ids: 200, stats: |_, layers| layers.related.handle().stats() },
    Row { label: "QuotaCacheLayer", queries: &["quota"], path: |_| "/me/quota".into(), ids: 200, stats: |_, layers| layers.quota.handle().stats() },
    Row { label: "NegativeCacheLayer", queries: &["wishlist"], path: |id| format!("/users/{id}/wishlist"), ids: 200, stats: |_, layers| layers.wishlist.handle().stats() },
    Row { label: "Routes", queries: &["reviews", "search"], path: |id| if id % 2 == 0 { format!("/search?q={id}") } else { format!("/products/{id}/reviews") }, ids: 200, stats: |_, layers| layers.routes.stats() },
];

pub async fn compare(routes: Routes) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let open = |name| Db::open(&directory.path().join(name), USERS);
    eprintln!(
        "Sending {REQUESTS} requests from {CLIENTS} clients, without caching and then with it"
    );

    let db = open("plain")?;
    let plain = Shop { repo: Arc::new(db.clone()), db, partner: Arc::default() };
    let before = traffic(router(plain.clone(), None)).await?;

    let db = open("cached")?;
    let layers = Layers::new(routes, &db);
    let repo = crate::with_caches(&db).await?;
    let cached = Shop { repo: repo.clone(), db, partner: Arc::default() };
    let after = traffic(router(cached.clone(), Some(&layers))).await?;

    println!(
        "\n{:20} {:>8} {:>17} {:>10} {:>21} {:>21}",
        "", "", "database queries", "", "median latency, ms", "99th percentile, ms"
    );
    println!(
        "{:20} {:>8} {:>8} {:>8} {:>10} {:>10} {:>10} {:>10} {:>10}",
        "strategy", "requests", "without", "with", "hit rate", "without", "with", "without", "with"
    );
    for ((row, before), after) in ROWS.iter().zip(&before).zip(&after) {
        let queries =
            |shop: &Shop| row.queries.iter().map(|name| shop.db.queries(name)).sum::<u64>();
        let at = |times: &[Duration], percent: usize| {
            times[times.len() * percent / 100].as_secs_f64() * 1e3
        };
        println!(
            "{:20} {:>8} {:>8} {:>8} {:>9.1}% {:>10.2} {:>10.2} {:>10.2} {:>10.2}",
            row.label,
            after.len(),
            queries(&plain),
            queries(&cached),
            100.0 * (row.stats)(&repo, &layers).hit_rate(),
            at(before, 50),
            at(after, 50),
            at(before, 99),
            at(after, 99),
        );
    }
    let peak = |shop: &Shop| shop.partner.peak.load(Relaxed);
    println!(
        "\nConcurrencyLimitLayer: at most {} partner calls at a time without it, and {} with it",
        peak(&plain),
        peak(&cached)
    );

    let messages =
        requests().take(REQUESTS).filter(|(_, _, path, _)| path == "/me/messages").count();
    println!(
        "BudgetLayer: {messages} messages were paid for with {} statements",
        cached.db.queries("credits")
    );

    let reloaded = pages_that_a_price_reloads(router(cached, Some(&layers)), 42).await?;
    println!(
        "Product 42 got a new price. Of ten cached pages of the list, these were loaded again: {reloaded:?}"
    );

    // Preloaded data is all that would not expire from Redis.
    repo.testers.clear().await?;
    Ok(cached::categories_cache().clear().await?)
}

/// Reads ten pages of the list, changes one price, and reads them again.
pub async fn pages_that_a_price_reloads(
    app: axum::Router,
    product: u32,
) -> anyhow::Result<Vec<String>> {
    let mut reloaded = Vec::new();
    for is_first in [true, false] {
        for url in (0..10).map(|page| format!("/products?page={page}")) {
            let response = app.clone().oneshot(Request::get(&url).body(Body::empty())?).await?;
            reloaded.extend(
                (!is_first && response.headers()["cache-status"].to_str()?.contains("fwd="))
                    .then_some(url),
            );
        }
        let write = Request::put(format!("/products/{product}/price"))
            .header("content-type", "application/json");
        ensure!(app.clone().oneshot(write.body(Body::from("500"))?).await?.status().is_success());
    }
    Ok(reloaded)
}

/// A request's row if it has one, its method, its path and its user.
type Planned = (Option<usize>, &'static str, String, u32);

/// One in a hundred is a write. Messages and the partner's calls come in bursts.
fn requests() -> impl Iterator<Item = Planned> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0_u64..).map(move |n| {
        let row = rng.usize(..ROWS.len());
        let id = 1 + (f64::from(ROWS[row].ids) * rng.f64().powi(4)) as u32;
        let product = rng.u32(1..=PRODUCTS);
        match (n % 2000, n % 300) {
            (..12, _) => (None, "POST", "/partner/10".into(), id),
            (_, 0) => (None, "PUT", format!("/products/{product}/price"), id),
            (_, 100) => (None, "POST", format!("/users/{product}/coupons"), id),
            (_, 200) => (None, "POST", format!("/me/orders/{product}"), product),
            (_, 201..215) => (None, "POST", "/me/messages".into(), 1),
            _ => (Some(row), "GET", (ROWS[row].path)(id), id),
        }
    })
}

async fn send(
    client: &Client<HttpConnector, Body>,
    address: SocketAddr,
    (row, method, path, user): Planned,
) -> anyhow::Result<(Option<usize>, Duration)> {
    let request = Request::builder()
        .method(method)
        .uri(format!("http://{address}{path}"))
        .header("x-user", user);
    let request = match method {
        "GET" => request.body(Body::empty())?,
        _ => request.header("content-type", "application/json").body("500".into())?,
    };
    let started = Instant::now();
    let response = client.request(request).await?;
    let status = response.status();
    ensure!(matches!(status.as_u16(), 200 | 404), "{method} {path} gave {status}");
    response.into_body().collect().await?;
    Ok((row, started.elapsed()))
}

/// The sorted latencies of each row.
async fn traffic(app: axum::Router) -> anyhow::Result<Vec<Vec<Duration>>> {
    let (listener, address) = crate::listen(0).await?;
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut times = vec![Vec::new(); ROWS.len()];
    let requests = futures::stream::iter(requests().take(REQUESTS));
    let mut replies =
        requests.map(|request| send(&client, address, request)).buffer_unordered(CLIENTS);
    while let Some((row, time)) = replies.try_next().await? {
        row.into_iter().for_each(|row| times[row].push(time));
    }
    server.abort();
    times.iter_mut().for_each(|times| times.sort_unstable());
    Ok(times)
}

/// A few hundred requests a second, for ever.
pub async fn steady_traffic(address: SocketAddr) {
    let client = Client::builder(TokioExecutor::new()).build_http();
    for request in requests() {
        // An operator may have closed a limit, or cleared the test users.
        let _ = send(&client, address, request).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
