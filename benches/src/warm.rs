//! Reads on a node that has everything, while the fleet around it is busy.

use std::future::ready;
use std::time::{Duration, Instant};

use cache_core::{Cache, Policy};

use crate::fleet::{on_redis, peer};
use crate::functions::amalgam_get;
use crate::measure::{HOUR, RUNTIME, Workload, block_on, leak, skewed};
use crate::row::{Row, Table, Target, Unit};
use crate::{churn, connect};

const KEYS: u64 = 50_000;

/// Longer than the default `local_ttl`.
const LENGTH: Duration = Duration::from_secs(40);

/// Reads every key, and then skewed ones, about a thousand a second for [`LENGTH`]. Gives the mean
/// time of those for each of the two readers.
fn paced(ours: impl AsyncFn(u64), theirs: impl AsyncFn(u64)) -> [f64; 2] {
    block_on(async {
        futures::StreamExt::for_each_concurrent(futures::stream::iter(0..KEYS), 64, async |key| {
            futures::future::join(ours(key), theirs(key)).await.0
        })
        .await;
        let (mut keys, mut nanos, mut reads, began) =
            (skewed(KEYS, usize::MAX), [0.0; 2], 0.0, Instant::now());
        while began.elapsed() < LENGTH {
            let burst: Vec<_> = keys.by_ref().take(100).collect();
            // They take turns to go first, since that one finds the processor asleep.
            for reader in if (reads as u64).is_multiple_of(200) { [0, 1] } else { [1, 0] } {
                let began = Instant::now();
                for key in &burst {
                    if reader == 0 { ours(*key).await } else { theirs(*key).await }
                }
                nanos[reader] += began.elapsed().as_nanos() as f64;
            }
            reads += 100.0;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        nanos.map(|total| total / reads)
    })
}

pub fn rows(table: &mut Table) {
    let mut left_the_process = None;
    table.add("Unchanged keys, read for 40 s", || {
        on_redis(|redis| {
            let (ours, theirs) = (
                block_on(connect(redis)).cache::<u64, _>("rows", Policy::ttl(HOUR)),
                peer(&redis.url(), false),
            );
            // The peer's keys are text, which is made beforehand.
            let names: Vec<_> = (0..KEYS).map(|key| key.to_string()).collect();
            let [our_time, their_time] = paced(
                async |key| {
                    drop(ours.get_or_load(&key, || ready(Ok::<_, ()>("x".repeat(100)))).await)
                },
                async |key| {
                    drop(amalgam_get(&theirs, &names[key as usize], || "x".repeat(100)).await)
                },
            );
            let stats = ours.stats();
            let reads = stats.hits + stats.misses + stats.passes - KEYS;
            left_the_process = Some(100.0 * (reads - stats.local_hits) as f64 / reads as f64);
            Row::ours(move || our_time)
                .peer("amalgam", move || their_time)
                .rounds(1)
                .must(Target::Peers(2.0))
        })
    });
    if let Some(percent) = left_the_process {
        table.add("Unchanged keys, read for 40 s, reads that go to Redis", || {
            Row::ours(move || percent)
                .limit("none", || 0.0)
                .unit(Unit::Percent)
                .rounds(1)
                .must(Target::Within("none", 0.5))
        });
    }
    table.add("Hit with 100 dependencies, 1,000 other invalidations a second", || {
        on_redis(|redis| {
            let node = block_on(connect(redis));
            let [rows, pages, others]: [&Cache<u64, u64>; 3] =
                ["rows", "pages", "others"].map(|name| leak(node.cache(name, Policy::ttl(HOUR))));
            let page = move |id: u64| async move {
                let load = async || {
                    Ok::<_, ()>(
                        futures::future::join_all((id..id + 100).map(|id| churn::get(rows, id)))
                            .await
                            .iter()
                            .sum(),
                    )
                };
                pages.get_or_load(&id, || Box::pin(load())).await
            };
            // Something depends on each key that is invalidated, which is the case that costs a hit most.
            let writer = RUNTIME.spawn(async move {
                let mut ticks = tokio::time::interval(Duration::from_millis(1));
                for key in 1_000_000..u64::MAX {
                    ticks.tick().await;
                    others
                        .get_or_load(&key, async || Ok::<_, ()>(churn::get(rows, key).await))
                        .await
                        .unwrap();
                    rows.invalidate(&key).await.unwrap();
                }
            });
            let work = Workload::new(1000, 1);
            let plain = work.time(move |id| async move {
                rows.get_or_load(&id, || ready(Ok::<_, ()>(id))).await
            });
            let (mut ours, writer) =
                (work.time(page), tokio_util::task::AbortOnDropHandle::new(writer));
            Row::ours(move || if writer.is_finished() { f64::NAN } else { ours() })
                .limit("plain hit", plain)
                .must(Target::Against("plain hit", 1.0 / 1.5))
        })
    });
}
