//! The local tier: a bounded map whose reads take no lock.
//!
//! Readers use the [`Table`] alone. A writer also needs its [`Order`], which the engine keeps under
//! the lock that guards its flights.

mod budget;
mod entry;
mod index;
mod map;
mod order;
mod slots;
#[cfg(test)]
mod tests;
mod trash;

use std::any::Any;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

pub(crate) use self::budget::{Budget, Tenant};
pub(crate) use self::entry::{Entry, Item, New, Standing, entry_bytes};
use self::entry::{Large, Medium, Narrow, Width};
use self::index::Hash;
use self::map::{Cause, Found, Map};
pub(crate) use self::order::{Cost, Order};
use self::order::{Place, Queue};
use self::slots::Typed;
pub(crate) use self::trash::{Guard, ReadGuard, Sizes, Trash};
use crate::key::{Key, KeyRef, split};

/// How many entries a sweep looks at before it lets other tasks run.
const SWEEP_STEP: usize = 1024;

/// Each entry has a value, whose type is fixed when the table is made, and an item `T`.
pub(crate) struct Table<T: Item> {
    /// One for each [`Width`] of key.
    maps: [Map<T>; 3],
    trash: Arc<Trash>,
    sizes: Sizes,
}

impl<T: Item> Drop for Table<T> {
    fn drop(&mut self) {
        let guard = Guard::new(&self.trash, self.sizes);
        self.maps.iter_mut().for_each(|map| map.discard_all(&guard));
        drop(guard);
        // There may be no housekeeper any more.
        self.trash.empty();
    }
}

impl<T: Item> Table<T> {
    pub(crate) fn new<V: Any + Send + Sync>(trash: Arc<Trash>, sizes: Sizes) -> Self {
        let slots =
            [Typed::<T, V, Narrow>::NEW, Typed::<T, V, Medium>::NEW, Typed::<T, V, Large>::NEW];
        Self { maps: slots.map(Map::new), trash, sizes }
    }

    #[inline]
    pub(crate) fn guard(&self) -> Guard<'_> {
        Guard::new(&self.trash, self.sizes)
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
    /// are `spent`. The entry must fit the capacity.
    pub(crate) fn insert(
        &self,
        order: &mut Order,
        key: &Key,
        mut new: New<T>,
        spent: impl Fn(&T) -> bool,
        guard: &Guard<'_>,
    ) -> u64 {
        let old = self.find(key.borrowed(), guard);
        let standing = match old {
            Some(Entry { item, cost, .. }) => {
                let old = item.standing();
                order.unlink(old.queue(), old.place(), cost);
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
        while order.weight() + u64::from(new.cost.weight) > order.capacity
            && let Some(was_live) = self.evict_one(order, &spent, Cause::MakesRoom, guard)
        {
            evicted += u64::from(was_live);
        }
        order.push(standing.queue(), standing.place(), new.cost);
        *new.item.standing_mut() = standing;
        self.map_for(key.words.as_slice()).insert(key, new, old.is_some(), guard);
        evicted
    }

    /// Frees this many bytes if it has them, and returns how many live items that evicted.
    pub(crate) fn evict(
        &self,
        order: &mut Order,
        bytes: u64,
        spent: impl Fn(&T) -> bool,
        guard: &Guard<'_>,
    ) -> u64 {
        let (goal, mut evicted) = (order.bytes.saturating_sub(bytes), 0);
        while order.bytes > goal
            && let Some(was_live) = self.evict_one(order, &spent, Cause::Other, guard)
        {
            evicted += u64::from(was_live);
        }
        evicted
    }

    /// Evicts the first entry that has not earned another round, and says whether it was live.
    #[inline]
    fn evict_one(
        &self,
        order: &mut Order,
        spent: impl Fn(&T) -> bool,
        cause: Cause,
        guard: &Guard<'_>,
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
                self.delete(order, &found, cause, guard);
                return Some(!is_spent);
            }
            entry.standing().go_round();
            order.unlink(queue, place, entry.cost);
            order.push(Queue::Main, place, entry.cost);
        }
    }

