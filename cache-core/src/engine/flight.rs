//! One node's load of one key, which its other callers wait for.
//!
//! Every write to the local tier goes through the key's current flight, under the lock that an
//! invalidation takes to void that flight. So nothing that began before an invalidation, whether a
//! load or a slow reply from Redis, can write after it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::{Call, Engine, Hit, LocalCopy, Value};
use crate::Policy;
use crate::clock::{AtomicInstant, Instant};
use crate::key::{Key, Prehashed};
use crate::node::{TagId, TagSet};
use crate::observe::Count;
use crate::redis::Address;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use crate::sync::{Mutex, MutexGuard, thread_local};

const SHARDS: usize = 16;

pub(super) struct Flight<V> {
    pub(super) key: Key,
    pub(super) tags: TagSet,
    pub(super) tagger: u32,
    pub(super) policy: Arc<Policy<V>>,
    pub(super) is_refresh: bool,
    /// When Redis last showed that nothing has invalidated it.
    pub(super) checked: AtomicInstant,
    /// When its latest load began, or the flight itself if none has.
    pub(super) last_load: AtomicInstant,
    pub(super) address: OnceLock<Arc<Address>>,
    /// Whether it has found no value, and so waits for a load or runs one.
    pub(super) missed: AtomicBool,
    /// Whether its load has failed. It lasts until Redis has the lease back.
    pub(super) failed: AtomicBool,
    /// How many loads it has seen fail, its own or other nodes'.
    pub(super) failures: AtomicUsize,
    leaders: AtomicUsize,
    /// The thread that is running its loader at this moment, or zero.
    running_on: AtomicUsize,
    outcome: OnceLock<Landing<V>>,
    landed: Notify,
}

#[derive(Clone)]
pub(super) enum Landing<V> {
    Value(Hit<V>),
    Declined,
    Failed,
    Abandoned,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<V: Value> Flight<V> {
    pub(super) async fn outcome(&self) -> Landing<V> {
        loop {
            let landed = self.landed.notified();
            if let Some(outcome) = self.outcome.get() {
                return outcome.clone();
            }
            landed.await;
        }
    }

    pub(super) fn set_running(&self, running: bool) {
        self.running_on.store(if running { this_thread() } else { 0 }, Relaxed);
    }

    /// Whether the caller is this flight's own loader, which would be waiting for itself.
    pub(super) fn is_reentered(&self) -> bool {
        self.running_on.load(Relaxed) == this_thread()
    }

    /// When it counts as hung.
    pub(super) fn overdue_at(&self) -> Instant {
        self.last_load.get() + self.policy.settings().max_load
    }

    /// Of all the callers who have waited too long, lets one start another load.
    pub(super) fn claim_extra_load(&self, now: Instant) -> bool {
        self.last_load.claim(now - self.policy.settings().wait, now)
    }
}

type Shard<V> = HashMap<Key, Arc<Flight<V>>, Prehashed>;

pub(super) struct Flights<V>([Mutex<Shard<V>>; SHARDS]);

impl<V> Flights<V> {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    fn shard(&self, key: &Key) -> MutexGuard<'_, Shard<V>> {
        // The map itself uses the top and the bottom of the hash.
        self.0[(key.hash() >> 32) as usize % SHARDS].lock()
    }

    /// The flight's shard, if the flight is still its key's current one.
    fn current(&self, flight: &Arc<Flight<V>>) -> Option<MutexGuard<'_, Shard<V>>> {
        let shard = self.shard(&flight.key);
        shard.get(&flight.key).is_some_and(|current| Arc::ptr_eq(current, flight)).then_some(shard)
    }

    pub(super) fn is_current(&self, flight: &Arc<Flight<V>>) -> bool {
        self.current(flight).is_some()
    }

    pub(super) fn contains(&self, key: &Key) -> bool {
        self.shard(key).get(key).is_some_and(|flight| flight.tags.is_alive())
    }

    /// Lets nobody else join the flight, and takes away its right to write.
    pub(super) fn retire(&self, flight: &Arc<Flight<V>>) {
        if let Some(mut shard) = self.current(flight) {
            shard.remove(&flight.key);
        }
    }
}

pub(super) enum Seat<V: Value> {
    Lead(Lead<V>),
    Join(Arc<Flight<V>>),
}

