//! Lifetimes: each strategy's, and promise 7.

use cache_core::{Backend, Cache, Policy};
use tokio::time::{advance, sleep};

use crate::harness::*;

fn paused(policy: Policy<u64>) -> Cache<u64, u64> {
    Backend::for_tests().cache("rows", policy)
}

on_both! {
    async fn none_is_kept_for_empty_ttl(fleet) {
        let [a, b] = fleet.caches::<2, Option<u64>>(Policy::ttl(MINUTE).empty_ttl(ms(600))).await;
        let origin = Origin::new(1);
        let read = async |cache: &Cache<u64, _>| cache.get_or_load(&1, async || origin.clone().load().await.map(|_| None)).await;
        assert_eq!([read(&a).await, read(&a).await, read(&b).await], [Ok(None); 3]);
        assert_eq!(origin.loads(), 1);
        sleep(ms(610)).await;
        assert_eq!((read(&b).await, read(&a).await, origin.loads()), (Ok(None), Ok(None), 2));
    }

    async fn a_copy_expires_with_its_original(fleet) {
        let [a, b] = fleet.caches(Policy::ttl(ms(1000)).jitter(0.0)).await;
        let origin = Origin::new(1);
        origin.read(&a).await.unwrap();
        origin.set(2);
        sleep(ms(400)).await;
        assert_eq!(origin.read(&b).await, Ok(1));
        sleep(ms(605)).await;
        assert_eq!(origin.read(&b).await, Ok(2));
    }

    async fn stale_readers_on_three_nodes_cause_one_refresh(fleet) {
        let caches: [_; 3] = fleet.caches(Policy::refresh(ms(1000), MINUTE)).await;
        let origin = Origin::new(1);
        for cache in &caches {
            origin.read(cache).await.unwrap();
        }
        origin.set(2);
        sleep(ms(1010)).await;
        origin.hold(usize::MAX);
        assert_eq!(promptly(all(origin.waiters(&caches, 100).await)).await, vec![Ok(1); 300]);
        origin.reaches(2).await;
        origin.release();
        for cache in &caches {
            eventually(async || origin.read(cache).await == Ok(2)).await;
        }
        assert_eq!(origin.loads(), 2);
    }

    async fn nobody_waits_for_a_refresh_even_on_a_new_node_or_past_local_ttl(fleet) {
        let [a, b] = fleet.caches(Policy::refresh(ms(30), MINUTE).local_ttl(ms(200))).await;
        let origin = Origin::new(1);
        origin.read(&a).await.unwrap();
        sleep(ms(40)).await;
        assert_eq!(origin.held_read(&a).await.await.unwrap(), Ok(1));
        sleep(ms(300)).await;
        assert_eq!((promptly(origin.read(&a)).await, promptly(origin.read(&b)).await, origin.loads()), (Ok(1), Ok(1), 2));
    }

    async fn with_a_borrowed_loader_one_caller_refreshes_and_the_others_get_the_stale_value(fleet) {
        let [a, b] = fleet.caches(Policy::refresh(ms(30), MINUTE)).await;
        let origin = Origin::new(1);
        let read = async |cache: &Cache<u64, u64>| cache.get_or_load(&1, || origin.clone().load()).await;
        read(&a).await.unwrap();
        sleep(ms(40)).await;
        origin.set(2);
        origin.hold(1);
        let others = async {
            origin.reaches(2).await;
            let stale = [read(&a).await, read(&b).await];
            origin.release();
            stale
        };
        assert_eq!(promptly(async { tokio::join!(read(&a), others) }).await, (Ok(2), [Ok(1); 2]));
    }

    async fn a_key_loads_after_the_request_that_refreshed_it_was_dropped(fleet) {
        let [cache] = fleet.caches(Policy::refresh(ms(30), ms(500))).await;
        let origin = Origin::new(1);
        origin.read(&cache).await.unwrap();
        sleep(ms(40)).await;
        origin.hold(1);
        tokio::select! {
            _ = cache.get_or_load(&1, || origin.clone().load()) => panic!("the load is held"),
            () = origin.reaches(2) => origin.set(2),
        }
        sleep(ms(500)).await;
        assert_eq!(promptly(origin.read(&cache)).await, Ok(2));
    }

    async fn the_error_shows_once_stale_if_error_ends(fleet) {
        let [a, b] = fleet.caches(Policy::ttl(ms(50)).stale_if_error(ms(800))).await;
        let origin = Origin::new(1);
        origin.read(&a).await.unwrap();
        origin.fail(true);
        sleep(ms(60)).await;
        assert_eq!((origin.read(&a).await, origin.read(&b).await, origin.loads()), (Ok(1), Ok(1), 3));
        sleep(ms(800)).await;
        assert_eq!([origin.read(&a).await, origin.read(&b).await], [Err(Failure::Origin); 2]);
    }

    async fn a_stale_value_stands_in_for_a_load_that_hangs(fleet) {
        let policy = Policy::ttl(ms(20)).stale_if_error(MINUTE).wait(ms(100)).max_load(ms(400)).local_ttl(ms(50));
        let caches: [_; 2] = fleet.caches(policy).await;
        let origin = Origin::new(1);
        origin.read(&caches[0]).await.unwrap();
        sleep(ms(30)).await;
        origin.set(2);
        let hung = origin.held_read(&caches[0]).await;
        assert_eq!(promptly(all(origin.waiters(&caches, 2).await)).await, vec![Ok(1); 4]);
        assert_eq!(promptly(hung).await.unwrap(), Ok(1));
    }

    async fn a_declined_result_removes_the_quota_before_it(fleet) {
        let [a, b] = fleet.caches(Policy::quota(|n| *n).ttl(ms(300)).stale_if_error(MINUTE)).await;
        let origin = Origin::new(6000);
        assert_eq!((origin.read(&a).await, origin.read(&b).await), (Ok(6000), Ok(6000)));
        sleep(ms(310)).await;
        origin.set(0);
        assert_eq!(origin.read(&a).await, Ok(0));
        origin.fail(true);
        assert_eq!([origin.read(&b).await, origin.read(&a).await], [Err(Failure::Origin); 2]);
    }

    async fn negative_keeps_only_what_is_empty(fleet) {
        let [a, b] = fleet.caches(Policy::negative(|n| *n == 0)).await;
        let origin = Origin::new(3);
        for _ in 0..3 {
            assert_eq!(origin.read(&a).await, Ok(3));
        }
        eventually(async || b.inspect(&1).await.unwrap().loading.is_none()).await;
        origin.set(0);
        // The first zero only clears the pass mark, since it held no lease.
        for cache in [&a, &a, &a, &b] {
            assert_eq!(origin.read(cache).await, Ok(0));
        }
        assert_eq!(origin.loads(), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_is_kept_for_as_long_as_it_should_last() {
    for (amount, seconds) in [(100, 1), (500, 5), (6000, 60), (1_000_000, 1200)] {
        let (cache, origin) = (paused(Policy::quota(|n| *n)), Origin::new(amount));
        origin.read(&cache).await.unwrap();
        origin.set(0);
        advance(secs(seconds) - ms(1)).await;
        assert_eq!(origin.read(&cache).await, Ok(amount));
        advance(ms(1)).await;
        assert_eq!(origin.read(&cache).await, Ok(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_refresh_backs_off_and_never_extends_ttl() {
    let (cache, origin) = (paused(Policy::refresh(MINUTE, 3 * MINUTE)), Origin::new(1));
    origin.read(&cache).await.unwrap();
    origin.fail(true);
    for _ in 0..1800 {
        assert_eq!(origin.read(&cache).await, Ok(1));
        sleep(ms(100)).await;
    }
    assert!((5..12).contains(&origin.loads()), "{} loads", origin.loads());
    assert_eq!(origin.read(&cache).await, Err(Failure::Origin));
}

#[tokio::test(start_paused = true)]
async fn a_pass_mark_ends_by_itself() {
    let (cache, origin) = (paused(Policy::quota(|n| *n)), Origin::new(5));
    origin.read(&cache).await.unwrap();
    assert!(cache.inspect(&1).await.unwrap().passing);
    advance(secs(5)).await;
    origin.set(6000);
    assert_eq!(
        (origin.read(&cache).await, origin.read(&cache).await, origin.loads()),
        (Ok(6000), Ok(6000), 2)
    );
}

#[tokio::test]
async fn the_local_tier_keeps_to_its_capacity() {
    let backend = Backend::memory();
    let counted = backend.cache::<u64, String>("counted", Policy::ttl(MINUTE).capacity(100));
    let weighed = backend
        .cache::<u64, String>("weighed", Policy::ttl(MINUTE).capacity(5000).weigher(String::len));
    for key in 0..1000 {
        for cache in [&counted, &weighed] {
            cache.get_or_load(&key, async || Ok::<_, Failure>("x".repeat(100))).await.unwrap();
        }
    }
    assert_eq!((counted.stats().entries, counted.stats().evictions), (100, 900));
    assert_eq!((weighed.stats().entries, weighed.stats().weight), (50, 5000));
}
