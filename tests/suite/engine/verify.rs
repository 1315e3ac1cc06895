//! `verify`.

use std::collections::HashSet;

use cache_core::{Backend, Policy, cached};
use tokio::time::sleep;

use crate::harness::*;

on_both! {
    async fn a_write_with_no_invalidation_is_found_counted_and_mended_on_every_node(fleet) {
        let (origin, policy) = (Origin::new(1), Policy::ttl(MINUTE).verify(1.0));
        let [a, b] = fleet.caches(policy).await;
        for _ in 0..3 {
            assert_eq!((origin.read(&a).await, origin.read(&b).await), (Ok(1), Ok(1)));
        }
        assert!(a.stats().verified >= 2 && a.stats().diverged == 0);
        origin.set(2);
        assert_eq!(origin.read(&a).await, Ok(2));
        eventually(async || b.inspect(&1).await.unwrap().tier.is_none()).await;
        eventually(async || a.stats().diverged == 1).await;
    }

    async fn a_difference_that_a_late_invalidation_explains_is_not_counted(fleet) {
        let origin = Origin::new(1);
        let [a, b] = fleet.caches(Policy::ttl(MINUTE).verify(1.0)).await;
        origin.read(&a).await.unwrap();
        origin.set(2);
        assert_eq!(origin.read(&a).await, Ok(2));
        b.invalidate(&1).await.unwrap();
        sleep(ms(1500)).await;
        assert_eq!((a.stats().verified, a.stats().diverged), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_share_holds_and_a_failed_check_is_still_a_hit() {
    let origin = Origin::new(1);
    let cache = Backend::for_tests().cache("rows", Policy::ttl(MINUTE).verify(0.1));
    origin.read(&cache).await.unwrap();
    origin.fail(true);
    for _ in 0..5000 {
        assert_eq!(origin.read(&cache).await, Ok(1));
    }
    assert!((350..650).contains(&origin.loads()) && cache.stats().hits == 5000);
    assert!(Policy::<u64>::ttl(MINUTE).verify(1.5).validate().is_err());
}

#[cached(verify = 1.0, skip(origin))]
async fn members(team: &str, origin: &Origin) -> Result<HashSet<u64>, Failure> {
    Ok((0..50).chain([origin.clone().load().await?]).collect())
}

#[tokio::test(start_paused = true)]
async fn the_log_has_the_key_and_the_age_but_no_value_and_a_sets_order_is_no_difference() {
    let (log, origin) = (Log::start(tracing::Level::WARN), Origin::new(111_111));
    let test = async {
        for _ in 0..5 {
            members("red", &origin).await.unwrap();
            sleep(secs(2)).await;
        }
        assert_eq!((members_cache().stats().verified, log.text()), (4, String::new()));
        origin.set(222_222);
        members("red", &origin).await.unwrap();
        sleep(secs(2)).await;
    };
    Backend::for_tests().scope(test).await;
    let text = log.text();
    assert!(text.contains("'red'") && text.contains("10s") && !text.contains("111111"), "{text}");
}
