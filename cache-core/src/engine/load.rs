//! A load that others wait for: its lease while it runs, and its result when it ends.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::consult::Grant;
use super::copy::Times;
use super::flight::{Landing, Lead};
use super::{Engine, Hit, Source, Value};
use crate::clock::Instant;
use crate::observe::Count;
use crate::policy::Lifetime;
use crate::redis::Ending;
use crate::{Error, Policy};

pub(super) struct Load<V: Value> {
    // The lease is dropped first, so that a waiter who takes over finds it free sooner.
    pub(super) grant: Grant,
    pub(super) lead: Lead<V>,
    /// When the call began, and when its load did.
    pub(super) began: Instant,
    pub(super) started: Instant,
    /// It began within `hold_off` of an invalidation.
    pub(super) held_off: bool,
}

impl<V: Value> Load<V> {
    /// Renews the lease until `max_load`, and then looks for a stand-in.
    pub(super) async fn outlast(&self) -> Option<Hit<V>> {
        let Lead { engine, flight, .. } = &self.lead;
        let settings = flight.policy.settings();
        let end = self.started + settings.max_load;
        // New callers join a flight only within `local_ttl` of its last check.
        let period =
            (settings.lease / 3).min((settings.local_ttl / 2).max(Duration::from_millis(50)));
        while let Some(stamp) = self.grant.stamp
            && engine.clock.now() + period < end
        {
            tokio::time::sleep(period).await;
            let Some(remote) = engine.remote_for(flight) else { continue };
            let sent = engine.clock.now();
            let held = match &self.grant.lease {
                Some(lease) => lease.renew().await,
                None => Ok(true),
            };
            match (held, engine.stamp(remote, flight, false).await) {
                (Ok(true), Ok(current)) if current.sum == stamp.sum => {
                    flight.checked.advance(current.checked.min(sent))
                }
                (Ok(_), Ok(_)) => {
                    engine.flights.retire(flight);
                    break;
                }
                (Err(error), _) | (_, Err(error)) => engine.note_redis_error(&error),
            }
        }
        engine.clock.sleep_until(end).await;
        engine.stand_in(flight, self.began).inspect(|_| engine.stats.bump(Count::StandIn))
    }

    /// Keeps the value where it may, and gives it to those who wait.
    pub(super) async fn store(
        mut self: Box<Self>,
        value: &V,
        life: Lifetime,
    ) -> Result<bool, Error> {
        let Lead { engine, flight, .. } = &self.lead;
        let (bytes, twin) = match engine.pack(value, self.grant.lease.is_some()) {
            Ok(packed) => packed,
            Err(error) => {
                engine.note_unencodable(&error);
                self.decline().await;
                return Err(error);
            }
        };
        let value = twin.as_ref().unwrap_or(value);
        let now = engine.clock.now();
        let checked = self.started.max(flight.checked.get());
        let (accepted, id) = match self.grant.lease.take() {
            Some(lease) => {
                let id = lease.id();
                match lease.fill(bytes, (!self.held_off).then_some(life)).await {
                    Ok(accepted) => (accepted, Some(id)),
                    Err(error) => {
                        engine.note_redis_error(&error);
                        (true, None)
                    }
                }
            }
            None => (true, self.grant.stamp.map(|stamp| stamp.sum)),
        };
        let (kept, times) = (accepted && !self.held_off, Times::starting(now, life));
        match (accepted, kept) {
            (_, true) => self.note("kept"),
            (true, _) => self.note("held_off"),
            _ => self.note("lease_lost"),
        }
        if kept {
            engine.keep(flight, Some(engine.new_copy(flight, value.clone(), times, id, checked)));
        }
        self.lead.land(|| Landing::Value(Hit::new(value.clone(), Source::Load, times, now)));
        Ok(kept)
    }

    fn note(&self, result: &'static str) {
        tracing::debug!(target: "cache_core", cache = &*self.lead.engine.name, result, "a load ended");
    }

    pub(super) async fn decline(mut self: Box<Self>) {
        self.note("declined");
        let Lead { engine, flight, .. } = &self.lead;
        let replaces = engine.copies.peek(&flight.key, |_| Some(())).is_some();
        engine.copies.remove(&flight.key);
        engine.mark(&flight.key);
        self.lead.land(|| Landing::Declined);
        if let Some(mut lease) = self.grant.lease.take() {
            lease.end_on_drop(Ending::Declined);
            // With an older entry, the call must not return while other nodes can still read that.
            if replaces || flight.policy.settings().is_lock() {
                lease.end(Ending::Declined).await;
            }
        }
    }

    pub(super) fn fail(mut self: Box<Self>) -> Option<Hit<V>> {
        self.lead.on_drop = Landing::Failed;
        let Lead { engine, flight, .. } = &self.lead;
        flight.failed.store(true, Relaxed);
        flight.failures.fetch_add(1, Relaxed);
        engine.stats.bump(Count::LoadError);
        if flight.is_refresh {
            tracing::warn!(
                cache = &*engine.name,
                "a refresh failed; the old value serves until it expires"
            );
            let now = engine.clock.now();
            engine.copies.peek(&flight.key, |copy| {
                copy.backoff.failed(copy.times, now);
                Some(())
            });
        }
        let stand_in = engine.stand_in(flight, self.began);
        self.note(if stand_in.is_some() { "failed_and_stale_served" } else { "failed" });
        engine.stats.add(Count::StandIn, (stand_in.is_some() && !flight.is_refresh).into());
        if let Some((lease, remote)) = self.grant.lease.take().zip(engine.hub.remote.clone()) {
            // The flight ends after the lease, or the waiter who retries would find that taken.
            remote.spawn(async move {
                lease.end(Ending::Failed).await;
                drop(self);
            });
        }
        stand_in
    }
}

impl<V: Value> Engine<V> {
    pub(super) fn verdict(&self, policy: &Policy<V>, value: &V) -> Option<Lifetime> {
        policy.verdict(value, if self.hub.for_tests { 0.0 } else { fastrand::f64() })
    }

    /// The value's bytes, if Redis needs them. In a test, also the value that they decode to.
    fn pack(&self, value: &V, for_redis: bool) -> Result<(Vec<u8>, Option<V>), Error> {
        let Some(codec) = self.codec.as_ref().filter(|_| for_redis || self.hub.for_tests) else {
            return Ok((Vec::new(), None));
        };
        let bytes = (codec.encode)(value)?;
        let limit = self.hub.max_value_size;
        if bytes.len() > limit {
            return Err(Error::Value(
                format!("it takes {} bytes, and `max_value_size` is {limit}", bytes.len()).into(),
            ));
        }
        let twin = self.hub.for_tests.then(|| {
            (codec.decode)(&bytes).ok_or_else(|| {
                Error::Value("it does not deserialize to what was serialized".into())
            })
        });
        Ok((bytes, twin.transpose()?))
    }
}
