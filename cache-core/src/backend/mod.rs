//! Where caches live: in this process, or on Redis as well.

#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod builder;
mod caches;
mod console;
mod current;
#[cfg(feature = "metrics")]
mod export;
#[cfg(feature = "config")]
mod file;
mod member;
#[cfg(feature = "postgres")]
mod postgres;
mod recipes;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[cfg(any(feature = "config", feature = "redis"))]
pub use self::builder::Builder;
pub use self::console::Console;
use self::current::Bound;
pub use self::current::{AnyCache, Site};
#[cfg(feature = "metrics")]
pub use self::export::flush_metrics;
use self::member::Member;
use crate::clock::Clock;
use crate::hub::Hub;
use crate::limit::Ledgers;
use crate::node::{Node, TagId, Target};
use crate::rate::Rates;
use crate::redis::Remote;
use crate::registry::Registry;
use crate::spend::Budgets;
use crate::{Error, FeedHealth, Invalidation, RedisError};

/// One node: its caches and limits, and its connection to the rest of the fleet.
///
/// ```no_run
/// # #[cfg(feature = "redis")]
/// # async fn start() -> Result<(), Box<dyn std::error::Error>> {
/// let backend = cache_core::Backend::connect("redis://127.0.0.1:6379", "shop").await?;
/// backend.install()?; // now the macros and layers use it
/// // Serve, and before the process exits:
/// backend.shutdown().await;
/// # Ok(()) }
/// ```
///
/// Clones are cheap and share everything. Two backends in one process behave as two nodes.
#[derive(Clone)]
pub struct Backend(Arc<Inner>);

struct Inner {
    hub: Arc<Hub>,
    registry: Registry,
    member: std::sync::OnceLock<Arc<Member>>,
    ledgers: Arc<Ledgers>,
    rates: Arc<Rates>,
    budgets: Budgets,
    #[cfg(feature = "config")]
    file: std::sync::OnceLock<std::path::PathBuf>,
    #[cfg(feature = "postgres")]
    postgres: postgres::FromFile,
    /// The caches of functions that were called in this backend's scope.
    sites: papaya::HashMap<usize, Bound, foldhash::fast::RandomState>,
}

/// How a backend stands with Redis, and with the databases that it follows.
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
    /// How many of those have failed, and are being retried.
    pub retried_invalidations: usize,
    /// The feeds of database changes that run on this node.
    pub feeds: Vec<FeedHealth>,
}

impl Health {
    /// Whether Redis and the feeds work, if there are any. Reads work even if this is false,
    /// so it is for alerts, and not for a readiness probe.
    pub fn is_healthy(&self) -> bool {
        let redis_works = !self.redis || (self.outage.is_none() && self.subscribed);
        redis_works && self.feeds.iter().all(|feed| feed.error.is_none())
    }
}

impl Backend {
    /// A backend in this process, apart from every other.
    pub fn memory() -> Self {
        Self::new(Arc::new(Node::new(Clock::System)), None, builder::MAX_VALUE_SIZE)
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
        let hub = Arc::new(Hub::new(node, remote, max_value_size));
        let backend = Self(Arc::new(Inner {
            ledgers: Arc::new(Ledgers::new(&hub)),
            rates: Rates::new(&hub),
            budgets: Budgets::default(),
            hub: hub.clone(),
            member: Default::default(),
            registry: Registry::default(),
            #[cfg(feature = "config")]
            file: Default::default(),
            #[cfg(feature = "postgres")]
            postgres: Default::default(),
            sites: Default::default(),
        }));
        backend.carry(&current::SCOPED);
        let (weak, member) = (WeakBackend::new(&backend), backend.member().clone());
        let rates = Arc::downgrade(&backend.0.rates);
        hub.chores.get_or_init(|| {
            Box::new(move |has_swept| {
                member.do_chores();
                // A rate can outlive every handle to its backend.
                rates.upgrade().filter(|_| has_swept).iter().for_each(|rates| rates.sweep());
                weak.upgrade().iter().for_each(|backend| backend.do_chores(has_swept))
            })
        });
        if !hub.for_tests {
            #[cfg(feature = "metrics")]
            export::watch(&backend);
            hub.keep_house();
        }
        backend
    }

    fn do_chores(&self, has_swept: bool) {
        if has_swept {
            self.registry().sweep();
            self.0.budgets.sweep();
        }
        #[cfg(feature = "metrics")]
        if !self.hub().for_tests {
            export::flush_if_due();
        }
    }

    /// Makes background refreshes keep this task-local, with the value that the call which starts
    /// them has. Call it at start-up for each one that a key, a loader or a handler reads.
    ///
    /// ```
    /// tokio::task_local!(static TENANT: u64);
    /// cache_core::Backend::current().carry(&TENANT);
    /// ```
    pub fn carry<T: Clone + Send + 'static>(&self, local: &'static tokio::task::LocalKey<T>) {
        self.hub().carried.add(local);
    }

    /// The one bound, in bytes, on what all of this backend's caches hold. Preloaded data does not
    /// count. Default: 256 MiB.
    pub fn set_max_memory(&self, bytes: u64) {
        self.hub().budget.set_max(bytes);
    }

    /// Invalidates every entry of every cache, on every node. Preloaded data and limits stay.
    pub async fn clear_all(&self) -> Result<(), Error> {
        Invalidation::new(self.hub().clone(), Ok(Target::Tag(TagId::All)), Duration::ZERO, None)
            .finish()
            .await
    }

    /// Invalidates every entry that has this tag, in every cache and on every node. The cost does
    /// not depend on how many there are.
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        self.invalidate_tag_on_drop(tag).finish().await
    }

    /// Invalidates the tag when the guard is finished or dropped.
    pub fn invalidate_tag_on_drop(&self, tag: &str) -> Invalidation {
        Invalidation::of_tag(self.hub(), tag)
    }

    /// How the backend stands with Redis at this moment.
    pub fn health(&self) -> Health {
        let remote = self.hub().remote.as_deref();
        Health {
            redis: remote.is_some(),
            outage: remote.and_then(|remote| remote.link.outage()),
            subscribed: remote.is_some_and(Remote::is_subscribed),
            pending_invalidations: remote.map_or(0, |remote| remote.outbox.len()),
            retried_invalidations: remote.map_or(0, |remote| remote.outbox.retrying()),
            feeds: self.hub().feeds.health(),
        }
    }

    /// Sends pending invalidations, gives back credit, leases and permits, and disconnects. It waits
    /// up to five seconds for budgets' stores, and three for Redis. Afterwards the backend behaves as it does in an outage.
    ///
    /// Gives the number of invalidations that it could not send, which it also logs.
    pub async fn shutdown(&self) -> usize {
        self.0.budgets.shut_down().await;
        self.ledgers().release_all();
        self.hub().feeds.shutdown().await;
        let Some(remote) = &self.hub().remote else { return 0 };
        self.member().leave();
        remote.shutdown().await
    }

    fn member(&self) -> &Arc<Member> {
        self.0.member.get_or_init(|| Member::new(self))
    }

    fn ledgers(&self) -> &Arc<Ledgers> {
        &self.0.ledgers
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }
}

pub(crate) struct WeakBackend(std::sync::Weak<Inner>);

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
