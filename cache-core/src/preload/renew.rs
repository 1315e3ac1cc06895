//! Loading anew without being asked: when the snapshot is old, or Redis has lost it.
//!
//! Every node tries, and the lease lets one through. The snapshot's age is the only schedule there
//! is, so it survives the death of any node.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Preload;
use super::build::PATIENCE;
use super::store::LEASE;
use crate::Value;
use crate::clock::Instant;
use crate::front::Returns;

/// How often a schedule looks whether the node that is loading still lives, and its first pause
/// after a failure.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Reloads a set on a schedule, until it is dropped.
#[derive(Debug)]
#[must_use = "the schedule stops when this is dropped"]
pub struct Schedule(#[expect(dead_code, reason = "it is held for its drop")] DropGuard);

enum Renewal {
    Done,
    Failed,
    /// Another load is running, or Redis cannot be asked.
    NotNow,
}

impl<V: Value> Preload<V> {
    /// Whether a caller should load the value anew, as it is old or Redis has lost it.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        let due = self.due.get();
        due != Instant::NEVER && !due.is_surely_ahead() && self.hub.node.clock.now() >= due
    }

    /// Like [`is_due`](Self::is_due), but of the callers who ask at about one time, one is told so.
    #[inline]
    pub(crate) fn take_due(&self) -> bool {
        self.is_due() && {
            let (now, period) = (self.hub.node.clock.now(), self.timing.lock().refresh_after);
            self.due.claim(now, period.map_or(Instant::NEVER, |period| now + period.min(LEASE)))
        }
    }

    /// Whether this node has a snapshot that Redis does not.
    pub(super) fn is_lost(&self) -> bool {
        self.state.lock().is_lost
    }

    /// Whether it is loaded again after a clear, without anybody's help.
    pub(crate) fn reloads_itself(&self) -> bool {
        self.format.changes.is_none() || self.schedules.load(Relaxed) > 0
    }

    /// Loads the value anew if it is [due](Self::is_due), unless another node is doing so.
    pub async fn rebuild<R: Returns<V>>(self: Arc<Self>, load: impl Future<Output = R>) {
        let period = self.timing.lock().refresh_after;
        self.renew(period, async { load.await.into_result().map_err(drop) }).await;
    }

    async fn renew(
        self: &Arc<Self>,
        period: Option<Duration>,
        load: impl Future<Output = Result<V, ()>>,
    ) -> Renewal {
        let (held, now) = (self.current(), self.hub.node.clock.now());
        let old =
            held.as_ref().filter(|held| period.is_some_and(|period| held.born + period <= now));
        let is_restoring = held.is_some() && old.is_none();
        let Some(mut build) = self.start(false).filter(|_| !is_restoring || self.may_rebuild())
        else {
            return Renewal::NotNow;
        };
        build.may_replace = old.map(|old| old.version);
        // Without Redis, a node that has nothing loads for itself.
        if !build.lease(false).await.unwrap_or(held.is_none()) {
            return Renewal::NotNow;
        }
        if is_restoring {
            self.state.lock().last_rebuild = Some(now);
        }
        let load =
            tokio::time::timeout(PATIENCE.max(period.unwrap_or_default()), load).map(|loaded| {
                loaded.unwrap_or_else(|_| {
                    tracing::error!(cache = &*self.name, "a reload hangs, and is given up");
                    Err(())
                })
            });
        let Ok(value) = self.run(load).await else { return Renewal::Failed };
        let id = build.id;
        build.publish_or_keep(value).await;
        if self.version() == Some(id) { Renewal::Done } else { Renewal::NotNow }
    }

    pub(super) fn schedule<F: Future<Output = Result<V, ()>> + Send>(
        self: &Arc<Self>,
        period: Duration,
        load: impl FnMut() -> F + Send + 'static,
    ) -> Schedule {
        let (preload, stop) = (self.clone(), CancellationToken::new());
        let guard = stop.clone().drop_guard();
        if self.fault.is_none() {
            self.schedules.fetch_add(1, Relaxed);
            self.hub.carried.spawn(Box::pin(async move {
                let period = period.clamp(cache_options::SHORTEST, cache_options::LONGEST);
                stop.run_until_cancelled(preload.keep_loaded(period, load)).await;
                preload.schedules.fetch_sub(1, Relaxed);
            }));
        }
        Schedule(guard)
    }

    async fn keep_loaded<F: Future<Output = Result<V, ()>>>(
        self: &Arc<Self>,
        period: Duration,
        mut load: impl FnMut() -> F,
    ) {
        let (clock, mut pause) = (&self.hub.node.clock, RETRY);
        let due = || {
            self.current().map_or(Instant::LONG_AGO, |held| self.due.get().min(held.born + period))
        };
        loop {
            let changed = self.changed.notified();
            if due() <= clock.now() {
                self.sync().await;
            }
            if due() > clock.now() {
                clock.before(due(), changed).await;
                continue;
            }
            let load = async {
                AssertUnwindSafe(async { load().await }).catch_unwind().await.unwrap_or(Err(()))
            };
            match self.renew(Some(period), load).await {
                Renewal::Done => pause = RETRY,
                Renewal::Failed => {
                    tokio::time::sleep(pause.min(period)).await;
                    pause = (2 * pause).min(LONGEST_RETRY);
                }
                Renewal::NotNow => tokio::time::sleep(RETRY.min(period)).await,
            }
        }
    }
}
