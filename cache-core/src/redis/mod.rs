//! The shared tier. It moves bytes, leases and notices; the engine decides what they mean.

#[cfg_attr(not(feature = "redis"), path = "no_client.rs")]
mod client;
mod entries;
mod invalidate;
mod lease;
mod link;
mod names;
mod notices;
mod outbox;
mod read;
pub(crate) mod script;
mod settings;
mod supervisor;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::client::Server;
use self::entries::{Entries, Queue};
pub(crate) use self::invalidate::Unsent;
pub(crate) use self::lease::{Address, Ending, Lease};
use self::link::Link;
pub(crate) use self::names::Names;
use self::outbox::Outbox;
pub(crate) use self::read::{History, Query, Status, Stored, Take};
use self::script::Request;
pub(crate) use self::settings::{Settings, Topology};
use self::supervisor::Backoff;
pub(crate) use self::tokens::{Need, Remembered, Stamp};
use crate::node::{Node, Pinned, TagId};
use crate::{ConnectError, RedisError};

/// How long `shutdown` waits for Redis to take what is pending.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Remote {
    pub(crate) node: Arc<Node>,
    pub(crate) names: Names,
    pub(crate) link: Link,
    pub(crate) outbox: Outbox,
    entries: Entries,
    server: Server,
    inbox: String,
    subscribed: AtomicBool,
    /// Rings when the master has changed.
    moved: Notify,
    all: Pinned,
    leases: Mutex<HashMap<u64, lease::Held, foldhash::fast::RandomState>>,
    runtime: Handle,
    /// Work that a shutdown waits for.
    errands: TaskTracker,
    /// Nothing can use the backend any more, so it stops once nothing is pending.
    unused: CancellationToken,
    stop: CancellationToken,
}

impl Remote {
    /// Boxed, or the client's deeply nested futures would pass the recursion limit of users' crates.
    pub(crate) fn connect(
        node: Arc<Node>,
        server: Server,
        namespace: &str,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Arc<Self>, ConnectError>> {
        let names = Names::new(namespace, server.database());
        let (entries, queue) = Entries::new();
        let remote = Arc::new(Self {
            entries,
            inbox: names.inbox(node.id),
            all: Pinned::new(&node.tags, &TagId::All),
            link: Link::new(timeout, node.clock.clone()),
            node,
            names,
            outbox: Outbox::default(),
            server,
            subscribed: AtomicBool::new(false),
            moved: Notify::new(),
            leases: Mutex::default(),
            runtime: Handle::current(),
            errands: TaskTracker::new(),
            unused: CancellationToken::new(),
            stop: CancellationToken::new(),
        });
        Box::pin(remote.start(queue))
    }

    async fn start(self: Arc<Self>, queue: Queue) -> Result<Arc<Self>, ConnectError> {
        let (connection, subscription) = tokio::join!(self.dial(), self.subscribe());
        for error in [connection.as_ref().err(), subscription.as_ref().err()].into_iter().flatten()
        {
            if matches!(error, RedisError::Denied(_) | RedisError::Refused(_)) {
                return Err(error.clone().into());
            }
        }
        self.link.set(connection);
        self.subscribed.store(subscription.is_ok(), Relaxed);
        self.spawn_daemon(self.clone().send_batches(queue));
        tokio::spawn(Running(self.clone()).run(subscription.ok()));
        Ok(self)
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscribed.load(Relaxed)
    }

    /// Runs `errand` on the backend's runtime, so that it does not depend on any caller.
    pub(crate) fn spawn(&self, errand: impl Future<Output = ()> + Send + 'static) {
        self.spawn_daemon(self.errands.track_future(errand));
    }

    /// Sends a request in the background, and keeps trying for as long as it matters.
    pub(crate) fn deliver(self: &Arc<Self>, request: Request, within: Duration) {
        let remote = self.clone();
        self.spawn(async move { remote.persist(within, || remote.link.run::<()>(&request)).await });
    }

    async fn persist<T, F: Future<Output = Result<T, RedisError>>>(
        &self,
        within: Duration,
        attempt: impl Fn() -> F,
    ) {
        let attempts = async {
            let mut backoff = Backoff::new();
            while attempt().await.is_err() {
                backoff.pause().await;
                self.link.up().await;
            }
        };
        let _ = tokio::time::timeout(within, attempts).await;
    }

    /// Runs `task` on the backend's runtime until the backend stops. A shutdown does not wait for it.
    pub(crate) fn spawn_daemon(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    pub(crate) fn mark_unused(&self) {
        self.unused.cancel();
    }

    async fn drained(&self) {
        self.errands.close();
        self.errands.wait().await;
        while self.outbox.len() > 0 && !self.stop.is_cancelled() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) async fn shutdown(self: &Arc<Self>) {
        self.abandon_leases();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.drained()).await;
        let lost = self.outbox.len();
        if lost > 0 {
            tracing::error!(lost, "shutting down with invalidations that Redis has not confirmed");
        }
        self.close();
    }

    fn close(&self) {
        self.stop.cancel();
        self.link.set(Err(RedisError::ShutDown));
        self.subscribed.store(false, Relaxed);
    }
}

/// The backend's one standing task. If its runtime ends, the breaker opens for good.
struct Running(Arc<Remote>);

impl Running {
    async fn run(self, subscription: Option<notices::Subscription>) {
        let remote = &self.0;
        tokio::select! {
            biased;
            () = remote.stop.cancelled() => {}
            () = async { remote.unused.cancelled().await; remote.drained().await } => {}
            () = remote.listen(subscription) => {}
            () = remote.supervise() => {}
            () = remote.follow_master() => {}
            () = remote.renew_neglected_leases() => {}
            () = remote.retry_invalidations() => {}
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.close();
    }
}
