//! Single flight: one caller on a node leads the search for a key's value, and the others wait for it.
//!
//! Every write to the local tier goes through a flight, under the lock that an invalidation takes to
//! void that flight. So nothing that began before an invalidation, whether a load or a slow reply
//! from Redis, can write after it.
//!
//! A flight that nobody joins is one record in a table, and allocates nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use hashbrown::HashTable;
use tokio::sync::Notify;

use super::copy::{Basis, LocalCopy, Tags, are_alive};
use super::{Call, Engine, Hit, State};
use crate::clock::Instant;
use crate::key::Key;
use crate::local::{Cost, Guard, New, entry_bytes};
use crate::node::{Tag, TagId, Target};
use crate::observe::Count;
use crate::value::Erased;

pub(super) struct Flight {
    key: Key,
    address_hash: u64,
    /// Later flights of the cache have higher ones.
    pub(super) id: u64,
    pub(super) tagger: u32,
    pub(super) tags: Tags,
    /// A void flight writes nothing, and takes no more waiters. Those that it has get its result.
    is_void: bool,
    pub(super) is_refresh: bool,
    /// Whether it is waiting for a reply from Redis, and not for a load.
    pub(super) is_asking: bool,
    leaders: u32,
    /// How many of the key's loads have failed in a row, those before this flight included.
    pub(super) failure_streak: u32,
    pub(super) began: Instant,
    /// When its latest load began, or the flight itself if none has.
    pub(super) last_load: Instant,
    /// The load that it is a part of: its own id, or that of the first flight of a batch.
    pub(super) load: u64,
    pub(super) waiters: Option<Arc<Waiters>>,
}

impl Flight {
    pub(super) fn is_void(&self) -> bool {
        self.is_void || !are_alive(&self.tags)
    }
}

/// Where the callers who wait for a flight meet.
pub(super) struct Waiters {
    pub(super) first_began: Instant,
    pub(super) outcome: OnceLock<Outcome>,
    pub(super) changed: Notify,
    pub(super) room: parking_lot::Mutex<Room>,
}

#[derive(Default)]
pub(super) struct Room {
    pub(super) present: usize,
    /// The rest of a load whose caller has gone. One of the waiters takes it on.
    pub(super) orphan: Option<BoxFuture<'static, ()>>,
}

impl Waiters {
    pub(super) fn new(first_began: Instant) -> Arc<Self> {
        Arc::new(Self {
            first_began,
            outcome: OnceLock::new(),
            changed: Notify::new(),
            room: Default::default(),
        })
    }

    pub(super) fn tell(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
        self.changed.notify_waiters();
    }

    /// Leaves a load to those who wait for it, or drops it if there are none.
    pub(super) fn bequeath(&self, load: BoxFuture<'static, ()>) {
        let mut room = self.room.lock();
        if room.present > 0 && self.outcome.get().is_none() {
            let earlier = room.orphan.replace(load);
            drop(room);
            // Dropping a load takes the engine's lock, which comes before the room's.
            drop(earlier);
            self.changed.notify_waiters();
        } else {
            drop(room);
        }
    }
}

/// How a flight ended.
pub(super) enum Outcome {
    Value(Hit),
    Declined,
    /// With the flight's `failure_streak`.
    Failed(u32),
    Abandoned,
}

/// By the hash of their keys' addresses, which is what an invalidation knows.
#[derive(Default)]
pub(super) struct Flights {
    table: HashTable<Flight>,
    pub(super) next_id: u64,
}

impl Flights {
    /// The key's flight that has not been voided.
    #[inline]
    pub(super) fn current(&mut self, key: &Key) -> Option<&mut Flight> {
        if self.table.is_empty() {
            return None;
        }
        self.table.find_mut(key.address_hash(), |flight| !flight.is_void && flight.key == *key)
    }

    #[inline]
    pub(super) fn get(&mut self, flight: &FlightRef) -> Option<&mut Flight> {
        self.table.find_mut(flight.key.address_hash(), |other| other.id == flight.id)
    }

    pub(super) fn is_current(&mut self, flight: &FlightRef) -> bool {
        self.get(flight).is_some_and(|flight| !flight.is_void())
    }

    #[inline]
    pub(super) fn remove(&mut self, flight: &FlightRef) -> Option<Flight> {
        Some(
            self.table
                .find_entry(flight.key.address_hash(), |other| other.id == flight.id)
                .ok()?
                .remove()
                .0,
        )
    }

    pub(super) fn void_at(&mut self, address: &Key) {
        for flight in self.table.iter_hash_mut(address.hash) {
            flight.is_void |= flight.key.address_words() == address.address_words();
        }
    }

