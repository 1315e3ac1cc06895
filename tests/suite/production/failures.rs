//! Real failures of real servers, under load.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use cache_core::Cache;
use cache_tests::Cluster;
use tokio::time::{Instant, sleep};

use super::*;

const KEYS: u64 = 100;
/// `redis_timeout` is 250 ms. The rest is for a lease that a failure orphans, and a busy machine.
const LONGEST_READ: Duration = ms(1500);

/// Returns once both nodes have been healthy for longer than a heartbeat takes to fail.
pub async fn recovery(nodes: &[Backend; 2]) {
    let (started, mut troubled) = (Instant::now(), Instant::now());
    while troubled.elapsed() < ms(3500) {
        let healths = nodes.each_ref().map(Backend::health);
        if !healths.iter().all(|health| health.is_healthy() && health.pending_invalidations == 0) {
            troubled = Instant::now();
        }
        assert!(started.elapsed() < MINUTE, "{healths:?}");
        sleep(ms(10)).await;
    }
}

type Rows = Cache<u64, (u64, u64, String)>;

struct Load {
    versions: Vec<AtomicU64>,
    done: AtomicBool,
}

impl Load {
    async fn read(&self, cache: &Rows, key: u64) -> u64 {
        let load =
            async || Ok::<_, ()>((key, self.versions[key as usize].load(SeqCst), "x".repeat(8000)));
        let (its_key, version, _) = cache.get_or_load(&key, load).await.unwrap();
        assert_eq!(its_key, key);
        version
    }

    /// Gives the time of its slowest read.
    async fn run(self: Arc<Self>, node: Backend, cache: Rows, seed: u64) -> Duration {
        let (mut rng, mut slowest) = (fastrand::Rng::with_seed(seed), Duration::ZERO);
        while !self.done.load(SeqCst) {
            let (key, started) = (rng.u64(..KEYS), Instant::now());
            self.read(&cache, key).await;
            slowest = slowest.max(started.elapsed());
            if rng.u8(..10) == 0 {
                let written = self.versions[key as usize].fetch_add(1, SeqCst) + 1;
                // One that fails is retried.
                let _ = if rng.bool() {
                    cache.invalidate(&key).await
                } else {
                    node.invalidate_tag(&key.to_string()).await
                };
                assert!(self.read(&cache, key).await >= written);
            }
            sleep(ms(2)).await;
        }
        slowest
    }
}

/// No read fails or stalls, no write is lost for good, and everything works again by itself.
async fn survives<T: Send + 'static>(
    nodes: [Backend; 2],
    failure: impl FnOnce() -> T + Send + 'static,
) -> T {
    let load =
        Arc::new(Load { versions: (0..KEYS).map(|_| 0.into()).collect(), done: false.into() });
    // The local tier is small, so that most reads go to Redis.
    let policy = Policy::ttl(10 * MINUTE).capacity(10).lease(ms(500));
    let caches: [Rows; 2] = nodes
        .each_ref()
        .map(|node| node.cache("rows", policy.clone()).tags(|key: &u64| [key.to_string()]));
    let tasks: Vec<_> = (0..6)
        .map(|n| {
            tokio::spawn(load.clone().run(nodes[n % 2].clone(), caches[n % 2].clone(), n as u64))
        })
        .collect();
    sleep(ms(300)).await;
    let servers = tokio::task::spawn_blocking(failure).await.unwrap();
    sleep(ms(300)).await;
    load.done.store(true, SeqCst);
    let slowest = all(tasks).await.into_iter().max().unwrap();
    println!("the slowest read took {slowest:.0?}");
    assert!(slowest < LONGEST_READ);

    recovery(&nodes).await;
    for (key, cache) in (0..KEYS).flat_map(|key| caches.iter().map(move |cache| (key, cache))) {
        assert_eq!(load.read(cache, key).await, load.versions[key as usize].load(SeqCst));
    }
    assert_fleet_works(&nodes, "after").await;
    servers
}

#[tokio::test]
async fn a_cluster_master_dies_and_it_was_the_only_seed() {
    let mut cluster = Cluster::start(3, true, &[]);
    survives(two(Backend::builder().cluster(), &cluster.masters[0].url()).await, move || {
        cluster.masters[0].stop();
        cluster.replica.as_ref().unwrap().await_reply(&["INFO", "replication"], "role:master");
        cluster
            .nodes()
            .skip(1)
            .for_each(|node| node.await_reply(&["CLUSTER", "INFO"], "cluster_state:ok"));
        cluster
    })
    .await;
}

