//! The local tier: a bounded map whose reads take no lock.
//!
//! Readers use the [`Table`] alone. A writer also needs its [`Order`], which the engine keeps under
//! the lock that guards its flights.

mod budget;
mod map;
mod order;
mod pool;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use papaya::{Guard, LocalGuard};

pub(crate) use self::budget::{Budget, Tenant};
use self::map::{ByPlace, Entry, Map, Standing, short};
pub(crate) use self::map::{OfHit, Probe, entry_bytes};
pub(crate) use self::order::{Cost, Order};
use self::order::{Place, Queue};
use self::pool::Pool;
use crate::key::{Key, KeyRef, split};
use crate::sync::atomic::Ordering::*;

/// How many reads an entry can save up against eviction.
const MAX_READS: u8 = 3;

/// A thread frees the entries that it has removed in batches, so it holds on to a few dozen. One of
/// this size is freed at once.
const HEAVY: u32 = 16 << 10;

/// Left to itself, the map grows only when it is nine tenths full, and reads probe far. Growing it
/// sooner copies it in one go, which would stall the caller if it were large.
const KEEP_SPARSE_BELOW: usize = 1 << 16;

/// How many entries a sweep looks at before it lets other tasks run.
const SWEEP_STEP: usize = 1024;

/// The bits of [`Standing::state`].
const IN_MAIN: u8 = 1;
/// An entry that is removed stays in the map for a while. If its key left each time, one that often
/// comes back would leave a trail of tombstones, which makes the map copy itself.
const REMOVED: u8 = 2;

pub(crate) struct Table<T: Send + Sync + 'static> {
    map: Map<T>,
    pool: Arc<Pool>,
}

impl<T: Send + Sync + 'static> Drop for Table<T> {
    fn drop(&mut self) {
        self.pool.give_back(&mut self.map);
    }
}

impl Standing {
    fn queue(&self) -> Queue {
        match self.state.load(Relaxed) {
            0 => Queue::Small,
            IN_MAIN => Queue::Main,
            _ => Queue::Removed,
        }
    }

    #[inline(always)]
    fn is_removed(&self) -> bool {
        self.state.load(Acquire) & REMOVED != 0
    }
}

impl Order {
    fn by_place(&self, place: Place) -> ByPlace {
        ByPlace { hash: self.hash(place), place }
    }
}

