//! Promises 2 to 5: who loads, who waits, and what the waiters get.

use std::sync::Arc;

use cache_core::{Backend, Cache, Loader, Policy, Tier};
use tokio::sync::Barrier;
use tokio::time::{Instant, sleep};

use crate::harness::*;

fn try_read(origin: &Origin, cache: &Cache<u64, u64>) -> tokio::task::JoinHandle<Loaded> {
    let (origin, cache) = (origin.clone(), cache.clone());
    tokio::spawn(async move { cache.try_get_or_load(&1, || origin.load()).await })
}

on_both! {
    async fn a_thousand_callers_on_four_nodes_cause_one_load(fleet) {
        let caches: [_; 4] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        origin.hold(usize::MAX);
        let callers = origin.waiters(&caches, 250).await;
        origin.release();
        assert_eq!(promptly(all(callers)).await, vec![Ok(7); 1000]);
        assert_eq!(origin.loads(), 1);
    }

    async fn waiters_of_an_aborted_load_share_one_more(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        // This loader could borrow from its caller, so it is not handed on.
        let (cache, load) = (caches[0].clone(), origin.clone().load());
        origin.hold(1);
        let leader = tokio::spawn(async move { cache.get_or_load(&1, || load).await });
        origin.reaches(1).await;
        let waiters = origin.waiters(&caches, 5).await;
        leader.abort();
        assert_eq!(promptly(all(waiters)).await, vec![Ok(7); 10]);
        assert_eq!(origin.loads(), 2);
    }

    async fn waiters_of_a_load_that_panics_share_one_more(fleet) {
        let caches: [Cache<u64, u64>; 2] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        origin.hold(1);
        let (cache, doomed) = (caches[0].clone(), origin.clone());
        let leader = tokio::spawn(async move {
            cache.get_or_load(&1, async || doomed.load().await.map(|_| std::panic::resume_unwind(Box::new(())))).await
        });
        origin.reaches(1).await;
        let waiters = origin.waiters(&caches, 5).await;
        origin.release();
        assert!(leader.await.unwrap_err().is_panic());
        assert_eq!(promptly(all(waiters)).await, vec![Ok(7); 10]);
        assert_eq!(origin.loads(), 2);
    }

    async fn loads_of_different_keys_run_side_by_side(fleet) {
        let [cache] = fleet.caches(Policy::lock(MINUTE)).await;
        let barrier = Barrier::new(64);
        let keys: Vec<u64> = (0..64).collect();
        let loads = keys.iter().map(|key| cache.get_or_load(key, async || Ok::<_, Failure>(barrier.wait().await.is_leader())));
        assert_eq!(promptly(futures::future::try_join_all(loads)).await.unwrap().len(), 64);
    }

    async fn waiters_for_a_declined_result_load_side_by_side(fleet) {
        let caches: [_; 4] = fleet.caches(Policy::quota(|n| *n)).await;
        let origin = Origin::new(5);
        let leader = origin.held_read(&caches[0]).await;
        let waiters = origin.waiters(&caches, 5).await;
        origin.set(4);
        origin.hold(20);
        // All twenty are in the origin at once, so none is waiting for another.
        origin.reaches(21).await;
        origin.release();
        assert_eq!((leader.await.unwrap(), all(waiters).await), (Ok(5), vec![Ok(4); 20]));
    }

    async fn under_lock_declined_results_load_in_turn(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::lock(MINUTE).lifetime(|_| None)).await;
        let origin = Origin::new(5);
        origin.hold(1);
        let callers = origin.waiters(&caches, 2).await;
        for turn in 1..=4 {
            origin.reaches(turn).await;
            sleep(ms(30)).await;
            assert_eq!(origin.loads(), turn);
            origin.hold(1);
        }
        assert_eq!(all(callers).await, vec![Ok(5); 4]);
    }

    async fn one_waiter_retries_a_failed_load_for_all(fleet) {
        let caches: [_; 3] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        origin.fail(true);
        let leader = origin.held_read(&caches[0]).await;
        let waiters = origin.waiters(&caches, 4).await;
        origin.fail(false);
        origin.release();
        assert_eq!(leader.await.unwrap(), Err(Failure::Origin));
        assert_eq!(promptly(all(waiters)).await, vec![Ok(7); 12]);
        assert_eq!(origin.loads(), 2);
    }

    async fn after_two_failures_the_rest_load_for_themselves(fleet) {
        let caches: [_; 3] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        origin.fail(true);
        let leader = origin.held_read(&caches[0]).await;
        let waiters = origin.waiters(&caches, 4).await;
        origin.hold(1);
        origin.reaches(2).await;
        sleep(ms(150)).await;
        assert_eq!(origin.loads(), 2);
        origin.hold(11);
        origin.reaches(13).await;
        origin.release();
        assert_eq!((leader.await.unwrap(), all(waiters).await), (Err(Failure::Origin), vec![Err(Failure::Origin); 12]));
    }

    async fn those_who_waited_for_only_the_second_failure_still_share_a_load(fleet) {
        let caches: [_; 3] = fleet.caches(Policy::ttl(MINUTE)).await;
        let origin = Origin::new(7);
        origin.fail(true);
        let _leader = origin.held_read(&caches[0]).await;
        let _early = origin.waiters(&caches[1..], 1).await;
        origin.hold(1);
        origin.reaches(2).await;
        // Both nodes must know of the first failure before the late ones come.
        sleep(ms(300)).await;
        let late = origin.waiters(&caches[1..], 4).await;
        origin.fail(false);
        origin.hold(9);
        origin.reaches(4).await;
        sleep(ms(150)).await;
        // The early waiter who did not retry loads alone, beside one load for the late ones.
        assert_eq!(origin.loads(), 4);
        origin.release();
        assert_eq!(all(late).await, [Ok(7); 8]);
    }

    async fn under_lock_a_waiter_takes_over_from_a_failed_holder(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::lock(MINUTE).wait(secs(10))).await;
        let origin = Origin::new(7);
        origin.fail(true);
        let holder = origin.held_read(&caches[0]).await;
        let waiters: Vec<_> = caches.iter().cycle().take(10).map(|cache| try_read(&origin, cache)).collect();
        sleep(ms(100)).await;
        origin.fail(false);
        origin.release();
        assert_eq!((holder.await.unwrap(), promptly(all(waiters)).await), (Err(Failure::Origin), vec![Ok(7); 10]));
        assert_eq!(origin.loads(), 2);
    }

    async fn under_lock_waiters_time_out_unless_they_wait_their_turn(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::lock(MINUTE).wait(ms(100))).await;
        let origin = Origin::new(7);
        let holder = origin.held_read(&caches[0]).await;
        let patient = origin.waiters(&caches, 1).await;
        let started = Instant::now();
        let impatient = caches.iter().cycle().take(6).map(|cache| try_read(&origin, cache));
        assert_eq!(promptly(all(impatient)).await, vec![Err(Failure::Timeout); 6]);
        assert!(started.elapsed() >= ms(99));
        origin.release();
        assert_eq!((holder.await.unwrap(), all(patient).await, origin.loads()), (Ok(7), vec![Ok(7); 2], 1));
    }

    async fn after_wait_one_more_load_starts_and_the_first_fill_wins(fleet) {
        for waiting_node in [0, 1] {
            let caches: [_; 2] = fleet.caches(Policy::ttl(MINUTE).wait(ms(400))).await;
            let origin = Origin::new(1);
            caches[0].clear().await.unwrap();
            let hung = origin.held_read(&caches[0]).await;
            origin.set(2);
            let waiters = origin.waiters(&caches[waiting_node..=waiting_node], 10).await;
            assert_eq!(promptly(all(waiters)).await, vec![Ok(2); 10]);
            origin.release();
            assert_eq!(hung.await.unwrap(), Ok(1));
            assert_eq!((origin.read(&caches[0]).await, origin.read(&caches[1]).await, origin.loads()), (Ok(2), Ok(2), 2));
        }
    }

    async fn a_long_load_keeps_its_lease(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::ttl(MINUTE).lease(ms(450)).local_ttl(ms(100))).await;
        let origin = Origin::new(7);
        let leader = origin.held_read(&caches[0]).await;
        sleep(ms(1200)).await;
        let waiters = origin.waiters(&caches, 3).await;
        origin.release();
        assert_eq!((leader.await.unwrap(), all(waiters).await, origin.loads()), (Ok(7), vec![Ok(7); 6], 1));
    }

    async fn a_hung_load_loses_its_lease_after_max_load(fleet) {
        let caches: [_; 2] = fleet.caches(Policy::lock(MINUTE).lease(ms(150)).max_load(ms(300))).await;
        let origin = Origin::new(1);
        let hung = origin.held_read(&caches[0]).await;
        origin.set(2);
        assert_eq!(promptly(all(origin.waiters(&caches, 2).await)).await, vec![Ok(2); 4]);
        origin.release();
        assert_eq!((hung.await.unwrap(), origin.read(&caches[0]).await), (Ok(1), Ok(2)));
    }

    async fn a_loader_that_reads_its_own_key_does_not_hang(fleet) {
        let [cache] = fleet.caches(Policy::lock(MINUTE)).await;
        let inner = async || Ok::<_, Failure>(1);
        let outer = cache.get_or_load(&1, async || Ok::<_, Failure>(cache.get_or_load(&1, inner).await? + 1));
        assert_eq!(promptly(outer).await, Ok(2));
    }

    async fn stats_count_each_call_once(fleet) {
        let [cache] = fleet.caches(Policy::quota(|n| *n)).await;
        let origin = Origin::new(1000);
        let leader = origin.held_read(&cache).await;
        let waiters = origin.waiters(std::slice::from_ref(&cache), 2).await;
        origin.release();
        all(waiters.into_iter().chain([leader])).await;
        origin.read(&cache).await.unwrap();
        for _ in 0..3 {
            cache.get_or_load(&2, async || Ok::<_, Failure>(5)).await.unwrap();
        }
        let stats = cache.stats();
        assert_eq!((stats.hits, stats.misses, stats.passes, stats.waits, stats.loads, stats.entries), (1, 4, 2, 2, 4, 1));
    }

    async fn inspect_tells_the_tier_the_lifetime_and_the_loader(fleet) {
        let [a, b] = fleet.caches(Policy::refresh(MINUTE, 2 * MINUTE).jitter(0.0)).await;
        let (origin, alone) = (Origin::new(1), matches!(fleet, Fleet::InProcess(_)));
        assert_eq!(a.inspect(&1).await.unwrap(), Default::default());
        let read = origin.held_read(&a).await;
        assert_eq!(a.inspect(&1).await.unwrap().loading, Some(Loader::ThisNode));
        assert_eq!(b.inspect(&1).await.unwrap().loading, Some(if alone { Loader::ThisNode } else { Loader::AnotherNode }));
        origin.release();
        read.await.unwrap().unwrap();
        for (cache, tier) in [(a, Tier::Local), (b, if alone { Tier::Local } else { Tier::Shared })] {
            let found = cache.inspect(&1).await.unwrap();
            assert_eq!((found.tier, found.loading), (Some(tier), None));
            assert!(found.age.unwrap() < secs(5) && (secs(55)..=secs(61)).contains(&found.fresh_for.unwrap()));
            assert!((secs(115)..=secs(121)).contains(&found.ttl.unwrap()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_uncacheable_calls_end_within_two_loads() {
    let cache = Arc::new(Backend::for_tests().cache("live", Policy::quota(|n: &u64| *n)));
    let load = async || {
        sleep(ms(100)).await;
        Ok::<_, Failure>(5)
    };
    let started = Instant::now();
    futures::future::try_join_all((0..20).map(|_| cache.get_or_load(&1, load))).await.unwrap();
    assert_eq!(started.elapsed(), ms(200));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_extra_load_does_not_waste_the_first() {
    let (cache, origin) = (Backend::for_tests().cache("slow", Policy::ttl(MINUTE)), Origin::new(7));
    origin.hold(2);
    let first = origin.spawn_read(&cache);
    sleep(secs(1)).await;
    let second = origin.spawn_read(&cache);
    sleep(secs(11)).await;
    second.abort();
    sleep(secs(1)).await;
    origin.release();
    assert_eq!(
        (first.await.unwrap(), origin.read(&cache).await, origin.loads()),
        (Ok(7), Ok(7), 2)
    );
}

#[test]
fn a_flight_on_a_dead_runtime_strands_nobody() {
    let (cache, origin) = (Backend::memory().cache("rows", Policy::ttl(MINUTE)), Origin::new(7));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    drop(runtime().block_on(async { Some(origin.held_read(&cache).await) }));
    assert_eq!(runtime().block_on(async { promptly(origin.read(&cache)).await }), Ok(7));
}

on_redis! {
    async fn a_load_that_does_not_yield_keeps_its_lease(fleet) {
        let [cache] = fleet.caches(Policy::ttl(MINUTE).lease(secs(1))).await;
        let compute = async || {
            std::thread::sleep(ms(1600));
            Ok::<u64, ()>(1)
        };
        cache.get_or_load(&1, compute).await.unwrap();
        assert_eq!(cache.get_or_load(&1, async || Err(())).await, Ok(1));
    }

    async fn under_lock_nobody_times_out_behind_a_look_at_redis(fleet) {
        let [a, b] = fleet.caches(Policy::lock(MINUTE).wait(ms(0))).await;
        a.put(&1, 1).await.unwrap();
        let reads = (0..10).map(|_| b.try_get_or_load(&1, || Origin::new(2).load()));
        assert_eq!(futures::future::join_all(reads).await, [Ok(1); 10]);
    }

    async fn a_call_does_not_inherit_failures_from_before_it(fleet) {
        let ([cache], origin) = (fleet.caches(Policy::ttl(MINUTE)).await, Origin::new(1));
        for failing in [true, true, false, false] {
            origin.fail(failing);
            assert_eq!(origin.read(&cache).await.is_err(), failing);
        }
        assert_eq!(origin.loads(), 3);
    }
}
