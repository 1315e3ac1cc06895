//! An invalidation that happens whether or not its holder lives to ask for it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::Hub;
use crate::node::Target;
use crate::redis::Unsent;
use crate::{ConfigError, Error};

/// Invalidates when it is [finished](Self::finish) or dropped.
///
/// Hold it across a commit. If the task is cancelled or panics after the database has taken the
/// write, the cache still hears of it.
///
/// ```
/// # #[cache_core::cached] async fn user(id: u64) -> String { String::new() }
/// # async fn commit() -> Result<(), cache_core::Error> { Ok(()) }
/// # async fn rename() -> Result<(), cache_core::Error> {
/// let invalidation = user_cache().invalidate_on_drop(7);
/// commit().await?;
/// invalidation.finish().await?;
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

    /// Invalidates now, and returns once Redis has confirmed it.
    ///
    /// # Errors
    ///
    /// [`Error::Unconfirmed`] if Redis has not; the invalidation then applies on this node, and is
    /// retried in the background.
    pub async fn finish(mut self) -> Result<(), Error> {
        if let Some(unsent) = self.fire() {
            unsent.send().await?;
        }
        self.problem.take().map_or(Ok(()), Err)
    }

    /// Does not invalidate after all, for a write that is known not to have happened.
    pub fn dismiss(mut self) {
        self.target = None;
    }

    fn fire(&mut self) -> Option<Unsent> {
        self.hub.invalidate(self.target.take()?, self.hold_off)
    }
}

impl Drop for Invalidation {
    fn drop(&mut self) {
        self.fire();
    }
}

impl fmt::Debug for Invalidation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invalidation").finish_non_exhaustive()
    }
}