#[tokio::test]
async fn slots_migrate_without_an_error() {
    let cluster = Cluster::start(2, false, &[]);
    let nodes = two(patient().cluster(), &cluster.masters[0].url()).await;
    let limiter = nodes[0].limiter("partner", 1).lease(ms(900));
    let permit = limiter.try_acquire().await.unwrap();
    let _cluster = survives(nodes.clone(), move || {
        // On a busy machine, the load takes a while to write its keys.
        let entries = || cluster.masters.iter().flat_map(|master| master.keys("*rows#1?")).count();
        let deadline = std::time::Instant::now() + secs(20);
        while entries() < 8 && std::time::Instant::now() < deadline {
            std::thread::sleep(ms(20));
        }
        let moves = [(0, 1), (1, 0)].map(|(from, to)| {
            let master = &cluster.masters[from];
            let keys = ["*limit*", "*all/", "*rows", "*rows#1?", "*tag/#'1?'"]
                .into_iter()
                .flat_map(|pattern| master.keys(pattern));
            (
                keys.map(|key| master.run(&["CLUSTER", "KEYSLOT", &key]))
                    .collect::<std::collections::BTreeSet<u16>>(),
                from,
                to,
            )
        });
        assert!(moves[0].0.len() + moves[1].0.len() > 10);
        for (slots, from, to) in moves {
            slots.into_iter().for_each(|slot| cluster.migrate(slot, from, to));
        }
        cluster
    })
    .await;
    assert!(!permit.is_lost());
    let console = cache_core::adapter::Console(nodes[0].clone());
    assert!(console.caches().iter().all(|cache| cache.stats.redis_errors == 0));
}

async fn sentinel_failover(fail: fn(&mut RedisServer, &RedisServer)) {
    let mut master = RedisServer::start();
    let replica =
        RedisServer::with_options(&[&format!("replicaof 127.0.0.1 {}", master.address().port())]);
    replica.await_reply(&["INFO", "replication"], "master_link_status:up");
    let sentinel = sentinel(master.address().port(), &[]);
    sentinel.await_reply(&["SENTINEL", "REPLICAS", "main"], "\"ok\"");
    survives(two(Backend::builder().sentinel("main"), &sentinel.url()).await, move || {
        fail(&mut master, &sentinel);
        sentinel.await_reply(
            &["INFO", "sentinel"],
            &format!("status=ok,address={}", replica.address()),
        );
        (master, replica, sentinel)
    })
    .await;
}

#[tokio::test]
async fn a_sentinels_master_dies() {
    sentinel_failover(|master, _| master.stop()).await;
}

/// The old master goes on taking invalidations, which the new one never gets.
#[tokio::test]
async fn a_sentinel_replaces_a_master_that_lives() {
    sentinel_failover(|_, sentinel| sentinel.run(&["SENTINEL", "FAILOVER", "main"])).await;
}

#[tokio::test]
async fn redis_restarts_from_an_old_snapshot() {
    let mut server = RedisServer::start();
    survives(two(Backend::builder(), &server.url()).await, move || {
        server.run::<()>(&["SAVE"]);
        std::thread::sleep(ms(500));
        server.restart();
        server
    })
    .await;
}

#[tokio::test]
async fn redis_is_flushed_again_and_again() {
    let server = RedisServer::start();
    survives(two(Backend::builder(), &server.url()).await, move || {
        for _ in 0..20 {
            server.run::<()>(&["FLUSHALL"]);
            std::thread::sleep(ms(40));
        }
        server
    })
    .await;
}

#[tokio::test]
async fn redis_evicts_under_maxmemory() {
    let server = RedisServer::with_options(&["maxmemory-policy allkeys-random"]);
    survives(two(Backend::builder(), &server.url()).await, move || {
        let used = statistic(&server, "memory", "used_memory:");
        server.run::<()>(&["CONFIG", "SET", "maxmemory", &(used - 400_000).to_string()]);
        std::thread::sleep(ms(1500));
        assert!(statistic(&server, "stats", "evicted_keys:") > 50);
        server.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
        server
    })
    .await;
}

/// The sum of the numbers after `label` in a section of `INFO`, leaving out the heartbeat's.
fn statistic(server: &RedisServer, section: &str, label: &str) -> u64 {
    let info: String = server.run(&["INFO", section]);
    let lines = info.lines().filter(|line| !line.contains("publish"));
    lines.filter_map(|line| line.split_once(label)?.1.split(',').next()?.parse::<u64>().ok()).sum()
}

on_redis! {
    async fn the_commands_that_scripts_run_do_not_grow_with_the_keys(fleet) {
        let (node, mut costs) = (fleet.node().await, Vec::new());
        // The first round loads the scripts.
        for (round, entries) in [10, 10, 5000].into_iter().enumerate() {
            let cache = node.cache::<u64, u64>(&round.to_string(), Policy::ttl(MINUTE).local_ttl(10 * MINUTE)).tags(|_| ["all"]);
            futures::future::join_all((0..entries).map(async |key| cache.put(&key, 1).await.unwrap())).await;
            fleet.redis().run::<()>(&["CONFIG", "RESETSTAT"]);
            cache.invalidate(&1).await.unwrap();
            node.invalidate_tag("all").await.unwrap();
            cache.clear().await.unwrap();
            cache.get_or_load(&2, || Origin::new(1).load()).await.unwrap();
            costs.push(statistic(fleet.redis(), "commandstats", ":calls="));
        }
        // The margin is for heartbeats and for reading a token again, which depend on the time.
        assert!(costs[2] <= costs[1] + 50, "{costs:?}");
    }
}
