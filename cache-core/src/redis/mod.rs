//! The shared tier. It moves bytes, leases and notices; the engine decides what they mean.
//!
//! From the bottom up: `client` talks to one server, and `shard` and `link` route requests and hold
//! the breakers. `supervisor`, `heartbeat`, `mark` and `notices` keep the node in touch with each master.
//! `queue`, `read`, `lease`, `tokens`, `witnesses` and `invalidate` are the operations on entries.

#[cfg_attr(not(feature = "redis"), path = "no_client.rs")]
mod client;
mod heartbeat;
mod invalidate;
mod keeper;
mod lease;
mod link;
mod mark;
mod names;
mod notices;
mod options;
mod outbox;
mod queue;
mod read;
pub(crate) mod script;
mod shard;
mod supervisor;
mod tokens;
mod wire;
mod witnesses;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::client::Server;
pub(crate) use self::invalidate::Unsent;
use self::keeper::Keeper;
pub(crate) use self::keeper::Renewal;
pub(crate) use self::lease::{Address, Ending, Fill, Lease};
use self::link::Link;
use self::mark::Mark;
pub(crate) use self::names::Names;
use self::notices::Seen;
#[cfg(feature = "redis")]
pub use self::options::Credentials;
pub(crate) use self::options::{ConnectOptions, Topology};
use self::options::{Endpoint, SlotRange};
use self::outbox::Outbox;
pub(crate) use self::outbox::Retention;
use self::queue::Queue;
pub(crate) use self::read::{History, Query, Status, Stored, Take};
use self::script::Request;
use self::shard::{Lane, State};
use self::supervisor::{Backoff, Started};
pub(crate) use self::tokens::Need;
use self::tokens::Reading;
pub(crate) use self::wire::Slot;
use crate::node::{Node, Pinned, TagId, Target};
use crate::{ConnectError, RedisError};

/// How many operations on entries may be on their way at once.
pub(crate) const MAX_IN_FLIGHT: usize = 4096;

/// How long `shutdown` waits for Redis to take what is pending.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// One node's side of Redis.
pub(crate) struct Remote {
    pub(crate) node: Arc<Node>,
    pub(crate) names: Names,
    pub(crate) link: Link,
    pub(crate) outbox: Outbox,
    queue: Queue,
    keeper: Keeper,
    /// This node's own channel.
    inbox: String,
    /// By a Cluster's slot.
    marks: Mutex<HashMap<u16, Mark>>,
    seen: Mutex<Seen>,
    /// Rings when the Sentinels have chosen another master.
    moved: Notify,
    /// The tag that everything has.
    pub(crate) all: Pinned,
    /// The token of `all` and the invalidated patterns, as they were last read.
    all_reading: Mutex<Option<Arc<Reading>>>,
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
        let (queue, receiver) = Queue::new();
        let remote = Arc::new(Self {
            inbox: names.inbox(node.id),
            all: Pinned::new(&node.tags, &Target::Tag(TagId::All)),
            link: Link::new(server, timeout, node.clock.clone()),
            outbox: Outbox::new(node.clock.clone()),
            node,
            names,
            queue,
            keeper: Keeper::default(),
            marks: Mutex::default(),
            seen: Mutex::default(),
            moved: Notify::new(),
            all_reading: Mutex::default(),
            runtime: Handle::current(),
            errands: TaskTracker::new(),
            unused: CancellationToken::new(),
            stop: CancellationToken::new(),
        });
        Box::pin(async move {
            let shards = remote.connect_all().await?;
            remote.spawn_daemon(remote.clone().send_batches(receiver));
            tokio::spawn(Running(remote.clone()).run(shards));
            Ok(remote)
        })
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

    /// Gives the number of invalidations that Redis has not confirmed.
    pub(crate) async fn shutdown(self: &Arc<Self>) -> usize {
        self.abandon_leases();
        let leave = async {
            self.drained().await;
            self.remove_marks().await;
        };
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, leave).await;
        let lost = self.outbox.len();
        if lost > 0 {
            tracing::error!(lost, "shutting down with invalidations that Redis has not confirmed");
        }
        self.close();
        lost
    }

    fn close(&self) {
        self.stop.cancel();
        for shard in self.link.shards() {
            shard.set(State::Down(RedisError::ShutDown));
            shard.subscribed.store(false, Relaxed);
        }
    }
}

/// The backend's one standing task. If its runtime ends, the breaker opens for good.
struct Running(Arc<Remote>);

impl Running {
    async fn run(self, shards: Vec<Started>) {
        let remote = &self.0;
        tokio::select! {
            biased;
            () = remote.stop.cancelled() => {}
            () = async { remote.unused.cancelled().await; remote.drained().await } => {}
            () = remote.supervise_all(shards) => {}
            () = remote.follow_masters() => {}
            () = remote.renew_leases() => {}
            () = remote.retry_invalidations() => {}
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.close();
    }
}
