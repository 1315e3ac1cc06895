//! Finding entries, and dropping them.

use super::*;

on_both! {
    async fn an_operator_sees_and_invalidates_keys_tags_and_caches(fleet) {
        let (node, key) = (fleet.node().await, ("a b".to_owned(), 7));
        let site = operator(&node).await;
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
}

on_redis! {
    async fn an_entry_whose_tags_this_node_does_not_know_is_shown_with_doubt(fleet) {
        let node = fleet.node().await;
        let [here, there] = [&node, &fleet.node().await].map(|node| node.cache::<u8, u8>("rows", Policy::ttl(MINUTE)).tags(|_| ["tag"]));
        here.put(&1, 1).await.unwrap();
        there.put(&2, 1).await.unwrap();
        let found = &operator(&node).await.ask("inspect?cache=rows&key=2").await["node"];
        assert_eq!((&found["tier"], &found["unverified"]), (&json!("shared"), &json!(true)));
    }
}

impl Site {
    /// Each entry that a search finds, as `cache#key`.
    async fn find(&self, text: &str) -> Vec<String> {
        let query: String = text.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let found = self.ask(&format!("search?q={query}")).await["fleet"].take();
        assert_eq!((&found["unanswered"], &found["error"]), (&json!(0), &Value::Null));
        let entries = items(&found["matches"]).iter().flat_map(|found| items(&found["entries"]));
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let names =
            entries.map(|entry| format!("{}#{}", text(&entry["cache"]), text(&entry["key"])));
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

const PRODUCT: &str = "products#18";
const PAGE: &str = "pages#('shop.test','/products/18')";

/// A site whose cached page shows a cached product, and says in which run it was made.
async fn shop(node: &Backend) -> Site {
    let products = node.cache::<u64, String>("products", Policy::ttl(MINUTE));
    let products = products.tags(|id| [format!("product:{id}")]);
    let handler = Runs::default().handler(move |run, _| {
        let products = products.clone();
        async move {
            products.get_or_load(&18, async || Ok::<_, ()>("the value".into())).await.unwrap();
            run.to_string()
        }
    });
    let layer = public().name("pages").backend(node.clone());
    Site::serve(Router::new().route("/products/{id}", handler.layer(layer))).await
}

on_both! {
    async fn a_url_a_tag_or_a_key_leads_to_its_entries_and_their_pages(fleet) {
        let (here, there) = (fleet.node().await, fleet.node().await);
        let (site, shop) = (operator(&here).await, shop(&there).await);
        shop.get("/products/18").await;
        site.fleet_when(|fleet| items(&fleet["caches"]).len() == 2).await;

        for url in ["https://shop.test/products/18?utm=1", " /products/018", "path:/products/18"] {
            assert_eq!(site.find(url).await, [PAGE], "{url}");
        }
        for text in ["product:18 ", "tag 'product:18'", "18", "'18'", PRODUCT] {
            assert_eq!(site.find(text).await, [PAGE, PRODUCT], "{text}");
        }
        for text in ["/products/19", "product:1", "pages#18", "", "('", "#", "\0", &"(".repeat(2000)] {
            assert_eq!(site.find(text).await, [""; 0], "{text}");
        }
        let page = &site.ask("search?q=/products/18").await["fleet"]["matches"][0]["entries"][0];
        assert_eq!(page["depends_on"], json!([PRODUCT, "tag 'path:/products/18'", "tag 'product:18'"]));
        assert!(page["age_seconds"].as_f64() < Some(40.0) && page["fresh_seconds"].as_f64() > Some(0.0));
        assert_eq!(site.send("GET", &format!("/admin/api/search?q={}", "a".repeat(9000)), ALLOWED).await.status, 400);
    }

    async fn an_invalidation_says_what_it_dropped_or_that_nothing_matched(fleet) {
        let node = fleet.node().await;
        let (site, shop) = (operator(&node).await, shop(&node).await);
        let mut page = shop.get("/products/18").await.text();
        for (action, body, dropped) in [
            ("invalidate-tag", json!({ "tag": "path:/products/7" }), ""),
            ("invalidate", json!({ "cache": "products", "key": "'18'" }), ""),
            ("invalidate-tag", json!({ "tag": "/products/18" }), "Dropped 1 entry"),
            ("invalidate-tag", json!({ "tag": "product:18 " }), "Dropped 2 entries"),
            ("invalidate", json!({ "cache": "products", "key": "18" }), "Dropped 2 entries"),
        ] {
            let (outcome, message) = site.act(action, body).await;
            let before = std::mem::replace(&mut page, shop.get("/products/18").await.text());
            assert_eq!(outcome, if dropped.is_empty() { "nothing_matched" } else { "done" }, "{message}");
            assert!(message.starts_with(dropped) && (page == before) == dropped.is_empty(), "{message}");
        }
    }

    async fn a_tag_with_many_entries_is_counted_and_listed_in_part(fleet) {
        let node = fleet.node().await;
        let cache = rows(&node).tags(|_| ["all"]);
        futures::future::try_join_all((0..300).map(async |key| cache.put(&key, 1).await)).await.unwrap();
        let found = &operator(&node).await.ask("search?q=all").await["fleet"]["matches"][0];
        assert_eq!((&found["count"], items(&found["entries"]).len()), (&json!(300), 200));
    }
}

on_redis! {
    async fn what_only_redis_has_is_not_called_nothing(fleet) {
        let (here, gone) = (fleet.node().await, fleet.node().await);
        let _own = rows(&here);
        rows(&gone).put(&1, 1).await.unwrap();
        gone.cache::<u64, u64>("tagged", Policy::ttl(MINUTE)).tags(|_| ["sale"]).put(&2, 1).await.unwrap();
        gone.shutdown().await;
        let site = operator(&here).await;

        let found = site.answer_when("search?q=1", |found| found["unanswered"] == 0).await;
        let entry = &found["matches"][0]["entries"][0];
        assert!(entry["cache"] == "rows" && entry["nodes"] == json!([]) && entry["age_seconds"].is_f64());
        assert_eq!(site.ask("search?q=sale").await["fleet"]["matches"][0]["may_have_more"], true);
        for outcome in ["done", "nothing_matched"] {
            assert_eq!(site.outcome("invalidate-tag", json!({ "tag": "sale" })).await, outcome);
            assert_eq!(site.outcome("invalidate", json!({ "cache": "rows", "key": "1" })).await, outcome);
        }
    }

    async fn a_node_that_does_not_answer_is_not_taken_to_have_nothing(fleet) {
        let (here, (_hung, proxy)) = (fleet.node().await, fleet.proxied().await);
        let site = operator(&here).await;
        site.fleet_when(|fleet| items(&fleet["nodes"]).len() == 2).await;
        proxy.isolate();
        let (found, (outcome, message)) = tokio::join!(site.ask("search?q=a"), site.act("invalidate-tag", json!({ "tag": "a" })));
        assert_eq!(found["fleet"]["unanswered"], 1);
        assert!(outcome == "done" && message.contains("Not every node"), "{message}");
    }
}

on_redis! {
    async fn a_long_key_is_found_and_dropped_by_the_digest_that_redis_has(fleet) {
        let (site, node) = (operator(&fleet.node().await).await, fleet.node().await);
        let (cache, key) = (node.cache::<String, u64>("long", Policy::ttl(MINUTE)), "a".repeat(200));
        cache.get_or_load(&key, async || Ok::<_, ()>(1)).await.unwrap();
        site.fleet_when(|fleet| items(&fleet["caches"]).len() == 1).await;

        let name = fleet.redis().keys("test:cache/long#*").remove(0);
        let digest = name.split_once('#').unwrap().1;
        assert!(digest.starts_with('~'));
        assert_eq!(site.find(digest).await, [format!("long#'{key}'")]);
        assert_eq!(site.outcome("invalidate", json!({ "cache": "long", "key": digest })).await, "done");
        eventually(async || cache.inspect(&key).await.unwrap().tier.is_none()).await;
    }
}
