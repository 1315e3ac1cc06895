//! How a function and its sibling find the same cache.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Engine, Preload, Shared};
use crate::codec::Comparison;
use crate::engine::Blueprint;
use crate::key::is_plain;
use crate::policy::Recipe;
use crate::preload::Format;
use crate::registry::Owner;
use crate::value::Functions;
use crate::{Backend, ConfigError, Policy, Value};

/// Lists a function before `main`, so that every node finds a clash of names, whichever it calls.
pub struct Registration(pub fn() -> Origin);

inventory::collect!(Registration);

static CONTESTED: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let mut owners = HashMap::<_, HashSet<_>>::new();
    for origin in inventory::iter::<Registration>().map(|registration| registration.0()) {
        owners.entry(origin.name()).or_default().insert((origin.path(), origin.place));
    }
    owners.into_iter().filter(|(_, owners)| owners.len() > 1).map(|(name, _)| name).collect()
});

pub struct Origin {
    /// The `type_name` of a function that is nested in the user's, or in its sibling. Unlike
    /// `module_path!`, it has the type of a method.
    pub nested: &'static str,
    pub function: &'static str,
    pub name: Option<&'static str>,
    pub place: (&'static str, u32, u32),
}

impl Origin {
    fn path(&self) -> String {
        let nested = self.nested.replace("::{{closure}}", "");
        format!("{}::{}", nested.rsplitn(3, "::").last().unwrap_or_default(), self.function)
    }

    pub fn name(&self) -> String {
        self.name.map_or_else(|| self.path(), str::to_owned)
    }

    fn owner(&self) -> Result<Owner, ConfigError> {
        let path = self.path();
        if ["<_", ", _", " _>"].iter().any(|parameter| path.contains(parameter)) {
            return Err(ConfigError::invalid(
                "cache",
                "is needed in a generic impl, whose types must not share a cache",
            ));
        }
        if CONTESTED.contains(&self.name()) {
            return Err(ConfigError::NameTaken { name: self.name() });
        }
        Ok(Owner::Function(format!("{path} {:?}", self.place)))
    }

    /// `key` is the name of the type of the key's parts.
    pub fn shared<V>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        key: &str,
        Shared(mut functions): Shared,
        compare: Option<Comparison>,
    ) -> Arc<Engine> {
        functions.codec.iter_mut().for_each(|codec| codec.compare = compare);
        self.engine(backend, policy.into_recipe(), key, functions)
    }

    pub fn local<V: Value>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        key: &str,
        is_none: fn(&dyn Any) -> bool,
    ) -> Arc<Engine> {
        self.engine(backend, policy.into_recipe(), key, Functions::local::<V>(is_none))
    }

    fn engine(
        self,
        backend: &Backend,
        recipe: Recipe,
        key: &str,
        functions: Functions,
    ) -> Arc<Engine> {
        let blueprint = Blueprint {
            name: self.name().into(),
            recipe,
            functions,
            identifies: !is_plain(key),
            partition: None,
        };
        backend.engine(blueprint, self.owner().map(Some))
    }

    pub fn preload<V: Value>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        Shared(functions): Shared,
        compare: Option<Comparison>,
    ) -> Arc<Preload<V>> {
        let codec = functions.codec.map(|mut codec| {
            codec.compare = compare;
            codec
        });
        backend.preload(
            &self.name(),
            self.owner(),
            policy.into_recipe().settings,
            Format::whole(codec),
        )
    }
}

pub const fn nanos(nanos: u64) -> Duration {
    Duration::from_nanos(nanos)
}
