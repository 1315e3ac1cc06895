//! A backend's caches by name.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::current::Bound;
use crate::key::Key;
use crate::observe::{Counters, SnapshotReport};
use crate::policy::{Settings, Tuning};
use crate::{ConfigError, Error, Inspection, Invalidation};

/// What two requests for one name must agree on to be the same cache.
#[derive(PartialEq)]
pub(crate) struct Identity {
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
pub(crate) trait Managed: Send + Sync {
    fn name(&self) -> &Arc<str>;

    /// Whether the tuning agrees with the policy in the code.
    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError>;

    /// Replaces any earlier tuning with one that has passed [`check`](Self::check).
    fn tune(&self, tuning: &Tuning);

    fn counters(&self) -> &Counters;

    /// The entries on this node, and their weight.
    fn size(&self) -> (u64, u64);

    /// The strategy, and the options in force.
    fn describe(&self) -> (&'static str, BTreeMap<&'static str, String>);

    fn snapshot(&self) -> Option<SnapshotReport>;

    fn keys(&self, most: usize) -> Vec<Key>;

    fn inspect_key(&self, key: Key) -> BoxFuture<'_, Result<Inspection, Error>>;

    /// Without a key, of everything.
    fn invalidation_of_key(&self, key: Option<Key>) -> Result<Invalidation, Error>;
}

#[derive(Default)]
pub(super) struct Roster {
    caches: Vec<Weak<dyn Managed>>,
    /// From the config file, by cache name.
    pub(super) tunings: BTreeMap<String, Tuning>,
}

impl Roster {
    pub(super) fn live(&self) -> Vec<Arc<dyn Managed>> {
        self.caches.iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    /// Preloaded data shares these names with the caches.
    caches: Mutex<HashMap<String, (Identity, Bound)>>,
    pub(super) roster: Mutex<Roster>,
    first_name: OnceLock<String>,
}

impl Registry {
    /// The cache of this name, which `make` builds if it is new.
    pub(crate) fn claim<T: Any + Send + Sync>(
        &self,
        name: &str,
        identity: Identity,
        make: impl FnOnce() -> Arc<T>,
    ) -> Result<Arc<T>, ConfigError> {
        self.note_use(name);
        identity.settings.validate()?;
        let mut caches = self.caches.lock();
        let Some((owner, cache)) = caches.get(name) else {
            let cache = make();
            caches.insert(name.into(), (identity, cache.clone()));
            return Ok(cache);
        };
        // A function and its sibling each work out the policy, from expressions that may vary.
        let same = owner.owner == identity.owner
            && (matches!(identity.owner, Owner::Function(_)) || *owner == identity);
        cache
            .clone()
            .downcast()
            .ok()
            .filter(|_| same)
            .ok_or_else(|| ConfigError::NameTaken { name: name.into() })
    }

    /// Notes a new cache, and gives it the config file's changes.
    pub(crate) fn enlist<T: Managed + 'static>(&self, cache: Arc<T>) -> Arc<T> {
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

    pub(crate) fn caches(&self) -> Vec<Arc<dyn Managed>> {
        self.roster.lock().live()
    }

    pub(crate) fn note_use(&self, name: &str) {
        self.first_name.get_or_init(|| name.into());
    }

    pub(super) fn first_name(&self) -> Option<&str> {
        self.first_name.get().map(String::as_str)
    }
}
