//! Makes a backend's caches and preloaded data.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Backend;
use crate::engine::{Blueprint, Engine};
use crate::key::is_plain;
use crate::policy::Settings;
use crate::preload::{Contents, Format, Preload};
use crate::registry::{Claimant, Owner};
use crate::value::Functions;
use crate::{Cache, ConfigError, Member, Policy, PreloadedSet, Strategy, Value};

impl Backend {
    /// The cache of this name. Asking again with the same types and policy gives the same cache.
    ///
    /// If the policy is invalid or the name is another cache's, this logs an error and gives a
    /// cache that keeps nothing, and whose writes return that error.
    pub fn cache<K: 'static, V>(&self, name: &str, policy: Policy<V>) -> Cache<K, V>
    where
        V: Value + Serialize + DeserializeOwned,
    {
        self.keyed(name, policy, Functions::shared::<V>())
    }

    /// Like [`cache`](Self::cache), but returns the error.
    pub fn try_cache<K: 'static, V>(
        &self,
        name: &str,
        policy: Policy<V>,
    ) -> Result<Cache<K, V>, ConfigError>
    where
        V: Value + Serialize + DeserializeOwned,
    {
        let cache = self.cache(name, policy);
        cache.engine().fault().cloned().map_or(Ok(cache), Err)
    }

    /// A cache whose values stay in this process, and so need not be serializable. Its
    /// invalidations still reach every node.
    ///
    /// It cannot see that a value is `None`; for `empty_ttl`, add `.empty(Option::is_none)`.
    pub fn local_cache<K: 'static, V: Value>(&self, name: &str, policy: Policy<V>) -> Cache<K, V> {
        self.keyed(name, policy, Functions::local::<V>(|_| false))
    }

    /// The preloaded set of this name.
    pub fn preloaded_set<T: Member>(&self, name: &str) -> PreloadedSet<T> {
        let owner = Ok(Owner::Key(TypeId::of::<T>()));
        PreloadedSet::new(self.preload(
            name,
            owner,
            Settings::new(Strategy::Ttl),
            Contents::format(),
        ))
    }

    fn keyed<K: 'static, V: Value>(
        &self,
        name: &str,
        policy: Policy<V>,
        functions: Functions,
    ) -> Cache<K, V> {
        let (recipe, identifies) = (policy.into_recipe(), !is_plain(type_name::<K>()));
        let blueprint =
            Blueprint { name: name.into(), recipe, functions, identifies, partition: None };
        Cache::new(self.engine(blueprint, Ok(Some(Owner::Key(TypeId::of::<(K, V)>())))))
    }

    /// Without an owner, the engine has a local tier of its own even if others have its name.
    pub(crate) fn engine(
        &self,
        blueprint: Blueprint,
        owner: Result<Option<Owner>, ConfigError>,
    ) -> Arc<Engine> {
        let (name, settings) = (&blueprint.name, &blueprint.recipe.settings);
        let make = || self.registry().enlist(Engine::new(self.hub(), blueprint.clone(), None));
        self.registry().note_use(name);
        let engine = owner.and_then(|owner| match owner {
            Some(owner) => {
                self.registry().claim(name, Claimant { owner, settings: settings.clone() }, make)
            }
            None => settings.validate().map(|()| make()),
        });
        engine.unwrap_or_else(|fault| {
            tracing::error!(cache = &**name, error = %fault, "the cache is misconfigured, so it keeps nothing");
            let recipe = Policy::<()>::new(Strategy::Ttl).set(|settings| settings.enabled = false).into_recipe();
            Engine::new(self.hub(), Blueprint { recipe, ..blueprint.clone() }, Some(fault))
        })
    }

    pub(crate) fn preload<V: Value>(
        &self,
        name: &str,
        owner: Result<Owner, ConfigError>,
        settings: Settings,
        format: Format<V>,
    ) -> Arc<Preload<V>> {
        let make = || {
            self.registry().enlist(Preload::new(self.hub(), name, Ok(&settings), format.clone()))
        };
        let preload = owner.and_then(|owner| {
            // The rules for a cache hold, but that there is no `ttl` to refresh before.
            let strategy =
                if settings.refresh_after.is_some() { Strategy::Refresh } else { Strategy::Ttl };
            let settings = Settings { strategy, ttl: cache_options::LONGEST, ..settings.clone() };
            self.registry().claim(name, Claimant { owner, settings }, make)
        });
        preload.unwrap_or_else(|fault| {
            tracing::error!(cache = name, error = %fault, "the preloaded data is misconfigured, so it is never kept");
            Preload::new(self.hub(), name, Err(fault), format)
        })
    }
}
