//! A load that others may be waiting for, and the ways in which it ends without a value to keep.

use std::time::Duration;

use super::flight::{Exit, Lead, Outcome};
use super::marks::Mark;
use super::shared::{Ending, Grant};
use super::{Hit, Kept, Soon};
use crate::clock::Instant;
use crate::observe::Count;

pub(super) struct Load {
    /// Missing without Redis, and while it fails. The lease is dropped before the flight, so that a
    /// waiter who takes over finds it free sooner.
    pub(super) grant: Option<Box<Grant>>,
    pub(super) lead: Lead,
    /// When the call began, and when its load did.
    pub(super) began: Instant,
    pub(super) started: Instant,
    /// The node's count of invalidated tags when the load began.
    pub(super) invalidations: u64,
}

impl Load {
    #[inline]
    pub(super) fn new(
        lead: Lead,
        grant: Option<Box<Grant>>,
        began: Instant,
        started: Instant,
    ) -> Self {
        Self { invalidations: lead.engine.node.invalidations(), grant, lead, began, started }
    }

    pub(super) fn stand_in(&self) -> Option<Hit> {
        self.lead.engine.stand_in(&self.lead.flight, self.lead.is_refresh, self.began)
    }

    /// How much longer it may run before an expired value stands in for it, if one could.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let (engine, settings) = (&self.lead.engine, self.lead.engine.settings());
        (self.lead.is_refresh || !settings.stale_if_error.is_zero())
            .then(|| (self.started + settings.max_load) - engine.node.clock.now())
    }

    #[inline]
    pub(super) fn trace(&self, result: &'static str, kept: &Kept) {
        let cause = if let Kept::NotAfterReading(cache) = kept { Some(&**cache) } else { None };
        tracing::debug!(target: "cache_core", cache = &*self.lead.engine.name, result, cause, "a load ended");
    }

    /// The result may not be kept or shared, and takes the place of the entry before it.
    pub(super) fn decline(mut self, kept: Kept) -> Soon<Kept> {
        self.trace("declined", &kept);
        let (engine, key, mut replaces) =
            (self.lead.engine.clone(), self.lead.flight.key.clone(), false);
        let is_lock = engine.settings().is_lock();
        self.lead.end(
            |state, guard| {
                replaces = engine.table.find(key.borrowed(), guard).is_some();
                engine.drop_copy(state, &key, guard);
                if !is_lock {
                    state.marks.set(&key, Mark::Declined, engine.node.clock.now());
                }
            },
            || Outcome::Declined,
        );
        engine.hub.keep_house();
        let Some(mut lease) = self.grant.and_then(|grant| grant.lease) else {
            return Soon::ready(kept);
        };
        lease.end_on_drop(Ending::Declined);
        if !(replaces || is_lock) {
            return Soon::ready(kept);
        }
        // With an older entry, the call must not return while other nodes can still read that.
        Soon::later(async move {
            lease.end(Ending::Declined).await;
            kept
        })
    }

    /// The result is the caller's alone, and says nothing about the key.
    pub(super) fn withhold(mut self) {
        self.trace("withheld", &Kept::No);
        self.grant = None;
        self.lead.end(|_, _| {}, || Outcome::Declined);
    }

    /// Gives a value to return in place of the error. If none `may_stand_in`, the error says that
    /// the old value is wrong, and that is removed.
    pub(super) fn fail(mut self, may_stand_in: bool) -> Option<Hit> {
        let (engine, flight) = (self.lead.engine.clone(), &self.lead.flight);
        let (guard, now) = (engine.table.guard(), engine.node.clock.now());
        engine.stats.bump(Count::LoadError);
        let mut state = engine.state.lock();
        if let Some(record) = state.flights.get(flight) {
            // Those who come from now on wait only until Redis has the lease back.
            (record.failure_streak, record.is_asking) = (record.failure_streak + 1, true);
            let streak = record.failure_streak;
            if !record.is_void() {
                state.marks.set(&flight.key, Mark::Failed(streak), now);
                if !may_stand_in {
                    engine.drop_copy(&mut state, &flight.key, &guard);
                }
            }
        }
        drop(state);
        if self.lead.is_refresh && may_stand_in {
            tracing::warn!(
                cache = &*engine.name,
                "a refresh failed; the old value serves until it expires"
            );
            if let Some(details) = engine
                .table
                .find(flight.key.borrowed(), &guard)
                .and_then(|copy| copy.item.details.as_ref())
            {
                details.backoff.failed(details.times, now);
            }
        }
        let stand_in = if may_stand_in { self.stand_in() } else { None };
        self.trace(
            if stand_in.is_some() { "failed_and_stale_served" } else { "failed" },
            &Kept::No,
        );
        engine.stats.add(Count::StandIn, (stand_in.is_some() && !self.lead.is_refresh).into());
        self.lead.on_drop = Some(Exit::Failed);
        if let Some(lease) = self.grant.take().and_then(|grant| grant.lease) {
            // The flight ends after the lease, or the waiter who retries would find that taken.
            engine.spawn_errand(async move {
                lease.end(if may_stand_in { Ending::Failed } else { Ending::Declined }).await;
                drop(self);
            });
        }
        stand_in
    }
}
