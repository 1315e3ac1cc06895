//! Promise 15: a warm node stays warm, and trouble with Redis, the origin or the process stays small.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cache_core::{Cache, fresh};
use cache_tests::{Cluster, Fate, Lane, SlowLink};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::*;

async fn read_all(
    origin: &Origin,
    cache: &Cache<u64, u64>,
    keys: std::ops::Range<u64>,
) -> Vec<Loaded> {
    join_all(keys.map(async |key| cache.get_or_load(&key, || origin.clone().load()).await)).await
}

async fn slow(fleet: &Fleet, redis_timeout: u64) -> (Backend, SlowLink) {
    let link = SlowLink::start(fleet.redis().address()).await;
    let node = Backend::builder()
        .redis_timeout(ms(redis_timeout))
        .connect(&link.url(), "test")
        .await
        .unwrap();
    eventually(async || node.health().is_healthy()).await;
    (node, link)
}

on_both! {
    async fn readers_of_a_key_that_is_invalidated_all_the_time_wait_for_about_two_loads(fleet) {
        let (caches, loads) = (fleet.caches::<3, u64>(Policy::ttl(MINUTE)).await, AtomicU64::new(0));
        let read = async |at: u64| {
            sleep(ms(50 * at)).await;
            let before = Instant::now();
            caches[at as usize % 3].get_or_load(&1, async || { sleep(ms(200)).await; Loaded::Ok(loads.fetch_add(1, SeqCst)) }).await.unwrap();
            before.elapsed()
        };
        let write = async { loop { sleep(ms(100)).await; caches[0].invalidate(&1).await.unwrap() } };
        let mut waits = tokio::select! { waits = join_all((0..40).map(read)) => waits, never = write => never };
        waits.sort();
        assert!(waits[20] < ms(1000) && loads.load(SeqCst) <= 40, "{waits:?}");
    }

    async fn a_load_that_outlasts_its_callers_is_handed_on(fleet) {
        let ([cache], origin) = (fleet.caches(Policy::ttl(MINUTE)).await, Origin::new(1));
        let read = async |at: u64| {
            sleep(ms(50 * at)).await;
            let load = origin.clone().load();
            timeout(ms(400), cache.get_or_refresh(&1, async || { let row = load.await; sleep(ms(600)).await; row })).await.is_ok()
        };
        assert!(join_all((0..30).map(read)).await[29]);
        assert_eq!(origin.loads(), 1);
    }

    async fn after_one_failure_a_stand_in_is_served_while_one_caller_retries(fleet) {
        let ([cache], origin) = (fleet.caches(Policy::ttl(ms(20)).stale_if_error(MINUTE)).await, Origin::new(1));
        origin.read(&cache).await.unwrap();
        origin.fail(true);
        sleep(ms(30)).await;
        assert_eq!(origin.read(&cache).await, Ok(1));
        origin.hold(100);
        let reads: Vec<_> = (0..20).map(|_| origin.spawn_read(&cache)).collect();
        eventually(async || reads.iter().filter(|read| read.is_finished()).count() >= 19).await;
        assert!(origin.loads() <= 3);
    }

    async fn a_failing_origin_gets_no_bursts(fleet) {
        let ([cache], starts) = (fleet.caches::<1, u64>(Policy::ttl(MINUTE)).await, Mutex::new(Vec::new()));
        let read = async |at: u64| {
            sleep(ms(20 * at)).await;
            cache.get_or_load(&1, async || { starts.lock().unwrap().push(Instant::now()); sleep(ms(300)).await; Loaded::Err(Failure::Origin) }).await
        };
        assert_eq!(join_all((0..100).map(read)).await, [Err(Failure::Origin); 100]);
        let starts = starts.into_inner().unwrap();
        assert!(starts.windows(25).all(|burst| burst[24] - burst[0] > ms(20)));
    }

    async fn unchanged_keys_are_read_in_the_process_for_longer_than_local_ttl(fleet) {
        let ([cache], origin) = (fleet.caches(Policy::ttl(MINUTE).local_ttl(secs(2))).await, Origin::new(1));
        for _ in 0..10 {
            read_all(&origin, &cache, 0..100).await;
            sleep(ms(300)).await;
        }
        assert_eq!(cache.stats().local_hits, 900);
    }
}

