//! Promise 16: memory has one bound, and what is dead is freed without further calls.

use std::collections::HashMap;
use std::sync::Arc;

use cache_core::{Backend, Cache, Policy, cached};

use crate::harness::*;

/// Checks that `work` leaves the heap less than `most` bytes larger, on a paused clock, and gives
/// what it gave. It has several tries, as nothing is freed while another test is stalled in a hit.
fn within<T: Send>(most: i64, work: impl AsyncFn(&Backend) -> T + Sync) -> T {
    let mut growths = Vec::new();
    while growths.len() < 20 {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let (backend, mut output) = (runtime.block_on(async { Backend::for_tests() }), None);
        // A thread of its own has nothing left to free from an earlier try.
        let heap = std::thread::scope(|scope| {
            let measure =
                || allocation_counter::measure(|| output = Some(runtime.block_on(work(&backend))));
            scope.spawn(measure).join().unwrap()
        });
        if heap.bytes_current < most {
            return output.unwrap();
        }
        growths.push(heap.bytes_current);
    }
    panic!("the heap grew by {growths:?}");
}

async fn fill(cache: &Cache<u64, String>, keys: std::ops::Range<u64>, size: usize) {
    for key in keys {
        cache.get_or_load(&key, async || Ok::<_, ()>("x".repeat(size))).await.unwrap();
    }
}

#[test]
fn expired_values_are_freed_in_an_idle_cache() {
    let cache = within(500_000, async |backend| {
        let cache = backend.cache("rows", Policy::ttl(secs(1)));
        fill(&cache, 0..1000, 10_000).await;
        assert!(cache.stats().bytes > 10_000_000);
        tokio::time::sleep(secs(10)).await;
        cache
    });
    assert_eq!(cache.stats().bytes, 0);
}

#[test]
fn invalidated_values_are_freed_behind_a_live_one() {
    let cache = within(500_000, async |backend| {
        let cache =
            backend.cache("rows", Policy::ttl(MINUTE)).tags(|key: &u64| [key.min(&1).to_string()]);
        fill(&cache, 0..1000, 10_000).await;
        backend.invalidate_tag("1").await.unwrap();
        tokio::time::sleep(secs(10)).await;
        cache
    });
    assert_eq!(cache.stats().entries, 1);
}

#[test]
fn large_values_that_are_evicted_are_freed_at_once() {
    let cache = within(6 << 20, async |backend| {
        let cache = backend.cache("rows", Policy::ttl(MINUTE).capacity(4));
        fill(&cache, 0..40, 1 << 20).await;
        cache
    });
    assert_eq!(cache.stats().entries, 4);
}

#[test]
fn caches_share_one_budget_and_a_busy_one_takes_from_the_idle() {
    let caches = within(5 << 20, async |backend| {
        backend.set_max_memory(4 << 20);
        let caches: Vec<_> =
            (0..10).map(|n| backend.cache(&n.to_string(), Policy::ttl(MINUTE))).collect();
        for cache in caches.iter().chain([&caches[9]; 20]) {
            fill(cache, 0..300, 10_000).await;
        }
        caches
    });
    assert!(caches.iter().map(|cache| cache.stats().bytes).sum::<u64>() <= 4 << 20);
    assert_eq!(caches[9].stats().entries, 300);
}

#[test]
fn caches_without_a_handle_are_freed_once_they_are_empty() {
    within(500_000, async |backend| {
        for n in 0..1000 {
            fill(&backend.cache(&n.to_string(), Policy::ttl(secs(1))), 0..1, 10).await;
        }
        tokio::time::sleep(secs(15)).await;
    });
}

#[test]
fn a_large_future_is_boxed_once() {
    const SIZE: usize = 96 << 10;

    #[cached]
    async fn large(id: u8) -> u8 {
        let buffer = [id; SIZE];
        tokio::task::yield_now().await;
        std::hint::black_box(&buffer)[7]
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(large(0));
    let heap = allocation_counter::measure(|| assert_eq!(runtime.block_on(large(1)), 1));
    assert!(heap.bytes_max < 2 * SIZE as u64 && size_of_val(&large(2)) < 1000, "{heap:?}");
}

#[test]
fn the_work_for_a_batch_whose_loader_yields_grows_with_its_size() {
    let allocations = |size: u64| {
        let (ids, runtime): (Vec<_>, _) = (
            (0..size).collect(),
            tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap(),
        );
        let cache = Backend::memory().cache::<u64, Option<Arc<u64>>>("rows", Policy::ttl(MINUTE));
        let load = async |ids: Vec<u64>| {
            for _ in ids.chunks(10) {
                tokio::task::yield_now().await;
            }
            Ok::<HashMap<_, _>, ()>(ids.into_iter().map(|id| (id, id.into())).collect())
        };
        // Quadratic work would outlast the bound, whether it allocates or not.
        let batch = async { bounded(cache.get_many_or_load(&ids, load)).await };
        allocation_counter::measure(|| {
            assert_eq!(runtime.block_on(batch).unwrap().len(), ids.len())
        })
        .count_total
    };
    assert!(allocations(100_000) < 11 * allocations(10_000));
}
