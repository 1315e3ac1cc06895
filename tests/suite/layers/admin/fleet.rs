//! The fleet's nodes, totals and history, as any one node shows them.

use cache_tests::Cluster;

use super::*;

fn has_nodes(count: usize) -> impl Fn(&Value) -> bool {
    move |fleet| items(&fleet["nodes"]).len() == count
}

/// How many calls of `rows` the history has.
fn calls_in(history: &Value) -> f64 {
    let rates = history["caches"]["rows"]["calls"].as_array().into_iter().flatten();
    (10.0 * rates.map(|rate| rate.as_f64().unwrap()).sum::<f64>()).round()
}

async fn read_times(backend: &Backend, times: usize) {
    let (cache, origin) = (rows(backend), Origin::new(1));
    for _ in 0..times {
        origin.read(&cache).await.unwrap();
    }
}

/// A node without an admin router of its own is seen, searched and steered through one that has.
async fn is_operated_through_another_node(fleet: &Fleet) {
    let (here, worker) = (fleet.node().await, fleet.node().await);
    read_times(&here, 3).await;
    read_times(&worker, 4).await;
    let jobs = worker.cache::<u64, u64>("jobs", Policy::ttl(MINUTE)).tags(|_| ["nightly"]);
    jobs.put(&5, 1).await.unwrap();
    let permit = worker.limiter("partner", 3).label("export").try_acquire().await.unwrap();
    let site = operator(&here).await;

    let all = site.fleet_when(has_nodes(2)).await;
    for node in items(&all["nodes"]) {
        assert!(node["host"] != "" && node["version"] == env!("CARGO_PKG_VERSION"), "{node}");
        assert!(node["memory"].as_u64() > Some(0) && node["max_memory"] == 256 << 20);
    }
    let [jobs_total, rows_total] = items(&all["caches"]) else { panic!("{all}") };
    assert_eq!((&jobs_total["nodes"], &jobs_total["policy"]["ttl"]), (&json!(1), &json!("60s")));
    assert_eq!(
        (&rows_total["stats"]["hits"], &rows_total["stats"]["loads"]),
        (&json!(6), &json!(1))
    );
    let split = site.ask("cache?cache=rows").await;
    let hits: Vec<_> =
        items(&split["fleet"]["nodes"]).iter().map(|it| &it["stats"]["hits"]).collect();
    assert_eq!(hits, [2, 4]);

    let partner = &all["limits"][0];
    assert_eq!(
        [&partner["usage"]["in_use"], &partner["usage"]["limit"], &partner["held"]],
        [1, 3, 1]
    );
    let holder = &site.ask("limit?limit=partner").await["fleet"]["holders"][0];
    assert_eq!((&holder["label"], &holder["node"]), (&json!("export"), &partner["nodes"][0]["id"]));
    assert_eq!(
        site.outcome("revoke", json!({ "limit": "partner", "id": holder["id"] })).await,
        "done"
    );
    promptly(permit.lost()).await;

    let found = &site.ask("search?q=nightly").await["fleet"]["matches"][0]["entries"][0];
    assert_eq!((&found["key"], &found["nodes"]), (&json!("5"), &json!([holder["node"]])));
    assert_eq!(site.outcome("invalidate", json!({ "cache": "jobs", "key": "5" })).await, "done");
    eventually(async || jobs.stats().entries == 0).await;
    assert_eq!(site.outcome("turn-off", json!({ "cache": "jobs" })).await, "done");
    eventually(async || switches::is_off(&jobs).await).await;

    // It leaves the list at once, and not as a dead node does.
    worker.shutdown().await;
    promptly(site.fleet_when(has_nodes(1))).await;
}

on_both! {
    async fn a_write_with_no_invalidation_shows_as_measured_staleness(fleet) {
        let (here, there, origin) = (fleet.node().await, fleet.node().await, Origin::new(1));
        let cache = there.cache::<u64, u64>("rows", Policy::ttl(MINUTE).verify(1.0));
        let site = operator(&here).await;
        site.fleet_when(|fleet| fleet["caches"][0]["name"] == "rows").await;
        origin.read(&cache).await.unwrap();
        origin.set(2);
        eventually(async || origin.read(&cache).await == Ok(2)).await;

        let all = site.fleet_when(|fleet| fleet["caches"][0]["recent"]["diverged"].as_f64() > Some(0.0)).await;
        let stats = &all["caches"][0]["stats"];
        assert!(stats["diverged"] == 1 && stats["verified"].as_u64() >= Some(1), "{stats}");
    }
}

