//! A hit equals the original, and whatever is not kept arrives unharmed.

use tower::{ServiceBuilder, ServiceExt};
use tower_http::compression::CompressionLayer;
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::*;

on_redis! {
    async fn a_hit_in_either_tier_has_the_headers_body_and_trailers_of_the_original(fleet) {
        let handler = Runs::default().handler(async |run, _| {
            let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), run.into())]);
            let headers = [("link", "a"), ("link", "b"), ("trailer", "x-sum"), ("x-request-id", "7"), ("connection", "x-hop"), ("x-hop", "1")];
            (axum::response::AppendHeaders(headers), chunked([data("a"), data(&b"\xff"[..]), Ok(Frame::trailers(trailers))]))
        });
        let a = Site::of(handler.clone().layer(public().backend(fleet.node().await))).await;
        let b = Site::of(handler.layer(public().backend(fleet.node().await))).await;
        for (site, outcome) in [(&a, "miss"), (&a, "local_hit"), (&b, "shared_hit"), (&b, "local_hit")] {
            let reply = site.send("GET", "/", &[("te", "trailers")]).await;
            assert_eq!((reply.status, reply.outcome(), &reply.body[..]), (200, outcome, &b"a\xff"[..]));
            assert_eq!(reply.headers.get_all("link").iter().collect::<Vec<_>>(), ["a", "b"]);
            assert_eq!(reply.trailers.as_ref().unwrap()["x-sum"], "1");
            let is_hit = outcome != "miss";
            assert_eq!(["age", "x-request-id", "x-hop"].map(|name| reply.headers.contains_key(name)), [is_hit, !is_hit, !is_hit]);
        }
    }
}

#[tokio::test]
async fn a_body_that_fails_is_an_error_and_is_not_kept() {
    let handler = Runs::default().handler(async |run, _| {
        let last = if run == 1 { Err(std::io::Error::other("cut")) } else { data("c") };
        chunked([data("a"), data("b"), last])
    });
    let site = Site::of(handler.layer(public())).await;
    let failed = match site.client.request(site.request("GET", "/", &[])).await {
        Ok(response) => response.into_body().collect().await.is_err(),
        Err(_) => true,
    };
    let next = site.get("/").await;
    assert_eq!((failed, next.text().as_str(), next.outcome()), (true, "abc", "miss"));
}

#[tokio::test]
async fn verify_waits_for_a_streamed_body_and_takes_a_slow_one_for_no_difference() {
    let handler = Runs::default().handler(async |run, _| {
        Body::from_stream(futures::stream::once(async move {
            tokio::time::sleep(ms(if run < 3 { 10 } else { 1500 })).await;
            Ok::<_, std::io::Error>("same")
        }))
    });
    let backend = cache_core::Backend::memory();
    let layer = public().backend(backend.clone()).max_body_time(secs(1));
    let site = Site::of(handler.layer(layer.policy(|policy| policy.verify(1.0)))).await;
    for _ in 0..3 {
        assert_eq!(site.get("/").await.text(), "same");
    }
    let stats = cache_core::adapter::Console(backend).caches().remove(0).stats;
    assert_eq!((stats.loads, stats.verified, stats.entries), (3, 1, 1));
}

#[tokio::test]
async fn a_body_past_max_body_arrives_whole_and_uncached() {
    let frame = |n: u8| vec![n; 300_000];
    let whole: Vec<u8> = (0..8).flat_map(frame).collect();
    for known_length in [false, true] {
        let runs = Runs::default();
        let handler = runs.handler(move |_, _| async move {
            match known_length {
                true => Body::from((0..8).flat_map(frame).collect::<Vec<_>>()),
                false => chunked((0..8).map(move |n| data(frame(n)))),
            }
        });
        let site = Site::of(handler.layer(public())).await;
        assert!(site.get_at_once("/", 3).await.iter().all(|reply| reply.body == whole));
        assert_eq!((site.get("/").await.body.len(), runs.count()), (whole.len(), 4));
    }
}

