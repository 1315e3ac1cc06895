//! Promise 6: trouble with Redis never reaches a reader.

use cache_core::{Backend, Cache, Policy};
use cache_tests::{Lane, RedisServer};
use tokio::time::{Instant, sleep};

use crate::harness::*;

/// Fifty callers get the loader's value, from one load.
async fn assert_reads_work(cache: &Cache<u64, u64>) {
    let origin = Origin::new(7);
    origin.hold(1);
    let callers = origin.waiters(std::slice::from_ref(cache), 50).await;
    origin.reaches(1).await;
    origin.release();
    assert_eq!((promptly(all(callers)).await, origin.loads()), (vec![Ok(7); 50], 1));
}

/// Entries reach Redis again.
async fn assert_recovers(node: &Backend, cache: &Cache<u64, u64>, redis: &RedisServer) {
    let mut key = 1000;
    eventually(async || {
        key += 1;
        cache.get_or_load(&key, || Origin::new(1).load()).await.unwrap();
        node.health().is_healthy() && !redis.keys(&format!("*rows#{key}")).is_empty()
    })
    .await;
}

on_redis! {
    async fn redis_is_stopped(fleet) {
        let node = fleet.node().await;
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        fleet.redis_mut().stop();
        assert_reads_work(&cache).await;
        assert!(node.health().outage.is_some());
        fleet.redis_mut().restart();
        assert_recovers(&node, &cache, fleet.redis()).await;
    }

    async fn redis_is_down_at_start_up(fleet) {
        fleet.redis_mut().stop();
        let node = promptly(fleet.node()).await;
        assert!(!node.health().is_healthy());
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        assert_reads_work(&cache).await;
        fleet.redis_mut().restart();
        assert_recovers(&node, &cache, fleet.redis()).await;
    }

    async fn redis_accepts_but_never_answers(fleet) {
        let (node, proxy) = fleet.proxied_with_timeout(ms(250)).await;
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        proxy.pause(Lane::Requests);
        assert_reads_work(&cache).await;
        // With the breaker open, a hundred reads take less time than a few timeouts would.
        let started = Instant::now();
        for key in 2..102 {
            cache.get_or_load(&key, || Origin::new(1).load()).await.unwrap();
        }
        assert!(started.elapsed() < secs(1));
        proxy.heal();
        assert_recovers(&node, &cache, fleet.redis()).await;
    }

    async fn redis_is_out_of_memory_and_still_takes_invalidations_and_permits(fleet) {
        let node = fleet.node().await;
        let cache = node.cache("rows", Policy::ttl(MINUTE).hold_off(ms(1)));
        cache.put(&2, 1).await.unwrap();
        fleet.redis().run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        assert_reads_work(&cache).await;
        cache.invalidate(&2).await.unwrap();
        node.invalidate_tag("any").await.unwrap();
        let limiter = node.limiter("partner", 1);
        let permit = limiter.try_acquire().await.unwrap();
        assert!(limiter.try_acquire().await.is_err());
        drop(permit);
        fleet.redis().run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
        assert_recovers(&node, &cache, fleet.redis()).await;
    }

    async fn redis_is_read_only(fleet) {
        let (node, primary) = (fleet.node().await, RedisServer::start());
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        fleet.redis().run::<()>(&["REPLICAOF", "127.0.0.1", &primary.address().port().to_string()]);
        assert_reads_work(&cache).await;
        cache.invalidate(&2).await.unwrap_err();
        fleet.redis().run::<()>(&["REPLICAOF", "NO", "ONE"]);
        assert_recovers(&node, &cache, fleet.redis()).await;
    }

    async fn redis_lost_its_scripts_and_its_data(fleet) {
        let node = fleet.node().await;
        let cache = node.cache("rows", Policy::ttl(MINUTE));
        assert_recovers(&node, &cache, fleet.redis()).await;
        fleet.redis().run::<()>(&["SCRIPT", "FLUSH"]);
        fleet.redis().run::<()>(&["FLUSHALL"]);
        assert_reads_work(&cache).await;
        assert_eq!((cache.stats().redis_errors, fleet.redis().keys("*rows#1").len()), (0, 1));
    }

    async fn in_an_outage_a_key_loads_once_each_local_ttl(fleet) {
        let [cache] = fleet.caches(Policy::ttl(MINUTE).local_ttl(ms(300))).await;
        fleet.redis_mut().stop();
        let (origin, started) = (Origin::new(1), Instant::now());
        while origin.loads() < 3 {
            origin.read(&cache).await.unwrap();
            sleep(ms(5)).await;
        }
        assert!((ms(599)..secs(3)).contains(&started.elapsed()));
    }

    async fn shutdown_sends_what_is_pending_and_gives_back_leases_and_permits(fleet) {
        let ((node, proxy), other) = (fleet.proxied().await, fleet.node().await);
        let [leaving, staying] = [&node, &other].map(|node| node.cache::<u64, u64>("rows", Policy::ttl(MINUTE)));
        let origin = Origin::new(1);
        staying.put(&2, 1).await.unwrap();
        let _loading = origin.held_read(&leaving).await;
        let permit = node.limiter("partner", 1).try_acquire().await.unwrap();
        proxy.rule(|command| if command.is_invalidation() { cache_tests::Fate::Refuse } else { cache_tests::Fate::Pass });
        leaving.invalidate(&2).await.unwrap_err();
        proxy.heal();

        node.shutdown().await;
        assert_eq!(fleet.redis().keys("*rows#*"), [""; 0]);
        assert!(permit.is_lost() && other.limiter("partner", 1).try_acquire().await.is_ok());
        assert_eq!(leaving.get_or_load(&3, || origin.clone().load()).await, Ok(1));
        leaving.invalidate(&3).await.unwrap_err();
    }
}
