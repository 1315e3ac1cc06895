//! A caller's turn to load.

use std::pin::pin;
use std::sync::Arc;

use super::consult::Grant;
use super::flight::Lead;
use super::load::Load;
use super::{Engine, Hit, Value};
use crate::clock::Instant;
use crate::key::Key;
use crate::observe::{Count, observe_load};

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

impl<V: Value> Ticket<V> {
    pub(super) fn lead(lead: Lead<V>, grant: Grant, began: Instant) -> Self {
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
        Self(Role::Lead(Box::new(Load { grant, lead, began, started, held_off })))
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

    /// Runs the one loader of these tickets. It notes when the loader is being polled, so that a
    /// call from inside it does not wait for itself.
    pub(super) async fn running<F: Future + Unpin>(tickets: &[Self], mut load: F) -> F::Output {
        let Some(first) = tickets.first() else { return load.await };
        let note = |running| {
            for ticket in tickets.iter() {
                if let Role::Lead(load) = &ticket.0 {
                    load.lead.flight.set_running(running);
                }
            }
        };
        let noted = std::future::poll_fn(move |cx| {
            note(true);
            let poll = std::pin::Pin::new(&mut load).poll(cx);
            note(false);
            poll
        });
        observe_load(
            &first.engine().name,
            &first.engine().clock,
            tickets.len(),
            first.is_refresh(),
            noted,
        )
        .await
    }

    fn engine(&self) -> &Engine<V> {
        match &self.0 {
            Role::Lead(load) => &load.lead.engine,
            Role::Pass(engine, _) | Role::Uncached(engine) => engine,
        }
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
