//! The admin router's API. `tests/page.mjs` tests its page.

use cache_tower::Admin;
use serde_json::{Value, json};

use super::*;

const TOKEN: &str = "0123456789abcdef";
const ALLOWED: Headers<'static> =
    &[("authorization", "Bearer 0123456789abcdef"), ("content-type", "application/json")];

async fn admin(admin: Admin, backend: &Backend) -> Site {
    let app = Router::new().nest("/admin", admin.backend(backend.clone()).router());
    Site::serve(app.layer(tower_http::cors::CorsLayer::very_permissive())).await
}

impl Site {
    async fn post(&self, action: &str, headers: Headers<'_>, body: Value) -> u16 {
        let request = self.request("POST", &format!("/admin/api/{action}"), headers);
        self.client
            .request(request.map(|_| body.to_string().into()))
            .await
            .unwrap()
            .status()
            .as_u16()
    }

    async fn ask(&self, query: &str) -> Value {
        let text = self.text(&format!("/admin/api/{query}"), ALLOWED).await;
        assert!(!text.contains("the value"));
        serde_json::from_str(&text).unwrap()
    }
}

on_both! {
    async fn an_operator_sees_and_invalidates_keys_tags_and_caches(fleet) {
        let (node, key) = (fleet.node().await, ("a b".to_owned(), 7));
        let site = admin(Admin::with_token(TOKEN).unwrap(), &node).await;
        let [here, there] = [node.clone(), fleet.node().await].map(|node| {
            node.cache::<(String, u8), String>("rows", Policy::ttl(MINUTE)).tags(|(org, _)| [org.clone()])
        });
        for (action, body) in [
            ("invalidate", json!({ "cache": "rows", "key": "('a b', 7)" })),
            ("invalidate-tag", json!({ "tag": "a b" })),
            ("clear", json!({ "cache": "rows" })),
        ] {
            here.put(&key, "the value".into()).await.unwrap();
            assert_eq!(site.ask("keys?cache=rows").await["node"]["keys"], json!(["('a%20b',7)"]));
            assert_eq!(site.ask("inspect?cache=rows&key=('a+b',7)").await["node"]["tier"], "local");
            there.get_or_load(&key, async || Err(())).await.unwrap();
            assert_eq!(site.post(action, ALLOWED, body).await, 200);
            eventually(async || there.get_or_load(&key, async || Err(())).await.is_err()).await;
        }
        node.preloaded_set("testers").replace([1_u64, 2]).await.unwrap();
        let caches = &site.ask("overview").await["node"]["caches"];
        assert_eq!((&caches[0]["strategy"], &caches[0]["policy"]["ttl"]), (&json!("ttl"), &json!("60s")));
        assert!(caches[1]["snapshot"]["version"].is_string() && caches[1]["stats"]["entries"] == 2);

        for (action, body, status) in [
            ("invalidate", json!({ "cache": "rows", "key": "('a" }), 400),
            ("invalidate", json!({ "cache": "testers", "key": "1" }), 400),
            ("invalidate", json!({ "cache": "rows" }), 422),
            ("clear", json!({ "cache": "rows", "key": "1" }), 422),
            ("clear", json!({ "cache": "other" }), 404),
        ] {
            assert_eq!(site.post(action, ALLOWED, body).await, status);
        }
    }

    async fn an_operator_sees_and_steers_the_limit_of_one_key(fleet) {
        let node = fleet.node().await;
        let site = admin(Admin::with_token(TOKEN).unwrap(), &node).await;
        let acme = node.limiter("partner", 1).for_key("acme");
        let permit = acme.label("<b>").try_acquire().await.unwrap();
        acme.try_acquire().await.unwrap_err();
        let expected = json!([{ "name": "partner", "held": 1, "queued": 0, "refused": 1, "keys": ["'acme'"] }]);
        assert_eq!(site.ask("overview").await["node"]["limits"], expected);
        let holder = &site.ask("limit?limit=partner&key='acme'").await["fleet"]["holders"][0];
        assert_eq!(holder["label"], "<b>");

        for status in [200, 404] {
            assert_eq!(site.post("revoke", ALLOWED, json!({ "limit": "partner", "key": "'acme'", "id": holder["id"] })).await, status);
        }
        promptly(permit.lost()).await;
        site.post("set-limit", ALLOWED, json!({ "limit": "partner", "key": "'acme'", "max": 4 })).await;
        assert_eq!(acme.usage().await.unwrap().limit, 4);
        site.post("reset-limit", ALLOWED, json!({ "limit": "partner", "key": "'acme'" })).await;
        assert_eq!(acme.usage().await.unwrap().limit, 1);
    }
}

on_redis! {
    async fn an_entry_whose_tags_this_node_does_not_know_is_shown_with_doubt(fleet) {
        let node = fleet.node().await;
        let [here, there] = [&node, &fleet.node().await].map(|node| node.cache::<u8, u8>("rows", Policy::ttl(MINUTE)).tags(|_| ["tag"]));
        here.put(&1, 1).await.unwrap();
        there.put(&2, 1).await.unwrap();
        let found = &admin(Admin::with_token(TOKEN).unwrap(), &node).await.ask("inspect?cache=rows&key=2").await["node"];
        assert_eq!((&found["tier"], &found["unverified"]), (&json!("shared"), &json!(true)));
    }
}

#[tokio::test]
async fn nothing_is_shown_or_changed_without_the_token() {
    for weak in ["", "short", "sixteen characters", &" ".repeat(20)] {
        Admin::with_token(weak).unwrap_err();
    }
    let site = admin(Admin::with_token(TOKEN).unwrap(), &Backend::memory()).await;
    for credentials in ["", "Bearer ", "Bearer 0123456789abcdeF", "Bearer 0123456789abcdef0", TOKEN]
    {
        let headers = [("authorization", credentials), ALLOWED[1]];
        assert_eq!(site.send("GET", "/admin/api/overview", &headers).await.status, 401);
        assert_eq!(site.post("invalidate-tag", &headers, json!({ "tag": "a" })).await, 401);
    }
    assert_eq!(site.send("GET", "/admin/api/invalidate-tag?tag=a", ALLOWED).await.status, 405);
    let page = site.get("/admin").await;
    assert!(
        page.header("cache-control") == "no-store"
            && page.header("content-security-policy").contains("frame-ancestors 'none'")
    );
}

#[tokio::test]
async fn another_site_cannot_use_an_operators_cookie() {
    let by_cookie = Admin::with_authorizer(|request| request.headers.contains_key("cookie"));
    let site = admin(by_cookie, &Backend::memory()).await;
    for (header, content_type, status) in [
        (("sec-fetch-site", "same-origin"), "application/json", 200),
        (("origin", "http://shop.test"), "application/json", 200),
        (("sec-fetch-site", "same-site"), "application/json", 403),
        (("sec-fetch-site", "cross-site"), "application/json", 403),
        (("origin", "http://other.test"), "application/json", 403),
        (("origin", "null"), "application/json", 403),
        (("accept", "*/*"), "text/plain", 415),
    ] {
        let headers = [("cookie", "a=1"), ("content-type", content_type), header];
        assert_eq!(
            site.post("invalidate-tag", &headers, json!({ "tag": "a" })).await,
            status,
            "{header:?}"
        );
    }
}
