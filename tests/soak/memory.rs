//! Memory stays flat. `SOAK_SCALE=100` makes the runs full-sized.

use std::alloc::System;

use cache_core::{Backend, Cache, Policy};
use cache_tests::RedisServer;
use futures::StreamExt;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use crate::{ALONE, ms, setting};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Runs `step` for each number up to `SOAK_SCALE` hundredths of `full`, or for a few. After the first
/// half, which fills every bound, the heap may grow by less than a byte for each step.
fn assert_flat(
    what: &str,
    full: u64,
    redis: Option<(RedisServer, bool)>,
    step: impl AsyncFn(&Backend, &Cache<u64, u64>, u64),
) {
    let steps = setting("SOAK_SCALE").map_or((full / 100).min(40_000), |scale| full / 100 * scale);
    let _alone = ALONE.blocking_lock();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (backend, _server) = match redis {
        None => (Backend::memory(), None),
        Some((server, is_up)) => {
            let (url, builder) = (server.url(), Backend::builder().redis_timeout(ms(10_000)));
            (runtime.block_on(builder.connect(&url, "soak")).unwrap(), is_up.then_some(server))
        }
    };
    let cache = backend.cache("rows", Policy::ttl(ms(600_000)).capacity(1000));
    let [first, second] = [0..steps / 2, steps / 2..steps].map(|numbers| {
        let work =
            futures::stream::iter(numbers).for_each_concurrent(32, |n| step(&backend, &cache, n));
        let region = Region::new(HEAP);
        runtime.block_on(work);
        let change = region.change();
        change.bytes_allocated as i64 - change.bytes_deallocated as i64
    });
    println!(
        "{steps} {what}: the heap grew by {} KiB in the first half, and by {} KiB in the second",
        first >> 10,
        second >> 10
    );
    // A bounded queue may be empty at one look and full at the next.
    assert!(second < steps as i64 / 2 + (3 << 20));
}

fn redis() -> RedisServer {
    RedisServer::with_options(&["maxmemory 200mb", "maxmemory-policy volatile-lru"])
}

async fn read(cache: &Cache<u64, u64>, key: u64) {
    assert_eq!(cache.get_or_load(&key, async || Ok::<_, ()>(key)).await, Ok(key));
}

#[test]
fn through_distinct_keys() {
    assert_flat("keys in the process", 10_000_000, None, async |_, cache, key| {
        read(cache, key).await
    });
    assert_flat("keys on Redis", 10_000_000, Some((redis(), true)), async |_, cache, key| {
        read(cache, key).await
    });
}

#[test]
fn through_distinct_tags() {
    assert_flat("tags", 1_000_000, Some((redis(), true)), async |backend, cache, key| {
        read(&cache.clone().tags(|key| [key.to_string()]), key).await;
        if key % 2 == 0 {
            backend.invalidate_tag(&key.to_string()).await.unwrap();
        }
    });
}

#[test]
fn through_an_outage_with_steady_invalidations() {
    assert_flat(
        "invalidations in an outage",
        5_000_000,
        Some((redis(), false)),
        async |backend, cache, key| {
            read(cache, key).await;
            let outcome = if key % 2 == 0 {
                cache.invalidate(&key).await
            } else {
                backend.invalidate_tag(&key.to_string()).await
            };
            assert!(outcome.is_err() && backend.health().pending_invalidations <= 10_100);
        },
    );
}

#[test]
fn through_nested_loads() {
    assert_flat("nested loads", 10_000_000, None, async |backend, cache, key| {
        let outer: Cache<u64, u64> =
            backend.cache("outer", Policy::ttl(ms(600_000)).capacity(1000));
        let load =
            async || Ok::<_, ()>((read(cache, key).await, cache_core::tag(key.to_string()), key).2);
        assert_eq!(outer.get_or_load(&key, load).await, Ok(key));
    });
}
