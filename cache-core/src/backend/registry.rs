//! A backend's caches by name.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::current::Bound;
use crate::ConfigError;
use crate::policy::Settings;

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

#[derive(Default)]
pub(crate) struct Registry {
    /// Preloaded data shares these names with the caches.
    caches: Mutex<HashMap<String, (Identity, Bound)>>,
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

    pub(crate) fn note_use(&self, name: &str) {
        self.first_name.get_or_init(|| name.into());
    }

    pub(super) fn first_name(&self) -> Option<&str> {
        self.first_name.get().map(String::as_str)
    }
}
