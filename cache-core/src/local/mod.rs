//! The local tier: a bounded map whose reads take no lock.
//!
//! Readers use the [`Table`] alone. A writer also needs its [`Order`], which the engine keeps under
//! the lock that guards its flights.

mod budget;
mod order;
#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};

use papaya::Equivalent;
pub(crate) use papaya::{Guard, LocalGuard};

pub(crate) use self::budget::{Budget, Tenant};
pub(crate) use self::order::{Cost, Order};
use self::order::{Place, Queue};
use crate::key::{Key, KeyRef, OneWord, Prehashed, Words};
use crate::sync::atomic::{AtomicU8, Ordering::*};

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

/// What an entry takes besides its key and its value: its allocation, its link and its slot.
pub(crate) const ENTRY_BYTES: usize = 136;

/// The bits of [`Resident::state`].
const IN_MAIN: u8 = 1;
/// An entry that is removed stays in the map for a while. If its key left each time, one that often
/// comes back would leave a trail of tombstones, which makes the map copy itself.
const REMOVED: u8 = 2;

pub(crate) struct Table<T> {
    map: papaya::HashMap<Resident, T, Prehashed>,
}

/// An entry's key, and its standing in the order of eviction.
pub(crate) struct Resident {
    words: Words,
    place: Place,
    reads: AtomicU8,
    state: AtomicU8,
}

impl Resident {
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

    fn key(&self) -> Key {
        Key { hash: KeyRef::from_words(self.words.as_slice()).hash, words: self.words.clone() }
    }
}

