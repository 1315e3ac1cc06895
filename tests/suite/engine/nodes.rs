//! Nodes that miss notices, or that run different code.

use cache_core::{Backend, Cache, Policy};
use cache_tests::{Fate, Lane};
use tokio::time::sleep;

use crate::harness::*;

fn tagged(node: &Backend, local: bool, policy: Policy<u64>) -> Cache<u64, u64> {
    let cache =
        if local { node.local_cache("local", policy) } else { node.cache("shared", policy) };
    cache.tags(|key| [format!("row:{key}")])
}

on_redis! {
    async fn a_node_that_resubscribes_drops_its_copies_and_hears_again(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let ([a], b) = (fleet.caches::<1, u64>(Policy::ttl(MINUTE)).await, node.cache("rows", Policy::ttl(MINUTE)));
        let origin = Origin::new(1);
        origin.read(&b).await.unwrap();
        proxy.rule(|command| if command.has("SUBSCRIBE") { Fate::CutBefore } else { Fate::Pass });
        proxy.cut(Lane::Notices);
        eventually(async || !node.health().subscribed).await;
        origin.set(2);
        a.invalidate(&1).await.unwrap();
        assert_eq!(origin.read(&b).await, Ok(1));

        proxy.heal();
        eventually(async || origin.read(&b).await == Ok(2)).await;
        origin.set(3);
        a.invalidate(&1).await.unwrap();
        eventually(async || origin.read(&b).await == Ok(3)).await;
    }

    async fn the_heartbeat_finds_a_subscription_that_is_silently_dead(fleet) {
        let (node, proxy) = fleet.proxied().await;
        proxy.pause(Lane::Notices);
        sleep(secs(1)).await;
        eventually(async || !node.health().subscribed).await;
        proxy.heal();
        eventually(async || node.health().is_healthy()).await;
    }

    async fn a_deaf_node_follows_within_local_ttl(fleet) {
        for (local, by_tag) in [(false, false), (false, true), (true, false), (true, true)] {
            let ((deaf, proxy), writer) = (fleet.proxied().await, fleet.node().await);
            let policy = Policy::ttl(MINUTE).local_ttl(ms(200));
            let (reader, written) = (tagged(&deaf, local, policy.clone()), tagged(&writer, local, policy));
            let origin = Origin::new(1);
            proxy.pause(Lane::Notices);
            written.invalidate(&1).await.unwrap();
            origin.read(&reader).await.unwrap();
            sleep(ms(210)).await;
            assert_eq!((origin.read(&reader).await, origin.loads()), (Ok(1), 1), "a check is not a load");

            origin.set(2);
            if by_tag { writer.invalidate_tag("row:1").await } else { written.invalidate(&1).await }.unwrap();
            sleep(ms(201)).await;
            assert_eq!(origin.read(&reader).await, Ok(2), "local: {local}, by tag: {by_tag}");
        }
    }

    async fn a_deaf_node_does_not_join_an_invalidated_load_after_local_ttl(fleet) {
        let ((deaf, proxy), writer) = (fleet.proxied().await, fleet.node().await);
        let (reader, origin) = (tagged(&deaf, false, Policy::ttl(MINUTE).local_ttl(ms(200))), Origin::new(1));
        let _old = origin.held_read(&reader).await;
        proxy.isolate();
        origin.set(2);
        writer.invalidate_tag("row:1").await.unwrap();
        sleep(ms(201)).await;
        assert_eq!(promptly(origin.read(&reader)).await, Ok(2));
    }

    async fn a_load_of_a_local_value_is_not_joined_after_half_of_local_ttl_without_a_heartbeat(fleet) {
        let (deaf, proxy) = fleet.proxied().await;
        let (reader, origin) = (tagged(&deaf, true, Policy::ttl(MINUTE).local_ttl(ms(400))), Origin::new(1));
        let _first = origin.held_read(&reader).await;
        proxy.pause(Lane::Notices);
        sleep(ms(220)).await;
        assert_eq!((promptly(origin.read(&reader)).await, origin.loads()), (Ok(1), 2));
    }

    async fn a_node_with_outdated_tokens_does_not_overwrite_a_newer_entry(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let ([a], deaf) = (fleet.caches(Policy::ttl(MINUTE)).await, node.cache("rows", Policy::ttl(MINUTE)));
        let origin = Origin::new(1);
        deaf.get_or_load(&2, || origin.clone().load()).await.unwrap();
        proxy.pause(Lane::Notices);
        a.clear().await.unwrap();
        assert_eq!((origin.read(&a).await, origin.read(&deaf).await, origin.loads()), (Ok(1), Ok(1), 2));
    }

    async fn a_waiter_polls_when_its_notice_is_lost(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let ([a], deaf) = (fleet.caches(Policy::ttl(MINUTE)).await, node.cache("rows", Policy::ttl(MINUTE)));
        let origin = Origin::new(1);
        let _leader = origin.held_read(&a).await;
        proxy.pause(Lane::Notices);
        let waiters = origin.waiters(&[deaf], 1).await;
        origin.release();
        assert_eq!((promptly(all(waiters)).await, origin.loads()), (vec![Ok(1)], 1));
    }

    async fn versions_keep_apart_and_are_invalidated_together(fleet) {
        let ([old], [new]) = (fleet.caches(Policy::ttl(MINUTE)).await, fleet.caches(Policy::ttl(MINUTE).version(1)).await);
        let (old_code, new_code) = (Origin::new(1), Origin::new(100));
        let held = old_code.held_read(&old).await;
        assert_eq!(promptly(new_code.read(&new)).await, Ok(100));
        old_code.release();
        assert_eq!((held.await.unwrap(), fleet.redis().keys("*rows#*").len()), (Ok(1), 1));

        old_code.set(2);
        new.invalidate(&1).await.unwrap();
        eventually(async || old_code.read(&old).await == Ok(2)).await;
    }

    async fn a_reader_with_a_shorter_ttl_keeps_to_its_own(fleet) {
        let ([long], [short]) = (fleet.caches(Policy::ttl(MINUTE)).await, fleet.caches(Policy::ttl(ms(50))).await);
        let origin = Origin::new(1);
        origin.read(&long).await.unwrap();
        origin.set(2);
        sleep(ms(60)).await;
        assert_eq!(origin.read(&short).await, Ok(2));
    }

    async fn namespaces_and_databases_never_mix(fleet) {
        let url = fleet.redis().url();
        let mut caches = Vec::new();
        for (url, namespace) in [(&url, "a"), (&url, "a:cache/x"), (&url, "{a}"), (&format!("{url}/1"), "a")] {
            let cache = Backend::builder().redis_timeout(secs(10)).connect(url, namespace).await.unwrap().cache("rows", Policy::ttl(MINUTE));
            assert_eq!(Origin::new(caches.len() as u64).read(&cache).await, Ok(caches.len() as u64));
            caches.push(cache);
        }
        caches[0].clear().await.unwrap();
        sleep(ms(50)).await;
        assert!(caches[1..].iter().all(|cache| cache.stats().entries == 1));
    }
}
