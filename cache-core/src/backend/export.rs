//! Reports through the `metrics` facade.
//!
//! A hit only raises its thread's own counter. A backend's housekeeping task passes the sums on, once a second.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use parking_lot::Mutex;

use super::WeakBackend;
use crate::observe::timer::{LOAD_SECONDS, REDIS_SECONDS};
use crate::observe::{Count, Outcome};
use crate::{Backend, Health};

const CALLS: &str = "cache_calls_total";
const ERRORS: &str = "cache_errors_total";
const REFUSED: &str = "cache_permits_refused_total";

static BACKENDS: Mutex<Vec<WeakBackend>> = Mutex::new(Vec::new());

pub(super) fn watch(backend: &Backend) {
    BACKENDS.lock().push(WeakBackend::new(backend));
}

/// Each backend asks once a second, and one flush serves them all.
pub(super) fn flush_if_due() {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() > Duration::from_millis(500)) {
        *last = Some(Instant::now());
        drop(last);
        flush_metrics();
    }
}

/// Brings the metrics up to date now. Without this, they are up to a second behind.
pub fn flush_metrics() {
    // One flush at a time, or an older gauge could overwrite a newer one.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut backends = Vec::new();
    BACKENDS
        .lock()
        .retain(|backend| backend.upgrade().map(|backend| backends.push(backend)).is_some());
    caches(&backends);
    limits(&backends);
    redis(&backends.iter().map(Backend::health).filter(|health| health.redis).collect::<Vec<_>>());
}

/// Describes a gauge, and sets it for each label.
fn set<'a>(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl Iterator<Item = (&'a str, u64)>,
) {
    describe_gauge!(name, help);
    let mut sums = BTreeMap::<_, u64>::new();
    values.for_each(|(owner, value)| *sums.entry(owner).or_default() += value);
    for (owner, sum) in sums {
        gauge!(name, label => owner.to_owned()).set(sum as f64);
    }
}

fn caches(backends: &[Backend]) {
    const COUNTS: [(Count, &str, &str); 3] = [
        (Count::Load, "cache_loads_total", "Runs of the loader, once for each key"),
        (
            Count::StandIn,
            "cache_stand_ins_total",
            "Failed or hung loads that an expired value stood in for",
        ),
        (Count::Eviction, "cache_evictions_total", "Live entries dropped to make room"),
    ];
    const KINDS: [(Count, &str); 4] = [
        (Count::LoadError, "load"),
        (Count::RedisError, "redis"),
        (Count::Unreadable, "unreadable"),
        (Count::Unencodable, "unencodable"),
    ];
    describe_counter!(CALLS, "Calls, by what became of them");
    describe_counter!(ERRORS, "Errors, by kind");
    describe_histogram!(LOAD_SECONDS, metrics::Unit::Seconds, "How long the loader took");
    COUNTS.iter().for_each(|(_, name, help)| describe_counter!(*name, *help));

    let caches: Vec<_> = backends.iter().flat_map(|backend| backend.registry().caches()).collect();
    for cache in &caches {
        let (name, counters) =
            (metrics::SharedString::from(cache.name().clone()), cache.counters());
        cache.load_timer().renew(cache.name());
        let now = counters.totals();
        let before = std::mem::replace(&mut *counters.exported.lock(), now);
        let growth = |slot: usize| now[slot] - before[slot];
        for outcome in Outcome::ALL {
            counter!(CALLS, "cache" => name.clone(), "outcome" => outcome.as_str())
                .increment(growth(outcome as usize));
        }
        for (count, kind) in KINDS {
            counter!(ERRORS, "cache" => name.clone(), "kind" => kind)
                .increment(growth(count as usize));
        }
        for (count, metric, _) in COUNTS {
            counter!(metric, "cache" => name.clone()).increment(growth(count as usize));
        }
    }
    let sizes = || caches.iter().map(|cache| (&**cache.name(), cache.size()));
    set(
        "cache_entries",
        "Entries in the local tier",
        "cache",
        sizes().map(|(name, size)| (name, size.entries)),
    );
    set("cache_weight", "Their weight", "cache", sizes().map(|(name, size)| (name, size.weight)));
    set(
        "cache_bytes",
        "How much of `max_memory` they take",
        "cache",
        sizes().map(|(name, size)| (name, size.bytes)),
    );
}

fn limits(backends: &[Backend]) {
    describe_counter!(REFUSED, "Requests for a permit that got none");
    let tallies: Vec<_> =
        backends.iter().flat_map(|backend| backend.ledgers().tallies.all()).collect();
    for tally in &tallies {
        let refused = tally.refused.load(Relaxed);
        counter!(REFUSED, "limit" => tally.name.clone())
            .increment(refused - tally.exported.swap(refused, Relaxed));
    }
    let held = tallies.iter().map(|tally| (&*tally.name, tally.held.load(Relaxed)));
    set("cache_permits_held", "Permits that this process holds", "limit", held);
    let queued = tallies.iter().map(|tally| (&*tally.name, tally.queued.load(Relaxed)));
    set("cache_permits_queued", "Callers in this process that wait for a permit", "limit", queued);
}

fn redis(healths: &[Health]) {
    type Reading = fn(&Health) -> usize;
    const GAUGES: [(&str, &str, Reading); 3] = [
        ("cache_redis_breaker_open", "1 while Redis counts as down", |health| {
            health.outage.is_some().into()
        }),
        ("cache_redis_subscribed", "1 while notices are heard", |health| health.subscribed.into()),
        ("cache_invalidations_pending", "Invalidations that Redis has not confirmed", |health| {
            health.pending_invalidations
        }),
    ];
    describe_histogram!(REDIS_SECONDS, metrics::Unit::Seconds, "How long a request to Redis took");
    for (name, help, read) in GAUGES.into_iter().filter(|_| !healths.is_empty()) {
        describe_gauge!(name, help);
        gauge!(name).set(healths.iter().map(read).sum::<usize>() as f64);
    }
}