on_redis! {
    async fn a_gap_in_the_notices_costs_checks_and_no_loads(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        let caches = [node.cache("shared", Policy::ttl(MINUTE)), node.local_cache("local", Policy::ttl(MINUTE))];
        let read = async || join_all(caches.iter().map(|cache| read_all(&origin, cache, 0..500))).await;
        read().await;
        proxy.isolate();
        eventually(async || !node.health().subscribed).await;
        read().await;
        fleet.node().await.local_cache::<u64, u64>("local", Policy::ttl(MINUTE)).invalidate(&7).await.unwrap();
        proxy.heal();
        eventually(async || node.health().is_healthy()).await;
        read().await;
        assert_eq!(origin.loads(), 1001);
    }

    async fn a_slow_redis_bounds_each_read_and_loses_no_permit(fleet) {
        let ((node, link), origin) = (slow(fleet, 1000).await, Origin::new(1));
        let (cache, permit) = (node.cache::<u64, u64>("rows", Policy::ttl(MINUTE)), node.limiter("partner", 1).lease(secs(2)).try_acquire().await.unwrap());
        link.set(ms(100), f64::INFINITY);
        let burst = async |at: u64| {
            sleep(ms(100 * at)).await;
            promptly(read_all(&origin, &cache, 100 * at..100 * at + 100)).await
        };
        assert_eq!(join_all((0..30).map(burst)).await.concat(), [Ok(1); 3000]);
        assert!(!permit.is_lost() && node.health().is_healthy());
    }

    async fn large_values_arrive_over_a_thin_link_while_small_reads_go_on(fleet) {
        let ((node, link), writer) = (slow(fleet, 500).await, fleet.node().await);
        let [near, far] = [&writer, &node].map(|node| node.cache::<u64, String>("blobs", Policy::ttl(MINUTE)));
        for key in 0..17 {
            near.put(&key, "x".repeat(if key == 0 { 8_000_000 } else { 1 << 20 })).await.unwrap();
        }
        link.set(ms(1), 100.0);
        let large = join_all((0..17).map(async |key| far.get_or_load(&key, async || Err(())).await.is_ok()));
        let small = async { loop { drop(node.limiter("partner", 1).acquire(secs(1)).await.unwrap()); sleep(ms(20)).await } };
        assert_eq!(tokio::select! { found = large => found, never = small => never }, [true; 17]);
        assert!(node.health().is_healthy());
    }

    async fn one_timeout_resends_nothing(fleet) {
        let ((node, proxy), origin) = (fleet.proxied_with_timeout(ms(500)).await, Origin::new(1));
        let cache = node.cache::<u64, u64>("rows", Policy::ttl(MINUTE));
        cache.clear().await.unwrap();
        join_all((0..100).map(async |key| cache.put(&key, 1).await.unwrap())).await;
        proxy.pause(Lane::Replies);
        read_all(&origin, &cache, 100..101).await;
        eventually(async || node.health().outage.is_some()).await;
        proxy.take_log();
        proxy.heal();
        eventually(async || node.health().is_healthy()).await;
        read_all(&origin, &cache, 0..100).await;
        assert_eq!((proxy.take_log().iter().filter(|command| command.is_invalidation()).count(), origin.loads()), (0, 1));
    }

    async fn many_guards_that_are_dropped_at_once_invalidate_only_their_tags(fleet) {
        let (node, origin) = (fleet.node().await, Origin::new(1));
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        origin.read(&cache).await.unwrap();
        drop((0..12_000).map(|n| node.invalidate_tag_on_drop(&n.to_string())).collect::<Vec<_>>());
        while node.health().pending_invalidations > 0 {
            sleep(ms(10)).await;
        }
        fresh(origin.read(&cache)).await.unwrap();
        assert_eq!(origin.loads(), 1);
    }

    async fn a_restart_from_a_file_brings_back_neither_a_value_nor_a_set(fleet) {
        let (node, origin) = (fleet.node().await, Origin::new(1));
        let parts = |node: &Backend| (node.cache("rows", Policy::ttl(MINUTE)), node.preloaded_set::<u64>("set"), node.preloaded_set::<u64>("cleared"));
        let (cache, set, cleared) = parts(&node);
        origin.read(&cache).await.unwrap();
        set.replace([1]).await.unwrap();
        cleared.replace([1]).await.unwrap();
        fleet.redis().run::<()>(&["SAVE"]);
        sleep(ms(100)).await;
        origin.set(2);
        cache.invalidate(&1).await.unwrap();
        set.replace([2]).await.unwrap();
        cleared.clear().await.unwrap();
        sleep(ms(1500)).await;
        fleet.redis_mut().restart();
        eventually(async || {
            assert_eq!((set.contains(&2).await, cleared.contains(&1).await.ok()), (Ok(true), None));
            let (cache, set, cleared) = parts(&fleet.node().await);
            origin.read(&cache).await == Ok(2) && set.contains(&2).await == Ok(true) && cleared.contains(&1).await.is_err()
        }).await;
    }

    async fn an_invalidation_that_is_lost_just_after_a_mark_is_sent_again(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        origin.read(&cache).await.unwrap();
        proxy.rule(|command| if command.0[0] == b"HSET" { Fate::Refuse } else { Fate::Pass });
        sleep(ms(100)).await;
        fleet.redis().run::<()>(&["SAVE"]);
        origin.set(2);
        cache.invalidate(&1).await.unwrap();
        fleet.redis_mut().restart();
        eventually(async || origin.read(&fleet.node().await.cache("rows", Policy::ttl(MINUTE))).await == Ok(2)).await;
    }

    async fn more_lost_invalidations_than_a_node_remembers_invalidate_everything(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        let cache = node.cache("rows", Policy::ttl(10 * MINUTE));
        origin.read(&cache).await.unwrap();
        fleet.redis().run::<()>(&["SAVE"]);
        sleep(ms(1200)).await;
        proxy.rule(|command| if command.0[0] == b"HSET" { Fate::Refuse } else { Fate::Pass });
        origin.set(2);
        cache.invalidate(&1).await.unwrap();
        for keys in Vec::from_iter(2..10_100).chunks(100) {
            join_all(keys.iter().map(|key| cache.invalidate(key))).await;
        }
        fleet.redis_mut().restart();
        eventually(async || origin.read(&fleet.node().await.cache("rows", Policy::ttl(10 * MINUTE))).await == Ok(2)).await;
    }

    async fn a_large_batch_that_waits_for_another_node_gets_its_values(fleet) {
        let (ids, origin) = (Vec::from_iter(0..8000_u64), Origin::new(1));
        let rows = |node: Backend| node.cache::<u64, Option<u64>>("rows", Policy::ttl(MINUTE).wait(MINUTE).lease(MINUTE));
        let [(a, _near), (b, _far)] = [slow(fleet, 5000).await, slow(fleet, 5000).await].map(|(node, link)| (rows(node), link));
        let load = async |ids: Vec<u64>| origin.clone().load().await.map(|_| ids.into_iter().map(|id| (id, id)).collect::<HashMap<_, _>>());
        origin.hold(1);
        let first = a.get_many_or_load(&ids, load);
        let second = async { origin.reaches(1).await; b.get_many_or_load(&ids, load).await };
        let release = async {
            origin.reaches(1).await;
            sleep(secs(1)).await;
            origin.release();
        };
        let (first, second, ()) = tokio::join!(first, second, release);
        assert_eq!((first.unwrap().len(), second.unwrap().len(), origin.loads()), (8000, 8000, 1));
    }

    async fn a_large_batch_is_kept_whole_with_redis_far_away(fleet) {
        let ((node, link), ids) = (slow(fleet, 1000).await, Vec::from_iter(0..20_000_u64));
        link.set(ms(40), f64::INFINITY);
        let rows = |node: &Backend| node.cache::<u64, Option<u64>>("rows", Policy::ttl(MINUTE));
        rows(&node).get_many_or_load(&ids, async |ids| Ok::<HashMap<_, _>, ()>(ids.into_iter().map(|id| (id, id)).collect())).await.unwrap();
        let warm: HashMap<_, _> = rows(&fleet.node().await).get_many_or_load(&ids, async |missing| Err(missing.len())).await.unwrap();
        assert_eq!(warm.len(), ids.len());
    }

    async fn an_endpoint_that_refuses_several_keys_gets_one_at_a_time(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        proxy.rule(|command| if command.0[0].starts_with(b"EVAL") && command.0[2] != b"1" { Fate::Refuse } else { Fate::Pass });
        for node in [node, fleet.node().await] {
            read_all(&origin, &node.cache("rows", Policy::ttl(MINUTE)), 0..100).await;
        }
        assert_eq!(origin.loads(), 100);
    }

    async fn tags_of_responses_that_were_not_kept_live_for_minutes(fleet) {
        let cache = fleet.node().await.cache::<u64, u64>("rows", Policy::ttl(secs(86_400)).lifetime(|_| None)).tags(|key| [key.to_string()]);
        read_all(&Origin::new(1), &cache, 0..20).await;
        let lives: Vec<i64> = fleet.redis().keys("test:tag/*").iter().map(|key| fleet.redis().run(&["TTL", key])).collect();
        assert!(lives.len() == 20 && lives.iter().all(|life| (1..1800).contains(life)), "{lives:?}");
    }

    async fn shutdown_reports_what_it_could_not_send(fleet) {
        let node = fleet.node().await;
        fleet.redis_mut().stop();
        node.invalidate_tag_on_drop("a").committed().await;
        assert_eq!(node.shutdown().await, 1);
    }
}

