//! What the tests share: a fleet of nodes, an origin that can be held, and ways to wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cache_core::{Backend, Cache, Policy, Value, WaitTimeout};
use cache_tests::{Cluster, Proxy, RedisServer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::Instant;

pub const MINUTE: Duration = Duration::from_secs(60);

pub const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

pub const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

/// Defines each test twice: in the process, and on a Redis of its own.
macro_rules! on_both {
    ($($(#[$attr:meta])* async fn $name:ident($fleet:ident) $body:block)*) => {$(
        $(#[$attr])*
        mod $name {
            use super::*;

            async fn test($fleet: &Fleet) $body

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn in_process() {
                Box::pin(bounded(test(&Fleet::in_process()))).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_redis() {
                Box::pin(bounded(test(&Fleet::shared()))).await;
            }
        }
    )*};
}

/// Defines tests that need Redis.
macro_rules! on_redis {
    ($($(#[$attr:meta])* async fn $name:ident($fleet:ident) $body:block)*) => {$(
        $(#[$attr])*
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            let $fleet = &mut Fleet::on_redis();
            Box::pin(bounded(async $body)).await;
        }
    )*};
}

pub enum Fleet {
    InProcess(Backend),
    OnRedis(RedisServer),
    OnCluster(Cluster),
}

impl Fleet {
    pub fn in_process() -> Self {
        Self::InProcess(Backend::memory())
    }

    pub fn on_redis() -> Self {
        Self::OnRedis(RedisServer::start())
    }

    /// One server, or a Cluster if `scripts/test-servers` asks for that.
    pub fn shared() -> Self {
        match std::env::var_os("TEST_ON_CLUSTER") {
            Some(_) => Self::OnCluster(Cluster::start(3, false, &[])),
            None => Self::on_redis(),
        }
    }

    /// Another node; in the process, there is only one.
    pub async fn node(&self) -> Backend {
        match self {
            Self::InProcess(backend) => backend.clone(),
            Self::OnRedis(redis) => connect(&redis.url()).await,
            Self::OnCluster(cluster) => {
                patient().cluster().connect(&cluster.masters[0].url(), "test").await.unwrap()
            }
        }
    }

    /// The same cache on `N` nodes.
    pub async fn caches<const N: usize, V: Value + Serialize + DeserializeOwned>(
        &self,
        policy: Policy<V>,
    ) -> [Cache<u64, V>; N] {
        let nodes = futures::future::join_all([(); N].map(|()| self.node())).await;
        std::array::from_fn(|at| nodes[at].cache("rows", policy.clone()))
    }

    /// A node behind a proxy of its own.
    pub async fn proxied(&self) -> (Backend, Proxy) {
        self.proxied_with_timeout(PATIENT).await
    }

    pub async fn proxied_with_timeout(&self, timeout: Duration) -> (Backend, Proxy) {
        let proxy = Proxy::start(self.redis().address()).await;
        let backend =
            Backend::builder().redis_timeout(timeout).connect(&proxy.url(), "test").await.unwrap();
        eventually(async || backend.health().is_healthy()).await;
        (backend, proxy)
    }

    pub fn redis(&self) -> &RedisServer {
        let Self::OnRedis(redis) = self else { panic!("this test needs Redis") };
        redis
    }

    pub fn redis_mut(&mut self) -> &mut RedisServer {
        let Self::OnRedis(redis) = self else { panic!("this test needs Redis") };
        redis
    }
}

/// A busy test machine must not look like an outage.
const PATIENT: Duration = secs(10);

pub fn patient() -> cache_core::Builder {
    Backend::builder().redis_timeout(PATIENT)
}

pub async fn connect(url: &str) -> Backend {
    patient().connect(url, "test").await.unwrap()
}

pub async fn bounded<F: Future>(test: F) -> F::Output {
    tokio::time::timeout(MINUTE, test).await.expect("the test hangs")
}

/// Waits for a condition, for less than any default `wait`, `lease` or `local_ttl` could supply it.
#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let caller = std::panic::Location::caller();
    async move {
        let deadline = Instant::now() + ms(4500);
        while !condition().await {
            assert!(Instant::now() < deadline, "the condition at {caller} never held");
            tokio::time::sleep(ms(2)).await;
        }
    }
}

/// The output of a future that must not be waiting for a `wait` or a lease to run out.
#[track_caller]
pub fn promptly<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let caller = std::panic::Location::caller();
    async move {
        tokio::time::timeout(secs(3), future).await.unwrap_or_else(|_| panic!("stuck at {caller}"))
    }
}

pub async fn all<T>(tasks: impl IntoIterator<Item = JoinHandle<T>>) -> Vec<T> {
    futures::future::try_join_all(tasks).await.unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Origin,
    Timeout,
}

impl From<WaitTimeout> for Failure {
    fn from(_: WaitTimeout) -> Self {
        Self::Timeout
    }
}

pub type Loaded = Result<u64, Failure>;

/// A database of one row. A load reads the row first, and then waits if it is held.
#[derive(Clone, Default)]
pub struct Origin(Arc<Row>);

#[derive(Default)]
struct Row {
    value: AtomicU64,
    failing: AtomicBool,
    loads: AtomicUsize,
    /// The numbers of the loads that are held, from the first up to the second.
    held: watch::Sender<(usize, usize)>,
}

impl Origin {
    pub fn new(value: u64) -> Self {
        let origin = Self::default();
        origin.set(value);
        origin
    }

    pub fn set(&self, value: u64) {
        self.0.value.store(value, SeqCst);
    }

    pub fn fail(&self, failing: bool) {
        self.0.failing.store(failing, SeqCst);
    }

    pub fn loads(&self) -> usize {
        self.0.loads.load(SeqCst)
    }

    /// Holds the next `n` loads, and lets go of the earlier ones.
    pub fn hold(&self, n: usize) {
        self.0.held.send_replace((self.loads(), self.loads().saturating_add(n)));
    }

    pub fn release(&self) {
        self.hold(0);
    }

    #[track_caller]
    pub fn reaches(&self, loads: usize) -> impl Future<Output = ()> {
        eventually(async move || self.loads() >= loads)
    }

    pub async fn load(self) -> Loaded {
        let result = if self.0.failing.load(SeqCst) {
            Err(Failure::Origin)
        } else {
            Ok(self.0.value.load(SeqCst))
        };
        let number = self.0.loads.fetch_add(1, SeqCst);
        let _ =
            self.0.held.subscribe().wait_for(|(from, to)| !(*from..*to).contains(&number)).await;
        result
    }

    /// Reads key 1 through the cache.
    pub async fn read(&self, cache: &Cache<u64, u64>) -> Loaded {
        let origin = self.clone();
        cache.get_or_refresh(&1, || origin.load()).await
    }

    pub fn spawn_read(&self, cache: &Cache<u64, u64>) -> JoinHandle<Loaded> {
        let (origin, cache) = (self.clone(), cache.clone());
        tokio::spawn(async move { origin.read(&cache).await })
    }

    /// Starts a read, and returns once its load has read the row and is being held.
    pub async fn held_read(&self, cache: &Cache<u64, u64>) -> JoinHandle<Loaded> {
        let loads = self.loads();
        self.hold(1);
        let read = self.spawn_read(cache);
        self.reaches(loads + 1).await;
        read
    }

    /// Starts `n` reads on each cache, and returns once they have had time to start waiting.
    pub async fn waiters(&self, caches: &[Cache<u64, u64>], n: usize) -> Vec<JoinHandle<Loaded>> {
        let reads =
            caches.iter().flat_map(|cache| (0..n).map(|_| self.spawn_read(cache))).collect();
        tokio::time::sleep(ms(150)).await;
        reads
    }
}

/// What a test logs on its own thread, until this is dropped.
pub struct Log(tempfile::NamedTempFile, #[expect(dead_code)] tracing::subscriber::DefaultGuard);

impl Log {
    pub fn start(level: tracing::Level) -> Self {
        // With one subscriber alone, tracing lets any thread decide for all that an event is unwanted.
        static SECOND: std::sync::OnceLock<tracing::Dispatch> = std::sync::OnceLock::new();
        SECOND.get_or_init(|| tracing::subscriber::NoSubscriber::new().into());
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber =
            tracing_subscriber::fmt().with_max_level(level).with_writer(file.reopen().unwrap());
        Self(file, tracing::subscriber::set_default(subscriber.finish()))
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(self.0.path()).unwrap()
    }
}
