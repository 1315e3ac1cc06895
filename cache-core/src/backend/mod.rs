//! Where caches live: in this process, or on Redis as well.

#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod builder;
mod current;
#[cfg(feature = "config")]
mod file;
mod hub;
mod registry;

use std::any::TypeId;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(any(feature = "config", feature = "redis"))]
pub use self::builder::Builder;
use self::current::Bound;
pub(crate) use self::current::carry_scope;
pub use self::current::{Erased, Site};
pub(crate) use self::hub::Hub;
use self::registry::Registry;
pub(crate) use self::registry::{Identity, Managed, Owner};
use crate::clock::Clock;
use crate::codec::Codec;
use crate::engine::{Engine, Value};
use crate::limit::Ledgers;
use crate::node::Node;
use crate::redis::Remote;
use crate::{Cache, ConfigError, Error, Invalidation, Policy, RedisError};

/// One node: its caches and limits, and its connection to the rest of the fleet.
///
/// Clones are cheap and share everything. Two backends in one process behave as two nodes.
#[derive(Clone)]
pub struct Backend(Arc<Inner>);

struct Inner {
    hub: Arc<Hub>,
    registry: Registry,
    #[cfg(feature = "config")]
    file: std::sync::OnceLock<std::path::PathBuf>,
    /// The caches of functions that were called in this backend's scope.
    sites: papaya::HashMap<usize, Bound, foldhash::fast::RandomState>,
}

/// How a backend stands with Redis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Whether the backend has Redis at all.
    pub redis: bool,
    /// Why the breaker is open, if it is.
    pub outage: Option<RedisError>,
    /// Whether it hears the other nodes' notices.
    pub subscribed: bool,
    /// How many invalidations Redis has yet to confirm.
    pub pending_invalidations: usize,
}

impl Health {
    /// Whether everything works, as it always does without Redis.
    pub fn is_healthy(&self) -> bool {
        !self.redis || (self.outage.is_none() && self.subscribed)
    }
}

impl Backend {
    /// A backend in this process, apart from every other.
    pub fn memory() -> Self {
        Self::new(Arc::new(Node::new(Clock::counter())), None, builder::MAX_VALUE_SIZE)
    }

    /// A backend in this process for tests. It follows tokio's paused clock, has no jitter, and
    /// serializes values as Redis would need, so that a value that cannot travel is not cached.
    pub fn for_tests() -> Self {
        Self::new(Arc::new(Node::new(Clock::tokio())), None, builder::MAX_VALUE_SIZE)
    }

    /// Joins the fleet that uses `namespace` on this Redis, and returns once it hears its notices.
    ///
    /// If Redis is down, it warns, works in the process alone, and keeps trying.
    ///
    /// # Errors
    ///
    /// On a bad URL or namespace, refused credentials, or missing rights.
    #[cfg(feature = "redis")]
    pub async fn connect(url: &str, namespace: &str) -> Result<Self, crate::ConnectError> {
        Self::builder().connect(url, namespace).await
    }

    /// For settings beyond the URL and the namespace.
    #[cfg(feature = "redis")]
    pub fn builder() -> Builder {
        Builder::new()
    }

    fn new(node: Arc<Node>, remote: Option<Arc<Remote>>, max_value_size: usize) -> Self {
        let for_tests = matches!(node.clock, Clock::Tokio { .. });
        let hub = Hub {
            ledgers: Ledgers::new(&node, remote.as_ref()),
            node,
            remote,
            max_value_size,
            for_tests,
        };
        let backend = Self(Arc::new(Inner {
            hub: Arc::new(hub),
            registry: Registry::default(),
            #[cfg(feature = "config")]
            file: Default::default(),
            sites: Default::default(),
        }));
        #[cfg(feature = "metrics")]
        if !for_tests {
            crate::observe::watch(&backend);
        }
        backend
    }

    /// The cache of this name. Asking again with the same types and policy gives the same cache.
    ///
    /// If the policy is invalid or the name is another cache's, this logs an error and gives a
    /// cache that keeps nothing, and whose writes return that error.
    pub fn cache<K: 'static, V>(&self, name: &str, policy: Policy<V>) -> Cache<K, V>
    where
        V: Value + Serialize + DeserializeOwned,
    {
        Cache::new(self.shared_engine(name, Some(Owner::Key(TypeId::of::<K>())), policy))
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
        Cache::new(self.engine(name, Some(Owner::Key(TypeId::of::<K>())), policy, None))
    }

    pub(crate) fn shared_engine<V>(
        &self,
        name: &str,
        owner: Option<Owner>,
        policy: Policy<V>,
    ) -> Arc<Engine<V>>
    where
        V: Value + Serialize + DeserializeOwned,
    {
        self.engine(name, owner, policy, Some(Codec::new()))
    }

    /// Without an owner, the engine has a local tier of its own even if others have its name.
    pub(crate) fn engine<V: Value>(
        &self,
        name: &str,
        owner: Option<Owner>,
        policy: Policy<V>,
        codec: Option<Codec<V>>,
    ) -> Arc<Engine<V>> {
        let policy = codec.iter().fold(policy, |policy, codec| policy.none_is(codec.is_none));
        let make =
            || self.registry().enlist(Engine::new(self.hub(), name, policy.clone(), codec, None));
        let engine = match owner {
            Some(owner) => self.registry().claim(
                name,
                Identity { owner, settings: policy.settings().clone() },
                make,
            ),
            None => {
                self.registry().note_use(name);
                policy.validate().map(|()| make())
            }
        };
        engine.unwrap_or_else(|fault| self.faulty_engine(name, fault))
    }

    pub(crate) fn faulty_engine<V: Value>(&self, name: &str, fault: ConfigError) -> Arc<Engine<V>> {
        tracing::error!(cache = name, error = %fault, "the cache is misconfigured, so it keeps nothing");
        Engine::new(self.hub(), name, Policy::disabled(), None, Some(fault))
    }

    /// Invalidates every entry that has this tag, in every cache and on every node. The cost does
    /// not depend on how many there are.
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        self.invalidate_tag_on_drop(tag).finish().await
    }

    /// Invalidates the tag when the guard is finished or dropped.
    pub fn invalidate_tag_on_drop(&self, tag: &str) -> Invalidation {
        self.hub().tag_invalidation(tag)
    }

    /// How the backend stands with Redis at this moment.
    pub fn health(&self) -> Health {
        let remote = self.hub().remote.as_deref();
        Health {
            redis: remote.is_some(),
            outage: remote.and_then(|remote| remote.link.outage()),
            subscribed: remote.is_some_and(Remote::is_subscribed),
            pending_invalidations: remote.map_or(0, |remote| remote.outbox.len()),
        }
    }

    /// Sends pending invalidations, gives back leases and permits, and disconnects. It waits up to
    /// three seconds for Redis. Afterwards the backend behaves as it does in an outage.
    pub async fn shutdown(&self) {
        self.hub().ledgers.release_all();
        if let Some(remote) = &self.hub().remote {
            remote.shutdown().await;
        }
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }
}

#[cfg(any(feature = "config", feature = "metrics"))]
pub(crate) struct WeakBackend(std::sync::Weak<Inner>);

#[cfg(any(feature = "config", feature = "metrics"))]
impl WeakBackend {
    pub(crate) fn new(backend: &Backend) -> Self {
        Self(Arc::downgrade(&backend.0))
    }

    pub(crate) fn upgrade(&self) -> Option<Backend> {
        self.0.upgrade().map(Backend)
    }
}

/// Two backends are equal if they are the same node.
impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Backend {}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backend").field("health", &self.health()).finish_non_exhaustive()
    }
}
