//! The engine as the config file and an operator see it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::{Call, Engine, Inspection, Value};
use crate::backend::Managed;
use crate::key::Key;
use crate::node::{Listener, News, TagId};
use crate::observe::{Counters, SnapshotReport};
use crate::policy::Tuning;
use crate::{ConfigError, Error, Invalidation};

impl<V: Value> Managed for Engine<V> {
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError> {
        tuning.apply(self.coded.clone()).map(drop)
    }

    fn tune(&self, tuning: &Tuning) {
        let Ok(policy) = tuning.apply(self.coded.clone()) else { return };
        if policy.settings() != self.policy.load().settings() {
            self.hub.node.remember_tags_for(policy.settings().hold_off);
            self.copies.resize(policy.local_bound());
            self.policy.store(Arc::new(policy));
            // What was kept under the old numbers goes back to Redis, or to the origin.
            self.hub.node.tags.kill(&TagId::Cache(self.name.clone()));
            self.hear(News::Cleared);
        }
    }

    fn counters(&self) -> &Counters {
        &self.stats
    }

    fn size(&self) -> (u64, u64) {
        self.copies.size()
    }

    fn describe(&self) -> (&'static str, BTreeMap<&'static str, String>) {
        let policy = self.policy.load();
        let mut options = policy.settings().describe();
        options.insert("capacity", policy.local_bound().to_string());
        (if policy.is_exact() { "http" } else { policy.strategy().as_str() }, options)
    }

    fn snapshot(&self) -> Option<SnapshotReport> {
        None
    }

    fn keys(&self, most: usize) -> Vec<Key> {
        self.copies.keys(most)
    }

    fn inspect_key(&self, key: Key) -> BoxFuture<'_, Result<Inspection, Error>> {
        Box::pin(self.inspect_untyped(key))
    }

    fn invalidation_of_key(&self, key: Option<Key>) -> Result<Invalidation, Error> {
        Ok(key.map_or_else(|| self.clearing(), |key| self.invalidation(Call::of(Ok(key)))))
    }
}
