//! Preloaded data as the config file and an operator see it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::Preload;
use crate::key::Key;
use crate::observe::{Counters, Size, SnapshotReport};
use crate::policy::Tuning;
use crate::registry::Managed;
use crate::{ConfigError, Error, Inspection, Invalidation, Value};

fn keyless() -> Error {
    Error::Key("preloaded data has no keys".into())
}

impl<V: Value> Managed for Preload<V> {
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError> {
        self.tuned(tuning).map(drop)
    }

    fn tune(&self, tuning: &Tuning) {
        if let Ok(timing) = self.tuned(tuning) {
            *self.timing.lock() = timing;
            self.reset_due();
            self.must_check.store(true, std::sync::atomic::Ordering::Relaxed);
            self.news.notify_one();
        }
    }

    fn counters(&self) -> &Counters {
        &self.stats
    }

    #[cfg(feature = "metrics")]
    fn load_timer(&self) -> &crate::observe::LoadTimer {
        &self.load_timer
    }

    /// Its watcher would have to find the snapshot again.
    fn is_disposable(&self) -> bool {
        false
    }

    fn size(&self) -> Size {
        let items = self.current().map_or(0, |loaded| (self.format.len)(&loaded.value)) as u64;
        Size { entries: items, weight: items, bytes: 0 }
    }

    fn describe(&self) -> (&'static str, BTreeMap<&'static str, String>) {
        (
            "preload",
            self.store
                .iter()
                .map(|_| ("local_ttl", format!("{:?}", self.timing.lock().local_ttl)))
                .collect(),
        )
    }

    fn snapshot(&self) -> Option<SnapshotReport> {
        let loaded = self.current()?;
        let age = self.hub.node.clock.now() - loaded.born;
        Some(SnapshotReport {
            version: format!("{:016x}", loaded.version),
            age_seconds: age.as_secs_f64(),
        })
    }

    fn keys(&self, _: usize) -> Vec<Key> {
        Vec::new()
    }

    fn inspect_key(&self, _: Key) -> BoxFuture<'_, Result<Inspection, Error>> {
        Box::pin(async { Err(keyless()) })
    }

    fn invalidation_of_key(&self, key: Option<Key>) -> Result<Invalidation, Error> {
        key.map_or_else(|| Ok(self.clearing()), |_| Err(keyless()))
    }
}
