//! How a function and its sibling find the same cache.

use std::sync::Arc;
use std::time::Duration;

use super::{Bytes, Engine, Preload};
use crate::backend::Owner;
use crate::{Backend, ConfigError, Policy, Value};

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
        Ok(Owner::Function(format!("{path} {:?}", self.place)))
    }

    pub fn shared<V: Value>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        Bytes(codec): Bytes<V>,
    ) -> Arc<Engine<V>> {
        self.engine(backend, |name, owner| backend.engine(name, Some(owner), policy, Some(codec)))
    }

    pub fn local<V: Value>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        is_none: fn(&V) -> bool,
    ) -> Arc<Engine<V>> {
        self.engine(backend, |name, owner| {
            backend.engine(name, Some(owner), policy.none_is(is_none), None)
        })
    }

    fn engine<V: Value>(
        self,
        backend: &Backend,
        make: impl FnOnce(&str, Owner) -> Arc<Engine<V>>,
    ) -> Arc<Engine<V>> {
        match self.owner() {
            Ok(owner) => make(&self.name(), owner),
            Err(fault) => backend.faulty_engine(&self.name(), fault),
        }
    }

    pub fn preload<V: Value>(
        self,
        backend: &Backend,
        policy: Policy<V>,
        Bytes(codec): Bytes<V>,
    ) -> Arc<Preload<V>> {
        match self.owner() {
            Ok(owner) => {
                backend.preload(&self.name(), owner, policy.settings().clone(), codec, |_| 1)
            }
            Err(fault) => backend.faulty_preload(&self.name(), fault, codec),
        }
    }
}

pub const fn nanos(nanos: u64) -> Duration {
    Duration::from_nanos(nanos)
}