#[tokio::test]
async fn a_stream_is_not_held_back_and_frees_its_waiters() {
    for (content_type, layer) in [
        ("text/plain", public()),
        ("text/plain", public().max_body(3).max_body_time(MINUTE)),
        ("text/event-stream", public().max_body_time(MINUTE)),
    ] {
        let (handler, senders) = streaming(content_type);
        let site = Site::of(handler.layer(layer)).await;
        let responses = futures::future::join_all((0..3).map(|_| site.open("GET", "/", &[])));
        for response in promptly(responses).await {
            let frame = promptly(response.into_body().frame()).await;
            assert_eq!(frame.unwrap().unwrap().into_data().unwrap(), "first");
        }
        assert_eq!(senders.lock().unwrap().len(), 3);
    }
}

#[tokio::test]
async fn each_client_gets_its_own_encoding_and_origin_wherever_those_layers_are() {
    let runs = Runs::default();
    let app = Router::new().route("/", runs.handler(async |_, _| "text ".repeat(100)));
    let others = |app: Router| {
        app.layer(CompressionLayer::new())
            .layer(CorsLayer::new().allow_origin(AllowOrigin::mirror_request()))
    };
    for (app, expected_runs) in
        [(others(app.clone().layer(public())), 1), (others(app).layer(public()), 5)]
    {
        let site = Site::serve(app).await;
        for n in 0..8 {
            let (encoding, origin) =
                (["gzip", ""][n % 2], ["https://a.test", "https://b.test"][n / 2 % 2]);
            let reply =
                site.send("GET", "/", &[("accept-encoding", encoding), ("origin", origin)]).await;
            assert_eq!(reply.header("content-encoding"), encoding);
            assert_eq!(reply.header("access-control-allow-origin"), origin);
            assert_eq!(reply.body.starts_with(b"text"), encoding.is_empty());
        }
        assert_eq!(runs.count(), expected_runs);
    }
}

#[tokio::test]
async fn head_reads_the_entry_of_a_get_and_never_makes_one() {
    let site = Site::of(numbered(&[]).layer(public())).await;
    assert_eq!(site.send("HEAD", "/", &[]).await.outcome(), "pass");
    assert_eq!(site.text("/", &[]).await, "2");
    let head = site.send("HEAD", "/", &[]).await;
    assert_eq!(
        (head.outcome(), head.header("content-length"), head.body.len()),
        ("local_hit", "1", 0)
    );
}

#[tokio::test]
async fn a_matching_condition_gets_304_on_a_miss_and_on_a_hit() {
    const MODIFIED: &str = "Tue, 01 Dec 2026 00:00:00 GMT";
    let handler = numbered(&[("etag", "\"a,b\""), ("last-modified", MODIFIED)]);
    let site = Site::of(handler.layer(public())).await;
    for (headers, status, body) in [
        (&[("if-none-match", "\"a,b\"")][..], 304, ""),
        (&[], 200, "1"),
        (&[("if-none-match", "\"x\", W/\"a,b\"")], 304, ""),
        (&[("if-none-match", "\"a\""), ("if-modified-since", MODIFIED)], 200, "1"),
        (&[("if-modified-since", MODIFIED)], 304, ""),
        (&[("if-modified-since", "Mon, 30 Nov 2026 00:00:00 GMT")], 200, "1"),
        (&[("if-modified-since", "never")], 200, "1"),
        (&[("range", "bytes=0-99999999999999")], 206, "1"),
        (&[("range", "bytes=5-2")], 200, "1"),
    ] {
        let reply = site.send("GET", "/", headers).await;
        assert_eq!(
            (reply.status, reply.text().as_str(), reply.header("etag")),
            (status, body, "\"a,b\""),
            "{headers:?}"
        );
    }
}

#[tokio::test]
async fn it_works_on_a_hyper_client() {
    let (one, other) = (Site::of(numbered(&[])).await, Site::of(any(async || "other")).await);
    let client = ServiceBuilder::new().layer(public()).service(one.client.clone());
    for (site, method, expected) in [
        (&one, "GET", "1"),
        (&one, "GET", "1"),
        (&other, "GET", "other"),
        (&one, "PUT", "2"),
        (&one, "GET", "3"),
    ] {
        let response = client.clone().oneshot(site.request(method, "/", &[])).await.unwrap();
        assert_eq!(Reply::read(response.map(Body::new)).await.text(), expected);
    }
}

#[tokio::test]
async fn a_response_that_is_not_kept_still_gets_its_304() {
    let site =
        Site::of(numbered(&[("etag", "\"a\""), ("cache-control", "no-cache")]).layer(public()))
            .await;
    assert_eq!(site.send("GET", "/", &[("if-none-match", "\"a\"")]).await.status, 304);
}
