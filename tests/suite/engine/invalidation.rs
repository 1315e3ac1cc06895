//! Promise 1: an invalidation wins over every load that began before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cache_core::{Backend, Cache, Error, Policy};
use cache_tests::{Fate, Lane};
use tokio::time::sleep;

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Way {
    Key,
    Tag,
    Clear,
    Put,
    Guard,
}

const WAYS: [Way; 5] = [Way::Key, Way::Tag, Way::Clear, Way::Put, Way::Guard];

struct Node {
    backend: Backend,
    cache: Cache<u64, u64>,
}

impl Node {
    fn new(backend: Backend, way: Way, policy: Policy<u64>) -> Self {
        let cache =
            backend.cache(&format!("{way:?}"), policy).tags(move |key| [format!("{way:?}:{key}")]);
        Self { backend, cache }
    }

    /// Writes `value` to the origin, and tells the cache.
    async fn write(&self, way: Way, origin: &Origin, value: u64) -> Result<(), Error> {
        origin.set(value);
        match way {
            Way::Key => self.cache.invalidate(&1).await,
            Way::Tag => self.backend.invalidate_tag("Tag:1").await,
            Way::Clear => self.cache.clear().await,
            Way::Put => self.cache.put(&1, value).await,
            Way::Guard => self.cache.invalidate_on_drop(&1).finish().await,
        }
    }
}

