//! The handle of a feed that has been started.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::DropGuard;

use super::FeedError;
use super::worker::{Request, Worker};
use crate::RedisError;
use crate::hub::Hub;

/// For how long `catch_up` keeps trying, and how long it waits between attempts.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// How many callers can share one round.
const MAX_REQUESTS: usize = 1024;

/// A feed that has been [started](crate::PostgresFeed::start). Dropping it stops the feed on this
/// node, and another node takes over.
#[must_use = "the feed stops when this is dropped, so bind it to a name that lives as long as the service"]
pub struct RunningFeed {
    hub: Arc<Hub>,
    requests: mpsc::Sender<Request>,
    _stop: DropGuard,
}

impl RunningFeed {
    pub(super) fn spawn(hub: Arc<Hub>, worker: Worker) -> Self {
        let (requests, receiver) = mpsc::channel(MAX_REQUESTS);
        let stop = hub.feeds.spawn(|stop| worker.run(receiver, stop));
        Self { hub, requests, _stop: stop }
    }

    /// Returns once all that was committed before the call has been applied. Redis has then
    /// confirmed it, and this node serves no value from before it. That holds on any node, whether or
    /// not it is the one that works.
    ///
    /// ```no_run
    /// # async fn rename_item() {}
    /// # async fn example(running: &cache_core::RunningFeed) -> Result<(), cache_core::FeedError> {
    /// rename_item().await;
    /// running.catch_up().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If PostgreSQL or Redis stays out of reach for 30 seconds, and at once for any other cause.
    pub async fn catch_up(&self) -> Result<(), FeedError> {
        let deadline = Instant::now() + PATIENCE;
        while let Err(error) = self.round().await {
            let may_pass = matches!(error, FeedError::Unreachable(_) | FeedError::Redis(_));
            if !may_pass || Instant::now() >= deadline {
                return Err(error);
            }
            sleep(RETRY_PAUSE).await;
        }
        self.hear_notices(Instant::now() + PATIENCE).await
    }

    async fn round(&self) -> Result<(), FeedError> {
        let (request, answer) = oneshot::channel();
        self.requests.send(request).await.map_err(|_| FeedError::Stopped)?;
        answer.await.map_err(|_| FeedError::Stopped)?
    }

    /// Another node may have applied some of the changes, and its notices may still be on their way.
    /// A heartbeat that is sent now comes back behind them.
    async fn hear_notices(&self, deadline: Instant) -> Result<(), FeedError> {
        let (node, Some(remote)) = (&self.hub.node, &self.hub.remote) else { return Ok(()) };
        let mut since = node.clock.now();
        loop {
            match node.hearing.proven(since) {
                Some(heard_until) if heard_until > since => return Ok(()),
                Some(_) => {}
                // After a gap, each copy is checked anyway. A heartbeat shows that it can be.
                None => since = node.clock.now(),
            }
            if self.requests.is_closed() {
                return Err(FeedError::Stopped);
            }
            if Instant::now() >= deadline {
                return Err(remote.link.outage().unwrap_or(RedisError::Timeout).into());
            }
            remote.beat_soon();
            sleep(Duration::from_millis(2)).await;
        }
    }
}

impl fmt::Debug for RunningFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningFeed").finish_non_exhaustive()
    }
}