    pub(super) fn void_all(&mut self) {
        self.table.iter_mut().for_each(|flight| flight.is_void = true);
    }

    pub(super) fn shrink(&mut self) {
        self.table.shrink_to(2 * self.table.len(), |flight| flight.address_hash);
    }
}

/// Names a flight, and has what a value that it finds depends on.
#[derive(Clone)]
pub(super) struct FlightRef {
    pub(super) key: Key,
    pub(super) id: u64,
    pub(super) tagger: u32,
    pub(super) cache: Arc<Tag>,
    pub(super) tags: Tags,
}

impl FlightRef {
    pub(super) fn named_tags(&self) -> &[Arc<Tag>] {
        self.tags.as_deref().unwrap_or_default()
    }

    /// Everything whose invalidation ends the key's entry.
    pub(super) fn targets(&self, cache: &Arc<str>) -> impl Iterator<Item = Target> {
        let tags = self.named_tags().iter().chain([&self.cache]).map(|tag| tag.target.clone());
        let entry = std::iter::once_with(|| Target::Entry(cache.clone(), self.key.address()));
        tags.chain(entry).chain([Target::Tag(TagId::All)])
    }
}

impl Engine {
    #[inline]
    pub(super) fn named_tags(&self, call: &Call) -> Tags {
        if call.tagger != 0 && !self.has_tags.load(Relaxed) {
            self.has_tags.store(true, Relaxed);
        }
        let get = |tag: &Key| self.node.tags.get(&Target::Tag(TagId::Named(tag.clone())));
        (!call.tags.is_empty()).then(|| call.tags.iter().map(get).collect())
    }

    #[inline]
    pub(super) fn cache_tag(&self, state: &mut State) -> Arc<Tag> {
        if !state.tag.is_alive() {
            state.tag = self.node.tags.get(&state.tag.target);
        }
        state.tag.clone()
    }

    /// Starts a flight. Unless it is void itself, it voids any other that the key has.
    #[inline]
    pub(super) fn start_flight(
        self: &Arc<Self>,
        state: &mut State,
        key: &Key,
        call: &Call,
        start: Start,
    ) -> Lead {
        if let Some(earlier) = state.flights.current(key) {
            earlier.is_void = !start.is_void;
        }
        let (id, tags, address_hash) =
            (state.flights.next_id, self.named_tags(call), key.address_hash());
        state.flights.next_id += 1;
        let flight = Flight {
            key: key.clone(),
            address_hash,
            id,
            tagger: call.tagger,
            tags: tags.clone(),
            is_void: start.is_void,
            is_refresh: start.is_refresh,
            is_asking: self.hub.remote.is_some(),
            leaders: 1,
            failure_streak: start.failure_streak,
            began: start.now,
            last_load: start.now,
            load: id,
            waiters: None,
        };
        state.flights.table.insert_unique(address_hash, flight, |flight| flight.address_hash);
        let flight = FlightRef {
            key: key.clone(),
            id,
            tagger: call.tagger,
            cache: self.cache_tag(state),
            tags,
        };
        Lead {
            engine: self.clone(),
            flight,
            is_refresh: start.is_refresh,
            on_drop: Some(Exit::Abandoned),
        }
    }

    /// What a value counts as in the local tier. It runs the user's weigher, so no lock may be held.
    #[inline]
    pub(super) fn cost(&self, key: &Key, value: &Erased, basis: &Basis) -> Cost {
        let weighed = self.rules.weigh(value.as_any());
        let size = weighed.unwrap_or_else(|| self.functions.measure(value.as_any()));
        let tags =
            |details: &super::copy::Details| details.tags.as_ref().map_or(0, |tags| tags.len());
        // A named tag is often the entry's alone, and a witness's tag is shared.
        let details = basis
            .details
            .as_ref()
            .map_or(0, |details| 200 + 256 * tags(details) + 64 * details.witnesses.len());
        let bytes = size.saturating_add(entry_bytes(key) + details);
        let narrow = |n: usize| u32::try_from(n).unwrap_or(u32::MAX);
        Cost { weight: weighed.map_or(1, |weight| narrow(weight.max(1))), bytes: narrow(bytes) }
    }

    #[inline]
    pub(super) fn copy_of(&self, value: Erased, basis: Basis, cost: Cost) -> New<LocalCopy> {
        New { item: LocalCopy::new(basis, &self.node, self.group), value: value.0, cost }
    }