on_both! {
    async fn a_load_that_began_before_is_neither_joined_nor_kept(fleet) {
        for (way, same_node) in WAYS.into_iter().flat_map(|way| [(way, true), (way, false)]) {
            let (a, b) = (Node::new(fleet.node().await, way, Policy::ttl(MINUTE)), Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            let (origin, writer) = (Origin::new(1), if same_node { &a } else { &b });
            a.cache.clear().await.unwrap();
            let old = origin.held_read(&a.cache).await;

            writer.write(way, &origin, 2).await.unwrap();
            assert_eq!(promptly(origin.read(&writer.cache)).await, Ok(2), "{way:?}");
            origin.release();
            assert_eq!(old.await.unwrap(), Ok(1));

            assert_eq!(origin.read(&writer.cache).await, Ok(2), "{way:?}");
            eventually(async || origin.read(&a.cache).await == Ok(2)).await;
            let (loads, newcomer) = (origin.loads(), Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            assert_eq!(origin.read(&newcomer.cache).await, Ok(2), "{way:?}");
            assert_eq!(origin.loads(), loads, "what is loaded afterwards is kept");
        }
    }

    async fn a_load_that_ends_after_the_invalidation_leaves_nothing(fleet) {
        for way in WAYS {
            let (a, b) = (Node::new(fleet.node().await, way, Policy::ttl(MINUTE)), Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            let origin = Origin::new(1);
            let old = origin.held_read(&a.cache).await;
            b.write(way, &origin, 2).await.unwrap();
            origin.release();
            old.await.unwrap().unwrap();
            assert_eq!(origin.read(&b.cache).await, Ok(2), "{way:?}");
            eventually(async || origin.read(&a.cache).await == Ok(2)).await;
        }
    }

    async fn a_background_refresh_does_not_undo_it(fleet) {
        for way in WAYS {
            let policy = Policy::refresh(ms(50), MINUTE);
            let (a, b) = (Node::new(fleet.node().await, way, policy.clone()), Node::new(fleet.node().await, way, policy));
            let origin = Origin::new(1);
            origin.read(&a.cache).await.unwrap();
            sleep(ms(60)).await;
            assert_eq!(origin.held_read(&a.cache).await.await.unwrap(), Ok(1));

            b.write(way, &origin, 2).await.unwrap();
            origin.release();
            sleep(ms(20)).await;
            assert_eq!(origin.read(&b.cache).await, Ok(2), "{way:?}");
            eventually(async || origin.read(&a.cache).await == Ok(2)).await;
        }
    }

    async fn an_invalidated_value_does_not_stand_in_for_an_error(fleet) {
        for way in [Way::Key, Way::Tag, Way::Clear] {
            let node = Node::new(fleet.node().await, way, Policy::ttl(ms(20)).stale_if_error(MINUTE));
            let origin = Origin::new(1);
            origin.read(&node.cache).await.unwrap();
            sleep(ms(30)).await;
            origin.fail(true);
            assert_eq!(origin.read(&node.cache).await, Ok(1));
            node.write(way, &origin, 2).await.unwrap();
            assert_eq!(origin.read(&node.cache).await, Err(Failure::Origin), "{way:?}");
        }
    }

    /// A writer's node must read its own write at once, and every node must in the end.
    async fn invalidations_raced_against_loads_are_never_lost(fleet) {
        for way in WAYS {
            let mut nodes = Vec::new();
            for _ in 0..4 {
                nodes.push(Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            }
            let row = Arc::new(AtomicU64::new(0));
            let read = |cache: Cache<u64, u64>, row: Arc<AtomicU64>, naps: u8| async move {
                let load = async || {
                    let value = row.load(SeqCst);
                    for _ in 0..naps {
                        tokio::task::yield_now().await;
                    }
                    Ok::<_, Failure>(value)
                };
                cache.get_or_load(&1, load).await.unwrap()
            };
            let (mut rng, unused) = (fastrand::Rng::with_seed(5), Origin::new(0));
            for version in 1..=50 {
                nodes[rng.usize(..4)].cache.invalidate(&1).await.unwrap();
                let racers: Vec<_> = nodes.iter().map(|node| tokio::spawn(read(node.cache.clone(), row.clone(), rng.u8(..)))).collect();
                for _ in 0..rng.u8(..) {
                    tokio::task::yield_now().await;
                }
                let writer = &nodes[rng.usize(..4)];
                row.store(version, SeqCst);
                writer.write(way, &unused, version).await.unwrap();
                assert_eq!(read(writer.cache.clone(), row.clone(), 0).await, version, "{way:?}");
                all(racers).await;
                for node in &nodes {
                    eventually(async || read(node.cache.clone(), row.clone(), 0).await == version).await;
                }
            }
        }
    }

    async fn a_load_within_hold_off_is_shared_but_not_kept(fleet) {
        for way in [Way::Key, Way::Tag, Way::Clear] {
            let policy = Policy::ttl(MINUTE).hold_off(ms(1000));
            let (a, b) = (Node::new(fleet.node().await, way, policy.clone()), Node::new(fleet.node().await, way, policy));
            let origin = Origin::new(0);
            // The replica lags, and still has 1.
            a.write(way, &origin, 1).await.unwrap();
            let first = origin.held_read(&b.cache).await;
            let waiters = origin.waiters(&[a.cache.clone(), b.cache.clone()], 3).await;
            origin.release();
            assert_eq!((first.await.unwrap(), all(waiters).await), (Ok(1), vec![Ok(1); 6]));
            assert_eq!(origin.loads(), 1, "{way:?}");

            origin.set(2);
            assert_eq!((origin.read(&a.cache).await, origin.read(&b.cache).await), (Ok(2), Ok(2)), "{way:?}");
            sleep(ms(1000)).await;
            origin.read(&a.cache).await.unwrap();
            let loads = origin.loads();
            origin.read(&b.cache).await.unwrap();
            assert_eq!(origin.loads(), loads, "{way:?}");
        }
    }

    async fn put_serves_every_node_without_a_load(fleet) {
        let [a, b] = fleet.caches(Policy::ttl(MINUTE).hold_off(MINUTE)).await;
        let origin = Origin::new(1);
        origin.read(&b).await.unwrap();
        a.put(&1, 5).await.unwrap();
        assert_eq!(origin.read(&a).await, Ok(5));
        eventually(async || origin.read(&b).await == Ok(5)).await;
        assert_eq!(origin.loads(), 1);
    }

    async fn a_dropped_guard_invalidates(fleet) {
        let [a, b] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(1);
        origin.read(&a).await.unwrap();
        origin.read(&b).await.unwrap();
        let guard = a.invalidate_on_drop(&1);
        origin.set(2);
        assert_eq!(origin.read(&a).await, Ok(1));
        drop(guard);
        assert_eq!(origin.read(&a).await, Ok(2));
        eventually(async || origin.read(&b).await == Ok(2)).await;
    }

    async fn a_tag_spans_caches_and_spares_other_keys(fleet) {
        let node = fleet.node().await;
        let caches = ["a", "b"].map(|name| node.cache::<u64, u64>(name, Policy::ttl(MINUTE)).tags(|id| [format!("user:{id}")]));
        let origin = Origin::new(1);
        let read_all = async || {
            let reads = caches.iter().flat_map(|cache| [&1, &2].map(|id| cache.get_or_load(id, || origin.clone().load())));
            futures::future::try_join_all(reads).await.unwrap()
        };
        read_all().await;
        origin.set(2);
        node.invalidate_tag("user:1").await.unwrap();
        assert_eq!(read_all().await, [2, 1, 2, 1]);
    }

    async fn local_values_are_invalidated_on_every_node(fleet) {
        let nodes = [fleet.node().await, fleet.node().await];
        let [a, b] = nodes.each_ref().map(|node| node.local_cache::<u64, u64>("local", Policy::ttl(MINUTE)));
        let origin = Origin::new(1);
        origin.read(&b).await.unwrap();
        origin.set(2);
        a.invalidate(&1).await.unwrap();
        eventually(async || origin.read(&b).await == Ok(2)).await;
        a.put(&1, 3).await.unwrap();
        assert_eq!(origin.read(&a).await, Ok(3));
    }
}

#[tokio::test(start_paused = true)]
async fn clear_works_on_a_frozen_clock() {
    let (cache, origin) = (Backend::for_tests().cache("rows", Policy::ttl(MINUTE)), Origin::new(1));
    origin.hold(1);
    let old = origin.spawn_read(&cache);
    tokio::task::yield_now().await;
    origin.set(2);
    cache.clear().await.unwrap();
    origin.release();
    assert_eq!(old.await.unwrap(), Ok(1));
    assert_eq!((origin.read(&cache).await, origin.read(&cache).await), (Ok(2), Ok(2)));
    assert_eq!(origin.loads(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_zero_that_arrives_two_minutes_after_the_grant_is_not_kept() {
    let (cache, origin) =
        (Backend::for_tests().cache("credit", Policy::negative(|n| *n == 0)), Origin::new(0));
    let old = origin.held_read(&cache).await;
    origin.set(50);
    cache.invalidate(&1).await.unwrap();
    sleep(2 * MINUTE).await;
    origin.release();
    assert_eq!(old.await.unwrap(), Ok(0));
    assert_eq!(origin.read(&cache).await, Ok(50));
}

on_redis! {
    async fn a_zero_that_outlives_hold_off_and_the_key_is_not_kept(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let policy = Policy::negative(|n| *n == 0).hold_off(ms(50));
        let (deaf, [other]) = (node.cache("rows", policy.clone()), fleet.caches(policy).await);
        let origin = Origin::new(0);
        let old = origin.held_read(&deaf).await;
        proxy.pause(Lane::Notices);
        origin.set(50);
        other.invalidate(&1).await.unwrap();
        eventually(async || fleet.redis().keys("*rows#*").is_empty()).await;
        origin.release();
        assert_eq!(old.await.unwrap(), Ok(0));
        assert_eq!((origin.read(&other).await, origin.read(&deaf).await), (Ok(50), Ok(50)));
    }

    async fn a_read_does_not_overtake_an_invalidation_on_its_way(fleet) {
        for way in WAYS {
            let (backend, proxy) = fleet.proxied().await;
            let (a, b) = (Node::new(backend, way, Policy::ttl(MINUTE)), Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            let origin = Origin::new(1);
            origin.read(&a.cache).await.unwrap();
            origin.read(&b.cache).await.unwrap();

            proxy.rule(|command| if command.is_invalidation() { Fate::Refuse } else { Fate::Pass });
            assert!(matches!(a.write(way, &origin, 2).await, Err(Error::Unconfirmed(_))));
            assert_eq!(a.backend.health().pending_invalidations, 1);
            assert_eq!(origin.read(&a.cache).await, Ok(2), "{way:?}");

            proxy.heal();
            eventually(async || origin.read(&b.cache).await == Ok(2)).await;
            eventually(async || a.backend.health().pending_invalidations == 0).await;
            assert_eq!(origin.read(&a.cache).await, Ok(2), "{way:?}");
        }
    }

    async fn under_lock_a_read_waits_for_an_invalidation_on_its_way_and_loads_once(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        proxy.rule(|command| if command.is_invalidation() { Fate::Delay(ms(20)) } else { Fate::Pass });
        let cache = node.cache("rows", Policy::lock(MINUTE));
        origin.read(&cache).await.unwrap();
        origin.set(2);
        let (invalidated, read) = tokio::join!(biased; cache.invalidate(&1), origin.read(&cache));
        assert_eq!((invalidated.is_ok(), read), (true, Ok(2)));
        assert_eq!((origin.read(&cache).await, origin.loads()), (Ok(2), 2));
    }

    async fn a_slow_reply_does_not_undo_a_notice(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let (slow, [other]) = (node.cache("rows", Policy::ttl(MINUTE)), fleet.caches(Policy::ttl(MINUTE)).await);
        let origin = Origin::new(1);
        origin.read(&other).await.unwrap();
        slow.get_or_load(&2, || origin.clone().load()).await.unwrap();

        proxy.pause(Lane::Replies);
        let overtaken = origin.spawn_read(&slow);
        eventually(async || proxy.is_holding(Lane::Replies)).await;
        origin.set(2);
        other.invalidate(&1).await.unwrap();
        // Notices arrive in order, so this one's effect shows that the first has arrived.
        other.invalidate(&2).await.unwrap();
        eventually(async || slow.stats().entries == 0).await;
        proxy.heal();
        overtaken.await.unwrap().unwrap();
        assert_eq!(origin.read(&slow).await, Ok(2));
    }

    async fn an_invalidation_lands_though_the_idle_connection_was_closed(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let (a, [b]) = (node.cache::<u64, u64>("rows", Policy::ttl(MINUTE)), fleet.caches(Policy::ttl(MINUTE)).await);
        let origin = Origin::new(1);
        origin.read(&b).await.unwrap();
        origin.set(2);
        proxy.cut(Lane::Requests);
        a.invalidate(&1).await.unwrap();
        eventually(async || origin.read(&b).await == Ok(2)).await;
    }

    async fn a_cancelled_invalidation_still_lands(fleet) {
        let [a, b] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(1);
        origin.read(&b).await.unwrap();
        origin.set(2);
        let _ = futures::FutureExt::now_or_never(a.invalidate(&1));
        drop(a);
        eventually(async || origin.read(&b).await == Ok(2)).await;
    }

    async fn a_full_retry_queue_collapses_into_a_clear(fleet) {
        for way in [Way::Key, Way::Tag] {
            let (backend, proxy) = fleet.proxied().await;
            let (a, b) = (Node::new(backend, way, Policy::ttl(MINUTE)), Node::new(fleet.node().await, way, Policy::ttl(MINUTE)));
            let origin = Origin::new(1);
            origin.read(&b.cache).await.unwrap();
            proxy.isolate();
            a.write(way, &origin, 2).await.unwrap_err();
            for id in 2..25_000 {
                match way {
                    Way::Key => a.cache.invalidate(&id).await.unwrap_err(),
                    _ => a.backend.invalidate_tag(&id.to_string()).await.unwrap_err(),
                };
            }
            assert!(a.backend.health().pending_invalidations <= 10_000);
            proxy.heal();
            while a.backend.health().pending_invalidations > 0 {
                tokio::time::sleep(ms(10)).await;
            }
            eventually(async || origin.read(&b.cache).await == Ok(2)).await;
        }
    }
}
