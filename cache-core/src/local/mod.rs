//! A bounded map whose reads take no lock and write to no shared memory.

mod fifo;

use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;

use papaya::{Equivalent, Guard};

use self::fifo::{Fifo, Queue, Seat};
use crate::key::{Key, KeyRef, Prehashed, Word};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

/// How many reads an entry can save up against eviction.
const MAX_READS: u8 = 3;

/// Removed entries are freed in batches. One of this weight is freed without waiting for a batch.
const HEAVY: u64 = 64 << 10;

/// Left to itself, the map grows only when it is nine tenths full, and reads probe far. Growing it
/// sooner copies it in one go, which would stall the caller if it were large.
const KEEP_SPARSE_BELOW: usize = 1 << 16;

pub(crate) struct Local<T> {
    map: papaya::HashMap<Resident, Slot<T>, Prehashed>,
    /// Held for every write to the map.
    fifo: Mutex<Fifo>,
    capacity: AtomicU64,
}

/// The fields of these two are in the order that keeps those of a hit together.
#[derive(PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Resident {
    seat_number: u64,
    key: Key,
    /// The key again if it is one word, so that its hit reads one cache line less.
    word: Option<NonZeroU64>,
}

impl Resident {
    fn new(key: &Key, seat_number: u64) -> Self {
        Self { seat_number, key: key.clone(), word: key.borrowed().as_word().map(|key| key.word) }
    }
}

#[repr(C)]
struct Slot<T> {
    reads: AtomicU8,
    in_main: AtomicBool,
    /// A removed item leaves its slot vacant for a while. If its key left the map each time, a
    /// key that often comes back would leave a trail that makes the map copy itself.
    item: Option<T>,
    weight: u64,
}

impl<T> Slot<T> {
    fn queue(&self) -> Queue {
        if self.in_main.load(Relaxed) { Queue::Main } else { Queue::Small }
    }

    fn refund(&self, fifo: &mut Fifo) {
        match self.item {
            Some(_) => fifo.refund(self.queue(), self.weight),
            None => fifo.vacant -= 1,
        }
    }
}

impl<T> Local<T> {
    pub(crate) fn new(capacity: u64) -> Self {
        let map = papaya::HashMap::builder().hasher(Prehashed::default()).build();
        Self { map, fifo: Mutex::default(), capacity: AtomicU64::new(capacity) }
    }

    /// Lends an item to `read`, with the number of this thread.
    #[inline(always)]
    pub(crate) fn read<R>(
        &self,
        key: impl Probe,
        read: impl FnOnce(&T, Thread) -> Option<R>,
    ) -> Option<R> {
        let guard = self.map.guard();
        let found = self.map.get(&key, &guard).and_then(
            #[inline(always)]
            |slot| {
                let reads = slot.reads.load(Relaxed);
                if reads < MAX_READS {
                    slot.reads.store(reads + 1, Relaxed);
                }
                read(slot.item.as_ref()?, Thread(guard.thread_id()))
            },
        );
        release(guard);
        found
    }

    /// Like [`read`](Self::read), but does not count as a use.
    pub(crate) fn peek<R>(&self, key: &Key, read: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        read(self.map.get(&key.borrowed(), &self.map.guard())?.item.as_ref()?)
    }

