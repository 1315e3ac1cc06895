//! `batch = ids`.

use std::collections::HashMap;
use std::sync::Mutex;

use cache_core::{Backend, Cache, Policy, cached};
use tokio::time::advance;

use super::scoped;
use crate::harness::*;

type Log = Mutex<Vec<Vec<u64>>>;

#[cached(batch = ids, skip(log), tags = ["price:{ids}"])]
async fn prices(log: &Log, ids: &[u64]) -> Result<HashMap<u64, u64>, Failure> {
    log.lock().unwrap().push(ids.to_vec());
    Ok(ids.iter().filter(|id| **id != 0).map(|id| (*id, 2 * id)).collect())
}

#[cached(cache = prices_cache())]
async fn price(id: u64) -> Result<Option<u64>, Failure> {
    Ok(Some(100 + id))
}

#[cached(strategy = "quota", batch = names, amount = |left| *left, weigher = |_| 8)]
async fn stock(warehouse: String, mut names: Vec<String>) -> HashMap<String, usize> {
    names.sort();
    names.into_iter().map(|name| (name.clone(), 50 * (name.len() + warehouse.len()))).collect()
}

struct Repo {
    names: Cache<u64, Option<String>>,
    log: Log,
}

impl Repo {
    #[cached(cache = self.names, batch = ids)]
    async fn many(&self, ids: &[u64]) -> Result<HashMap<u64, String>, Failure> {
        self.log.lock().unwrap().push(ids.to_vec());
        Ok(ids.iter().map(|id| (*id, format!("batch {id}"))).collect())
    }

    #[cached(cache = self.names)]
    async fn one(&self, id: u64) -> Result<Option<String>, Failure> {
        Ok(Some(format!("single {id}")))
    }
}

fn send<T: Send>(value: T) -> T {
    value
}

scoped! {
    async fn the_body_gets_only_the_missing_ids_and_absent_ones_last_for_empty_ttl() {
        let log = Log::default();
        assert_eq!(send(prices(&log, &[1, 0, 2])).await, Ok([(1, 2), (2, 4)].into()));
        assert_eq!(prices(&log, &[2, 0, 3]).await, Ok([(2, 4), (3, 6)].into()));
        prices_cache().invalidate(1).await.unwrap();
        Backend::current().invalidate_tag("price:3").await.unwrap();
        advance(MINUTE).await;
        prices(&log, &[0, 1, 2, 3]).await.unwrap();
        prices(&log, &[]).await.unwrap();
        assert_eq!(log.into_inner().unwrap(), [vec![1, 0, 2], vec![3], vec![0, 1, 3]]);
    }

    async fn a_single_read_shares_a_batchs_entries_and_tags() {
        let log = Log::default();
        assert_eq!(price(1).await, Ok(Some(101)));
        assert_eq!(prices(&log, &[1, 2]).await, Ok([(1, 101), (2, 4)].into()));
        assert_eq!(price(2).await, Ok(Some(4)));
        Backend::current().invalidate_tag("price:1").await.unwrap();
        assert_eq!(prices(&log, &[1]).await, Ok([(1, 2)].into()));
    }

    async fn other_arguments_are_in_each_ids_key_and_each_value_is_judged_alone() {
        let names = || vec!["a".to_owned(), "bb".to_owned()];
        for _ in 0..2 {
            assert_eq!(stock(String::new(), names()).await, [("a".into(), 50), ("bb".into(), 100)].into());
        }
        assert_eq!(stock("x".into(), names()).await["a"], 100);
        assert_eq!((stock_cache().stats().hits, stock_cache().inspect("", "bb").await.unwrap().ttl), (1, Some(secs(1))));
    }

    async fn methods_share_a_cache_between_batches_and_single_reads() {
        let repo = Repo { names: Backend::current().cache("names", Policy::ttl(MINUTE)), log: Log::default() };
        repo.one(1).await.unwrap();
        assert_eq!(send(repo.many(&[1, 2])).await, Ok([(1, "single 1".into()), (2, "batch 2".into())].into()));
        assert_eq!((repo.one(2).await, repo.log.lock().unwrap().len()), (Ok(Some("batch 2".into())), 1));
    }
}
