//! Metrics and tracing.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use cache_core::{Backend, Balances, Policy, RunningFeed, Taken};
use cache_tests::{PostgresDatabase, PostgresServer};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing::{Instrument, Level};

use crate::harness::*;

static METRICS: LazyLock<PrometheusHandle> =
    LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());

/// Balances that never run out.
pub struct Plenty;

impl Balances<u64> for Plenty {
    type Error = std::io::Error;

    async fn take(&self, _: &u64, want: u64) -> std::io::Result<Taken> {
        Ok(Taken { amount: want, left: 1_000_000 })
    }

    async fn give_back(&self, _: &u64, _: u64) -> std::io::Result<()> {
        Ok(())
    }
}

/// A feed that has nothing to do, and its database.
pub async fn working_feed(node: &Backend) -> (RunningFeed, PostgresDatabase) {
    let database = PostgresServer::shared().database().await;
    database.connect().await.batch_execute("create table items (id int)").await.unwrap();
    let feed = node.postgres_feed(&database.url()).table("items", ["item:{id}"]);
    feed.install().await.unwrap();
    let running = feed.start().await.unwrap();
    eventually(async || {
        node.health().feeds[0].working && node.health().feeds[0].backlog == Some(0)
    })
    .await;
    (running, database)
}

/// What the first group of `pattern` matches.
fn matches(pattern: &str, text: &str) -> BTreeSet<String> {
    let pattern = regex_lite::Regex::new(pattern).unwrap();
    pattern.captures_iter(text).map(|found| found[1].to_owned()).collect()
}

