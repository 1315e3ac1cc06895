//! A caller's turn to load, and what becomes of its result.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::consult::Grant;
use super::copy::Times;
use super::flight::{Lead, Outcome};
use super::{Engine, Hit, Source, Value};
use crate::clock::Instant;
use crate::key::Key;
use crate::policy::Lifetime;
use crate::redis::Ending;
use crate::stats::Count;
use crate::{Error, Policy};

/// The turn to run the loader. Run it through [`watch`](Self::watch), and end with
/// [`fill`](Self::fill), [`decline`](Self::decline) or [`fail`](Self::fail). If the ticket is
/// dropped instead, a waiter takes over.
#[must_use]
pub struct Ticket<V: Value>(Role<V>);

enum Role<V: Value> {
    Lead(Box<Load<V>>),
    /// Nobody waits for the result, and it is not kept. It sets or clears the key's pass mark.
    Pass(Arc<Engine<V>>, Key),
    /// The result says nothing about the key.
    Uncached(Arc<Engine<V>>),
}

pub(super) struct Load<V: Value> {
    // The lease is dropped first, so that a waiter who takes over finds it free sooner.
    pub(super) grant: Grant,
    pub(super) lead: Lead<V>,
    /// When the call began, and when its load did.
    pub(super) began: Instant,
    pub(super) started: Instant,
    /// It began within `hold_off` of an invalidation.
    pub(super) held_off: bool,
    pub(super) failures: u8,
}

impl<V: Value> Ticket<V> {
    pub(super) fn lead(lead: Lead<V>, grant: Grant, began: Instant, failures: u8) -> Self {
        let (engine, flight) = (&lead.engine, &lead.flight);
        let (started, hold_off) = (engine.clock.now(), flight.policy.settings().hold_off);
        flight.last_load.advance(started);
        let held_off = !hold_off.is_zero() && {
            let invalidated = match grant.stamp {
                Some(_) => grant.invalidated,
                None => engine
                    .recent
                    .last(flight.key.hash())
                    .max(engine.hub.node.last_invalidation(&flight.tags)),
            };
            started < invalidated + hold_off
        };
        engine.stats.bump(Count::Load);
        Self(Role::Lead(Box::new(Load { grant, lead, began, started, held_off, failures })))
    }

    pub(super) fn pass(engine: &Arc<Engine<V>>, key: &Key) -> Self {
        engine.stats.bump(Count::Load);
        Self(Role::Pass(engine.clone(), key.clone()))
    }

    pub(super) fn uncached(engine: &Arc<Engine<V>>) -> Self {
        engine.stats.bump(Count::Load);
        Self(Role::Uncached(engine.clone()))
    }

    /// Whether the result will be neither kept nor shared, whatever it is.
    pub fn is_pass(&self) -> bool {
        !matches!(self.0, Role::Lead(_))
    }

    /// The value that would stand in if the load failed now, for a loader that can revalidate it.
    pub fn expired(&self) -> Option<Hit<V>> {
        let Role::Lead(load) = &self.0 else { return None };
        load.lead.engine.stand_in(&load.lead.flight, load.began)
    }

    /// Whether the key has a value that is still usable.
    pub fn is_refresh(&self) -> bool {
        matches!(&self.0, Role::Lead(load) if load.lead.flight.is_refresh)
    }

    /// Whether the result makes no difference at all, so that nobody need look at it.
    pub fn is_uncached(&self) -> bool {
        matches!(self.0, Role::Uncached(_))
    }

    /// Runs the loader and renews the lease meanwhile.
    ///
    /// # Errors
    ///
    /// With a value to return instead, if the load passes `max_load` and one may stand in for it.
    pub async fn watch<F: Future>(&self, load: F) -> Result<F::Output, Hit<V>> {
        self.watch_if(load, |_| true).await
    }

    /// Like [`watch`](Self::watch), but the load goes on if the stand-in does not suit the caller.
    pub async fn watch_if<F: Future>(
        &self,
        load: F,
        suits: impl FnOnce(&Hit<V>) -> bool,
    ) -> Result<F::Output, Hit<V>> {
        let load = pin!(load);
        tokio::select! {
            biased;
            output = Self::running(std::slice::from_ref(self), load) => Ok(output),
            Some(stand_in) = async { Some(self.keep_alive().await).filter(suits) } => Err(stand_in),
        }
    }

