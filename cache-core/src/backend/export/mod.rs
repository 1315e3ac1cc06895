//! Reports through the `metrics` facade.
//!
//! A hit only raises its thread's own counter. A backend's housekeeping task passes the sums on, once a second.

mod caches;
mod health;
mod limits;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use metrics::{describe_gauge, gauge};
use parking_lot::Mutex;

use super::WeakBackend;
use crate::Backend;

static BACKENDS: Mutex<Vec<WeakBackend>> = Mutex::new(Vec::new());

pub(super) fn watch(backend: &Backend) {
    BACKENDS.lock().push(WeakBackend::new(backend));
}

/// Each backend asks once a second, and one flush serves them all.
pub(super) fn flush_if_due() {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    // A backend does not wait for another's flush.
    if let Some(mut last) = LAST.try_lock()
        && last.is_none_or(|last| last.elapsed() > Duration::from_millis(500))
    {
        *last = Some(Instant::now());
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
    caches::export(&backends);
    limits::export(&backends);
    health::export(&backends);
}

/// Describes a gauge, and sets it for each label.
fn set<'a>(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl Iterator<Item = (&'a str, u64)>,
) {
    describe_gauge!(name, help);
    for (owner, sum) in sums(values) {
        gauge!(name, label => owner.to_owned()).set(sum as f64);
    }
}

/// Several backends in one process, and several caches in one, can have the same name.
fn sums<'a>(values: impl Iterator<Item = (&'a str, u64)>) -> BTreeMap<&'a str, u64> {
    let mut sums = BTreeMap::<_, u64>::new();
    for (owner, value) in values {
        let sum = sums.entry(owner).or_default();
        *sum = sum.saturating_add(value);
    }
    sums
}
