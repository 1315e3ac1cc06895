//! Preloaded data as the config file and an operator see it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::Preload;
use crate::fleet::{Matches, Question};
use crate::key::Key;
use crate::observe::{Counters, Size, SnapshotReport};
use crate::policy::Tuning;
use crate::registry::Managed;
use crate::{ConfigError, Error, Inspection, Value};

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
        let timing = *self.timing.lock();
        let options = [
            ("local_ttl", self.store.as_ref().map(|_| timing.local_ttl)),
            ("refresh_after", timing.refresh_after),
        ];
        let stated = |(option, time): (_, Option<Duration>)| {
            Some((option, format!("{}s", time?.as_secs_f64())))
        };
        ("preload", options.into_iter().filter_map(stated).collect())
    }

    fn snapshot(&self) -> Option<SnapshotReport> {
        let loaded = self.current()?;
        let age = self.hub.node.clock.now() - loaded.born;
        Some(SnapshotReport {
            version: format!("{:016x}", loaded.version),
            age_seconds: age.as_secs_f64(),
        })
    }

    fn reloads_itself(&self) -> bool {
        Preload::reloads_itself(self)
    }

    fn keys(&self, _: usize) -> Vec<Key> {
        Vec::new()
    }

    fn search(&self, _: &Question, _: &mut Matches) {}

    fn hold_off(&self) -> Duration {
        super::CLEAR_MEMORY
    }

    fn inspect_key(&self, _: Key) -> BoxFuture<'_, Result<Inspection, Error>> {
        Box::pin(async { Err(Error::Key("preloaded data has no keys".into())) })
    }
}