impl<T: Send + Sync + 'static> Table<T> {
    pub(crate) fn new(budget: &Budget) -> Self {
        let (map, pool) = budget.pool.take();
        Self { map, pool }
    }

    /// Keeps what is read from being freed. Take it before the lock on the order, so that whatever
    /// it frees when it is dropped is freed outside that lock.
    #[inline(always)]
    pub(crate) fn guard(&self) -> LocalGuard<'_> {
        self.map.guard()
    }

    #[inline(always)]
    pub(crate) fn read<'g>(&self, key: impl Probe, guard: &'g LocalGuard<'_>) -> Option<&'g T> {
        let Entry { standing, item, .. } = key.find(&self.map, guard)?;
        let reads = standing.reads.load(Relaxed);
        if reads < MAX_READS {
            standing.reads.store(reads + 1, Relaxed);
        }
        (!standing.is_removed()).then_some(item)
    }

    /// Like [`read`](Self::read), but does not count as a use.
    #[inline]
    pub(crate) fn peek<'g>(&self, key: &Key, guard: &'g LocalGuard<'_>) -> Option<&'g T> {
        let Entry { standing, item, .. } = key.borrowed().find(&self.map, guard)?;
        (!standing.is_removed()).then_some(item)
    }

    /// Adds or replaces an item, and returns how many others it evicted, not counting those that
    /// are `spent`. An item heavier than the capacity is dropped.
    pub(crate) fn insert(
        &self,
        order: &mut Order,
        (key, item, cost): (&Key, T, Cost),
        spent: impl Fn(&T) -> bool,
        guard: &LocalGuard<'_>,
    ) -> u64 {
        if u64::from(cost.weight) > order.capacity {
            self.remove(order, key, guard);
            return 0;
        }
        let (hash, mut replaced) = (short(key.hash), Cost::default());
        let (place, in_main, reads) = match key.borrowed().find(&self.map, guard) {
            Some(Entry { standing: old, .. }) => {
                replaced = order.unlink(old.queue(), old.place);
                (old.place, old.state.load(Relaxed) & IN_MAIN != 0, old.reads.load(Relaxed))
            }
            None => {
                let place = order.allocate(hash);
                if split(key.words.as_slice()).1.is_some() {
                    order.identified.insert((key.address_hash(), place));
                }
                let is_growing = order.weight() < order.capacity && order.len() < KEEP_SPARSE_BELOW;
                if is_growing && order.len().is_multiple_of(16) {
                    self.map.reserve(key, order.len() / 8, guard);
                }
                (place, order.take_ghost(hash), 0)
            }
        };
        let mut evicted = 0;
        while order.weight() + u64::from(cost.weight) > order.capacity
            && let Some(was_live) = self.evict_one(order, &spent, guard)
        {
            evicted += u64::from(was_live);
        }
        let standing = Standing { place, reads: reads.into(), state: u8::from(in_main).into() };
        order.push(standing.queue(), place, cost);
        self.map.insert(key, standing, item, guard);
        // The tables that a growing map has outgrown are heavy too.
        if replaced.bytes >= HEAVY || evicted == 0 && order.len().is_multiple_of(1 << 14) {
            guard.flush();
        }
        evicted
    }

    /// Frees this many bytes if it has them, and returns how many live items that evicted.
    pub(crate) fn evict(
        &self,
        order: &mut Order,
        bytes: u64,
        spent: impl Fn(&T) -> bool,
        guard: &LocalGuard<'_>,
    ) -> u64 {
        let (goal, mut evicted) = (order.bytes.saturating_sub(bytes), 0);
        while order.bytes > goal {
            if let Some(place) = order.oldest(Queue::Removed) {
                self.delete(order, place, guard);
            } else if let Some(was_live) = self.evict_one(order, &spent, guard) {
                evicted += u64::from(was_live);
            } else {
                break;
            }
        }
        evicted
    }

    /// Evicts the first entry that has not earned another round, and says whether it was live.
    #[inline]
    fn evict_one(
        &self,
        order: &mut Order,
        spent: impl Fn(&T) -> bool,
        guard: &LocalGuard<'_>,
    ) -> Option<bool> {
        loop {
            let queue = order.crowded();
            let place = order.oldest(queue)?;
            let at = order.by_place(place);
            let must_go =
                |entry: Entry<'_, T>| entry.standing.reads.load(Relaxed) == 0 || spent(entry.item);
            match self.surely(|| self.map.remove_if(at, must_go, guard), guard)? {
                Ok(entry) => {
                    Self::forget(order, &entry, guard);
                    if queue == Queue::Small {
                        order.add_ghost(at.hash);
                    }
                    return Some(!spent(entry.item));
                }
                Err(Entry { standing, .. }) => {
                    standing.reads.store(standing.reads.load(Relaxed).saturating_sub(1), Relaxed);
                    standing.state.store(IN_MAIN, Relaxed);
                    let cost = order.unlink(queue, place);
                    order.push(Queue::Main, place, cost);
                }
            }
        }
    }

    fn delete(&self, order: &mut Order, place: Place, guard: &LocalGuard<'_>) {
        let at = order.by_place(place);
        if let Some(Ok(entry)) = self.surely(|| self.map.remove_if(at, |_| true, guard), guard) {
            Self::forget(order, &entry, guard);
        }
    }

    /// Runs a lookup [`ByPlace`], which can miss while the map moves to a new table: the old one
    /// still shows a key that has left, and that may have come back to another place.
    #[inline(always)]
    fn surely<R>(&self, look_up: impl Fn() -> Option<R>, guard: &LocalGuard<'_>) -> Option<R> {
        let mut has_moved = false;
        loop {
            let found = look_up();
            if found.is_some() || std::mem::replace(&mut has_moved, true) {
                return found;
            }
            drop(self.map.iter(guard));
        }
    }

    /// Takes an entry that has left the map out of the order.
    #[inline]
    fn forget(
        order: &mut Order,
        Entry { words, standing, .. }: &Entry<'_, T>,
        guard: &LocalGuard<'_>,
    ) {
        let cost = order.unlink(standing.queue(), standing.place);
        order.free(standing.place);
        if let (address, Some(_)) = split(words) {
            order.identified.remove(&(KeyRef::from_words(address).hash, standing.place));
        }
        if cost.bytes >= HEAVY {
            guard.flush();
        }
    }

    pub(crate) fn remove(&self, order: &mut Order, key: &Key, guard: &LocalGuard<'_>) {
        if let Some(Entry { standing, .. }) = key.borrowed().find(&self.map, guard) {
            self.mark_removed(order, standing, guard);
        }
    }

    /// Removes the items of all the keys with this address that `matches` accepts.
    pub(crate) fn remove_at(
        &self,
        order: &mut Order,
        address: &Key,
        matches: impl Fn(&T) -> bool,
        guard: &LocalGuard<'_>,
    ) {
        for Entry { standing, item, .. } in self.at(order, address, guard) {
            if matches(item) {
                self.mark_removed(order, standing, guard);
            }
        }
    }

    /// The keys with this address.
    pub(crate) fn keys_at(&self, order: &Order, address: &Key, guard: &LocalGuard<'_>) -> Vec<Key> {
        self.at(order, address, guard).iter().map(Entry::key).collect()
    }

    fn at<'g>(
        &self,
        order: &Order,
        address: &Key,
        guard: &'g LocalGuard<'_>,
    ) -> smallvec::SmallVec<Entry<'g, T>, 1> {
        let identified = order.identified.range((address.hash, 0)..=(address.hash, Place::MAX));
        identified
            .filter_map(|&(_, place)| {
                self.surely(|| self.map.at(order.by_place(place), guard), guard)
            })
            .chain(address.borrowed().find(&self.map, guard))
            .filter(|entry| {
                !entry.standing.is_removed() && split(entry.words).0 == address.words.as_slice()
            })
            .collect()
    }

    fn mark_removed(&self, order: &mut Order, standing: &Standing, guard: &LocalGuard<'_>) {
        if standing.is_removed() {
            return;
        }
        let cost = order.unlink(standing.queue(), standing.place);
        standing.state.store(standing.state.load(Relaxed) | REMOVED, Release);
        order.push(Queue::Removed, standing.place, cost);
        if cost.bytes >= HEAVY {
            self.delete(order, standing.place, guard);
        } else if order.removed() > order.len() + 64
            && let Some(oldest) = order.oldest(Queue::Removed)
        {
            self.delete(order, oldest, guard);
        }
    }

    /// Drops every item of a small table. A large one is left to the next sweep, which stalls nobody.
    pub(crate) fn clear(&self, order: &mut Order, guard: &LocalGuard<'_>) {
        if order.len() <= 16 * SWEEP_STEP {
            for place in order.places(0..usize::MAX / 2) {
                self.delete(order, place, guard);
            }
            order.shrink();
            guard.flush();
        }
    }

    /// Deletes the entries that were removed or are `spent`, a few at a time. `with_order` lends the
    /// order for each step, and `spent` sees every item at least once.
    pub(crate) async fn sweep(
        &self,
        mut spent: impl FnMut(&T) -> bool,
        with_order: impl Fn(&mut dyn FnMut(&mut Order)),
    ) {
        let mut next = 0;
        loop {
            let mut is_done = false;
            with_order(&mut |order| {
                let guard = self.guard();
                for place in order.places(next..next + SWEEP_STEP) {
                    let entry = self.map.at(order.by_place(place), &guard);
                    if entry.is_some_and(|entry| entry.standing.is_removed() || spent(entry.item)) {
                        self.delete(order, place, &guard);
                    }
                }
                next += SWEEP_STEP;
                is_done = order.places(next..next + 1).is_empty();
                order.shrink();
            });
            self.guard().flush();
            if is_done {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Tells the budget what has changed since the last time.
    #[inline]
    pub(crate) fn report(order: &mut Order, budget: &Budget) {
        budget.charge(std::mem::replace(&mut order.reported, order.bytes), order.bytes);
    }

    /// Visits every item, with a way to get its key. It takes no lock.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&dyn Fn() -> Key, &T)) {
        let guard = self.guard();
        for entry in self.map.iter(&guard).filter(|entry| !entry.standing.is_removed()) {
            visit(&|| entry.key(), entry.item);
        }
    }

    pub(crate) fn keys(&self, most: usize) -> Vec<Key> {
        let guard = self.guard();
        let live = self.map.iter(&guard).filter(|entry| !entry.standing.is_removed());
        live.take(most).map(|entry| entry.key()).collect()
    }
}
