//! The local tier: a bounded map whose reads take no lock.
//!
//! Readers use the [`Table`] alone. A writer also needs its [`Order`], which the engine keeps under
//! the lock that guards its flights.

mod budget;
mod entry;
mod guard;
mod index;
mod map;
mod order;
mod slots;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::ops::{ControlFlow, Range};

pub(crate) use self::budget::{Budget, Tenant};
pub(crate) use self::entry::{Entry, Item, Standing, entry_bytes};
use self::entry::{Large, Medium, Narrow, Width};
pub(crate) use self::guard::{Guard, ReadGuard, flush};
use self::index::Hash;
use self::map::{Found, Map};
pub(crate) use self::order::{Cost, Order};
use self::order::{Place, Queue};
use self::slots::{NewSlots, Typed};
use crate::key::{Key, KeyRef, split};

/// An entry of this size is freed at once, and not with the next batch.
const HEAVY: u32 = 16 << 10;

/// How many entries a sweep looks at before it lets other tasks run.
const SWEEP_STEP: usize = 1024;

/// Each entry has a value, whose type is fixed when the table is made, and an item `T`.
pub(crate) struct Table<T> {
    /// One for each [`Width`] of key.
    maps: [Map<T>; 3],
    /// It comes last, so that it frees the entries of the maps.
    _flush: guard::FlushOnDrop,
}

/// An entry on its way into a table.
pub(crate) struct New<T> {
    pub(crate) item: T,
    pub(crate) value: Box<dyn Any + Send + Sync>,
    pub(crate) cost: Cost,
}

impl<T: Item> Table<T> {
    pub(crate) fn new<V: Any + Send + Sync>() -> Self {
        Self::with_slots([
            Typed::<T, V, Narrow>::NEW,
            Typed::<T, V, Medium>::NEW,
            Typed::<T, V, Large>::NEW,
        ])
    }

    fn with_slots(slots: [NewSlots<T>; 3]) -> Self {
        Self { maps: slots.map(Map::new), _flush: guard::FlushOnDrop }
    }

    #[inline]
    pub(crate) fn guard(&self) -> Guard {
        Guard::new()
    }

