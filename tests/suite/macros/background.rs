//! What a refresh takes along, and which errors a stale value stands in for.

use std::collections::HashMap;

use cache_core::{Backend, Policy, cached};
use tokio::time::sleep;

use super::scoped;
use crate::harness::*;

tokio::task_local!(static TENANT: u64);

fn tenant() -> u64 {
    TENANT.try_with(|tenant| *tenant).unwrap_or(0)
}

#[cached(strategy = "refresh", refresh_after = "1s", key = (tenant() as u64), skip(db))]
async fn settings(db: &Origin) -> Loaded {
    Ok(100 * tenant() + db.clone().load().await?)
}

async fn after_a_refresh() -> Loaded {
    let db = Origin::new(1);
    let reads = async {
        settings(&db).await?;
        db.set(2);
        sleep(secs(2)).await;
        assert_eq!(settings(&db).await, Ok(701));
        sleep(ms(10)).await;
        settings(&db).await
    };
    TENANT.scope(7, reads).await
}

scoped! {
    async fn a_refresh_keeps_the_task_locals_that_are_carried() {
        Backend::current().carry(&TENANT);
        assert_eq!(after_a_refresh().await, Ok(702));
    }

    async fn a_refresh_whose_key_would_differ_is_dropped() {
        assert_eq!(after_a_refresh().await, Ok(701));
    }

    async fn stale_ids_are_refreshed_together() {
        #[cached(strategy = "refresh", refresh_after = "1s", batch = ids, key = (ids, region), skip(db))]
        async fn prices(db: &Origin, region: String, ids: &[u64]) -> Result<HashMap<u64, u64>, Failure> {
            let price = db.clone().load().await? + region.len() as u64;
            Ok(ids.iter().map(|id| (*id, price)).collect())
        }

        let db = Origin::new(1);
        let total = async || prices(&db, String::new(), &[1, 2, 3]).await.unwrap().values().sum::<u64>();
        total().await;
        db.set(2);
        sleep(secs(2)).await;
        assert_eq!(total().await, 3);
        sleep(ms(10)).await;
        assert_eq!((total().await, db.loads()), (6, 2));
    }

    async fn stale_if_tells_a_deleted_row_from_an_outage() {
        #[cached(ttl = "1s", stale_if_error = "1m", stale_if = |error| *error == Failure::Timeout, skip(result))]
        async fn row(result: Loaded) -> Loaded {
            result
        }

        let policy = Policy::ttl(secs(1)).stale_if_error(MINUTE).stale_if(|error: &Failure| *error == Failure::Timeout);
        let cache = Backend::current().cache::<u64, u64>("rows", policy);
        let (slow, gone) = (Err(Failure::Timeout), Err(Failure::Origin));
        for (result, expected) in [(Ok(1), Ok(1)), (slow, Ok(1)), (gone, gone), (slow, slow)] {
            assert_eq!([row(result).await, cache.get_or_load(&1, async || result).await], [expected; 2]);
            sleep(secs(2)).await;
        }
    }
}
