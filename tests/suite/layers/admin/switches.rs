//! Turning a cache off and on for the whole fleet.

use super::*;

/// Whether a call goes past the cache.
pub(super) async fn is_off(cache: &Cache<u64, u64>) -> bool {
    let passes = cache.stats().passes;
    cache.get_or_load(&99, || Origin::new(1).load()).await.unwrap();
    cache.stats().passes > passes
}

async fn turn(site: &Site, action: &str) -> String {
    site.outcome(action, json!({ "cache": "rows" })).await
}

on_both! {
    async fn a_cache_that_is_off_keeps_nothing_and_comes_back_empty(fleet) {
        let (here, there, origin) = (fleet.node().await, fleet.node().await, Origin::new(1));
        let (site, caches) = (operator(&here).await, [rows(&here), rows(&there)]);
        let pages = there.cache::<u64, u64>("pages", Policy::ttl(MINUTE));
        let page = async || pages.get_or_load(&1, || origin.read(&caches[1])).await.unwrap();
        assert_eq!((origin.read(&caches[0]).await, page().await), (Ok(1), 1));

        assert_eq!([turn(&site, "turn-off").await, turn(&site, "turn-off").await], ["done", "nothing_matched"]);
        eventually(async || is_off(&caches[1]).await).await;
        assert_eq!(site.ask("overview").await["fleet"]["caches"].as_array().unwrap().last().unwrap()["turned_off"], true);
        for value in [2, 3] {
            origin.set(value);
            assert_eq!((origin.read(&caches[0]).await, page().await), (Ok(value), value));
        }

        origin.set(4);
        assert_eq!([turn(&site, "turn-on").await, turn(&site, "turn-on").await], ["done", "nothing_matched"]);
        eventually(async || !is_off(&caches[1]).await).await;
        assert_eq!((origin.read(&caches[0]).await, page().await), (Ok(4), 4));
        origin.set(5);
        assert_eq!(origin.read(&caches[0]).await, Ok(4));
    }

    async fn a_call_that_was_waiting_when_it_went_off_leaves_no_copy(fleet) {
        let (node, origin) = (fleet.node().await, Origin::new(1));
        let (site, cache) = (operator(&node).await, rows(&node));
        let mut reads = vec![origin.held_read(&cache).await];
        reads.extend(origin.waiters(std::slice::from_ref(&cache), 3).await);
        turn(&site, "turn-off").await;
        origin.release();
        all(reads).await;
        origin.set(2);
        assert_eq!(origin.read(&cache).await, Ok(2));
    }

    async fn preloaded_data_and_unknown_names_have_no_switch(fleet) {
        let node = fleet.node().await;
        node.preloaded_set("testers").replace([1_u64]).await.unwrap();
        let site = operator(&node).await;
        assert_eq!(site.post("turn-off", ALLOWED, json!({ "cache": "testers" })).await, 400);
        assert_eq!(site.post("turn-off", ALLOWED, json!({ "cache": "rows" })).await, 404);
    }
}

on_redis! {
    async fn the_switch_reaches_late_and_deaf_nodes_and_outlives_a_flush(fleet) {
        let (here, (deaf, proxy)) = (fleet.node().await, fleet.proxied().await);
        let (site, _own, unheard) = (operator(&here).await, rows(&here), rows(&deaf));
        proxy.isolate();
        turn(&site, "turn-off").await;
        assert!(is_off(&rows(&fleet.node().await)).await && !is_off(&unheard).await);
        proxy.heal();
        eventually(async || is_off(&unheard).await).await;

        fleet.redis().run::<()>(&["FLUSHALL"]);
        eventually(async || !fleet.redis().keys("*/switches").is_empty()).await;
        assert_eq!(fleet.redis().run::<i64>(&["PTTL", "test:fleet/switches"]), -1);

        // The whole fleet restarts, and no node has used the cache since.
        here.shutdown().await;
        proxy.isolate();
        let restarted = fleet.node().await;
        let site = operator(&restarted).await;
        let caches = site.ask("overview").await["fleet"]["caches"].take();
        assert_eq!((&caches[0]["name"], &caches[0]["turned_off"]), (&json!("rows"), &json!(true)));
        assert_eq!(turn(&site, "turn-on").await, "done");

        // A node that still has it off does not bring that back.
        proxy.heal();
        eventually(async || !is_off(&unheard).await).await;
        assert!(!is_off(&rows(&restarted)).await);
        assert!(fleet.redis().run::<i64>(&["PTTL", "test:fleet/switches"]) > 0);
    }

    async fn what_a_node_stored_without_knowing_of_the_switch_is_not_served(fleet) {
        let (here, origin) = (fleet.node().await, Origin::new(1));
        let (site, cache) = (operator(&here).await, rows(&here));
        turn(&site, "turn-off").await;
        // Like a node of release 0.1, this one finds no switch.
        fleet.redis().run::<()>(&["DEL", "test:fleet/switches"]);
        origin.read(&rows(&fleet.node().await)).await.unwrap();
        assert_eq!(fleet.redis().keys("*rows#1").len(), 1);
        origin.set(2);
        assert_eq!(turn(&site, "turn-on").await, "done");
        assert_eq!(origin.read(&cache).await, Ok(2));
    }

    async fn a_cache_that_has_outlived_its_backends_handle_is_seen_and_switched(fleet) {
        let cache = rows(&fleet.node().await);
        let site = operator(&fleet.node().await).await;
        site.fleet_when(|fleet| fleet["caches"][0]["name"] == "rows").await;
        assert_eq!(turn(&site, "turn-off").await, "done");
        eventually(async || is_off(&cache).await).await;
    }

    async fn without_redis_the_switch_stays_as_it_is(fleet) {
        let node = fleet.node().await;
        let (site, cache) = (operator(&node).await, rows(&node));
        fleet.redis_mut().stop();
        assert_eq!(turn(&site, "turn-off").await, "failed");
        assert!(!is_off(&cache).await);
    }
}

#[tokio::test]
async fn a_reload_of_the_config_file_leaves_the_switch_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[caches.rows]\nttl = \"5s\"").unwrap();
    let backend = Backend::builder().override_url("").from_file(&file).await.unwrap();
    let (site, cache) = (operator(&backend).await, rows(&backend));
    turn(&site, "turn-off").await;
    backend.reload().unwrap();
    assert!(is_off(&cache).await);
    turn(&site, "turn-on").await;
    assert!(!is_off(&cache).await);
    assert_eq!(site.ask("overview").await["node"]["caches"][0]["policy"]["ttl"], "5s");
}