    /// Notes when the loader is running, so that a call from inside it does not wait for itself.
    pub(super) fn running<F: Future + Unpin>(
        tickets: &[Self],
        mut load: F,
    ) -> impl Future<Output = F::Output> {
        let note = |running| {
            for ticket in tickets.iter() {
                if let Role::Lead(load) = &ticket.0 {
                    load.lead.flight.set_running(running);
                }
            }
        };
        std::future::poll_fn(move |cx| {
            note(true);
            let poll = std::pin::Pin::new(&mut load).poll(cx);
            note(false);
            poll
        })
    }

    pub(super) async fn keep_alive(&self) -> Hit<V> {
        if let Role::Lead(load) = &self.0
            && (load.grant.stamp.is_some()
                || !load.lead.flight.policy.settings().stale_if_error.is_zero())
            && let Some(stand_in) = Box::pin(load.outlast()).await
        {
            return stand_in;
        }
        std::future::pending().await
    }

    /// Hands over the loaded value, and says whether it was kept.
    pub async fn fill(self, value: &V) -> bool {
        let verdict = match &self.0 {
            Role::Lead(load) => load.lead.engine.verdict(&load.lead.flight.policy, value),
            Role::Pass(engine, _) => engine.verdict(&engine.policy.load(), value),
            Role::Uncached(_) => None,
        };
        match (self.0, verdict) {
            (Role::Lead(load), Some(life)) => load.store(value, life).await.unwrap_or(false),
            (Role::Pass(engine, key), Some(_)) => {
                engine.marks.remove(&key);
                false
            }
            (role, _) => {
                Self(role).decline().await;
                false
            }
        }
    }

    /// The load succeeded with something that must not be kept or shared.
    pub async fn decline(self) {
        match self.0 {
            Role::Lead(load) => load.decline().await,
            Role::Pass(engine, key) => {
                engine.copies.remove(&key);
                engine.mark(&key);
            }
            Role::Uncached(_) => {}
        }
    }

    /// The load failed. Gives a value to return instead, if one may stand in.
    pub fn fail(self) -> Option<Hit<V>> {
        match self.0 {
            Role::Lead(load) => load.fail(),
            Role::Pass(engine, _) | Role::Uncached(engine) => {
                engine.stats.bump(Count::LoadError);
                None
            }
        }
    }
}

impl<V: Value> Load<V> {
    /// Renews the lease until `max_load`, and then looks for a stand-in.
    async fn outlast(&self) -> Option<Hit<V>> {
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
        engine.stand_in(flight, self.began).inspect(|_| engine.stats.bump(Count::StaleHit))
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
                match lease.fill(&bytes, (!self.held_off).then_some(life)).await {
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
        if kept {
            engine.keep(flight, Some(engine.new_copy(flight, value.clone(), times, id, checked)));
        }
        self.lead.land(|| Outcome::Value(Hit::new(value.clone(), Source::Load, times, now)));
        Ok(kept)
    }

    async fn decline(mut self: Box<Self>) {
        let Lead { engine, flight, .. } = &self.lead;
        let replaces = engine.copies.peek(&flight.key, |_| Some(())).is_some();
        engine.copies.remove(&flight.key);
        engine.mark(&flight.key);
        self.lead.land(|| Outcome::Declined);
        if let Some(mut lease) = self.grant.lease.take() {
            lease.end_on_drop(Ending::Declined);
            // With an older entry, the call must not return while other nodes can still read that.
            if replaces || flight.policy.settings().is_lock() {
                lease.end(Ending::Declined).await;
            }
        }
    }

    fn fail(mut self: Box<Self>) -> Option<Hit<V>> {
        self.lead.on_drop = Outcome::Failed(self.failures.saturating_add(1));
        let Lead { engine, flight, .. } = &self.lead;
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
        engine.stats.add(Count::StaleHit, (stand_in.is_some() && !flight.is_refresh).into());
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
