//! Each strategy on HTTP, and invalidation.

use axum::Json;
use axum::extract::Path;
use cache_tower::{CachedResponse, NegativeCacheLayer, QuotaCacheLayer};
use http::StatusCode;
use serde_json::json;

use super::*;

/// Answers with the status that its `Origin` holds.
fn by_status(origin: &Origin) -> MethodRouter {
    let origin = origin.clone();
    Runs::default().handler(move |run, _| {
        let load = origin.clone().load();
        async move { (StatusCode::from_u16(load.await.unwrap() as u16).unwrap(), run.to_string()) }
    })
}

fn with(policy: Policy<CachedResponse>, backend: Backend) -> CacheLayer {
    CacheLayer::http(Audience::Public, policy).backend(backend)
}

on_both! {
    async fn callers_on_two_nodes_share_one_run(fleet) {
        let origin = Origin::new(200);
        let a = Site::of(by_status(&origin).layer(public().backend(fleet.node().await))).await;
        let b = match fleet {
            Fleet::InProcess(_) => a.clone(),
            _ => Site::of(by_status(&origin).layer(public().backend(fleet.node().await))).await,
        };
        origin.hold(1);
        let release = async {
            origin.reaches(1).await;
            tokio::time::sleep(ms(100)).await;
            origin.release();
        };
        let (from_a, from_b, ()) = tokio::join!(a.get_at_once("/", 10), b.get_at_once("/", 10), release);
        assert!(from_a.iter().chain(&from_b).all(|reply| reply.text() == "1"));
        assert_eq!(origin.loads(), 1);
    }

    async fn refresh_answers_at_once_and_a_5xx_leaves_the_stale_entry_but_a_404_does_not(fleet) {
        let origin = Origin::new(200);
        let site = Site::of(by_status(&origin).layer(with(Policy::refresh(ms(100), secs(8)), fleet.node().await))).await;
        site.get("/").await;
        tokio::time::sleep(ms(110)).await;
        origin.set(500);
        origin.hold(1);
        assert_eq!(promptly(site.get("/")).await.outcome(), "stale_hit");
        origin.reaches(2).await;
        origin.release();
        origin.set(404);
        assert_eq!(site.get("/").await.text(), "1");
        eventually(async || site.get("/").await.status == 404).await;
    }

    async fn a_stale_response_stands_in_for_a_5xx_which_is_never_kept(fleet) {
        let origin = Origin::new(503);
        let site = Site::of(by_status(&origin).layer(with(Policy::ttl(ms(50)).stale_if_error(MINUTE), fleet.node().await))).await;
        assert_eq!(site.get("/").await.status, 503);
        origin.set(200);
        assert_eq!(site.get("/").await.text(), "2");
        tokio::time::sleep(ms(60)).await;
        origin.set(503);
        let reply = site.get("/").await;
        assert_eq!((reply.status, reply.text().as_str(), reply.outcome()), (200, "2", "stale_hit"));
    }

    async fn under_lock_a_loser_gets_503(fleet) {
        let origin = Origin::new(200);
        let site = Site::of(by_status(&origin).layer(with(Policy::lock(MINUTE).wait(ms(50)), fleet.node().await))).await;
        origin.hold(1);
        let (winner, loser) = tokio::join!(site.get("/"), async {
            origin.reaches(1).await;
            let loser = site.get("/").await;
            origin.release();
            loser
        });
        assert_eq!((winner.status, loser.status, loser.header("retry-after"), loser.outcome()), (200, 503, "1", "timeout"));
    }

    async fn a_successful_write_invalidates_its_path_and_tags_on_every_node(fleet) {
        let (runs, mut sites) = (Runs::default(), Vec::new());
        for _ in 0..2 {
            let handler = runs.handler(async |run, request| {
                (if request.headers().contains_key("refuse") { StatusCode::FORBIDDEN } else { StatusCode::OK }, run.to_string())
            });
            let app = Router::new().route("/p/{id}", handler.clone()).route("/p/{id}/reviews", handler);
            sites.push(Site::serve(app.layer(public().tags(["product:{id}"]).backend(fleet.node().await))).await);
        }
        let (reader, paths) = (&sites[0], ["/p/a%20b?page=2", "/p/a%20b/reviews", "/p/2"]);
        let outcomes = async || {
            let replies = futures::future::join_all(paths.map(|path| reader.get(path))).await;
            replies.iter().map(|reply| reply.outcome().to_owned()).collect::<Vec<_>>()
        };
        outcomes().await;
        reader.send("DELETE", "/p/a%20b", &[("refuse", "")]).await;
        assert_eq!(outcomes().await, ["local_hit"; 3]);
        for method in ["POST", "PUT", "PATCH", "DELETE"] {
            reader.send(method, "/p/a%20b", &[]).await;
            assert_eq!(outcomes().await, ["miss", "miss", "local_hit"]);
        }
        let before = reader.text("/p/2/reviews", &[]).await;
        sites[1].send("PUT", "/p/2", &[]).await;
        eventually(async || reader.text("/p/2/reviews", &[]).await != before).await;
    }

    async fn a_handle_and_a_tag_invalidate_from_code(fleet) {
        let node = fleet.node().await;
        let layer = cache(Audience::header("user")).tags(["product:{id}"]).backend(node.clone());
        let (handle, site) = (layer.handle(), Site::serve(Router::new().route("/p/{id}", numbered(&[]).layer(layer))).await);
        let read = async || [site.text("/p/a%20b", &[("user", "a")]).await, site.text("/p/a%20b?x", &[("user", "b")]).await];
        assert_eq!([read().await, read().await], [["1", "2"]; 2]);
        handle.invalidate("https://shop.test/p/a%20b").await.unwrap();
        assert_eq!(read().await, ["3", "4"]);
        node.invalidate_tag("product:a b").await.unwrap();
        assert_eq!(read().await, ["5", "6"]);
        handle.invalidate("not a URL").await.unwrap_err();
    }
}

