//! A backend's caches by name.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::fleet::{Matches, Question};
use crate::key::Key;
use crate::local::ReadGuard;
use crate::observe::{CacheReport, Counters, Size, SnapshotReport};
use crate::policy::{Given, Settings, Tuning};
use crate::{ConfigError, Error, Inspection};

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

    /// Whether it fills again after a clear, without anybody's help.
    fn reloads_itself(&self) -> bool;

    fn keys(&self, most: usize) -> Vec<Key>;

    /// Adds the copies in the local tier that the question is about. It may look at every one.
    fn search(&self, question: &Question, matches: &mut Matches);

    /// How long Redis has to remember one of its invalidations.
    fn hold_off(&self) -> Duration;

    fn inspect_key(&self, key: Key) -> BoxFuture<'_, Result<Inspection, Error>>;
}

/// A report for each name, sorted. Unnamed layers can have one name and several caches.
pub(crate) fn reports_of(caches: &[Arc<dyn Managed>]) -> Vec<CacheReport> {
    let mut reports = BTreeMap::<_, CacheReport>::new();
    for cache in caches {
        let stats = cache.counters().read(cache.size());
        if let Some(report) = reports.get_mut(cache.name()) {
            report.stats = [report.stats, stats].into_iter().sum();
            continue;
        }
        let (strategy, policy) = cache.describe();
        let report = CacheReport {
            name: cache.name().to_string(),
            strategy: strategy.into(),
            policy: policy.into_iter().map(|(option, value)| (option.into(), value)).collect(),
            stats,
            snapshot: cache.snapshot(),
            reloads_itself: cache.reloads_itself(),
        };
        reports.insert(cache.name().clone(), report);
    }
    reports.into_values().collect()
}

#[derive(Default)]
pub(crate) struct Roster {
    caches: Vec<Weak<dyn Managed>>,
    /// From the config file, by cache name.
    pub(crate) tunings: BTreeMap<String, Tuning>,
    /// The names of the caches that an operator has turned off.
    off: BTreeSet<String>,
}

impl Roster {
    pub(crate) fn live(&self) -> Vec<Arc<dyn Managed>> {
        self.caches.iter().filter_map(Weak::upgrade).collect()
    }

    fn add(&mut self, cache: &Arc<dyn Managed>) {
        let from_file = self.tunings.get(&**cache.name());
        if let Some(Err(error)) = from_file.map(|tuning| cache.check(tuning)) {
            tracing::error!(cache = &**cache.name(), %error, "its [caches] entry does not fit the code, and is ignored");
        }
        if from_file.is_some() || self.off.contains(&**cache.name()) {
            self.tune(&**cache);
        }
        if self.caches.len() == self.caches.capacity() {
            self.caches.retain(|cache| cache.strong_count() > 0);
        }
        self.caches.push(Arc::downgrade(cache));
    }

    /// Gives a cache the config file's changes, if they fit it, and the operator's switch.
    pub(crate) fn tune(&self, cache: &dyn Managed) {
        let from_file = self.tunings.get(&**cache.name());
        let mut tuning =
            from_file.filter(|tuning| cache.check(tuning).is_ok()).cloned().unwrap_or_default();
        if self.off.contains(&**cache.name()) {
            tuning.0.push(("enabled", Given::Flag(false)));
        }
        cache.tune(&tuning);
    }

    /// Turns these caches off, now and whenever one is made, and all others on.
    pub(crate) fn turn_off(&mut self, names: BTreeSet<String>) {
        let before = std::mem::replace(&mut self.off, names);
        if before == self.off {
            return;
        }
        for cache in self.live() {
            if before.contains(&**cache.name()) != self.off.contains(&**cache.name()) {
                self.tune(&*cache);
            }
        }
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
    pub(crate) roster: Arc<Mutex<Roster>>,
    first_name: OnceLock<String>,
}

/// Changes what is behind one of the registry's locks. Tuning a cache removes its values, and the
/// `Drop` of a cached value may make a cache, so none runs meanwhile.
pub(crate) fn change<T, R>(locked: &Mutex<T>, change: impl FnOnce(&mut T) -> R) -> R {
    let _reading = ReadGuard::new();
    change(&mut locked.lock())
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
        change(&self.caches, |caches| {
            let Some(Named { claimant: owner, cache, .. }) = caches.get(name) else {
                let cache = make();
                caches
                    .insert(name.into(), Named { claimant, cache: cache.clone(), calls: u64::MAX });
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
        })
    }

    /// Notes a new cache, and tunes it.
    pub(crate) fn enlist<T: Managed>(&self, cache: Arc<T>) -> Arc<T> {
        change(&self.roster, |roster| roster.add(&(cache.clone() as _)));
        cache
    }

    /// Drops the caches that are empty, have no handle, and were not called since the last sweep.
    pub(crate) fn sweep(&self) {
        let mut caches = self.caches.lock();
        let idle = caches.extract_if(|_, Named { cache, calls, .. }| {
            let is_unused = Arc::strong_count(cache) == 1 && cache.is_disposable();
            is_unused && std::mem::replace(calls, cache.counters().calls()) == *calls
        });
        let idle: Vec<_> = idle.collect();
        caches.shrink_to_fit();
        // Dropping a cache frees values, whose `Drop` may use a cache.
        drop(caches);
        drop(idle);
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