    /// Adds or replaces an item, and returns how many others it evicted. An item heavier than the
    /// capacity is dropped. Items that are `spent` go first, and are not counted.
    pub(crate) fn insert(
        &self,
        key: &Key,
        item: T,
        weight: u64,
        spent: impl Fn(&T) -> bool,
    ) -> u64 {
        let capacity = self.capacity.load(Relaxed);
        if weight > capacity {
            self.remove(key);
            return 0;
        }
        let guard = self.map.guard();
        let mut fifo = self.fifo.lock();
        let old = self.map.get_key_value(&key.borrowed(), &guard);
        let (seat_number, queue, reads) = match old {
            Some((resident, old)) => {
                old.refund(&mut fifo);
                (resident.seat_number, old.queue(), old.reads.load(Relaxed))
            }
            None => {
                let (seat, queue) = fifo.admit(key.hash());
                if seat.number.is_multiple_of(16) && fifo.len() < KEEP_SPARSE_BELOW {
                    self.map.reserve(fifo.len() / 8, &guard);
                }
                (seat.number, queue, 0)
            }
        };
        fifo.charge(queue, weight);
        let slot = Slot {
            reads: reads.into(),
            in_main: (queue == Queue::Main).into(),
            weight,
            item: Some(item),
        };
        self.map.insert(Resident::new(key, seat_number), slot, &guard);

        self.drop_spent(&mut fifo, &guard, &spent);
        let mut evicted = 0;
        while fifo.weight() > capacity {
            let queue = fifo.crowded(capacity);
            let Some(seat) = fifo.pop(queue) else { break };
            evicted += u64::from(self.evict(&mut fifo, seat, &guard, &spent));
        }
        drop(fifo);
        if weight >= HEAVY {
            guard.flush();
        }
        evicted
    }

    /// Frees expired items bit by bit, in a map that never fills up too.
    fn drop_spent(&self, fifo: &mut Fifo, guard: &impl Guard, spent: impl Fn(&T) -> bool) {
        for queue in [Queue::Small, Queue::Small, Queue::Main] {
            let Some(seat) = fifo.front(queue) else { continue };
            if self.map.get(&seat, guard).and_then(|slot| slot.item.as_ref()).is_none_or(&spent) {
                fifo.pop(queue);
                self.unseat(fifo, &seat, guard);
            }
        }
    }

    /// Evicts the entry that has come to the front of its queue, unless it has earned another round.
    fn evict(
        &self,
        fifo: &mut Fifo,
        seat: Seat,
        guard: &impl Guard,
        spent: impl Fn(&T) -> bool,
    ) -> bool {
        let Some(slot) = self.map.get(&seat, guard) else { return false };
        let (queue, reads, spent) =
            (slot.queue(), slot.reads.load(Relaxed), slot.item.as_ref().is_none_or(spent));
        if reads == 0 || spent {
            self.unseat(fifo, &seat, guard);
            if queue == Queue::Small {
                fifo.haunt(seat.hash);
            }
            return !spent;
        }
        slot.reads.store(reads - 1, Relaxed);
        slot.in_main.store(true, Relaxed);
        fifo.refund(queue, slot.weight);
        fifo.charge(Queue::Main, slot.weight);
        fifo.push(Queue::Main, seat);
        false
    }

    fn unseat(&self, fifo: &mut Fifo, which: &Seat, guard: &impl Guard) {
        if let Some(slot) = self.map.remove(which, guard) {
            slot.refund(fifo);
        }
    }

    pub(crate) fn remove(&self, key: &Key) {
        let guard = self.map.guard();
        let occupied = || {
            self.map.get_key_value(&key.borrowed(), &guard).filter(|(_, slot)| slot.item.is_some())
        };
        // The first look spares most calls the lock.
        if occupied().is_none() {
            return;
        }
        let mut fifo = self.fifo.lock();
        let Some((resident, old)) = occupied() else { return };
        old.refund(&mut fifo);
        fifo.vacant += 1;
        let (reads, in_main) = (old.reads.load(Relaxed).into(), old.in_main.load(Relaxed).into());
        self.map.insert(
            Resident::new(key, resident.seat_number),
            Slot { reads, in_main, item: None, weight: 0 },
            &guard,
        );
        fifo.sweep(|seat| {
            self.map.remove_if(&seat, |_, slot| slot.item.is_none(), &guard).is_err()
        });
    }

    pub(crate) fn clear(&self) {
        let guard = self.map.guard();
        let mut fifo = self.fifo.lock();
        if fifo.len() + fifo.vacant > 0 {
            self.map.clear(&guard);
            *fifo = Fifo::default();
            drop(fifo);
            guard.flush();
        }
    }

    /// Takes effect at the next insertion.
    pub(crate) fn resize(&self, capacity: u64) {
        self.capacity.store(capacity, Relaxed);
    }

