//! The reload of a value that is stale but still usable.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tracing::Instrument;

use super::consult::Answer;
use super::flight::{Landing, Lead, Seat};
use super::{Call, Engine, Hit, Ticket, Value};
use crate::backend::carry_scope;
use crate::key::Key;
use crate::redis::{History, Take};

/// A cache runs at most this many refreshes at once. Other stale keys wait for a later read.
pub(super) const MAX_REFRESHES: usize = 1024;

/// This node's turn to refresh a key. Dropping it leaves the refresh to a later read.
#[must_use]
pub struct Refresh<V: Value> {
    lead: Lead<V>,
    slot: OwnedSemaphorePermit,
}

impl<V: Value> Refresh<V> {
    pub(super) fn claim(engine: &Arc<Engine<V>>, key: &Key, call: &Call) -> Option<Self> {
        let now = engine.clock.now();
        let due = |copy: &super::LocalCopy<V>| {
            (now >= copy.times.fresh_until && copy.backoff.try_start(copy.times, now)).then_some(())
        };
        let slot = engine.refreshes.clone().try_acquire_owned().ok()?;
        // A value that was too heavy for the local tier has no copy to pace its refreshes.
        engine.copies.peek(key, |copy| Some(due(copy))).unwrap_or(Some(()))?;
        match engine.board(key, call, true) {
            Seat::Lead(lead) => Some(Self { lead, slot }),
            Seat::Join(_) => None,
        }
    }

    /// Asks for the fleet's turn as well.
    ///
    /// # Errors
    ///
    /// If another node is refreshing the key, or has done so; then with its value.
    pub async fn acquire(self) -> Result<Ticket<V>, Option<Hit<V>>> {
        Self::ticket(self.lead).await
    }

    async fn ticket(lead: Lead<V>) -> Result<Ticket<V>, Option<Hit<V>>> {
        let began = lead.flight.checked.get();
        match lead.engine.consult(&lead.flight, true, Take::Lease, &mut History::default()).await.0
        {
            Answer::Free(grant) => Ok(Ticket::lead(lead, grant, began)),
            Answer::Found(hit) => {
                lead.land(|| Landing::Value(hit.clone()));
                Err(Some(hit))
            }
            Answer::Busy { .. } => Err(None),
        }
    }

    /// Runs `load` in the background, in the caller's tracing span and backend scope, if the fleet's
    /// turn is to be had. It is cancelled at `max_load`.
    pub fn spawn<F>(self, load: impl FnOnce(Ticket<V>) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Self { lead, slot } = self;
        let max_load = lead.flight.policy.settings().max_load;
        let task = async move {
            if let Ok(ticket) = Self::ticket(lead).await {
                let _ = tokio::time::timeout(max_load, load(ticket)).await;
            }
            drop(slot);
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(carry_scope(task).in_current_span());
        }
    }
}