#[tokio::test]
async fn a_quota_is_found_by_pointer_or_closure_and_a_small_one_is_live() {
    let by_closure =
        |response: &CachedResponse| response.json::<serde_json::Value>()?["quota"]["left"].as_u64();
    for layer in [
        QuotaCacheLayer::http(Audience::Public, "/quota/left"),
        QuotaCacheLayer::http(Audience::Public, by_closure),
    ] {
        let handler = any(async |Path(left): Path<String>| {
            Json(
                json!({ "quota": { "left": left.parse::<u64>().ok() }, "padding": "x".repeat(99) }),
            )
        });
        let compressed = handler.layer(tower_http::compression::CompressionLayer::new());
        let site = Site::serve(
            Router::new().route("/{left}", compressed).layer(layer.backend(Backend::memory())),
        )
        .await;
        for (path, expected) in [("/100", "local_hit"), ("/99", "pass"), ("/none", "pass")] {
            let get = async || site.send("GET", path, &[("accept-encoding", "gzip")]).await;
            get().await;
            assert_eq!(get().await.outcome(), expected);
        }
    }
}

#[tokio::test]
async fn negative_keeps_404_and_410_or_what_a_closure_calls_empty() {
    let plain = NegativeCacheLayer::http(Audience::Public);
    let custom = plain.clone().empty(|response| response.body() == "[]");
    for (layer, kept) in [(plain, &["/404/x", "/410/x"][..]), (custom, &["/200/[]"])] {
        let handler = any(async |Path((status, body)): Path<(u16, String)>| {
            (StatusCode::from_u16(status).unwrap(), body)
        });
        let site = Site::serve(
            Router::new()
                .route("/{status}/{body}", handler)
                .layer(layer.backend(Backend::memory())),
        )
        .await;
        for path in ["/404/x", "/410/x", "/200/[]", "/200/[1]", "/403/[]", "/500/[]"] {
            let (first, second) = (site.get(path).await, site.get(path).await);
            assert_eq!(
                (second.outcome() == "local_hit", first.status),
                (kept.contains(&path), second.status),
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn only_the_chosen_query_parameters_count() {
    let site = Site::of(numbered(&[]).layer(public().query(["page", "q"]))).await;
    for (query, expected) in [
        ("page=1&q=a", "1"),
        ("utm=x&q=a&page=1", "1"),
        ("page=2&q=a", "2"),
        ("page=1&q=a&%71=b", "3"),
        ("", "4"),
        ("pages=1", "4"),
    ] {
        assert_eq!(site.text(&format!("/?{query}"), &[]).await, expected, "{query}");
    }
}

#[tokio::test]
async fn a_handler_sees_its_layers_backend() {
    let backend = Backend::memory();
    let expected = backend.clone();
    let handler = any(move || std::future::ready((Backend::current() == expected).to_string()));
    let site = Site::of(handler.layer(public().backend(backend))).await;
    assert_eq!([site.get("/").await.text(), site.send("POST", "/", &[]).await.text()], ["true"; 2]);
}

#[tokio::test]
async fn a_tag_that_names_no_parameter_keeps_nothing() {
    let site = Site::of(numbered(&[]).layer(public().tags(["product:{id}"]))).await;
    assert_eq!([site.text("/", &[]).await, site.text("/", &[]).await], ["1", "2"]);
}

#[tokio::test]
async fn a_write_invalidates_the_tags_that_its_path_can_fill() {
    let layer = public().tags(["product:{id}", "catalog"]);
    let inner = Router::new().route("/", numbered(&[])).layer(layer.clone());
    let site = Site::serve(
        Router::new().route("/p", numbered(&[]).layer(layer)).nest_service("/p/{id}", inner),
    )
    .await;
    assert_eq!([site.text("/p/1", &[]).await, site.text("/p/1", &[]).await], ["1", "1"]);
    site.send("POST", "/p", &[]).await;
    assert_eq!(site.text("/p/1", &[]).await, "2");
}

#[tokio::test]
async fn under_lock_authorized_users_of_a_public_route_do_not_wait_for_each_other() {
    let origin = Origin::new(200);
    let site =
        Site::of(by_status(&origin).layer(with(Policy::lock(MINUTE), Backend::memory()))).await;
    origin.hold(2);
    let get = async |token| site.send("GET", "/", &[("authorization", token)]).await.status;
    let (a, b, ()) = tokio::join!(get("a"), get("b"), async {
        origin.reaches(2).await;
        origin.release();
    });
    assert_eq!([a, b], [200; 2]);
}

on_redis! {
    async fn a_layer_does_not_wait_for_one_of_the_same_name_outside_it(fleet) {
        let node = fleet.node().await;
        let layer = public().name("root").backend(node);
        let site = Site::serve(Router::new().route("/", numbered(&[]).layer(layer.clone())).layer(layer)).await;
        assert_eq!([promptly(site.text("/", &[])).await, site.text("/", &[]).await], ["1", "1"]);
    }
}

#[tokio::test]
async fn verify_compares_the_body_of_a_response_and_not_its_headers() {
    let (origin, layer) = (Origin::new(1), public().policy(|policy| policy.verify(1.0)));
    let (handle, row) = (layer.handle(), origin.clone());
    let handler = Runs::default().handler(move |run, _| {
        let row = row.clone();
        async move { ([("x-run", run.to_string())], row.load().await.unwrap().to_string()) }
    });
    let site = Site::of(handler.layer(layer)).await;
    for _ in 0..4 {
        assert_eq!(site.text("/", &[]).await, "1");
    }
    origin.set(2);
    assert_eq!(site.text("/", &[]).await, "2");
    eventually(async || handle.stats().diverged > 0).await;
    assert_eq!((handle.stats().verified, handle.stats().diverged), (4, 1));
}

#[tokio::test]
async fn one_layer_over_twenty_routes_keeps_within_max_memory() {
    let backend = Backend::memory();
    backend.set_max_memory(4 << 20);
    let layer = public().backend(backend);
    let add =
        |app: Router, n| app.route(&format!("/{n}/{{id}}"), any(async || vec![0_u8; 100_000]));
    let site = Site::serve((0..20).fold(Router::new(), add).layer(layer.clone())).await;
    for n in 0..400 {
        assert_eq!(site.get(&format!("/{}/{n}", n % 20)).await.body.len(), 100_000);
    }
    let stats = layer.handle().stats();
    assert!((20..42).contains(&stats.entries) && stats.bytes <= 4 << 20, "{stats:?}");
}
