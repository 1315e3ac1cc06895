//! Promise 14, and the races between writes to one key.

use cache_core::{Backend, Cache, Policy, cached, invalidates};

use crate::harness::*;

/// Lets a write land late, and checks that every node has it a second later.
async fn assert_late_commit_is_seen(origin: &Origin, caches: &[Cache<u64, u64>]) {
    // Let the notice arrive, so that each node reads the old row anew.
    tokio::time::sleep(ms(100)).await;
    for cache in caches {
        assert_eq!(origin.read(cache).await, Ok(1));
    }
    origin.set(2);
    tokio::time::sleep(secs(1)).await;
    let loads = origin.loads();
    for cache in caches.iter().cycle().take(6) {
        assert_eq!(origin.read(cache).await, Ok(2));
    }
    assert!(origin.loads() <= loads + 2, "a second is still a cache");
}

#[cached(strategy = "preload", skip(origin))]
async fn table(origin: &Origin) -> Loaded {
    origin.clone().load().await
}

#[invalidates(table_cache(), clear)]
async fn update_table() -> Result<(), Failure> {
    Err(Failure::Timeout)
}

on_both! {
    async fn a_write_that_was_cancelled_may_still_land(fleet) {
        let (origin, caches) = (Origin::new(1), fleet.caches::<2, u64>(Policy::ttl(MINUTE)).await);
        origin.read(&caches[1]).await.unwrap();
        drop(caches[0].invalidate_on_drop(&1));
        // A later write, whose outcome is known, says nothing about the first.
        caches[1].put(&1, 1).await.unwrap();
        assert_late_commit_is_seen(&origin, &caches).await;
    }

    async fn a_write_that_failed_may_still_land(fleet) {
        #[invalidates(tags = ["row:{id}"])]
        async fn update(id: u64) -> Result<(), Failure> {
            let _ = id;
            Err(Failure::Timeout)
        }

        let nodes = [fleet.node().await, fleet.node().await];
        let policy = Policy::refresh(secs(30), MINUTE).stale_if_error(MINUTE);
        let caches = nodes.each_ref().map(|node| node.cache("rows", policy.clone()).tags(|id| [format!("row:{id}")]));
        nodes[0].scope(update(1)).await.unwrap_err();
        assert_late_commit_is_seen(&Origin::new(1), &caches).await;
    }

    async fn a_slow_load_does_not_carry_a_doubtful_row_to_later_callers(fleet) {
        let (origin, caches) = (Origin::new(1), fleet.caches::<2, u64>(Policy::ttl(MINUTE)).await);
        drop(caches[0].invalidate_on_drop(&1));
        tokio::time::sleep(ms(100)).await;
        let first = origin.held_read(&caches[0]).await;
        origin.set(2);
        tokio::time::sleep(ms(1050)).await;
        let later = origin.waiters(&caches, 2).await;
        origin.release();
        assert_eq!((first.await.unwrap(), all(later).await), (Ok(1), vec![Ok(2); 4]));
    }

    async fn an_old_load_that_declines_leaves_a_later_put_alone(fleet) {
        let [cache] = fleet.caches(Policy::ttl(MINUTE).lifetime(|n: &u64| (*n > 0).then_some(MINUTE))).await;
        let origin = Origin::new(0);
        let old = origin.held_read(&cache).await;
        cache.put(&1, 5).await.unwrap();
        origin.release();
        assert_eq!(old.await.unwrap(), Ok(0));
        assert_eq!(origin.read(&cache).await, Ok(5));
    }
}

on_redis! {
    async fn preloaded_data_follows_a_late_write_whose_node_has_left(fleet) {
        let (writer, origin) = (fleet.node().await, Origin::new(1));
        writer.scope(update_table()).await.unwrap_err();
        writer.shutdown().await;
        let reader = fleet.node().await;
        assert_eq!(reader.scope(table(&origin)).await, Ok(1));
        origin.set(2);
        eventually(async || reader.scope(table(&origin)).await == Ok(2)).await;
    }

    async fn an_invalidation_wins_over_an_earlier_put_that_it_overtakes(fleet) {
        let [cache, other] = fleet.caches::<2, u64>(Policy::ttl(MINUTE)).await;
        // The first poll leaves the put waiting for the cache's token.
        let mut put = Box::pin(cache.put(&1, 1));
        assert!(futures::FutureExt::now_or_never(&mut put).is_none());
        cache.invalidate(&1).await.unwrap();
        put.await.unwrap();
        assert_eq!([Origin::new(2).read(&other).await, Origin::new(2).read(&cache).await], [Ok(2); 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_doubt_ends_after_a_minute() {
    let (origin, cache) =
        (Origin::new(1), Backend::for_tests().cache("rows", Policy::ttl(10 * MINUTE)));
    drop(cache.invalidate_on_drop(&1));
    for _ in 0..200 {
        origin.read(&cache).await.unwrap();
        tokio::time::advance(secs(1)).await;
    }
    assert_eq!(origin.loads(), 61);
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_to_preloaded_data_may_still_land() {
    let origin = Origin::new(1);
    let test = async {
        update_table().await.unwrap_err();
        assert_eq!(table(&origin).await, Ok(1));
        origin.set(2);
        tokio::time::sleep(ms(1001)).await;
        assert_eq!(table(&origin).await, Ok(2));
    };
    Backend::for_tests().scope(test).await;
}

#[tokio::test(start_paused = true)]
async fn the_default_quota_does_not_overspend() {
    let cache = Backend::for_tests().cache::<u64, i64>("credit", Policy::quota(|left: &i64| *left));
    let mut balance = 150;
    for _ in 0..900 {
        if cache.get_or_load(&1, async || Ok::<_, ()>(balance)).await.unwrap() > 0 {
            balance -= 1;
        }
        tokio::time::advance(secs(1) / 90).await;
    }
    assert_eq!(balance, 0);
}

#[tokio::test(start_paused = true)]
async fn preloaded_data_that_is_slow_to_load_serves_while_a_write_is_in_doubt() {
    #[cached(strategy = "preload")]
    async fn table() -> u8 {
        tokio::time::sleep(ms(2500)).await;
        7
    }

    #[invalidates(table_cache(), clear)]
    async fn update() -> Loaded {
        Err(Failure::Timeout)
    }

    let calls = async {
        update().await.unwrap_err();
        tokio::time::timeout(secs(6), futures::future::join_all((0..10).map(|_| table())))
            .await
            .unwrap()
    };
    assert_eq!(Backend::for_tests().scope(calls).await, [7; 10]);
}
