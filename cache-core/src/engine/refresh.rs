//! The reload of a value that is stale but still usable.

use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use tokio::sync::OwnedSemaphorePermit;

use super::flight::{Lead, Outcome, Start};
use super::shared::{Ask, Finding, Session, Take};
use super::watch::Watch;
use super::{Call, Engine, Hit, Ticket};
use crate::key::Key;

/// A cache runs at most this many refreshes at once. Other stale keys wait for a later read.
pub(super) const MAX_REFRESHES: usize = 1024;

/// This node's turn to refresh a key. Dropping it leaves the refresh to a later read.
#[must_use]
pub struct Refresh {
    lead: Lead,
    slot: Option<OwnedSemaphorePermit>,
    /// The load around the caller, which matters if the caller returns the new value.
    pub(super) watch: Option<Box<Watch>>,
}

impl Refresh {
    pub(super) fn claim(engine: &Arc<Engine>, key: &Key, call: &Call) -> Option<Box<Self>> {
        let (guard, now) = (engine.table.guard(), engine.node.clock.now());
        let slot = engine.refreshes.clone().try_acquire_owned().ok()?;
        // A value that was too heavy for the local tier has no copy to pace its refreshes.
        if let Some(copy) = engine.table.find(key.borrowed(), &guard) {
            let details =
                copy.details.as_ref().filter(|details| now >= details.times.fresh_until)?;
            details.backoff.try_start(details.times, now).then_some(())?;
        }
        let mut state = engine.state.lock();
        let max_load = engine.settings().max_load;
        if state
            .flights
            .current(key)
            .is_some_and(|flight| !flight.is_void() && now < flight.last_load + max_load)
        {
            return None;
        }
        let lead = engine.start_flight(
            &mut state,
            key,
            call,
            Start { is_refresh: true, ..Start::at(now) },
        );
        Some(Box::new(Self { lead, slot: Some(slot), watch: None }))
    }

    /// Asks for the fleet's turn as well. Fails if another node is refreshing the key, or has done
    /// so; then with its value.
    pub(super) async fn acquire(self: Box<Self>) -> Result<Ticket, Option<Hit>> {
        let Self { mut lead, watch, .. } = *self;
        let (engine, flight) = (lead.engine.clone(), lead.flight.clone());
        let (began, ask) = (
            engine.node.clock.now(),
            Ask { take: Take::Lease, only_fresh: true, distrusts: false },
        );
        let grant = match engine.consult(&flight, &mut Session::default(), ask).await.0 {
            Finding::Free(grant) => Some(grant),
            Finding::Nothing => None,
            Finding::Busy { .. } => return Err(None),
            Finding::Found(hit) => {
                lead.end(
                    |_, _| {},
                    || engine.clone_hit(&hit).map_or(Outcome::Abandoned, Outcome::Value),
                );
                if let Some(watch) = watch {
                    watch.saw(&engine, &hit.basis);
                }
                return Err(Some(hit));
            }
        };
        let mut ticket = Ticket::after_asking(lead, grant, began);
        if let Some(watch) = watch {
            ticket.report_to(watch);
        }
        Ok(ticket)
    }

    /// Runs `load` in the background if the fleet's turn is to be had, in the caller's tracing span
    /// and with the task-locals that the backend carries. It is cancelled at `max_load`.
    pub fn spawn(self: Box<Self>, load: Box<dyn FnOnce(Ticket) -> BoxFuture<'static, ()> + Send>) {
        Self::spawn_all(
            vec![(0, self)],
            Box::new(|mut tickets| match tickets.pop() {
                Some((_, ticket)) => load(ticket),
                None => Box::pin(async {}),
            }),
        );
    }

    /// Like [`spawn`](Self::spawn), with one load for all the keys whose turns are to be had.
    pub(crate) fn spawn_all(mut refreshes: Vec<(usize, Box<Self>)>, load: LoadAll) {
        let Some(engine) = refreshes.first().map(|(_, refresh)| refresh.lead.engine.clone()) else {
            return;
        };
        let slots: Vec<_> = refreshes.iter_mut().map(|(_, refresh)| refresh.slot.take()).collect();
        let max_load = engine.settings().max_load;
        engine.hub.carried.spawn(Box::pin(async move {
            let acquire = |(at, mut refresh): (usize, Box<Self>)| async move {
                refresh.watch = None;
                Some((at, refresh.acquire().await.ok()?))
            };
            let tickets: Vec<_> =
                join_all(refreshes.into_iter().map(acquire)).await.into_iter().flatten().collect();
            if !tickets.is_empty() {
                let _ = tokio::time::timeout(max_load, load(tickets)).await;
            }
            drop(slots);
        }));
    }
}

type LoadAll = Box<dyn FnOnce(Vec<(usize, Ticket)>) -> BoxFuture<'static, ()> + Send>;

impl std::fmt::Debug for Refresh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Refresh").finish_non_exhaustive()
    }
}