    #[inline]
    pub(super) fn has_room_for(&self, cost: Cost) -> bool {
        u64::from(cost.bytes) <= self.hub.budget.max()
            && u64::from(cost.weight) <= self.rules.capacity(&self.settings())
    }

    /// Puts a copy into the local tier. The caller has checked that its flight is not void, and
    /// calls [`after_keeping`](Self::after_keeping) once it has let go of the lock.
    #[inline]
    pub(super) fn keep(
        &self,
        state: &mut State,
        key: &Key,
        new: New<LocalCopy>,
        now: Instant,
        guard: &Guard<'_>,
    ) {
        let copy = &new.item;
        // A call that began before the cache was turned off may still be loading.
        if copy.is_spent(now) || !self.has_room_for(new.cost) || !self.settings().enabled {
            self.table.remove(&mut state.order, key, guard);
            new.discard(guard);
        } else {
            if self.hub.remote.is_some() {
                // Its details are in the processor's cache now, and may not be at its first hit.
                self.is_fresh(copy);
            }
            state.sweep_at = state.sweep_at.min(copy.times().stand_in_until);
            let evicted =
                self.table.insert(&mut state.order, key, new, |other| other.is_spent(now), guard);
            self.stats.add(Count::Eviction, evicted);
        }
        state.order.report(&self.hub.budget);
    }

    #[inline]
    pub(super) fn after_keeping(&self) {
        self.hub.budget.enforce();
        self.hub.keep_house();
    }

    pub(super) fn drop_copy(&self, state: &mut State, key: &Key, guard: &Guard<'_>) {
        self.table.remove(&mut state.order, key, guard);
        state.order.report(&self.hub.budget);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) now: Instant,
    pub(super) is_refresh: bool,
    pub(super) failure_streak: u32,
    /// Whether it runs beside the key's own flight, with a result that is the caller's alone.
    pub(super) is_void: bool,
}

impl Start {
    #[inline]
    pub(super) fn at(now: Instant) -> Self {
        Self { now, is_refresh: false, failure_streak: 0, is_void: false }
    }
}

/// What the waiters hear when the last leader is dropped.
#[derive(Clone, Copy)]
pub(super) enum Exit {
    Abandoned,
    Failed,
}

/// The duty to end a flight. Dropping the last one, as a cancellation or a panic does, sends the
/// waiters round again.
pub(super) struct Lead {
    pub(super) engine: Arc<Engine>,
    pub(super) flight: FlightRef,
    pub(super) is_refresh: bool,
    /// `None` once the flight has ended.
    pub(super) on_drop: Option<Exit>,
}

impl Lead {
    /// Becomes one more leader of a flight.
    pub(super) fn beside(engine: &Arc<Engine>, record: &mut Flight, flight: FlightRef) -> Self {
        record.leaders += 1;
        Self {
            engine: engine.clone(),
            flight,
            is_refresh: record.is_refresh,
            on_drop: Some(Exit::Abandoned),
        }
    }

    /// Ends the flight. `write` runs first unless it is void, and the outcome is made only if
    /// someone waits for it.
    pub(super) fn end(
        &mut self,
        write: impl FnOnce(&mut State, &Guard<'_>),
        outcome: impl FnOnce() -> Outcome,
    ) {
        self.on_drop = None;
        let guard = self.engine.table.guard();
        let mut state = self.engine.state.lock();
        let Some(flight) = state.flights.remove(&self.flight) else { return };
        if !flight.is_void() {
            write(&mut state, &guard);
        }
        drop(state);
        if let Some(waiters) = flight.waiters {
            // If a value's `Clone` panics, the waiters are still told something.
            let fallback = Abandon(&waiters);
            fallback.0.tell(outcome());
        }
    }
}

struct Abandon<'a>(&'a Waiters);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        if self.0.outcome.get().is_none() {
            self.0.tell(Outcome::Abandoned);
        }
    }
}

impl Drop for Lead {
    #[inline]
    fn drop(&mut self) {
        if let Some(ending) = self.on_drop {
            self.give_up(ending);
        }
    }
}

impl Lead {
    fn give_up(&self, ending: Exit) {
        let mut state = self.engine.state.lock();
        let Some(flight) = state.flights.get(&self.flight) else { return };
        flight.leaders -= 1;
        if flight.leaders == 0
            && let Some(Flight { waiters: Some(waiters), failure_streak, .. }) =
                state.flights.remove(&self.flight)
        {
            drop(state);
            waiters.tell(match ending {
                Exit::Abandoned => Outcome::Abandoned,
                Exit::Failed => Outcome::Failed(failure_streak),
            });
        }
    }
}