#[tokio::test]
async fn a_stall_of_the_process_is_no_outage() {
    let fleet = Fleet::on_redis();
    let (node, origin) = (
        Backend::builder()
            .redis_timeout(ms(1200))
            .connect(&fleet.redis().url(), "test")
            .await
            .unwrap(),
        Origin::new(1),
    );
    read_all(&origin, &fleet.node().await.cache("rows", Policy::ttl(MINUTE)), 0..300).await;
    let (cache, limiter) = (node.cache("rows", Policy::ttl(MINUTE)), node.limiter("partner", 3));
    for round in 0..3 {
        let stall = async {
            for _ in 0..round {
                tokio::task::yield_now().await;
            }
            std::thread::sleep(secs(2));
        };
        let (_, permit, written, ()) = tokio::join!(
            read_all(&origin, &cache, 100 * round..100 * round + 100),
            limiter.try_acquire(),
            node.invalidate_tag("a"),
            stall
        );
        assert!(permit.is_ok() && written.is_ok(), "{permit:?} {written:?}");
        assert!(node.health().is_healthy(), "{:?}", node.health());
    }
    assert_eq!(origin.loads(), 300);
}

#[test]
fn calls_end_although_the_backends_runtime_is_not_driven() {
    let (redis, runtime) = (RedisServer::start(), || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
    });
    let idle = runtime();
    let node = idle.block_on(Backend::connect(&redis.url(), "test")).unwrap();
    runtime().block_on(async {
        node.limiter("partner", 1).try_acquire().await.unwrap_err();
        assert_eq!(
            promptly(Origin::new(1).read(&node.cache("rows", Policy::ttl(MINUTE)))).await,
            Ok(1)
        );
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_shard_takes_only_its_own_keys() {
    let mut cluster = Cluster::start(3, false, &["cluster-require-full-coverage no"]);
    let (nodes, origin) =
        (two(patient().cluster(), &cluster.masters[0].url()).await, Origin::new(1));
    let [a, b] = nodes.each_ref().map(|node| node.cache("rows", Policy::ttl(MINUTE)));
    read_all(&origin, &a, 0..300).await;
    read_all(&origin, &b, 0..1).await;
    cluster.masters[1].stop();
    eventually(async || nodes[1].health().outage.is_some()).await;
    read_all(&origin, &b, 0..300).await;
    assert!((350..450).contains(&origin.loads()), "{}", origin.loads());
}

#[tokio::test]
async fn a_tag_on_a_dead_shard_still_follows_its_pattern() {
    let mut cluster = Cluster::start(3, false, &["cluster-require-full-coverage no"]);
    let (node, origin) =
        (two(patient().cluster(), &cluster.masters[0].url()).await, Origin::new(1));
    let cache = node[0]
        .cache("rows", Policy::ttl(MINUTE).local_ttl(secs(1)))
        .tags(|id: &u64| [format!("item:{id}")]);
    read_all(&origin, &cache, 0..50).await;
    let has_all = |master: &RedisServer| !master.keys("test:all/").is_empty();
    cluster.masters.sort_by_key(has_all);
    cluster.masters[0].stop();
    eventually(async || node[0].health().outage.is_some()).await;

    // This is what a pattern's invalidation writes, without its notice.
    let alive = &cluster.masters[2];
    let (token, (seconds, micros)): (String, (u64, u64)) =
        (alive.run(&["HGET", "test:all/", "t"]), alive.run(&["TIME"]));
    let line = format!("{seconds}{micros:06} 00000000000000aa item:{{id}}");
    alive.run::<()>(&["HSET", "test:all/", "s", &token, "p", &line]);
    alive.run::<()>(&["HDEL", "test:all/", "t"]);
    origin.set(2);
    alive.run::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    eventually(async || read_all(&origin, &cache, 0..50).await == [Ok(2); 50]).await;
}

#[tokio::test]
async fn each_connection_asks_for_the_password() {
    let (redis, has_rotated) = (
        RedisServer::with_options(&["user test on >first ~* &* +@all"]),
        Arc::new(AtomicBool::new(false)),
    );
    let seen = has_rotated.clone();
    let builder = patient().credentials(move || {
        std::future::ready(("test", if seen.load(SeqCst) { "second" } else { "first" }))
    });
    let node = builder.connect(&redis.url(), "test").await.unwrap();
    redis.run::<()>(&["ACL", "SETUSER", "test", "resetpass", ">second"]);
    has_rotated.store(true, SeqCst);
    assert!(redis.run::<u64>(&["CLIENT", "KILL", "USER", "test"]) > 0);
    eventually(async || node.invalidate_tag("a").await.is_ok() && node.health().is_healthy()).await;
}

#[tokio::test]
async fn an_unknown_master_and_a_replica_are_errors() {
    let master = RedisServer::start();
    let port = master.address().port();
    let (watcher, replica) =
        (sentinel(port, &[]), RedisServer::with_options(&[&format!("replicaof 127.0.0.1 {port}")]));
    for (builder, url, cause) in
        [(patient().sentinel("mian"), watcher.url(), "mian"), (patient(), replica.url(), "replica")]
    {
        let error = builder.connect(&url, "test").await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
