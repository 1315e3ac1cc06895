//! The metrics of caches, and of the memory that they share.

use std::collections::BTreeMap;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};

use super::set;
use crate::Backend;
use crate::local::Budget;
use crate::observe::timer::LOAD_SECONDS;
use crate::observe::{Count, Outcome};

const CALLS: &str = "cache_calls_total";
const ERRORS: &str = "cache_errors_total";

pub(super) fn export(backends: &[Backend]) {
    const COUNTS: [(Count, &str, &str); 5] = [
        (Count::Load, "cache_loads_total", "Runs of the loader, once for each key"),
        (
            Count::StandIn,
            "cache_stand_ins_total",
            "Failed or hung loads that an expired value stood in for",
        ),
        (Count::Eviction, "cache_evictions_total", "Live entries dropped to make room"),
        (Count::Verified, "cache_verified_total", "Hits that were compared with a new load"),
        (Count::Diverged, "cache_diverged_total", "Verified hits that were stale"),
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
    switches(backends);
    memory(backends);
}

fn switches(backends: &[Backend]) {
    const TURNED_OFF: &str = "cache_turned_off";
    describe_gauge!(TURNED_OFF, "1 while an operator has the cache turned off");
    let mut states = BTreeMap::<_, bool>::new();
    for backend in backends {
        let off = backend.member().fleet.switches.off();
        for cache in backend.registry().caches() {
            *states.entry(cache.name().clone()).or_default() |= off.contains(&**cache.name());
        }
    }
    for (name, is_off) in states {
        gauge!(TURNED_OFF, "cache" => name).set(u8::from(is_off));
    }
}

fn memory(backends: &[Backend]) {
    type Reading = fn(&Budget) -> u64;
    const GAUGES: [(&str, &str, Reading); 2] = [
        ("cache_memory_bytes", "How much of `max_memory` all caches take", Budget::used),
        ("cache_memory_max_bytes", "`max_memory`", Budget::max),
    ];
    for (name, help, read) in GAUGES {
        describe_gauge!(name, help);
        gauge!(name).set(backends.iter().map(|it| read(&it.hub().budget) as f64).sum::<f64>());
    }
}