impl<V: Value> Engine<V> {
    /// Joins the key's flight, or starts one if there is none that a new caller may rely on.
    pub(super) fn board(self: &Arc<Self>, key: &Key, call: &Call, is_refresh: bool) -> Seat<V> {
        let now = self.clock.now();
        let mut shard = self.flights.shard(key);
        if let Some(flight) = shard.get(key)
            && flight.tags.is_alive()
            && (call.tagger == 0 || call.tagger == flight.tagger)
            && now < flight.overdue_at()
            && now + flight.policy.settings().token_age()
                < self.trusted_until(flight, flight.checked.get())
        {
            return Seat::Join(flight.clone());
        }
        let flight = self.new_flight(key, call, is_refresh);
        shard.insert(key.clone(), flight.clone());
        Seat::Lead(Lead::new(self, flight))
    }

    /// Starts a flight in place of whatever the node has for the key.
    pub(super) fn commandeer(self: &Arc<Self>, key: &Key, call: &Call) -> Lead<V> {
        let flight = self.new_flight(key, call, false);
        let mut shard = self.flights.shard(key);
        shard.insert(key.clone(), flight.clone());
        self.copies.remove(key);
        Lead::new(self, flight)
    }

    /// A flight that is not the key's current one can read, and never write.
    pub(super) fn new_flight(&self, key: &Key, call: &Call, is_refresh: bool) -> Arc<Flight<V>> {
        let (tags, now) = (&self.hub.node.tags, self.clock.now());
        if call.tagger != 0 && !self.tagged.load(Relaxed) {
            self.tagged.store(true, Relaxed);
        }
        let named = call.tags.iter().map(|tag| tags.get(&TagId::Named(tag.clone()))).collect();
        Arc::new(Flight {
            key: key.clone(),
            // The tag comes before the policy, so a flight with an outdated policy is void.
            tags: TagSet { cache: self.tag.get(tags), named },
            policy: self.policy.load_full(),
            tagger: call.tagger,
            is_refresh,
            checked: AtomicInstant::new(now),
            last_load: AtomicInstant::new(now),
            address: OnceLock::new(),
            missed: is_refresh.into(),
            failed: false.into(),
            failures: AtomicUsize::new(0),
            leaders: AtomicUsize::new(0),
            running_on: AtomicUsize::new(0),
            outcome: OnceLock::new(),
            landed: Notify::new(),
        })
    }

    /// Voids the key's flight and drops its copy, as one step.
    pub(super) fn void(&self, key: &Key) {
        let mut shard = self.flights.shard(key);
        shard.remove(key);
        self.copies.remove(key);
    }

    /// Replaces or removes the key's copy, unless the flight is void.
    pub(super) fn keep(&self, flight: &Arc<Flight<V>>, copy: Option<LocalCopy<V>>) {
        let weight = copy.as_ref().map_or(0, |copy| flight.policy.weight(&copy.value));
        let now = self.clock.now();
        let Some(_shard) = self.flights.current(flight) else { return };
        match copy.filter(|copy| !copy.is_spent(now)) {
            Some(copy) => {
                let evicted =
                    self.copies.insert(&flight.key, copy, weight, |other| other.is_spent(now));
                self.stats.add(Count::Eviction, evicted);
            }
            None => self.copies.remove(&flight.key),
        }
    }
}

/// The duty to end a flight. Dropping the last one, as a cancellation or a panic does, sends the
/// waiters round again.
pub(super) struct Lead<V: Value> {
    pub(super) engine: Arc<Engine<V>>,
    pub(super) flight: Arc<Flight<V>>,
    /// What the waiters hear if no other leader remains.
    pub(super) on_drop: Landing<V>,
}

impl<V: Value> Lead<V> {
    pub(super) fn new(engine: &Arc<Engine<V>>, flight: Arc<Flight<V>>) -> Self {
        flight.leaders.fetch_add(1, Relaxed);
        Self { engine: engine.clone(), flight, on_drop: Landing::Abandoned }
    }

    /// Ends the flight. The outcome is made only if someone waits for it.
    pub(super) fn land(&self, outcome: impl FnOnce() -> Landing<V>) {
        self.engine.flights.retire(&self.flight);
        if Arc::strong_count(&self.flight) > 1 && self.flight.outcome.set(outcome()).is_ok() {
            self.flight.landed.notify_waiters();
        }
    }
}

impl<V: Value> Drop for Lead<V> {
    fn drop(&mut self) {
        if self.flight.leaders.fetch_sub(1, AcqRel) == 1 && self.flight.outcome.get().is_none() {
            let outcome = std::mem::replace(&mut self.on_drop, Landing::Abandoned);
            self.land(|| outcome);
        }
    }
}
