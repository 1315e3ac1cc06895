//! Counters for one cache on one node.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use thread_local::ThreadLocal;
use tracing::Level;
use tracing::level_filters::LevelFilter;

/// What became of one call. Metrics, tracing events and `Cache-Status` all use its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A fresh value from this process.
    LocalHit,
    /// A fresh value from Redis.
    SharedHit,
    /// A value past its freshness.
    StaleHit,
    /// It ran the loader.
    Miss,
    /// It got the value of another caller's load.
    Wait,
    /// It waited for another caller's load, and gave up.
    Timeout,
    /// It went to the origin without the cache.
    Pass,
}

impl Outcome {
    /// Every outcome.
    pub const ALL: [Self; 7] = [
        Self::LocalHit,
        Self::SharedHit,
        Self::StaleHit,
        Self::Miss,
        Self::Wait,
        Self::Timeout,
        Self::Pass,
    ];

    /// Its word.
    pub fn as_str(self) -> &'static str {
        ["local_hit", "shared_hit", "stale_hit", "miss", "wait", "timeout", "pass"][self as usize]
    }
}

/// What is counted besides outcomes, in the slots after theirs.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    Load = Outcome::ALL.len() as isize,
    LoadError,
    /// A miss whose own load failed or hung, and that got the old value.
    StandIn,
    Eviction,
    /// A hit that was compared with a new load, and one that was wrong.
    Verified,
    Diverged,
    Unreadable,
    Unencodable,
    RedisError,
}

const SLOTS: usize = Count::RedisError as usize + 1;

pub(crate) type Totals = [u64; SLOTS];

/// What a cache holds on this node.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) entries: u64,
    pub(crate) weight: u64,
    pub(crate) bytes: u64,
}

macro_rules! stats {
    ($($(#[$doc:meta])* $field:ident = $($slot:path)|+,)*) => {
        /// What a cache has done on this node. Each call counts as one hit, miss or pass.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $field: u64,)*
            /// Entries in the local tier, some of which may have expired; or a preloaded set's items.
            pub entries: u64,
            /// Their weight, which equals `entries` without a weigher.
            pub weight: u64,
            /// About how much of `max_memory` they take. Preloaded data takes none.
            pub bytes: u64,
        }

        impl std::iter::Sum for Stats {
            fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
                all.fold(Self::default(), |a, b| Self {
                    entries: a.entries + b.entries,
                    weight: a.weight + b.weight,
                    bytes: a.bytes + b.bytes,
                    $($field: a.$field + b.$field,)*
                })
            }
        }

        impl Counters {
            pub(crate) fn read(&self, Size { entries, weight, bytes }: Size) -> Stats {
                let totals = self.totals();
                Stats { entries, weight, bytes, $($field: 0 $(+ totals[$slot as usize])+,)* }
            }
        }
    };
}

stats! {
    /// Calls that were answered from either tier, fresh or stale.
    hits = Outcome::LocalHit | Outcome::SharedHit | Outcome::StaleHit,
    /// Fresh hits in this process.
    local_hits = Outcome::LocalHit,
    /// Fresh hits in Redis.
    shared_hits = Outcome::SharedHit,
    /// Hits on a value past its freshness.
    stale_hits = Outcome::StaleHit,
    /// Calls that found nothing, and loaded or waited for a load.
    misses = Outcome::Miss | Outcome::Wait | Outcome::Timeout,
    /// Calls that went straight to the origin, because their result could not be kept.
    passes = Outcome::Pass,
    /// Misses that got the value of another caller's load.
    waits = Outcome::Wait,
    /// Misses that ended in `WaitTimeout`.
    timeouts = Outcome::Timeout,
    /// Runs of the loader, including passes and refreshes. A batch counts once for each key.
    loads = Count::Load,
    /// Loads that returned an error.
    load_errors = Count::LoadError,
    /// Misses whose load failed or hung, and that got an expired value instead.
    stand_ins = Count::StandIn,
    /// Live entries that were dropped to make room.
    evictions = Count::Eviction,
    /// Hits that `verify` compared with a new load.
    verified = Count::Verified,
    /// Those of them that differed, with no invalidation to explain it.
    diverged = Count::Diverged,
    /// Entries in Redis that were damaged, or written for another shape of the type.
    unreadable = Count::Unreadable,
    /// Keys and values that could not be serialized, and values that Redis could not carry whole.
    unencodable = Count::Unencodable,
    /// Requests to Redis that failed.
    redis_errors = Count::RedisError,
}

