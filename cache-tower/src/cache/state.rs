//! What the services of one layer share. It is made with the layer, since routers clone and
//! rebuild services at will.

use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use cache_core::adapter::{Engine, Partition, Sharing, disable, engine};
use cache_core::{Backend, Error, Policy, Stats, Strategy, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Place, random_id};
use crate::binding::Binding;
use crate::sealed::Sealed;

/// A kind of request, with the settings that only it has.
pub trait Protocol: Sealed + Clone + Send + Sync + 'static {
    /// What a response is kept as.
    type Value: Value + Serialize + DeserializeOwned;

    /// The type that says whether its keys need an identity.
    #[doc(hidden)]
    type Key;

    /// Whether an entry of release 0.1, which knew no identities, can be the one for a key.
    #[doc(hidden)]
    fn adopts() -> bool {
        true
    }

    /// The first two parts of a cache's default name, such as `http:ttl`.
    #[doc(hidden)]
    fn prefix(&self, policy: &Policy<Self::Value>) -> String;

    /// Fits the settings to one route, or says why they cannot work there.
    #[doc(hidden)]
    fn bind(&mut self, _route: &str) -> Result<(), String> {
        Ok(())
    }

    /// Adds what the protocol knows of its values.
    #[doc(hidden)]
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
    pub(crate) place: Arc<Place>,
}

impl<P: Protocol> Spec<P> {
    #[track_caller]
    pub(crate) fn new(protocol: P, policy: Policy<P::Value>) -> Self {
        let binding = Binding::new();
        Self {
            protocol,
            policy,
            name: None,
            place: Place::new(Location::caller(), &binding),
            binding,
        }
    }

    /// Says why the layer cannot work on this route, if it cannot.
    pub(crate) fn check(&self, route: &str) -> Result<(), String> {
        self.policy.validate().map_err(|error| error.to_string())?;
        self.protocol.clone().bind(route)
    }
}

/// A layer on one of its routes.
pub struct Bound<P: Protocol> {
    pub(crate) route: Box<str>,
    pub(crate) protocol: P,
    pub(crate) engine: Arc<Engine>,
    pub(crate) backend: Backend,
    pub(crate) is_lock: bool,
    /// Whether the last response to a credential outside the audience could not be kept.
    pub(crate) withholds: AtomicBool,
    /// A bit for each reason not to keep a response that has been logged.
    pub(crate) logged: AtomicU8,
}

pub struct Shared<P: Protocol> {
    pub(crate) spec: Spec<P>,
    /// Most layers have one route, which is then found without hashing.
    first: OnceLock<Arc<Bound<P>>>,
    others: OnceLock<papaya::HashMap<Box<str>, Arc<Bound<P>>, foldhash::fast::RandomState>>,
    /// The layers that tables of routes have made of this one, which its handles cover too.
    copies: Mutex<Vec<Weak<Self>>>,
    has_service: AtomicBool,
}

impl<P: Protocol> Shared<P> {
    pub(crate) fn new(spec: Spec<P>) -> Arc<Self> {
        Arc::new(Self {
            spec,
            first: OnceLock::new(),
            others: OnceLock::new(),
            copies: Mutex::default(),
            has_service: false.into(),
        })
    }

    /// The same layer on another backend.
    pub(crate) fn copy(&self, binding: &Binding) -> Arc<Self> {
        let copy = Self::new(Spec {
            binding: binding.clone(),
            place: self.spec.place.again(binding),
            ..self.spec.clone()
        });
        let mut copies = self.copies.lock().unwrap_or_else(PoisonError::into_inner);
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(&copy));
        copy
    }

    fn copies(&self) -> Vec<Arc<Self>> {
        self.copies
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// A number for one more service of this layer. Only the first of a named layer is the same on all nodes.
    pub(crate) fn next_service(&self) -> u64 {
        if self.spec.name.is_some() && !self.has_service.swap(true, Relaxed) {
            0
        } else {
            random_id()
        }
    }

    /// Invalidates the tags on each backend that the layer is used on.
    pub(crate) async fn invalidate(&self, tags: &[String]) -> Result<(), Error> {
        let copies = self.copies();
        let own = Some(&self.spec.binding).filter(|own| own.is_settled() || copies.is_empty());
        invalidate_on(
            own.into_iter().chain(copies.iter().map(|copy| &copy.spec.binding)).collect(),
            tags,
        )
        .await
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
        let Spec { mut protocol, policy, name, binding, place } = self.spec.clone();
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
        let sharing = if name.is_some() {
            Sharing::Named
        } else {
            let partition = place.partition(&backend, &default_name);
            Sharing::Unnamed(Partition { adopts: partition.adopts && P::adopts(), ..partition })
        };
        let engine = engine::<P::Key, _>(&backend, &name.unwrap_or(default_name), policy, sharing);
        Arc::new(Bound {
            route: route.into(),
            protocol,
            engine,
            backend,
            is_lock,
            withholds: false.into(),
            logged: 0.into(),
        })
    }

    pub(crate) fn engines(&self) -> Vec<Arc<Engine>> {
        let others = self.others.get().map(|others| others.pin());
        let routes =
            self.first.get().into_iter().chain(others.iter().flat_map(|others| others.values()));
        routes.map(|bound| bound.engine.clone()).collect()
    }

    pub(crate) fn stats(&self) -> Stats {
        sum_stats(
            [self.engines(), self.copies().iter().flat_map(|copy| copy.engines()).collect()]
                .concat(),
        )
    }
}

/// An engine that several routes have counts once.
pub(crate) fn sum_stats(mut engines: Vec<Arc<Engine>>) -> Stats {
    engines.sort_unstable_by_key(Arc::as_ptr);
    engines.dedup_by(|a, b| Arc::ptr_eq(a, b));
    engines.iter().map(|engine| engine.stats()).sum()
}

/// Invalidates each tag once on each of the backends.
pub(crate) async fn invalidate_on(bindings: Vec<&Binding>, tags: &[String]) -> Result<(), Error> {
    let mut backends: Vec<&Backend> = Vec::new();
    for binding in bindings {
        backends.extend(Some(binding.get()).filter(|backend| !backends.contains(backend)));
    }
    let mut invalidations = Vec::new();
    for backend in backends {
        invalidations.extend(tags.iter().map(|tag| backend.invalidate_tag_on_drop(tag).finish()));
    }
    futures::future::join_all(invalidations).await.into_iter().collect()
}
