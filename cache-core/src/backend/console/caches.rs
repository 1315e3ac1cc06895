//! Looks at caches, invalidates in them, and turns them off and on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Console;
use crate::key::Key;
use crate::node::{TagId, Target};
use crate::observe::CacheReport;
use crate::registry::{Managed, reports_of};
use crate::{ConfigError, Error, Inspection, Invalidation};

const SAMPLE: usize = 20;

/// What it takes to invalidate in a cache, whichever node has it.
struct Known {
    is_preloaded: bool,
    hold_off: Duration,
}

impl Console {
    /// This node's caches, by name.
    pub fn caches(&self) -> Vec<CacheReport> {
        reports_of(&self.0.registry().caches())
    }

    pub(super) fn cache(&self, name: &str) -> Option<Arc<dyn Managed>> {
        self.0.registry().caches().into_iter().rfind(|cache| **cache.name() == *name)
    }

    async fn in_fleet(&self, name: &str) -> Option<Known> {
        let known =
            |strategy: &str, hold_off| Known { is_preloaded: strategy == "preload", hold_off };
        if let Some(cache) = self.cache(name) {
            return Some(known(cache.describe().0, cache.hold_off()));
        }
        self.other_nodes().await.nodes.iter().find_map(|node| {
            let cache = node.caches.iter().find(|cache| cache.name == name)?;
            Some(known(&cache.strategy, node.hold_offs.get(name).copied().unwrap_or_default()))
        })
    }

    /// Up to 20 of the keys in a cache's local tier on this node.
    pub fn keys(&self, cache: &str) -> Option<Vec<String>> {
        Some(self.cache(cache)?.keys(SAMPLE).iter().map(Key::full_text).collect())
    }

    /// As [`Cache::inspect`](crate::Cache::inspect), for a cache that this node has.
    pub async fn inspect(&self, cache: &str, key: &str) -> Option<Result<Inspection, Error>> {
        let cache = self.cache(cache)?;
        Some(async { cache.inspect_key(key.parse()?).await }.await)
    }

    /// Invalidates a key on every node, or without one the whole cache. Any node may have the cache.
    pub async fn invalidate(&self, cache: &str, key: Option<&str>) -> Option<Result<(), Error>> {
        let known = self.in_fleet(cache).await?;
        Some(self.invalidate_in(cache, &known, key).await)
    }

    async fn invalidate_in(
        &self,
        name: &str,
        cache: &Known,
        key: Option<&str>,
    ) -> Result<(), Error> {
        let target = match (cache.is_preloaded, key) {
            (true, Some(_)) => return Err(Error::Key("preloaded data has no keys".into())),
            (true, None) => Target::Preload(name.into()),
            (false, Some(key)) => Target::Entry(name.into(), key.parse()?),
            (false, None) => Target::Tag(TagId::Cache(name.into())),
        };
        Invalidation::new(self.0.hub().clone(), Ok(target), cache.hold_off, None).finish().await
    }

    /// The caches that an operator has turned off.
    pub fn turned_off(&self) -> BTreeSet<String> {
        self.0.member().fleet.switches.off()
    }

    /// Turns a cache off or on, on every node and on those that start later. Says whether that was
    /// a change. While it is off every call goes to the origin, and it comes back empty.
    ///
    /// # Errors
    ///
    /// With [`Error::Unconfirmed`], the change applies on this node and is retried. With any other,
    /// the switch is as it was.
    pub async fn turn(&self, cache: &str, on: bool) -> Option<Result<bool, Error>> {
        let known = match self.in_fleet(cache).await {
            Some(known) => known,
            // No node has used it since it started.
            None if self.turned_off().contains(cache) => {
                Known { is_preloaded: false, hold_off: Duration::ZERO }
            }
            None => return None,
        };
        Some(self.turn_known(cache, &known, on).await)
    }

    async fn turn_known(&self, name: &str, cache: &Known, on: bool) -> Result<bool, Error> {
        if cache.is_preloaded {
            let problem =
                "cannot be changed for preloaded data, which has no origin to fall back on";
            return Err(ConfigError::invalid("enabled", problem).into());
        }
        let (switches, remote) = (&self.0.member().fleet.switches, self.remote());
        let micros = match remote {
            Some(remote) => switches.merge(remote).await?,
            None => 0,
        };
        self.0.member().apply_switches();
        if switches.off().contains(name) != on {
            return Ok(false);
        }
        if on {
            // A node that knew nothing of the switch may have stored something meanwhile.
            self.invalidate_in(name, cache, None).await.map_err(|error| match error {
                Error::Unconfirmed(error) => Error::Redis(error),
                error => error,
            })?;
        }
        switches.set(name, !on, micros);
        self.0.member().apply_switches();
        let switched = match remote {
            Some(remote) => switches.merge(remote).await.map(drop).map_err(Error::Unconfirmed),
            None => Ok(()),
        };
        if !on {
            // This drops its entries in Redis, and what other caches have made from them.
            self.invalidate_in(name, cache, None).await?;
        }
        switched.map(|()| true)
    }
}
