//! What the services of one layer share. It is made with the layer, since routers clone and
//! rebuild services at will.

use std::sync::{Arc, OnceLock};

use cache_core::adapter::{Engine, disable};
use cache_core::{Backend, Policy, Stats, Strategy, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::binding::Binding;

/// A kind of request, with the settings that only it has.
pub trait Protocol: Clone + Send + Sync + 'static {
    /// What a response is kept as.
    type Value: Value + Serialize + DeserializeOwned;

    /// The first two parts of a cache's default name, such as `http:ttl`.
    fn prefix(&self, policy: &Policy<Self::Value>) -> String;

    /// Fits the settings to one route, or says why they cannot work there.
    fn bind(&mut self, _route: &str) -> Result<(), String> {
        Ok(())
    }

    /// Adds what the protocol knows of its values.
    fn complete(policy: Policy<Self::Value>) -> Policy<Self::Value> {
        policy
    }
}

#[derive(Clone)]
pub struct Spec<P: Protocol> {
    pub(crate) protocol: P,
    pub(crate) policy: Policy<P::Value>,
    pub(crate) name: Option<String>,
    pub(crate) binding: Binding,
}

impl<P: Protocol> Spec<P> {
    pub(crate) fn new(protocol: P, policy: Policy<P::Value>) -> Self {
        Self { protocol, policy, name: None, binding: Binding::new() }
    }
}

/// A layer on one of its routes.
pub struct Bound<P: Protocol> {
    pub(crate) route: Box<str>,
    pub(crate) protocol: P,
    pub(crate) engine: Arc<Engine<P::Value>>,
    pub(crate) backend: Backend,
    pub(crate) is_lock: bool,
}

pub struct Shared<P: Protocol> {
    pub(crate) spec: Spec<P>,
    /// Most layers have one route, which is then found without hashing.
    first: OnceLock<Arc<Bound<P>>>,
    others: OnceLock<papaya::HashMap<Box<str>, Arc<Bound<P>>, foldhash::fast::RandomState>>,
}

impl<P: Protocol> Shared<P> {
    pub(crate) fn new(spec: Spec<P>) -> Arc<Self> {
        Arc::new(Self { spec, first: OnceLock::new(), others: OnceLock::new() })
    }

    /// The routes are the application's own, so there is a bounded number of them.
    #[inline]
    pub(crate) fn on(&self, route: &str) -> std::borrow::Cow<'_, Arc<Bound<P>>> {
        let first = self.first.get_or_init(|| self.bind(route));
        if *first.route == *route {
            return std::borrow::Cow::Borrowed(first);
        }
        let others = self.others.get_or_init(Default::default).pin();
        let bound = others
            .get(route)
            .unwrap_or_else(|| others.get_or_insert_with(route.into(), || self.bind(route)));
        std::borrow::Cow::Owned(bound.clone())
    }

    #[cold]
    fn bind(&self, route: &str) -> Arc<Bound<P>> {
        let Spec { mut protocol, policy, name, binding } = self.spec.clone();
        let (backend, mut policy) = (binding.get().clone(), P::complete(policy));
        let default_name = format!("{}:{route}", protocol.prefix(&policy));
        if let Err(problem) = protocol.bind(route) {
            tracing::error!(
                cache = default_name,
                problem,
                "the layer is misconfigured, so it keeps nothing"
            );
            policy = disable(policy);
        }
        let is_lock = policy.strategy() == Strategy::Lock;
        let engine = match name {
            Some(name) => Engine::named(&backend, &name, policy),
            None => Engine::unclaimed(&backend, &default_name, policy),
        };
        Arc::new(Bound { route: route.into(), protocol, engine, backend, is_lock })
    }

    pub(crate) fn stats(&self) -> Stats {
        let others = self.others.get().map(|others| others.pin());
        let mut engines: Vec<_> = self
            .first
            .get()
            .into_iter()
            .chain(others.iter().flat_map(|others| others.values()))
            .map(|bound| &bound.engine)
            .collect();
        engines.dedup_by(|a, b| Arc::ptr_eq(a, b));
        engines.iter().map(|engine| engine.stats()).sum()
    }
}
