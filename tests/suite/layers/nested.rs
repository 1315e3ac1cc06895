//! Responses that follow what they were made from, and what a hit carries besides.

use axum::Extension;
use cache_core::cached;
use cache_tower::BackendLayer;
use tower::{Layer, ServiceExt};

use super::*;

#[cached(strategy = "quota", skip(db))]
async fn stock(db: Origin) -> u64 {
    db.load().await.unwrap()
}

fn stock_route(db: &Origin) -> MethodRouter {
    let db = db.clone();
    any(async move || stock(db).await.to_string())
}

/// Its response must be revalidated at once, and is then good for a minute.
fn confirming<F: Future<Output = u64> + Send>(
    body: impl FnOnce() -> F + Clone + Send + Sync + 'static,
) -> MethodRouter {
    any(async move |request: http::HeaderMap| match request.contains_key("if-none-match") {
        true => (http::StatusCode::NOT_MODIFIED, [("cache-control", "max-age=60")]).into_response(),
        false => ([("cache-control", "no-cache"), ("etag", "\"a\"")], body().await.to_string())
            .into_response(),
    })
}

on_both! {
    async fn a_route_follows_the_function_that_it_calls(fleet) {
        let (db, nodes) = (Origin::new(6000), [fleet.node().await, fleet.node().await]);
        let site = Site::of(stock_route(&db).layer(public().backend(nodes[0].clone()))).await;
        assert_eq!([site.get("/").await.outcome(), site.get("/").await.outcome()], ["miss", "local_hit"]);
        db.set(5);
        nodes[1].scope(async { stock_cache().invalidate().await.unwrap() }).await;
        eventually(async || site.text("/", &[]).await == "5").await;
        let status = site.get("/").await.header("cache-status").to_owned();
        assert!(status.contains("reason=dependency; cause=\"suite::layers::nested::stock\""), "{status}");
    }

    async fn a_function_keeps_nothing_that_came_through_a_layer_which_is_off(fleet) {
        let (db, node) = (Origin::new(1), fleet.node().await);
        let off = cache_core::adapter::disable(Policy::ttl(MINUTE));
        let origin = db.clone();
        let service = CacheLayer::by_key("rows", |n: &u64| Some(*n), off).backend(node.clone()).layer(tower::service_fn(move |_: u64| origin.clone().load()));
        let outer = node.cache::<u64, u64>("outer", Policy::ttl(MINUTE));
        for expected in [1, 2] {
            db.set(expected);
            assert_eq!(outer.get_or_load(&1, || service.clone().oneshot(1)).await, Ok(expected));
        }
    }

    async fn a_response_keeps_its_tags_through_a_304(fleet) {
        let (db, nodes) = (Origin::new(6000), [fleet.node().await, fleet.node().await]);
        let origin = db.clone();
        let handler = confirming(async move || {
            cache_core::tag("row");
            origin.load().await.unwrap()
        });
        let site = Site::of(handler.layer(CacheLayer::by_headers(Audience::Public).backend(nodes[0].clone()))).await;
        for outcome in ["miss", "miss", "local_hit"] {
            let reply = site.get("/").await;
            assert_eq!((reply.text().as_str(), reply.outcome(), db.loads()), ("6000", outcome, 1));
        }
        db.set(7000);
        nodes[1].invalidate_tag("row").await.unwrap();
        eventually(async || site.text("/", &[]).await == "7000").await;
    }

    async fn a_304_does_not_carry_a_response_past_what_it_read(fleet) {
        let (db, node) = (Origin::new(1), fleet.node().await);
        let (origin, rows) = (db.clone(), node.cache::<(), u64>("rows", Policy::ttl(ms(300))));
        let handler = confirming(async move || rows.get_or_load(&(), || origin.load()).await.unwrap());
        let site = Site::of(handler.layer(CacheLayer::by_headers(Audience::Public).backend(node))).await;
        assert_eq!([site.text("/", &[]).await, site.text("/", &[]).await], ["1"; 2]);
        db.set(2);
        eventually(async || site.text("/", &[]).await == "2").await;
    }

    async fn headers_of_the_response_and_the_request_itself_give_tags(fleet) {
        let node = fleet.node().await;
        let layer = public().tags_from(|request| request.uri.query().map(str::to_owned)).backend(node.clone());
        let site = Site::of(numbered(&[("cache-tag", "a, b"), ("surrogate-key", "c d")]).layer(layer)).await;
        for (tag, run) in [("none", "1"), ("none", "1"), ("b", "2"), ("d", "3"), ("q=1", "4")] {
            node.invalidate_tag(tag).await.unwrap();
            assert_eq!(site.text("/?q=1", &[]).await, run);
        }
    }

    async fn a_write_can_be_limited_to_its_own_audience(fleet) {
        let layer = cache(Audience::header("x-tenant")).writes_own_audience().backend(fleet.node().await);
        let site = Site::of(numbered(&[]).layer(layer)).await;
        let both = async || [site.text("/", &[("x-tenant", "a")]).await, site.text("/", &[("x-tenant", "b")]).await];
        both().await;
        site.send("PUT", "/", &[("x-tenant", "b")]).await;
        assert_eq!(both().await, ["1", "4"]);
    }

    async fn a_hit_has_the_extensions_that_the_layer_was_told_to_keep(fleet) {
        for _ in 0..2 {
            let layer = public().name("root").keep_extension::<u32>().backend(fleet.node().await);
            let show = axum::middleware::map_response(async |response: Response<Body>| format!("{:?}", response.extensions().get::<u32>()));
            let site = Site::of(any((Extension(7_u32), ())).layer::<_, Infallible>(layer).layer(show)).await;
            assert_eq!([site.text("/", &[]).await, site.text("/", &[]).await], ["Some(7)"; 2]);
        }
    }
}

#[tokio::test]
async fn by_headers_can_follow_cdn_cache_control() {
    let headers: Headers<'static> =
        &[("cache-control", "no-store"), ("cdn-cache-control", "max-age=60")];
    let layer = || CacheLayer::by_headers(Audience::Public).backend(Backend::memory());
    for (layer, second) in [(layer(), "2"), (layer().follow_cdn_cache_control(), "1")] {
        let site = Site::of(numbered(headers).layer(layer)).await;
        site.get("/").await;
        assert_eq!(site.text("/", &[]).await, second);
    }
}

#[tokio::test]
async fn cookies_can_be_ignored() {
    let site = Site::of(numbered(&[]).layer(public().ignore_cookies())).await;
    assert_eq!([site.text("/", &[("cookie", "a=1")]).await, site.text("/", &[]).await], ["1"; 2]);
}

#[tokio::test]
async fn a_backend_layer_keeps_the_servers_of_two_tests_apart() {
    for amount in [1000, 2000] {
        let site =
            Site::of(stock_route(&Origin::new(amount)).layer(BackendLayer::new(Backend::memory())))
                .await;
        assert_eq!(site.text("/", &[]).await, amount.to_string());
    }
}
