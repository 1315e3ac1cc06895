//! An invalidation that happens whether or not its holder lives to ask for it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::hub::{Hub, Write};
use crate::key::Key;
use crate::node::{TagId, Target};
use crate::redis::Unsent;
use crate::{ConfigError, Error};

/// Invalidates when it is [finished](Self::finish) or dropped.
///
/// Hold it across a commit. If the task is cancelled or panics after the database has taken the
/// write, the cache still hears of it. As that write may yet land, a guard that is dropped also keeps
/// what is loaded for its key in the next minute for one second at most.
///
/// ```
/// # #[cache_core::cached] async fn user(id: u64) -> String { String::new() }
/// # async fn commit() -> Result<(), cache_core::Error> { Ok(()) }
/// # async fn rename() -> Result<(), cache_core::Error> {
/// let invalidation = user_cache().invalidate_on_drop(7);
/// commit().await?;
/// invalidation.committed().await;
/// # Ok(()) }
/// ```
#[must_use = "it invalidates when dropped, so bind it to a name that lives until the write is done"]
pub struct Invalidation {
    hub: Arc<Hub>,
    /// Taken when it fires.
    target: Option<Target>,
    hold_off: Duration,
    /// What `finish` reports even if Redis confirms.
    problem: Option<Error>,
}

impl Invalidation {
    pub(crate) fn new(
        hub: Arc<Hub>,
        target: Result<Target, Error>,
        hold_off: Duration,
        fault: Option<ConfigError>,
    ) -> Self {
        let problem = target.as_ref().err().cloned().or(fault.map(Error::Config));
        Self { hub, target: target.ok(), hold_off, problem }
    }

    pub(crate) fn of_tag(hub: &Arc<Hub>, tag: &str) -> Self {
        Self::new(
            hub.clone(),
            Ok(Target::Tag(TagId::Named(Key::of_text(tag)))),
            Duration::ZERO,
            None,
        )
    }

    /// Like [`finish`](Self::finish), but logs the error. A write that stands should not fail for it.
    pub async fn committed(self) {
        log(self.finish().await);
    }

    /// For a write that failed, and may have committed or may yet. It does what a drop does, and
    /// waits for Redis.
    pub async fn in_doubt(self) {
        log(self.send(Write::Unknown).await);
    }

    /// Invalidates now, and returns once Redis has confirmed it.
    ///
    /// # Errors
    ///
    /// [`Error::Unconfirmed`] if Redis has not; the invalidation then applies on this node, and is
    /// retried in the background.
    pub async fn finish(self) -> Result<(), Error> {
        self.send(Write::Done).await
    }

    async fn send(mut self, write: Write) -> Result<(), Error> {
        if let Some(unsent) = self.fire(write) {
            unsent.send().await?;
        }
        self.problem.take().map_or(Ok(()), Err)
    }

    /// Does not invalidate after all, for a write that is known not to have happened.
    pub fn dismiss(mut self) {
        self.target = None;
    }

    fn fire(&mut self, write: Write) -> Option<Unsent> {
        self.hub.invalidate(self.target.take()?, self.hold_off, write)
    }
}

fn log(outcome: Result<(), Error>) {
    match outcome {
        Ok(()) => {}
        // The outage has been logged once already.
        Err(error @ Error::Unconfirmed(_)) => tracing::debug!(%error),
        Err(error) => tracing::error!(%error, "an invalidation failed"),
    }
}

impl Drop for Invalidation {
    fn drop(&mut self) {
        self.fire(Write::Unknown);
    }
}

impl fmt::Debug for Invalidation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invalidation").finish_non_exhaustive()
    }
}
