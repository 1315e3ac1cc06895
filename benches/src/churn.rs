//! A local tier that keeps changing. Ours has no Redis here, as the peers have none.

use std::convert::Infallible;
use std::future::ready;

use ::cached::{ConcurrentCached, concurrent_cached};
use cache_core::{Backend, Cache, Policy};

use crate::functions::moka;
use crate::measure::{HOUR, Workload, block_on, leak, plural, skewed};
use crate::row::{Row, Table, Target, Unit};

const CAPACITY: u64 = 10_000;

#[concurrent_cached(ttl_secs = 3600, max_size = 10_000)]
async fn bounded(id: u64) -> u64 {
    id
}

#[concurrent_cached(ttl_secs = 3600)]
async fn written(id: u64) -> u64 {
    id
}

pub fn ours(capacity: u64) -> Cache<u64, u64> {
    Backend::memory().cache("rows", Policy::ttl(HOUR).capacity(capacity))
}

pub async fn get(cache: &Cache<u64, u64>, id: u64) -> u64 {
    let Ok(value) = cache.get_or_load(&id, || ready(Ok::<_, Infallible>(id))).await;
    value
}

/// Reads the key, and says whether that ran the loader.
pub async fn loads(cache: &Cache<u64, u64>, id: u64) -> bool {
    let mut loaded = false;
    let _ = cache
        .get_or_load(&id, || ready(Ok::<_, ()>(std::mem::replace(&mut loaded, true).into())))
        .await;
    loaded
}

/// The share of a skewed sequence, with a scan after every 20,000 reads, for which `read` loads.
fn missed(read: impl AsyncFn(u64) -> bool) -> f64 {
    let scan = |at: u64| {
        (at.is_multiple_of(20_000).then(|| 1_000_000 + at..1_000_000 + at + 5000))
            .into_iter()
            .flatten()
    };
    let keys: Vec<u64> =
        skewed(1_000_000, 1_000_000).zip(1..).flat_map(|(key, at)| scan(at).chain([key])).collect();
    let mut loads = 0;
    block_on(async {
        for key in &keys {
            loads += u32::from(read(*key).await);
        }
    });
    100.0 * f64::from(loads) / keys.len() as f64
}

pub fn rows(table: &mut Table) {
    table.add("Miss ratio, skewed keys with scans", || {
        Row::ours(|| {
            let cache = ours(CAPACITY);
            missed(async |key| loads(&cache, key).await)
        })
        .peer("moka", || {
            let cache = moka(CAPACITY);
            missed(async |key| cache.entry(key).or_insert(key).await.is_fresh())
        })
        .peer("quick_cache", || {
            let cache = quick_cache::sync::Cache::new(CAPACITY as usize);
            missed(async |key| cache.get(&key).ok_or_else(|| cache.insert(key, key)).is_err())
        })
        .unit(Unit::Percent)
        .rounds(1)
        .must(Target::Within("moka", 1.0))
    });
    for threads in [1, 2] {
        table.add(format!("Constant eviction, {}", plural(threads, "thread")), || {
            let (work, ours, moka) =
                (Workload::new(20 * CAPACITY, threads), leak(ours(CAPACITY)), leak(moka(CAPACITY)));
            let quick = leak(crate::traces::Quick::new(CAPACITY));
            Row::ours(work.time(move |id| get(ours, id)))
                .peer("quick_cache", work.time(move |id| quick.get(id)))
                .peer("cached", work.time(bounded))
                .peer(
                    "moka",
                    work.time(move |id| async move { moka.get_with_by_ref(&id, ready(id)).await }),
                )
        });
    }
    table.add("5% invalidations, in the process", || {
        let (work, ours, moka) =
            (Workload::new(CAPACITY, 1), leak(ours(CAPACITY)), leak(moka(CAPACITY)));
        let writes = || fastrand::u8(..20) == 0;
        Row::ours(work.time(move |id| async move {
            if writes() {
                ours.invalidate(&id).await.unwrap();
            }
            get(ours, id).await
        }))
        .peer(
            "cached",
            work.time(move |id| async move {
                if writes() {
                    WRITTEN.get().map(|cache| cache.cache_remove(&id));
                }
                written(id).await
            }),
        )
        .peer(
            "moka",
            work.time(move |id| async move {
                if writes() {
                    moka.invalidate(&id).await;
                }
                moka.get_with_by_ref(&id, ready(id)).await
            }),
        )
    });
}