impl<T: Send + Sync + 'static> Table<T> {
    pub(crate) fn new(budget: &Budget) -> Self {
        let builder = papaya::HashMap::builder().hasher(Prehashed::default());
        Self { map: builder.shared_collector(budget.collector.clone()).build() }
    }

    /// Keeps what is read from being freed. Take it before the lock on the order, so that whatever
    /// it frees when it is dropped is freed outside that lock.
    #[inline(always)]
    pub(crate) fn guard(&self) -> LocalGuard<'_> {
        self.map.guard()
    }

    #[inline(always)]
    pub(crate) fn read<'g>(&self, key: impl Probe, guard: &'g LocalGuard<'_>) -> Option<&'g T> {
        let (resident, item) = self.map.get_key_value(&key, guard)?;
        let reads = resident.reads.load(Relaxed);
        if reads < MAX_READS {
            resident.reads.store(reads + 1, Relaxed);
        }
        (!resident.is_removed()).then_some(item)
    }

    /// Like [`read`](Self::read), but does not count as a use.
    #[inline]
    pub(crate) fn peek<'g>(&self, key: &Key, guard: &'g LocalGuard<'_>) -> Option<&'g T> {
        let (resident, item) = self.map.get_key_value(&key.borrowed(), guard)?;
        (!resident.is_removed()).then_some(item)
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
        let (place, in_main, reads) = match self.map.get_key_value(&key.borrowed(), guard) {
            Some((old, _)) => {
                replaced = order.unlink(old.queue(), old.place);
                (old.place, old.state.load(Relaxed) & IN_MAIN != 0, old.reads.load(Relaxed))
            }
            None => {
                let place = order.allocate(hash);
                if key.words.split().1.is_some() {
                    order.identified.insert((key.address_hash(), place));
                }
                let is_growing = order.weight() < order.capacity && order.len() < KEEP_SPARSE_BELOW;
                if is_growing && order.len().is_multiple_of(16) {
                    self.map.reserve(order.len() / 8, guard);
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
        let resident = Resident {
            words: key.words.clone(),
            place,
            reads: reads.into(),
            state: u8::from(in_main).into(),
        };
        order.push(resident.queue(), place, cost);
        self.map.insert(resident, item, guard);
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
            let hash = order.hash(place);
            let must_go =
                |resident: &Resident, item: &T| resident.reads.load(Relaxed) == 0 || spent(item);
            let remove = || match self.map.remove_if(&ByPlace { hash, place }, must_go, guard) {
                Ok(removed) => removed.map(Ok),
                Err(kept) => Some(Err(kept)),
            };
            match self.surely(remove, guard)? {
                Ok((resident, item)) => {
                    Self::forget(order, resident, guard);
                    if queue == Queue::Small {
                        order.add_ghost(hash);
                    }
                    return Some(!spent(item));
                }
                Err((resident, _)) => {
                    resident.reads.store(resident.reads.load(Relaxed).saturating_sub(1), Relaxed);
                    resident.state.store(IN_MAIN, Relaxed);
                    let cost = order.unlink(queue, place);
                    order.push(Queue::Main, place, cost);
                }
            }
        }
    }

    fn delete(&self, order: &mut Order, place: Place, guard: &LocalGuard<'_>) {
        let probe = ByPlace { hash: order.hash(place), place };
        if let Some((resident, _)) = self.surely(|| self.map.remove_entry(&probe, guard), guard) {
            Self::forget(order, resident, guard);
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
            // An iterator finishes the move before it starts.
            self.map.iter(guard);
        }
    }

    /// Takes an entry that has left the map out of the order.
    #[inline]
    fn forget(order: &mut Order, resident: &Resident, guard: &LocalGuard<'_>) {
        let cost = order.unlink(resident.queue(), resident.place);
        order.free(resident.place);
        if let (address, Some(_)) = resident.words.split() {
            order.identified.remove(&(KeyRef::from_words(address).hash, resident.place));
        }
        if cost.bytes >= HEAVY {
            guard.flush();
        }
    }

    pub(crate) fn remove(&self, order: &mut Order, key: &Key, guard: &LocalGuard<'_>) {
        if let Some((resident, _)) = self.map.get_key_value(&key.borrowed(), guard) {
            self.mark_removed(order, resident, guard);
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
        for (resident, item) in self.at(order, address, guard) {
            if matches(item) {
                self.mark_removed(order, resident, guard);
            }
        }
    }

    /// The keys with this address.
    pub(crate) fn keys_at(&self, order: &Order, address: &Key, guard: &LocalGuard<'_>) -> Vec<Key> {
        self.at(order, address, guard).into_iter().map(|(resident, _)| resident.key()).collect()
    }

    fn at<'g>(
        &self,
        order: &Order,
        address: &Key,
        guard: &'g LocalGuard<'_>,
    ) -> smallvec::SmallVec<(&'g Resident, &'g T), 1> {
        let identified = order.identified.range((address.hash, 0)..=(address.hash, Place::MAX));
        identified
            .filter_map(|&(_, place)| {
                let probe = ByPlace { hash: order.hash(place), place };
                self.surely(|| self.map.get_key_value(&probe, guard), guard)
            })
            .chain(self.map.get_key_value(&address.borrowed(), guard))
            .filter(|(resident, _)| {
                !resident.is_removed() && resident.words.split().0 == address.words.as_slice()
            })
            .collect()
    }

    fn mark_removed(&self, order: &mut Order, resident: &Resident, guard: &LocalGuard<'_>) {
        if resident.is_removed() {
            return;
        }
        let cost = order.unlink(resident.queue(), resident.place);
        resident.state.store(resident.state.load(Relaxed) | REMOVED, Release);
        order.push(Queue::Removed, resident.place, cost);
        if cost.bytes >= HEAVY {
            self.delete(order, resident.place, guard);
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
                    let entry =
                        self.map.get_key_value(&ByPlace { hash: order.hash(place), place }, &guard);
                    if entry.is_some_and(|(resident, item)| resident.is_removed() || spent(item)) {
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
        for (resident, item) in self.map.iter(&guard) {
            if !resident.is_removed() {
                visit(&|| resident.key(), item);
            }
        }
    }

    pub(crate) fn keys(&self, most: usize) -> Vec<Key> {
        let guard = self.guard();
        self.map
            .keys(&guard)
            .filter(|resident| !resident.is_removed())
            .take(most)
            .map(Resident::key)
            .collect()
    }
}

/// The map goes by 32 bits of a key's hash, which is all that a link has room for.
#[inline(always)]
fn short(hash: u64) -> u32 {
    hash as u32
}

/// The map takes its index from the bottom of a hash, and its filter from the top.
#[inline(always)]
fn write_hash(short: u32, state: &mut impl Hasher) {
    state.write_u64(u64::from(short) << 32 | u64::from(short));
}

/// What finds an item.
pub(crate) trait Probe: Equivalent<Resident> + Hash {}
impl<Q: Equivalent<Resident> + Hash> Probe for Q {}

/// The key of a hit. Its own type gives the hit its own copy of the lookup, which is then inlined.
pub(crate) struct OfHit<'a>(pub(crate) KeyRef<'a>);

struct ByPlace {
    hash: u32,
    place: Place,
}

macro_rules! probes {
    ($($probe:ty: |$this:ident, $resident:ident| $hash:expr, $finds:expr;)*) => {$(
        impl Hash for $probe {
            #[inline(always)]
            fn hash<H: Hasher>(&self, state: &mut H) {
                let $this = self;
                write_hash($hash, state);
            }
        }

        impl Equivalent<Resident> for $probe {
            #[inline(always)]
            fn equivalent(&self, $resident: &Resident) -> bool {
                let $this = self;
                $finds
            }
        }
    )*};
}

probes! {
    ByPlace: |probe, resident| probe.hash, probe.place == resident.place;
    OneWord: |key, resident| short(key.hash), resident.words == Words::One(key.word);
    KeyRef<'_>: |key, resident| short(key.hash), same_words(key.words, resident.words.as_slice());
    OfHit<'_>: |key, resident| short(key.0.hash), key.0.equivalent(resident);
}

#[inline(always)]
fn same_words(one: &[u64], other: &[u64]) -> bool {
    if one.len() > 16 {
        return one == other;
    }
    // For a few words, this loop beats the call to `memcmp`.
    one.len() == other.len() && one.iter().zip(other).all(|(a, b)| a == b)
}

impl Hash for Resident {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        write_hash(short(KeyRef::from_words(self.words.as_slice()).hash), state);
    }
}

/// It must agree with the lookups by key, so it cannot go by the place.
impl PartialEq for Resident {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl Eq for Resident {}