    pub(crate) fn keys(&self, most: usize) -> Vec<Key> {
        let map = self.map.pin();
        map.iter()
            .filter(|(_, slot)| slot.item.is_some())
            .take(most)
            .map(|(resident, _)| resident.key.clone())
            .collect()
    }

    /// The number of items, and their weight.
    pub(crate) fn size(&self) -> (u64, u64) {
        let fifo = self.fifo.lock();
        (fifo.len() as u64, fifo.weight())
    }
}

/// Dropping a guard ends in a call to a cold function. Inlined into a hit, that call is placed far
/// from it, and with some layouts of the code doubles the hit's time.
#[inline(never)]
fn release(guard: impl Guard) {
    drop(guard);
}

/// A small number that no other running thread has. A read knows it at no cost.
#[derive(Clone, Copy)]
pub(crate) struct Thread(pub(crate) usize);

/// What finds an item.
pub(crate) trait Probe: Equivalent<Resident> + Hash {}
impl<Q: Equivalent<Resident> + Hash> Probe for Q {}

impl Hash for Resident {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.key.hash());
    }
}

impl Hash for Seat {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Equivalent<Resident> for KeyRef<'_> {
    #[inline(always)]
    fn equivalent(&self, resident: &Resident) -> bool {
        *self == resident.key.borrowed()
    }
}

impl Equivalent<Resident> for Word {
    #[inline(always)]
    fn equivalent(&self, resident: &Resident) -> bool {
        resident.word == Some(self.word)
    }
}

impl Equivalent<Resident> for Seat {
    #[inline]
    fn equivalent(&self, resident: &Resident) -> bool {
        self.number == resident.seat_number
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::sync::explore;

    fn key(n: u64) -> Key {
        Key::encode(&n).unwrap()
    }

    fn get(local: &Local<u64>, n: u64) -> Option<u64> {
        local.read(key(n).borrowed(), |item, _| Some(*item))
    }

    #[test]
    fn it_holds_the_last_write_and_never_more_than_its_capacity() {
        explore(1, || {
            let mut rng = fastrand::Rng::with_seed(3);
            let (local, mut written) = (Local::new(500), HashMap::new());
            for step in 0..50_000 {
                let n = rng.u64(..300);
                match rng.u8(..4) {
                    0 => {
                        local.remove(&key(n));
                        written.remove(&n);
                    }
                    1 => assert!(get(&local, n).is_none_or(|item| Some(&item) == written.get(&n))),
                    _ => {
                        let weight =
                            if rng.u8(..) == 0 { rng.u64(400..600) } else { rng.u64(1..10) };
                        local.insert(&key(n), step, weight, |_| false);
                        written.insert(n, step);
                    }
                }
                let (len, weight) = local.size();
                assert!(weight <= 500);
                assert_eq!(len as usize + local.fifo.lock().vacant, local.map.len());
            }
        });
    }

    #[test]
    fn a_scan_does_not_flush_what_is_read() {
        explore(1, || {
            let local = Local::new(100);
            for n in 0..50 {
                local.insert(&key(n), n, 1, |_| false);
                get(&local, n);
            }
            let evicted: u64 = (1000..11_000).map(|n| local.insert(&key(n), n, 1, |_| false)).sum();
            assert_eq!(evicted, 9950);
            assert!((0..50).all(|n| get(&local, n) == Some(n)));
        });
    }

    #[test]
    fn vacant_slots_never_outnumber_the_others_by_much() {
        explore(1, || {
            let local = Local::new(1_000_000);
            for n in 0..10_000 {
                local.insert(&key(n), n, 1, |_| false);
                if n >= 100 {
                    local.remove(&key(n));
                }
            }
            assert!(local.size().0 == 100 && local.map.len() <= 265);
        });
    }

    #[test]
    fn spent_items_leave_before_the_map_is_full() {
        explore(1, || {
            let local = Local::new(1_000_000);
            for n in 0..10_000 {
                local.insert(&key(n), n, 1, |item| item + 100 < n);
            }
            assert!(local.size().0 <= 102);
        });
    }
}