on_redis! {
    async fn the_alerts_the_dashboard_and_the_docs_name_the_metrics_that_exist(fleet) {
        let (metrics, node) = (&*METRICS, fleet.node().await);
        let (cache, origin) = (node.cache::<u64, u64>("exported", Policy::ttl(MINUTE).verify(1.0)), Origin::new(1));
        origin.read(&cache).await.unwrap();
        origin.set(2);
        eventually(async || origin.read(&cache).await == Ok(2) && cache.stats().diverged == 1).await;
        cache_core::adapter::Console(node.clone()).turn("exported", false).await.unwrap().unwrap();
        let _permit = node.limiter("exported", 1).try_acquire().await.unwrap();
        node.rate_limiter("exported", 0, MINUTE).try_acquire().await.unwrap_err();
        let budget = node.budget("exported", Plenty);
        budget.spend(&1, 1).await.unwrap();
        let _feed = working_feed(&node).await;
        cache_core::flush_metrics();

        let text = metrics.render();
        for expected in [
            "cache_diverged_total{cache=\"exported\"} 1",
            "cache_turned_off{cache=\"exported\"} 1",
            "cache_rate_refused_total{rate=\"exported\"} 1",
            "cache_budget_refused_total{budget=\"exported\"} 0",
        ] {
            assert!(text.lines().any(|line| line == expected), "{expected}");
        }
        let docs = include_str!("../../docs/operations.md").split_once("## Metrics").unwrap().1;
        assert_eq!(matches(r"`(cache_\w+)`", docs), matches(r"# TYPE (cache_\w+)", &text));
        let (series, labels) = (matches(r"(?m)^(cache_\w+)", &text), matches(r#"(\w+)=""#, &text));
        let dashboard = include_str!("../../docs/dashboard.json");
        serde_json::from_str::<serde_json::Value>(dashboard).unwrap();
        for file in [include_str!("../../docs/alerts.yml"), dashboard] {
            let named = matches(r"\b(cache_\w+)", file);
            assert!(named.len() > 10 && named.is_subset(&series), "{:?}", named.difference(&series));
            for label in matches(r"by \(([^)]*)\)", file).iter().flat_map(|list| list.split(", ")) {
                assert!(labels.contains(label) || ["job", "instance"].contains(&label), "{label}");
            }
        }
        let version = matches(r#"(?m)^metrics = "(.*)""#, include_str!("../../Cargo.toml")).pop_first().unwrap();
        assert!(docs.contains(&format!("version {version} of the `metrics` crate")));
    }

    async fn metrics_arrive_by_themselves_and_name_no_key(fleet) {
        let metrics = &*METRICS;
        let nodes = [fleet.node().await, fleet.node().await];
        let [a, b] = nodes.each_ref().map(|node| node.cache::<String, u64>("measured", Policy::negative(|n| *n == 0).capacity(1)));
        for (cache, key, value) in [(&a, "secret", Ok(0)), (&a, "secret", Ok(0)), (&b, "secret", Ok(0)), (&a, "b", Ok(0)), (&a, "c", Ok(1)), (&a, "c", Err(()))] {
            let _ = cache.get_or_load(key, async || value).await;
        }
        let limiter = nodes[0].limiter("measured", 1).for_key("secret");
        let _permit = limiter.try_acquire().await.unwrap();
        limiter.try_acquire().await.unwrap_err();
        let _queued = tokio::spawn(async move { limiter.acquire(MINUTE).await });

        let expected = [
            "cache_calls_total{cache=\"measured\",outcome=\"local_hit\"} 1",
            "cache_calls_total{cache=\"measured\",outcome=\"shared_hit\"} 1",
            "cache_calls_total{cache=\"measured\",outcome=\"miss\"} 3",
            "cache_calls_total{cache=\"measured\",outcome=\"pass\"} 1",
            "cache_loads_total{cache=\"measured\"} 4",
            "cache_load_duration_seconds_count{cache=\"measured\"} 4",
            "cache_errors_total{cache=\"measured\",kind=\"load\"} 1",
            "cache_evictions_total{cache=\"measured\"} 1",
            "cache_entries{cache=\"measured\"} 2",
            "cache_permits_held{limit=\"measured\"} 1",
            "cache_permits_queued{limit=\"measured\"} 1",
            "cache_permits_refused_total{limit=\"measured\"} 1",
        ];
        eventually(async || {
            tokio::time::sleep(ms(200)).await;
            let text = metrics.render();
            expected.iter().all(|expected| text.lines().any(|line| line == *expected))
        })
        .await;

        fleet.redis_mut().stop();
        a.invalidate("secret").await.unwrap_err();
        cache_core::flush_metrics();
        let text = metrics.render();
        // Other tests' backends count towards these too.
        for name in ["cache_redis_breaker_open ", "cache_invalidations_pending ", "cache_invalidations_retrying ", "cache_redis_duration_seconds_count "] {
            assert_ne!(text.lines().find_map(|line| line.strip_prefix(name)).unwrap(), "0", "{name}");
        }
        assert!(!text.contains("secret"));
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_has_one_event_with_its_reason_and_each_load_a_span_in_its_callers() {
    let log = Log::start(Level::TRACE);
    let policy = Policy::refresh(secs(10), secs(20)).lifetime(|n| (*n > 0).then_some(MINUTE));
    let cache = Backend::for_tests().cache::<u8, u8>("rows", policy);
    let read = async |value| {
        let load = async move || {
            tokio::task::yield_now().await;
            tracing::info!("querying");
            Ok::<_, ()>(value)
        };
        cache.get_or_refresh(&1, load).instrument(tracing::info_span!("request")).await.unwrap()
    };
    tokio::join!(read(1), read(1));
    read(1).await;
    tokio::time::sleep(secs(11)).await;
    read(1).await;
    tokio::time::sleep(secs(21)).await;
    read(0).await;
    read(0).await;

    let text = log.text().replace('"', "");
    let outcomes: Vec<_> =
        text.lines().filter_map(|line| Some(line.split_once("outcome=")?.1)).collect();
    let expected = [
        "miss reason=absent",
        "wait reason=another_load",
        "local_hit reason=fresh",
        "stale_hit reason=refreshing",
        "miss reason=expired",
        "pass reason=declined",
    ];
    assert_eq!(outcomes, expected);
    let queries: Vec<_> = text.lines().filter(|line| line.contains("querying")).collect();
    assert!(
        queries.len() == 4
            && queries.iter().all(|line| line.contains("request:cache_load{cache=rows"))
    );
    assert!(queries[1].contains("refresh=true"));
}

#[tokio::test]
async fn an_outage_logs_its_start_and_its_end_and_no_call() {
    let (mut fleet, log) = (Fleet::on_redis(), Log::start(Level::INFO));
    let node = fleet.node().await;
    let cache = node.cache::<u64, u64>("rows", Policy::ttl(MINUTE));
    fleet.redis_mut().stop();
    for key in 0..100 {
        cache.get_or_load(&key, || Origin::new(1).load()).await.unwrap();
        cache.invalidate(&key).await.unwrap_err();
    }
    fleet.redis_mut().restart();
    eventually(async || node.health().is_healthy()).await;
    let text = log.text();
    assert_eq!(
        ["Redis is down", "Redis is back", "may have been missed", "\n"]
            .map(|part| text.matches(part).count()),
        [1, 1, 1, 4],
        "{text}"
    );
}

#[tokio::test]
async fn no_hit_is_lost_among_many_threads() {
    const THREADS: usize = 80;
    let cache = Backend::memory().cache::<u64, u64>("counted", Policy::ttl(MINUTE));
    let get = || cache.get_or_load(&1, async || Ok::<_, ()>(7));
    get().await.unwrap();
    let all_running = std::sync::Barrier::new(THREADS);
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                let hits =
                    (0..1000).filter_map(|_| futures::FutureExt::now_or_never(get())).count();
                all_running.wait();
                assert_eq!(hits, 1000);
            });
        }
    });
    assert_eq!(cache.stats().local_hits, 1000 * THREADS as u64);
}
