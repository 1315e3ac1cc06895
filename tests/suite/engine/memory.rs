//! Promise 16: memory has one bound, and what is dead is freed without further calls.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use cache_core::{Backend, Cache, Policy, cached};
use futures::FutureExt;

use crate::harness::*;

/// A value that the test can count the copies of, since they are freed in other threads.
type Counted = Arc<()>;

/// Each of its values counts as `size` bytes.
fn rows(
    backend: &Backend,
    name: &str,
    size: usize,
    policy: Policy<Counted>,
) -> Cache<u64, Counted> {
    backend.local_cache(name, policy.weigher(move |_| size))
}

async fn fill(cache: &Cache<u64, Counted>, keys: std::ops::Range<u64>, value: &Counted) {
    for key in keys {
        cache.get_or_load(&key, async || Ok::<_, ()>(value.clone())).await.unwrap();
    }
}

/// Waits in real time, since a paused clock would not wait for the thread that frees values. No task
/// runs meanwhile.
#[track_caller]
fn falls_to(value: &Counted, most: usize) {
    let began = std::time::Instant::now();
    while Arc::strong_count(value) - 1 > most {
        assert!(began.elapsed() < secs(30), "{} copies are left", Arc::strong_count(value) - 1);
        std::thread::sleep(ms(1));
    }
}

