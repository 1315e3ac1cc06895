//! Counters for one cache on one node.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use thread_local::ThreadLocal;

macro_rules! counters {
    ($($(#[$doc:meta])* $field:ident: $variant:ident,)*) => {
        /// What a cache has done on this node. Each call counts as one hit, miss or pass.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
        #[non_exhaustive]
        pub struct Stats {
            /// Calls that were answered from either tier.
            pub hits: u64,
            $($(#[$doc])* pub $field: u64,)*
            /// Entries in the local tier, some of which may have expired.
            pub entries: u64,
            /// Their weight, which equals `entries` without a weigher.
            pub weight: u64,
        }

        #[derive(Clone, Copy)]
        pub(crate) enum Count {
            $($variant,)*
        }

        const COUNTS: usize = [$(Count::$variant),*].len();

        impl std::iter::Sum for Stats {
            fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
                all.fold(Self::default(), |a, b| Self {
                    hits: a.hits + b.hits,
                    entries: a.entries + b.entries,
                    weight: a.weight + b.weight,
                    $($field: a.$field + b.$field,)*
                })
            }
        }

        impl Counters {
            pub(crate) fn read(&self, (entries, weight): (u64, u64)) -> Stats {
                let total = |count: Count| self.0.iter().map(|row| row.0[count as usize].load(Relaxed)).sum();
                let stats = Stats { hits: 0, entries, weight, $($field: total(Count::$variant),)* };
                Stats { hits: stats.local_hits + stats.shared_hits, ..stats }
            }
        }
    };
}

counters! {
    /// Hits in this process.
    local_hits: LocalHit,
    /// Hits in Redis.
    shared_hits: SharedHit,
    /// Calls that got a value past its freshness: during a refresh, or in place of an error.
    stale_hits: StaleHit,
    /// Calls that found nothing, and loaded or waited for a load.
    misses: Miss,
    /// Calls that went straight to the origin, because their result could not be kept.
    passes: Pass,
    /// Misses that waited for another caller's load.
    waits: Wait,
    /// Waits that ended in `WaitTimeout`.
    timeouts: Timeout,
    /// Runs of the loader, including passes and refreshes. A batch counts once for each key.
    loads: Load,
    /// Loads that returned an error.
    load_errors: LoadError,
    /// Live entries that were dropped to make room.
    evictions: Eviction,
    /// Entries in Redis that were damaged, or written for another shape of the type.
    unreadable: Unreadable,
    /// Keys and values that could not be serialized, and values too large for Redis.
    unencodable: Unencodable,
    /// Requests to Redis that failed.
    redis_errors: RedisError,
}

impl Stats {
    /// The share of calls that were hits, from 0 to 1.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses + self.passes).max(1) as f64
    }
}

/// Each thread counts on cache lines of its own, so that hits on two cores do not contend.
#[derive(Default)]
pub(crate) struct Counters(ThreadLocal<Row>);

#[derive(Default)]
#[repr(align(128))]
struct Row([AtomicU64; COUNTS]);

impl Counters {
    #[inline(always)]
    pub(crate) fn add(&self, count: Count, n: u64) {
        // Only this thread writes to its row, so the addition need not be atomic.
        let counter = &self.0.get_or_default().0[count as usize];
        counter.store(counter.load(Relaxed) + n, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn bump(&self, count: Count) {
        self.add(count, 1);
    }
}