    /// The lookup of a hit, which knows the type of the value. It may miss an entry at the moment when
    /// the table grows or shrinks, which [`find`](Self::find) never does.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn get<'g, V: Any + Send + Sync>(
        &self,
        key: KeyRef<'_>,
        guard: &'g ReadGuard,
    ) -> Option<(&'g T, &'g V)> {
        let [narrow, medium, large] = &self.maps;
        match Width::of(key.words) {
            Width::Narrow => narrow.get::<V, Narrow>(key, guard),
            Width::Medium => medium.get::<V, Medium>(key, guard),
            Width::Large => large.get::<V, Large>(key, guard),
        }
    }

    #[inline(never)]
    pub(crate) fn find<'g>(&self, key: KeyRef<'_>, guard: &'g ReadGuard) -> Option<Entry<'g, T>> {
        Some(self.map_for(key.words).by_key(key, guard)?.entry)
    }

    #[inline]
    pub(crate) fn peek<'g>(&self, key: &Key, guard: &'g ReadGuard) -> Option<Entry<'g, T>> {
        self.find(key.borrowed(), guard)
    }

    #[inline]
    fn map_for(&self, key: &[u64]) -> &Map<T> {
        &self.maps[Width::of(key) as usize]
    }

    #[inline]
    fn at_place<'g>(
        &self,
        order: &Order,
        place: Place,
        guard: &'g ReadGuard,
    ) -> Option<Found<'g, T>> {
        self.maps.iter().find_map(|map| map.by_place(order.hash(place), place, guard))
    }

    /// Adds or replaces an entry, and returns how many others it evicted, not counting those that
    /// are `spent`. An entry heavier than the capacity is dropped.
    pub(crate) fn insert(
        &self,
        order: &mut Order,
        key: &Key,
        New { mut item, value, cost }: New<T>,
        spent: impl Fn(&T) -> bool,
        guard: &Guard,
    ) -> u64 {
        if u64::from(cost.weight) > order.capacity {
            self.remove(order, key, guard);
            return 0;
        }
        let old = self.peek(key, guard).map(|old| old.item.standing());
        let standing = match old {
            Some(old) => {
                if order.unlink(old.queue(), old.place()).bytes >= HEAVY {
                    guard.flush_on_drop();
                }
                Standing::new(old.place(), old.queue(), old.reads())
            }
            None => {
                let hash = Hash::of(key.hash);
                let place = order.allocate(hash);
                if split(key.words.as_slice()).1.is_some() {
                    order.identified.insert((key.address_hash(), place));
                }
                Standing::new(
                    place,
                    if order.take_ghost(hash) { Queue::Main } else { Queue::Small },
                    0,
                )
            }
        };
        let mut evicted = 0;
        while order.weight() + u64::from(cost.weight) > order.capacity
            && let Some(was_live) = self.evict_one(order, &spent, guard)
        {
            evicted += u64::from(was_live);
        }
        order.push(standing.queue(), standing.place(), cost);
        *item.standing_mut() = standing;
        self.map_for(key.words.as_slice()).insert(key, item, value, old.is_some(), guard);
        evicted
    }

    /// Frees this many bytes if it has them, and returns how many live items that evicted.
    pub(crate) fn evict(
        &self,
        order: &mut Order,
        bytes: u64,
        spent: impl Fn(&T) -> bool,
        guard: &Guard,
    ) -> u64 {
        let (goal, mut evicted) = (order.bytes.saturating_sub(bytes), 0);
        while order.bytes > goal
            && let Some(was_live) = self.evict_one(order, &spent, guard)
        {
            evicted += u64::from(was_live);
        }
        guard.flush_on_drop();
        evicted
    }

    /// Evicts the first entry that has not earned another round, and says whether it was live.
    #[inline]
    fn evict_one(
        &self,
        order: &mut Order,
        spent: impl Fn(&T) -> bool,
        guard: &Guard,
    ) -> Option<bool> {
        loop {
            let queue = order.crowded();
            let place = order.oldest(queue)?;
            let found @ Found { entry, .. } = self.at_place(order, place, guard)?;
            let is_spent = spent(&entry);
            if entry.standing().reads() == 0 || is_spent {
                if queue == Queue::Small {
                    order.add_ghost(order.hash(place));
                }
                self.delete(order, &found, guard);
                return Some(!is_spent);
            }
            entry.standing().go_round();
            let cost = order.unlink(queue, place);
            order.push(Queue::Main, place, cost);
        }
    }

    #[inline]
    fn delete(&self, order: &mut Order, found: &Found<'_, T>, guard: &Guard) {
        let (words, standing) = (found.entry.words, found.entry.standing());
        let place = standing.place();
        self.map_for(words).remove(order.hash(place), found, guard);
        if order.unlink(standing.queue(), place).bytes >= HEAVY {
            guard.flush_on_drop();
        }
        order.free(place);
        if let (address, Some(_)) = split(words) {
            order.identified.remove(&(KeyRef::from_words(address).hash, place));
        }
    }

    /// A key that has earned a place in the main queue gets it back if it returns soon.
    fn invalidate(&self, order: &mut Order, standing: &Standing, guard: &Guard) {
        if standing.queue() == Queue::Main {
            order.add_ghost(order.hash(standing.place()));
        }
        if let Some(found) = self.at_place(order, standing.place(), guard) {
            self.delete(order, &found, guard);
        }
    }

    pub(crate) fn remove(&self, order: &mut Order, key: &Key, guard: &Guard) {
        if let Some(entry) = self.peek(key, guard) {
            self.invalidate(order, entry.standing(), guard);
        }
    }

    /// Removes the entries of all the keys with this address whose items `matches` accepts.
    pub(crate) fn remove_at(
        &self,
        order: &mut Order,
        address: &Key,
        matches: impl Fn(&T) -> bool,
        guard: &Guard,
    ) {
        for entry in self.at(order, address, guard) {
            if matches(&entry) {
                self.invalidate(order, entry.standing(), guard);
            }
        }
    }

    /// The entries of the keys with this address.
    pub(crate) fn at<'g>(
        &self,
        order: &Order,
        address: &Key,
        guard: &'g ReadGuard,
    ) -> smallvec::SmallVec<Entry<'g, T>, 1> {
        let identified = order.identified.range((address.hash, 0)..=(address.hash, Place::MAX));
        identified
            .filter_map(|&(_, place)| Some(self.at_place(order, place, guard)?.entry))
            .chain(self.peek(address, guard))
            .filter(|entry| split(entry.words).0 == address.words.as_slice())
            .collect()
    }

    /// Deletes the entries among these places that are `spent`.
    fn delete_spent(
        &self,
        order: &mut Order,
        nth: Range<usize>,
        mut spent: impl FnMut(&T) -> bool,
        guard: &Guard,
    ) {
        for place in order.places(nth) {
            if let Some(found) =
                self.at_place(order, place, guard).filter(|found| spent(&found.entry))
            {
                self.delete(order, &found, guard);
            }
        }
        order.shrink();
        guard.flush_on_drop();
    }

    /// Drops every entry of a small table. A large one is left to the next sweep, which stalls nobody.
    pub(crate) fn clear(&self, order: &mut Order, guard: &Guard) {
        if order.len() <= 16 * SWEEP_STEP {
            self.delete_spent(order, 0..usize::MAX / 2, |_| true, guard);
        }
    }

    /// Deletes the entries that are `spent`, a few at a time. `with_order` lends the order for each
    /// step, and `spent` sees every item at least once.
    pub(crate) async fn sweep(
        &self,
        mut spent: impl FnMut(&T) -> bool,
        with_order: impl Fn(&mut dyn FnMut(&mut Order)),
    ) {
        let mut is_worth_waiting = true;
        for start in (0..).step_by(SWEEP_STEP) {
            let (end, mut is_done) = (start + SWEEP_STEP, false);
            {
                let guard = self.guard();
                with_order(&mut |order| {
                    self.delete_spent(order, start..end, &mut spent, &guard);
                    is_done = order.places(end..end + 1).is_empty();
                });
            }
            is_worth_waiting = is_worth_waiting && guard::flush_patiently();
            if is_done {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Visits each entry until `visit` breaks off. `with_order` lends the order, which is not held
    /// during a visit.
    pub(crate) fn visit(
        &self,
        mut visit: impl FnMut(Entry<'_, T>) -> ControlFlow<()>,
        with_order: impl Fn(&mut dyn FnMut(&mut Order)),
    ) {
        for start in (0..).step_by(SWEEP_STEP) {
            let (guard, mut entries, mut is_done) = (self.guard(), Vec::new(), false);
            with_order(&mut |order| {
                let places = order.places(start..start + SWEEP_STEP);
                is_done = places.is_empty();
                entries.extend(
                    places.filter_map(|place| Some(self.at_place(order, place, &guard)?.entry)),
                );
            });
            if is_done || entries.into_iter().try_for_each(&mut visit).is_break() {
                return;
            }
        }
    }
}