#[tokio::test(start_paused = true)]
async fn expired_values_are_freed_in_an_idle_cache() {
    let (cache, value) =
        (rows(&Backend::for_tests(), "rows", 1, Policy::ttl(secs(1))), Counted::default());
    fill(&cache, 0..1000, &value).await;
    assert_eq!(Arc::strong_count(&value), 1001);
    tokio::time::sleep(secs(10)).await;
    falls_to(&value, 0);
    assert_eq!(cache.stats().bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn invalidated_values_are_freed_behind_a_live_one() {
    let (backend, value) = (Backend::for_tests(), Counted::default());
    let cache =
        rows(&backend, "rows", 1, Policy::ttl(MINUTE)).tags(|key| [key.min(&1).to_string()]);
    fill(&cache, 0..1000, &value).await;
    backend.invalidate_tag("1").await.unwrap();
    tokio::time::sleep(secs(10)).await;
    falls_to(&value, 1);
    assert_eq!(cache.stats().entries, 1);
}

#[tokio::test(start_paused = true)]
async fn a_value_is_freed_though_the_thread_that_invalidated_it_never_comes_back() {
    let (cache, value) =
        (rows(&Backend::for_tests(), "rows", 1, Policy::ttl(MINUTE)), Counted::default());
    fill(&cache, 0..2, &value).await;
    let ((invalidated, has_invalidated), (_alive, ends)) = (mpsc::channel(), mpsc::channel::<()>());
    let other = cache.clone();
    std::thread::spawn(move || {
        invalidated.send(other.invalidate(&0).now_or_never()).unwrap();
        ends.recv()
    });
    has_invalidated.recv().unwrap().unwrap().unwrap();
    tokio::time::sleep(secs(10)).await;
    falls_to(&value, 1);
}

#[tokio::test]
async fn large_values_that_are_evicted_are_freed_at_once() {
    for (capacity, max_memory) in [(4 << 20, 1 << 30), (1 << 30, 5 << 20)] {
        let (backend, value) = (Backend::for_tests(), Counted::default());
        backend.set_max_memory(max_memory);
        let cache = rows(&backend, "rows", 1 << 20, Policy::ttl(MINUTE).capacity(capacity));
        fill(&cache, 0..100, &value).await;
        falls_to(&value, 4);
        assert_eq!(cache.stats().entries, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn evicted_values_of_unknown_size_are_freed_in_an_idle_cache() {
    let cache = Backend::for_tests().local_cache("rows", Policy::ttl(MINUTE).capacity(4));
    let value = Counted::default();
    fill(&cache, 0..20, &value).await;
    tokio::time::sleep(secs(2)).await;
    falls_to(&value, 4);
}

#[test]
fn evicted_values_are_freed_while_the_threads_for_blocking_work_are_busy() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    let (_busy, ends) = mpsc::channel::<()>();
    runtime.spawn_blocking(move || ends.recv());
    runtime.block_on(async {
        let policy = Policy::ttl(MINUTE).capacity(4 << 20);
        let (cache, value) =
            (rows(&Backend::for_tests(), "rows", 1 << 20, policy), Counted::default());
        fill(&cache, 0..1000, &value).await;
        falls_to(&value, 40);
    });
}

#[tokio::test]
async fn a_value_that_finds_no_room_may_use_its_cache_when_it_is_dropped() {
    #[derive(Clone)]
    struct Curious(
        Cache<u64, Curious>,
        #[expect(dead_code, reason = "it is only counted")] Counted,
    );

    impl Drop for Curious {
        fn drop(&mut self) {
            self.0.stats();
        }
    }

    let policy = Policy::ttl(MINUTE).weigher(|_| 1 << 30);
    let (cache, value) = (Backend::for_tests().local_cache("rows", policy), Counted::default());
    let curious = Curious(cache.clone(), value.clone());
    let runtime = tokio::runtime::Handle::current();
    std::thread::spawn(move || runtime.block_on(cache.put(&0, curious)).unwrap());
    falls_to(&value, 0);
}

#[tokio::test]
async fn caches_share_one_budget_and_a_busy_one_takes_from_the_idle() {
    let (backend, value) = (Backend::for_tests(), Counted::default());
    backend.set_max_memory(4 << 20);
    let caches: Vec<_> =
        (0..10).map(|n| rows(&backend, &n.to_string(), 10_000, Policy::ttl(MINUTE))).collect();
    for cache in caches.iter().chain([&caches[9]; 20]) {
        fill(cache, 0..300, &value).await;
    }
    falls_to(&value, (5 << 20) / 10_000);
    assert!(caches.iter().map(|cache| cache.stats().bytes).sum::<u64>() <= 4 << 20);
    assert_eq!(caches[9].stats().entries, 300);
}

#[tokio::test(start_paused = true)]
async fn caches_without_a_handle_are_freed_once_they_are_empty() {
    let (backend, held_by_cache) = (Backend::for_tests(), Counted::default());
    for n in 0..1000 {
        let held = held_by_cache.clone();
        let policy = Policy::ttl(secs(1)).weigher(move |_| Arc::strong_count(&held));
        fill(&backend.local_cache(&n.to_string(), policy), 0..1, &Counted::default()).await;
    }
    assert_eq!(Arc::strong_count(&held_by_cache), 1001);
    tokio::time::sleep(secs(15)).await;
    falls_to(&held_by_cache, 0);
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

#[tokio::test]
async fn a_value_may_make_a_cache_when_it_is_dropped_during_a_reload() {
    #[derive(Clone)]
    struct Maker(Backend, #[expect(dead_code, reason = "it is only counted")] Counted);

    impl Drop for Maker {
        fn drop(&mut self) {
            self.0.local_cache::<u64, u64>(
                &format!("made {}", fastrand::u64(..)),
                Policy::ttl(MINUTE),
            );
        }
    }

    let file = crate::config::File::new("");
    let backend = Backend::builder().override_url("").from_file(file.path()).await.unwrap();
    let _tuned = rows(&backend, "tuned", 1, Policy::ttl(MINUTE));
    let cache = backend.local_cache("rows", Policy::ttl(MINUTE).weigher(|_| 1).capacity(1));
    let (value, runtime) = (Counted::default(), tokio::runtime::Handle::current());
    let maker = Maker(backend.clone(), value.clone());
    std::thread::spawn(move || {
        // The second evicts the first, which this thread then frees during one of its next calls.
        for key in 0..2 {
            runtime.block_on(cache.put(&key, maker.clone())).unwrap();
        }
        for ttl in 1..1000 {
            file.write(format!("[caches.tuned]\nttl = \"{ttl}s\""));
            backend.reload().unwrap();
        }
        runtime.block_on(cache.clear()).unwrap();
    });
    falls_to(&value, 2);
    eventually(async || Arc::strong_count(&value) == 1).await;
}
