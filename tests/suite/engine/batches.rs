//! `get_many_or_load`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cache_core::{Cache, Policy};
use cache_tests::Lane;
use tokio::time::sleep;

use crate::harness::*;

type Prices = Cache<u64, Option<u64>>;

/// Has a price for every id that is not a multiple of ten, and notes what it is asked.
#[derive(Clone, Default)]
struct Table {
    origin: Origin,
    asked: Arc<Mutex<Vec<Vec<u64>>>>,
}

fn prices(ids: impl IntoIterator<Item = u64>) -> HashMap<u64, u64> {
    ids.into_iter().filter(|id| id % 10 != 0).map(|id| (id, 2 * id)).collect()
}

impl Table {
    fn get(
        &self,
        cache: &Prices,
        ids: impl IntoIterator<Item = u64>,
    ) -> tokio::task::JoinHandle<Result<HashMap<u64, u64>, Failure>> {
        let (table, cache, ids) = (self.clone(), cache.clone(), Vec::from_iter(ids));
        let load = move |missing: Vec<u64>| {
            table.asked.lock().unwrap().push(missing.clone());
            let origin = table.origin.clone();
            async move { origin.load().await.map(|_| prices(missing)) }
        };
        tokio::spawn(async move { cache.get_many_or_load(&ids, load).await })
    }

    fn asked(&self) -> Vec<Vec<u64>> {
        self.asked.lock().unwrap().clone()
    }
}

on_both! {
    async fn the_loader_runs_once_with_only_the_missing_ids(fleet) {
        let ([a, b], table) = (fleet.caches(Policy::ttl(MINUTE).empty_ttl(ms(700))).await, Table::default());
        a.get_or_load(&2, async || Ok::<_, ()>(Some(4))).await.unwrap();
        assert_eq!(table.get(&a, [3, 2, 10, 1, 3]).await.unwrap(), Ok(prices([1, 2, 3])));
        assert_eq!(table.get(&b, [1, 10, 4]).await.unwrap(), Ok(prices([1, 4])));
        assert_eq!(table.get(&b, []).await.unwrap(), Ok(prices([])));
        assert_eq!(b.get_or_load(&3, async || Err(())).await, Ok(Some(6)));
        sleep(ms(710)).await;
        table.get(&a, [1, 10]).await.unwrap().unwrap();
        assert_eq!(table.asked(), [vec![3, 10, 1], vec![4], vec![10]]);
    }

    async fn overlapping_batches_load_each_id_once_and_do_not_deadlock(fleet) {
        let (caches, table): ([Prices; 3], _) = (fleet.caches(Policy::lock(MINUTE)).await, Table::default());
        let mut rng = fastrand::Rng::with_seed(6);
        for round in 0..20 {
            let batches = (0..6).map(|at| {
                let mut ids: Vec<u64> = (round * 100..round * 100 + 60).collect();
                rng.shuffle(&mut ids);
                (table.get(&caches[at % 3], ids[..40].to_vec()), ids[..40].to_vec())
            });
            for (batch, ids) in batches.collect::<Vec<_>>() {
                assert_eq!(promptly(batch).await.unwrap(), Ok(prices(ids)));
            }
        }
        let mut asked = table.asked().concat();
        asked.sort_unstable();
        assert!(asked.len() > 1000 && asked.windows(2).all(|pair| pair[0] != pair[1]));
    }

    async fn a_batch_fills_its_own_ids_before_it_waits_and_takes_over_failed_ones(fleet) {
        let ([a, b], table) = (fleet.caches(Policy::ttl(MINUTE)).await, Table::default());
        table.origin.fail(true);
        table.origin.hold(1);
        let failing = table.get(&a, [1, 2]);
        table.origin.reaches(1).await;
        table.origin.fail(false);
        let waiting = table.get(&b, [1, 2, 3]);
        table.origin.reaches(2).await;
        assert_eq!(promptly(table.get(&a, [3])).await.unwrap(), Ok(prices([3])));
        table.origin.release();
        assert_eq!((failing.await.unwrap(), promptly(waiting).await.unwrap()), (Err(Failure::Origin), Ok(prices([1, 2, 3]))));
    }

    async fn an_invalidation_during_a_batch_wins_for_its_id_alone(fleet) {
        let ([a, b], table) = (fleet.caches(Policy::ttl(MINUTE)).await, Table::default());
        table.origin.hold(1);
        let batch = table.get(&a, [1, 2]);
        table.origin.reaches(1).await;
        b.invalidate(&2).await.unwrap();
        table.origin.release();
        batch.await.unwrap().unwrap();
        table.get(&b, [1, 2]).await.unwrap().unwrap();
        assert_eq!(table.asked(), [vec![1, 2], vec![2]]);
    }

    async fn ten_thousand_ids_work(fleet) {
        let (caches, table): ([Prices; 2], _) = (fleet.caches(Policy::ttl(MINUTE).lease(MINUTE)).await, Table::default());
        for cache in &caches {
            assert!(table.get(cache, 0..10_000).await.unwrap() == Ok(prices(0..10_000)));
        }
        assert_eq!((table.origin.loads(), caches[1].stats().redis_errors), (1, 0));
    }
}

on_redis! {
    /// Each round lets out the replies to all that the node could send without them.
    async fn a_hundred_ids_take_as_many_round_trips_as_one(fleet) {
        let mut rounds = Vec::new();
        for ids in [0..1, 1..2, 100..200] {
            let ((node, proxy), table) = (fleet.proxied().await, Table::default());
            let cache = node.cache::<u64, _>("rows", Policy::ttl(MINUTE).lease(MINUTE).local_ttl(60 * MINUTE)).tags(|id| [format!("price:{id}")]);
            proxy.take_log();
            proxy.pause(Lane::Replies);
            let (batch, mut trips) = (table.get(&cache, ids), 0);
            while !batch.is_finished() {
                sleep(ms(300)).await;
                trips += usize::from(proxy.take_script_count() > 0);
                proxy.flush(Lane::Replies);
            }
            rounds.push(trips);
        }
        // The first run only teaches Redis the scripts.
        assert_eq!(rounds[1..], [3, 3]);
    }
}