    #[inline]
    fn delete(&self, order: &mut Order, found: &Found<'_, T>, cause: Cause, guard: &Guard<'_>) {
        let (words, standing) = (found.entry.words, found.entry.standing());
        let place = standing.place();
        self.map_for(words).remove(order.hash(place), found, cause, guard);
        order.unlink(standing.queue(), place, found.entry.cost);
        order.free(place);
        if let (address, Some(_)) = split(words) {
            order.identified.remove(&(KeyRef::from_words(address).hash, place));
        }
    }

    /// A key that has earned a place in the main queue gets it back if it returns soon.
    fn invalidate(&self, order: &mut Order, found: &Found<'_, T>, guard: &Guard<'_>) {
        let standing = found.entry.standing();
        if standing.queue() == Queue::Main {
            order.add_ghost(order.hash(standing.place()));
        }
        self.delete(order, found, Cause::Other, guard);
    }

    pub(crate) fn remove(&self, order: &mut Order, key: &Key, guard: &Guard<'_>) {
        self.remove_if(order, key.borrowed(), |_| true, guard);
    }

    fn remove_if(
        &self,
        order: &mut Order,
        key: KeyRef<'_>,
        matches: impl Fn(&T) -> bool,
        guard: &Guard<'_>,
    ) {
        if let Some(found) = self.map_for(key.words).by_key(key, guard)
            && matches(&found.entry)
        {
            self.invalidate(order, &found, guard);
        }
    }

    /// Removes the entries of all the keys with this address whose items `matches` accepts.
    pub(crate) fn remove_at(
        &self,
        order: &mut Order,
        address: &Key,
        matches: impl Fn(&T) -> bool,
        guard: &Guard<'_>,
    ) {
        self.remove_if(order, address.borrowed(), &matches, guard);
        // A removal may move the other entries, so each is looked up anew.
        for entry in self.identified(order, address, guard).collect::<Vec<_>>() {
            self.remove_if(order, KeyRef::from_words(entry.words), &matches, guard);
        }
    }

    /// The entries of the keys with this address.
    pub(crate) fn at<'g>(
        &self,
        order: &Order,
        address: &Key,
        guard: &'g ReadGuard,
    ) -> smallvec::SmallVec<Entry<'g, T>, 1> {
        self.identified(order, address, guard).chain(self.find(address.borrowed(), guard)).collect()
    }

    /// Those of them that have an identity.
    fn identified<'g>(
        &self,
        order: &Order,
        address: &Key,
        guard: &'g ReadGuard,
    ) -> impl Iterator<Item = Entry<'g, T>> {
        order
            .identified
            .range((address.hash, 0)..=(address.hash, Place::MAX))
            .filter_map(|&(_, place)| Some(self.at_place(order, place, guard)?.entry))
            .filter(|entry| split(entry.words).0 == address.words.as_slice())
    }

    /// Deletes the entries among these places that are `spent`.
    fn delete_spent(
        &self,
        order: &mut Order,
        nth: Range<usize>,
        mut spent: impl FnMut(&T) -> bool,
        guard: &Guard<'_>,
    ) {
        for place in order.places(nth) {
            if let Some(found) =
                self.at_place(order, place, guard).filter(|found| spent(&found.entry))
            {
                self.delete(order, &found, Cause::Other, guard);
            }
        }
        order.shrink();
    }

    /// Drops every entry of a small table. A large one is left to the next sweep, which stalls nobody.
    pub(crate) fn clear(&self, order: &mut Order, guard: &Guard<'_>) {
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
        for start in (0..).step_by(SWEEP_STEP) {
            let (end, mut is_done) = (start + SWEEP_STEP, false);
            {
                let guard = self.guard();
                with_order(&mut |order| {
                    self.delete_spent(order, start..end, &mut spent, &guard);
                    is_done = order.places(end..end + 1).is_empty();
                });
            }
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