impl Stats {
    /// The share of calls that were hits, from 0 to 1.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses + self.passes).max(1) as f64
    }
}

std::thread_local! {
    /// A small number that no other thread has, from this one's first hit on.
    static THREAD: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Each thread counts on cache lines of its own, so that hits on two cores do not contend.
#[derive(Default)]
pub(crate) struct Counters {
    /// The local hits of the first threads, which spares them the search for their row.
    hits: Box<[Row<1>; 32]>,
    rows: ThreadLocal<Row<SLOTS>>,
    #[cfg(feature = "metrics")]
    pub(crate) exported: parking_lot::Mutex<Totals>,
}

#[repr(align(128))]
struct Row<const N: usize>([AtomicU64; N]);

impl<const N: usize> Default for Row<N> {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }
}

impl<const N: usize> Row<N> {
    /// Only one thread writes to a row, so the addition need not be atomic.
    #[inline(always)]
    fn raise(&self, slot: usize, n: u64) {
        self.0[slot].store(self.0[slot].load(Relaxed) + n, Relaxed);
    }
}

impl Counters {
    pub(crate) fn add(&self, count: Count, n: u64) {
        self.rows.get_or_default().raise(count as usize, n);
    }

    pub(crate) fn bump(&self, count: Count) {
        self.add(count, 1);
    }

    /// Counts a call, and emits its one event.
    #[inline]
    pub(crate) fn record(&self, cache: &str, outcome: Outcome, reason: &'static str) {
        self.rows.get_or_default().raise(outcome as usize, 1);
        if LevelFilter::current() >= Level::DEBUG {
            emit(cache, outcome, reason);
        }
    }

    #[inline(always)]
    pub(crate) fn record_local_hit(&self, cache: &Arc<str>) {
        match self.hits.get(THREAD.get()) {
            Some(row) if LevelFilter::current() < Level::TRACE => row.raise(0, 1),
            _ => self.record_local_hit_slowly(cache),
        }
    }

    #[cold]
    #[inline(never)]
    fn record_local_hit_slowly(&self, cache: &Arc<str>) {
        // A new thread inherits the number of one that has ended.
        static NUMBERS: ThreadLocal<usize> = ThreadLocal::new();
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        THREAD.set(*NUMBERS.get_or(|| NEXT.fetch_add(1, Relaxed)));
        self.record(cache, Outcome::LocalHit, "fresh");
    }

    pub(crate) fn calls(&self) -> u64 {
        self.totals()[..Outcome::ALL.len()].iter().sum()
    }

    pub(crate) fn totals(&self) -> Totals {
        let mut totals: Totals =
            std::array::from_fn(|slot| self.rows.iter().map(|row| row.0[slot].load(Relaxed)).sum());
        totals[Outcome::LocalHit as usize] +=
            self.hits.iter().map(|row| row.0[0].load(Relaxed)).sum::<u64>();
        totals
    }
}

#[cold]
fn emit(cache: &str, outcome: Outcome, reason: &str) {
    match outcome {
        Outcome::LocalHit => {
            tracing::trace!(target: "cache_core", cache, outcome = outcome.as_str(), reason)
        }
        _ => tracing::debug!(target: "cache_core", cache, outcome = outcome.as_str(), reason),
    }
}