on_redis! {
    async fn any_node_shows_and_steers_the_fleet(fleet) {
        is_operated_through_another_node(fleet).await;
    }

    async fn the_same_holds_on_a_cluster(fleet) {
        *fleet = Fleet::OnCluster(Cluster::start(3, false, &[]));
        is_operated_through_another_node(fleet).await;
    }

    async fn the_feed_of_another_node_is_shown(fleet) {
        let (here, there) = (fleet.node().await, fleet.node().await);
        let _feed = crate::observing::working_feed(&there).await;
        let all = operator(&here).await.fleet_when(has_nodes(2)).await;
        let feeds: Vec<_> = items(&all["nodes"]).iter().flat_map(|node| items(&node["feeds"])).collect();
        assert!(matches!(feeds[..], [feed] if feed["working"] == true && feed["backlog"] == 0), "{feeds:?}");
    }

    async fn nothing_is_written_until_a_node_has_an_admin_router(fleet) {
        let node = fleet.node().await;
        read_times(&node, 1).await;
        tokio::time::sleep(ms(2500)).await;
        assert_eq!(fleet.redis().keys("*:fleet/*"), [""; 0]);

        let _site = operator(&node).await;
        eventually(async || fleet.redis().keys("*:fleet/*").len() >= 2).await;
        for key in fleet.redis().keys("*:fleet/*") {
            assert!(fleet.redis().run::<i64>(&["PTTL", &key]) > 0, "{key}");
        }
    }

    async fn a_dead_node_drops_out_and_the_history_outlives_a_flush(fleet) {
        let (here, there, (doomed, proxy)) = (fleet.node().await, fleet.node().await, fleet.proxied().await);
        let (site, _other_site) = (operator(&here).await, operator(&there).await);
        site.fleet_when(has_nodes(3)).await;
        proxy.isolate();
        read_times(&here, 30).await;
        read_times(&there, 70).await;

        site.fleet_when(|fleet| items(&fleet["nodes"]).iter().any(|node| node["silent"] == true)).await;
        // Nobody has asked for the history before.
        let history = site.answer_when("history", |history| calls_in(history) >= 100.0).await;
        assert_eq!((calls_in(&history), items(&history["known"]).len()), (100.0, 90));
        assert_eq!(history["known"][0], false);

        site.fleet_when(has_nodes(2)).await;
        fleet.redis().run::<()>(&["FLUSHALL"]);
        tokio::time::sleep(ms(1100)).await;
        assert_eq!(calls_in(&site.answer_when("history", |history| calls_in(history) >= 100.0).await), 100.0);
        drop(doomed);
    }

    async fn without_redis_the_overview_says_that_it_knows_one_node(fleet) {
        let (here, there) = (fleet.node().await, fleet.node().await);
        let _permit = here.limiter("partner", 3).try_acquire().await.unwrap();
        let site = operator(&here).await;
        site.fleet_when(has_nodes(2)).await;
        fleet.redis_mut().stop();

        let all = site.fleet_when(|fleet| fleet["error"].is_string()).await;
        assert!(has_nodes(1)(&all) && all["limits"][0]["usage"].is_null() && all["limits"][0]["error"].is_string());
        assert!(site.ask("search?q=1").await["fleet"]["error"].is_string());
        assert!(site.ask("history").await["fleet"]["error"].is_string());
        drop(there);
    }

    async fn five_hundred_caches_and_a_thousand_holders_are_shown(fleet) {
        let (here, (there, proxy)) = (fleet.node().await, fleet.proxied().await);
        let caches: Vec<_> = (0..500).map(|n| there.cache::<u64, u64>(&format!("cache {n}"), Policy::ttl(MINUTE))).collect();
        futures::future::try_join_all(caches.iter().map(|cache| cache.put(&7, 1))).await.unwrap();
        let partner = there.limiter("partner", 1000).lease(MINUTE);
        let acquire = async |n| partner.label(format!("job {n}")).try_acquire().await;
        let _permits = futures::future::try_join_all((0..1000).map(acquire)).await.unwrap();
        proxy.take_log();
        let (site, began) = (operator(&here).await, tokio::time::Instant::now());

        let all = site.fleet_when(|fleet| items(&fleet["caches"]).len() == 500).await;
        assert_eq!([&all["limits"][0]["usage"]["in_use"], &all["limits"][0]["held"]], [1000, 1000]);
        assert_eq!(items(&site.ask("limit?limit=partner").await["fleet"]["holders"]).len(), 1000);
        let found = site.answer_when("search?q=7", |found| found["unanswered"] == 0).await;
        assert_eq!(items(&found["matches"]).len(), 500);

        // After its first report, a node sends at most 64 KiB of them a second.
        tokio::time::sleep_until(began + secs(5)).await;
        let is_report = |command: &cache_tests::Command| command.0.iter().any(|word| word.starts_with(b"test:fleet/report/"));
        let reports = proxy.take_log().into_iter().filter(|command| command.has("EVALSHA") && is_report(command));
        let sizes: Vec<_> = reports.map(|command| command.0.concat().len()).collect();
        assert!(sizes[0] < 300_000, "{sizes:?}");
        assert!(sizes[1..].iter().sum::<usize>() as f64 <= 65_536.0 * began.elapsed().as_secs_f64(), "{sizes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_process_is_a_fleet_of_one_with_a_quarter_of_an_hour_of_history() {
    use tower::ServiceExt;

    let backend = Backend::for_tests();
    let cache = backend.cache::<u64, u64>("rows", Policy::ttl(60 * MINUTE));
    let router: Router = Admin::with_authorizer(|_| true).backend(backend).router();
    let ask = async |path| {
        let response = router.clone().oneshot(Request::get(path).body(Body::empty()).unwrap());
        let body = Reply::read(response.await.unwrap()).await.body;
        serde_json::from_slice::<Value>(&body).unwrap()["fleet"].take()
    };
    for _ in 0..50 {
        Origin::new(1).read(&cache).await.unwrap();
    }
    tokio::time::sleep(secs(30)).await;
    let fleet = ask("/api/overview").await;
    assert!(has_nodes(1)(&fleet) && fleet["caches"][0]["recent"]["calls"].as_f64() > Some(1.0));

    tokio::time::sleep(14 * MINUTE).await;
    assert_eq!(ask("/api/overview").await["caches"][0]["recent"]["calls"], 0.0);
    assert_eq!(calls_in(&ask("/api/history").await), 50.0);
    tokio::time::sleep(MINUTE).await;
    assert_eq!(calls_in(&ask("/api/history").await), 0.0);
}
