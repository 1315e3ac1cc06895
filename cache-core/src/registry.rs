//! A backend's caches by name.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::key::Key;
use crate::observe::{Counters, Size, SnapshotReport};
use crate::policy::{Settings, Tuning};
use crate::{ConfigError, Error, Inspection, Invalidation};

/// What two requests for one name must agree on to be the same cache.
#[derive(PartialEq)]
pub(crate) struct Claimant {
    pub(crate) owner: Owner,
    pub(crate) settings: Settings,
}

#[derive(PartialEq)]
pub(crate) enum Owner {
    /// Made by hand, for this key type.
    Key(TypeId),
    /// A function, by its path and its place in the source.
    Function(String),
}

/// Any cache or preloaded data, whatever its types.
pub(crate) trait Managed: Any + Send + Sync {
    fn name(&self) -> &Arc<str>;

    /// Whether the tuning agrees with the policy in the code.
    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError>;

    /// Replaces any earlier tuning with one that has passed [`check`](Self::check).
    fn tune(&self, tuning: &Tuning);

    fn counters(&self) -> &Counters;

    #[cfg(feature = "metrics")]
    fn load_timer(&self) -> &crate::observe::LoadTimer;

    fn size(&self) -> Size;

    /// Whether nothing would be lost with it but its counters.
    fn is_disposable(&self) -> bool;

    /// The strategy, and the options in force.
    fn describe(&self) -> (&'static str, BTreeMap<&'static str, String>);

    fn snapshot(&self) -> Option<SnapshotReport>;

    fn keys(&self, most: usize) -> Vec<Key>;

    fn inspect_key(&self, key: Key) -> BoxFuture<'_, Result<Inspection, Error>>;

    /// Without a key, of everything.
    fn invalidation_of_key(&self, key: Option<Key>) -> Result<Invalidation, Error>;
}

#[derive(Default)]
pub(crate) struct Roster {
    caches: Vec<Weak<dyn Managed>>,
    /// From the config file, by cache name.
    pub(crate) tunings: BTreeMap<String, Tuning>,
}

impl Roster {
    pub(crate) fn live(&self) -> Vec<Arc<dyn Managed>> {
        self.caches.iter().filter_map(Weak::upgrade).collect()
    }
}

struct Named {
    claimant: Claimant,
    cache: Arc<dyn Managed>,
    /// How many calls it had had when it was last found without a handle.
    calls: u64,
}

#[derive(Default)]
pub(crate) struct Registry {
    /// Preloaded data shares these names with the caches.
    caches: Mutex<HashMap<String, Named>>,
    pub(crate) roster: Mutex<Roster>,
    first_name: OnceLock<String>,
}

impl Registry {
    /// The cache of this name, which `make` builds if it is new.
    pub(crate) fn claim<T: Managed>(
        &self,
        name: &str,
        claimant: Claimant,
        make: impl FnOnce() -> Arc<T>,
    ) -> Result<Arc<T>, ConfigError> {
        self.note_use(name);
        claimant.settings.validate()?;
        let mut caches = self.caches.lock();
        let Some(Named { claimant: owner, cache, .. }) = caches.get(name) else {
            let cache = make();
            caches.insert(name.into(), Named { claimant, cache: cache.clone(), calls: u64::MAX });
            return Ok(cache);
        };
        // A function and its sibling each work out the policy, from expressions that may vary.
        let same = owner.owner == claimant.owner
            && (matches!(claimant.owner, Owner::Function(_)) || *owner == claimant);
        (cache.clone() as Arc<dyn Any + Send + Sync>)
            .downcast()
            .ok()
            .filter(|_| same)
            .ok_or_else(|| ConfigError::NameTaken { name: name.into() })
    }

    /// Notes a new cache, and gives it the config file's changes.
    pub(crate) fn enlist<T: Managed>(&self, cache: Arc<T>) -> Arc<T> {
        let mut roster = self.roster.lock();
        if let Some(tuning) = roster.tunings.get(&**cache.name()) {
            match cache.check(tuning) {
                Ok(()) => cache.tune(tuning),
                Err(error) => {
                    tracing::error!(cache = &**cache.name(), %error, "its [caches] entry does not fit the code, and is ignored")
                }
            }
        }
        if roster.caches.len() == roster.caches.capacity() {
            roster.caches.retain(|cache| cache.strong_count() > 0);
        }
        roster.caches.push(Arc::downgrade(&cache) as Weak<T>);
        cache
    }

    /// Drops the caches that are empty, have no handle, and were not called since the last sweep.
    pub(crate) fn sweep(&self) {
        let mut caches = self.caches.lock();
        caches.retain(|_, Named { cache, calls, .. }| {
            let is_unused = Arc::strong_count(cache) == 1 && cache.is_disposable();
            !is_unused || std::mem::replace(calls, cache.counters().calls()) != *calls
        });
        caches.shrink_to_fit();
        self.roster.lock().caches.retain(|cache| cache.strong_count() > 0);
    }

    pub(crate) fn caches(&self) -> Vec<Arc<dyn Managed>> {
        self.roster.lock().live()
    }

    pub(crate) fn note_use(&self, name: &str) {
        self.first_name.get_or_init(|| name.into());
    }

    pub(crate) fn first_name(&self) -> Option<&str> {
        self.first_name.get().map(String::as_str)
    }
}
