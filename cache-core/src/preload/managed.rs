//! Preloaded data as the config file and an operator see it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::Preload;
use crate::key::Key;
use crate::observe::{Counters, Size, SnapshotReport};
use crate::policy::{Settings, Tuning};
use crate::registry::Managed;
use crate::{ConfigError, Error, Inspection, Invalidation, Strategy, Value};

fn keyless() -> Error {
    Error::Key("preloaded data has no keys".into())
}

impl<V: Value> Managed for Preload<V> {
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError> {
        match tuning.options().find(|option| *option != "local_ttl") {
            Some(option) => Err(ConfigError::invalid(
                option,
                "cannot be changed for preloaded data; only `local_ttl` can",
            )),
            None => Ok(()),
        }
    }

    fn tune(&self, tuning: &Tuning) {
        if let Ok(settings) = tuning
            .apply_to(Settings { local_ttl: self.local_ttl.0, ..Settings::new(Strategy::Ttl) })
        {
            *self.local_ttl.1.lock() = settings.local_ttl;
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
                .map(|_| ("local_ttl", format!("{:?}", *self.local_ttl.1.lock())))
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
