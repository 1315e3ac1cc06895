//! A backend's caches and limits by name, without their types.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use crate::key::Key;
use crate::observe::SnapshotReport;
use crate::registry::Managed;
use crate::{Backend, Error, Inspection, Limiter, Stats};

/// What an operator can see and do on one node. It never shows a value.
///
/// A cache or a limit exists from its first use. Keys are written as they are in Redis: `7`,
/// `('acme',3)`, `UserId=7`. A method gives `None` for a name that this node does not know.
#[derive(Clone, Debug)]
pub struct Console(pub Backend);

/// One cache, or one piece of preloaded data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheReport {
    /// Its name.
    pub name: String,
    /// Its strategy's name.
    pub strategy: &'static str,
    /// The options in force, as a config file would state them.
    pub policy: BTreeMap<&'static str, String>,
    /// What it has done on this node.
    pub stats: Stats,
    /// This node's snapshot, for preloaded data that has one.
    pub snapshot: Option<SnapshotReport>,
}

/// One limit on this node, over all its keys.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LimitReport {
    /// Its name.
    pub name: String,
    /// Permits that are held.
    pub held: u64,
    /// Callers who wait for one.
    pub queued: u64,
    /// Requests that got none, since the start.
    pub refused: u64,
    /// Up to 20 of the keys that are in use.
    pub keys: Vec<String>,
}

const SAMPLE: usize = 20;

impl Console {
    /// Tells this node from the others behind a load balancer.
    pub fn node(&self) -> String {
        format!("{:016x}", self.0.hub().node.id)
    }

    /// The caches, by name.
    pub fn caches(&self) -> Vec<CacheReport> {
        let mut reports = BTreeMap::<_, CacheReport>::new();
        for cache in self.0.registry().caches() {
            let ((strategy, policy), stats) =
                (cache.describe(), cache.counters().read(cache.size()));
            let name = cache.name().to_string();
            reports
                .entry(name.clone())
                .and_modify(|report| report.stats = [report.stats, stats].into_iter().sum())
                .or_insert(CacheReport {
                    name,
                    strategy,
                    policy,
                    stats,
                    snapshot: cache.snapshot(),
                });
        }
        reports.into_values().collect()
    }

    fn cache(&self, name: &str) -> Option<Arc<dyn Managed>> {
        self.0.registry().caches().into_iter().rfind(|cache| **cache.name() == *name)
    }

    /// Up to 20 of the keys in a cache's local tier.
    pub fn keys(&self, cache: &str) -> Option<Vec<String>> {
        Some(self.cache(cache)?.keys(SAMPLE).iter().map(Key::full_text).collect())
    }

    /// As [`Cache::inspect`](crate::Cache::inspect).
    pub async fn inspect(&self, cache: &str, key: &str) -> Option<Result<Inspection, Error>> {
        let cache = self.cache(cache)?;
        Some(async { cache.inspect_key(key.parse()?).await }.await)
    }

    /// Invalidates a key on every node, or without one the whole cache.
    pub async fn invalidate(&self, cache: &str, key: Option<&str>) -> Option<Result<(), Error>> {
        let cache = self.cache(cache)?;
        Some(
            async { cache.invalidation_of_key(key.map(str::parse).transpose()?)?.finish().await }
                .await,
        )
    }

    /// The limits, by name.
    pub fn limits(&self) -> Vec<LimitReport> {
        let mut reports = Vec::new();
        for tally in self.0.ledgers().tallies.all() {
            let [held, queued, refused] =
                [&tally.held, &tally.queued, &tally.refused].map(|count| count.load(Relaxed));
            let keys = Limiter::of_tally(self.0.ledgers(), &tally).keys_in_use(SAMPLE);
            reports.push(LimitReport { name: tally.name.to_string(), held, queued, refused, keys });
        }
        reports.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        reports
    }

    /// A limit as the code has set it up, or the one for a key of it.
    pub fn limiter(&self, name: &str, key: Option<&str>) -> Option<Limiter> {
        let limiter = Limiter::of_tally(self.0.ledgers(), &self.0.ledgers().tallies.find(name)?);
        Some(key.into_iter().fold(limiter, Limiter::for_key_text))
    }
}
