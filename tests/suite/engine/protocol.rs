//! What goes over the wire: how little, and what happens when it is cut, repeated or late.

use cache_core::{Policy, Secret};
use cache_tests::{Fate, Lane};
use tokio::time::sleep;

use crate::harness::*;

on_redis! {
    async fn a_redis_hit_is_one_round_trip_a_miss_two_and_a_pass_none(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let policy = Policy::quota(|n| *n).local_ttl(10 * MINUTE);
        let ([other], cache) = (fleet.caches(policy.clone()).await, node.cache::<u64, u64>("rows", policy));
        let trips = async |key, amount| {
            proxy.take_log();
            cache.get_or_load(&key, || Origin::new(amount).load()).await.unwrap();
            proxy.take_script_count()
        };
        other.put(&1, 1000).await.unwrap();
        trips(0, 1000).await;
        assert_eq!([trips(1, 1000).await, trips(1, 1000).await, trips(2, 1000).await], [1, 0, 2]);
        trips(3, 5).await;
        eventually(async || fleet.redis().keys("*rows#3").is_empty()).await;
        sleep(ms(50)).await;
        assert_eq!(trips(3, 5).await, 0);
    }

    async fn every_key_has_an_expiry_wherever_the_connection_is_cut(fleet) {
        for cut_after in 0..16 {
            let (node, proxy) = fleet.proxied().await;
            let mut seen = 0;
            proxy.rule(move |command| {
                seen += usize::from(command.0[0].starts_with(b"EVAL"));
                match seen.cmp(&(cut_after + 1)) {
                    std::cmp::Ordering::Less => Fate::Pass,
                    std::cmp::Ordering::Equal => Fate::CutAfter,
                    std::cmp::Ordering::Greater => Fate::CutBefore,
                }
            });
            let cache = node.cache::<u64, u64>(&format!("rows{cut_after}"), Policy::ttl(MINUTE).hold_off(secs(1))).tags(|key| [format!("t{key}")]);
            assert_eq!(Origin::new(1).read(&cache).await, Ok(1));
            let _ = cache.put(&2, 2).await;
            let _ = cache.invalidate(&1).await;
            let _ = node.invalidate_tag("t2").await;
            let _ = cache.clear().await;
            let _ = node.limiter("partner", 3).try_acquire().await;
            for key in fleet.redis().keys("*") {
                assert_ne!(fleet.redis().run::<i64>(&["PTTL", &key]), -1, "{key}, cut after {cut_after}");
            }
        }
    }

    async fn a_request_that_is_sent_twice_finds_its_own_lease_and_entry(fleet) {
        for lost_reply in ["read", "fill"] {
            let (node, proxy) = fleet.proxied().await;
            let (cache, origin) = (node.cache(lost_reply, Policy::ttl(MINUTE)), Origin::new(1));
            cache.get_or_load(&2, || origin.clone().load()).await.unwrap();
            let mut first = true;
            let is_target = move |command: &cache_tests::Command| command.is_entry_operation(lost_reply.as_bytes()[0]);
            proxy.rule(move |command| if is_target(command) && std::mem::take(&mut first) { Fate::CutAfter } else { Fate::Pass });
            assert_eq!(promptly(origin.read(&cache)).await, Ok(1));
            let stats = cache.stats();
            assert_eq!((stats.entries, stats.waits, stats.redis_errors), (2, 0, 0), "{lost_reply}");
        }
    }

    async fn a_late_copy_of_a_request_does_not_revive_a_dead_token(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let policy = Policy::ttl(MINUTE).lease(ms(600));
        let (deaf, [other]) = (node.cache("rows", policy.clone()), fleet.caches(policy).await);
        let origin = Origin::new(1);
        let old = origin.held_read(&deaf).await;
        let request = proxy.take_log().into_iter().rfind(|command| command.is_entry_operation(b'r')).unwrap();
        proxy.pause(Lane::Notices);
        origin.set(2);
        other.invalidate(&1).await.unwrap();

        fleet.redis().run::<redis::Value>(&request.0);
        origin.release();
        assert_eq!(old.await.unwrap(), Ok(1));
        assert_eq!((origin.read(&other).await, origin.read(&deaf).await), (Ok(2), Ok(2)));
    }

    async fn a_late_copy_of_a_request_for_a_token_does_not_revive_a_local_value(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        let cache = node.local_cache::<u64, u64>("rows", Policy::ttl(MINUTE)).tags(|_| ["tag"]);
        assert_eq!(origin.read(&cache).await, Ok(1));
        let request = proxy.take_log().into_iter().rfind(|command| command.has("test:tag/#'tag'")).unwrap();
        origin.set(2);
        proxy.pause(Lane::Notices);
        fleet.node().await.invalidate_tag("tag").await.unwrap();
        fleet.redis().run::<redis::Value>(&request.0);
        assert_eq!(cache_core::fresh(origin.read(&cache)).await, Ok(2));
    }

    async fn a_value_may_grow_big_and_shrink_again(fleet) {
        let [a, b] = fleet.caches::<2, String>(Policy::ttl(ms(300)).stale_if_error(MINUTE)).await;
        for size in [10, 1 << 20, 10, 1 << 17] {
            let value = "x".repeat(size);
            eventually(async || a.get_or_load(&1, async || Ok::<_, ()>(value.clone())).await.as_ref() == Ok(&value)).await;
            assert_eq!(b.get_or_load(&1, async || Err(())).await, Ok(value));
            let fields: Vec<String> = fleet.redis().run(&["HKEYS", "test:cache/rows#1"]);
            assert_eq!(fields.iter().filter(|field| field.starts_with(['v', 'b'])).count(), 1);
        }
    }

    async fn a_read_after_a_big_value_gets_its_own_value_or_the_turn_to_load(fleet) {
        let [a, b] = fleet.caches::<2, String>(Policy::ttl(MINUTE)).await;
        let value = |key: u64| key.to_string().repeat(if key % 3 == 2 { 1 } else { 1 << 17 });
        for key in 0..7 {
            a.put(&key, value(key)).await.unwrap();
        }
        // This one stays in Redis, but its stamp no longer counts.
        let tagged = a.clone().tags(|_| ["old"]);
        tagged.put(&7, value(0)).await.unwrap();
        fleet.node().await.invalidate_tag("old").await.unwrap();
        for key in [0, 1, 2, 3, 9, 4, 7, 5, 6] {
            assert_eq!(b.get_or_load(&key, async || Ok::<_, ()>(value(key))).await, Ok(value(key)));
        }
        assert_eq!((b.stats().shared_hits, b.stats().loads), (7, 2));
    }

    async fn an_abandoned_request_is_followed_by_a_release(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let (cache, origin) = (node.cache("rows", Policy::ttl(MINUTE).lease(MINUTE)), Origin::new(1));
        cache.get_or_load(&2, || origin.clone().load()).await.unwrap();
        proxy.pause(Lane::Replies);
        let abandoned = origin.spawn_read(&cache);
        eventually(async || !fleet.redis().keys("*rows#1").is_empty()).await;
        abandoned.abort();
        proxy.heal();
        eventually(async || fleet.redis().keys("*rows#1").is_empty()).await;
    }

    async fn a_fill_is_announced_only_if_someone_waits(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::ttl(MINUTE)).await;
        let mut connection = redis::Client::open(fleet.redis().url()).unwrap().get_connection().unwrap();
        let mut listener = connection.as_pubsub();
        listener.subscribe("test:notices/0").unwrap();
        listener.set_read_timeout(Some(ms(200))).unwrap();
        let origin = Origin::new(1);
        caches[0].get_or_load(&2, || origin.clone().load()).await.unwrap();
        let leader = origin.held_read(&caches[0]).await;
        let waiters = origin.waiters(&caches[1..], 1).await;
        origin.release();
        all(waiters.into_iter().chain([leader])).await;
        assert_eq!(std::iter::from_fn(|| listener.get_message().ok()).count(), 1);
    }

    async fn an_evicted_token_only_causes_a_miss(fleet) {
        let nodes = [fleet.node().await, fleet.node().await];
        let [a, b] = nodes.each_ref().map(|node| node.cache::<u64, u64>("rows", Policy::ttl(MINUTE)).tags(|_| ["all"]));
        let origin = Origin::new(1);
        origin.read(&a).await.unwrap();
        let life = |pattern| fleet.redis().run::<i64>(&["PTTL", &fleet.redis().keys(pattern)[0]]);
        assert!(life("*:tag/*") > life("*rows#1"));

        origin.set(2);
        nodes[0].invalidate_tag("all").await.unwrap();
        fleet.redis().run::<()>(&["DEL", &fleet.redis().keys("*:tag/*")[0]]);
        assert_eq!(origin.read(&b).await, Ok(2));
    }

    async fn keys_are_readable_unless_long_or_secret(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let plain = node.cache::<(String, u32), u8>("shop::plain", Policy::ttl(MINUTE));
        plain.put(&("{acme} co".into(), 7), 1).await.unwrap();
        plain.put(&("a".repeat(100_000), 7), 1).await.unwrap();
        node.cache::<Secret<&str>, u8>("secret", Policy::ttl(MINUTE)).put(&Secret("hunter2"), 1).await.unwrap();

        let keys = fleet.redis().keys("*#*");
        assert!(keys.contains(&"test:cache/shop::plain#('%7Bacme%7D%20co',7)".into()), "{keys:?}");
        assert!(keys.len() == 3 && keys.iter().all(|key| key.len() < 120));
        assert!(!proxy.take_log().iter().any(|command| String::from_utf8_lossy(&command.0.concat()).contains("hunter2")));
    }
}

/// On one thread, so that the reads are all made before any is sent.
#[tokio::test]
async fn concurrent_operations_share_calls_and_fail_apart() {
    let fleet = Fleet::on_redis();
    let (node, proxy) = fleet.proxied().await;
    let cache = node.cache::<u64, u64>("rows", Policy::ttl(MINUTE).capacity(0));
    let read_all = async |keys: u64, value| {
        futures::future::try_join_all(
            (0..keys).map(async |key| cache.get_or_load(&key, || Origin::new(value).load()).await),
        )
        .await
    };
    read_all(100, 1).await.unwrap();
    // Only the keys that need a lease fail.
    fleet.redis().run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    proxy.take_log();
    assert_eq!(read_all(200, 2).await.unwrap(), [[1; 100], [2; 100]].concat());
    assert!(proxy.take_script_count() < 50 && fleet.redis().keys("*rows#*").len() == 100);
}
