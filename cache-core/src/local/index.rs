//! How a hash leads to a slot.
//!
//! An entry that finds its slot taken goes on to the next, and each slot counts the entries that have
//! passed it. So a search knows where to stop, and a removal neither moves an entry nor leaves a
//! tombstone.

use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::*};

/// How many shards a large map has.
pub(super) const SHARDS: usize = 32;

const MIN_SLOTS: usize = 16;

/// The low byte of a slot's word is zero, or the fingerprint of its entry's hash. The high byte counts the
/// entries that have passed the slot, and stays at 255 once it gets there.
const FINGERPRINT: u16 = 0xff;
const PASSED_ONCE: u16 = 0x100;

/// 32 bits of a key's hash, which is all that a link in the order has room for.
#[derive(Clone, Copy, Default)]
pub(super) struct Hash(pub(super) u32);

impl Hash {
    /// It is mixed once more. Under one seed in a hundred, ids in a row would crowd into a few slots.
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        Self((hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32)
    }

    #[inline(always)]
    pub(super) fn shard(self) -> usize {
        (self.0 >> (u32::BITS - SHARDS.ilog2())) as usize
    }

    /// The number of `slots` is a power of two.
    #[inline(always)]
    pub(super) fn first_slot(self, slots: usize) -> usize {
        self.0 as usize & slots.wrapping_sub(1)
    }

    /// It takes the bits below those of the shard, which only a huge one needs for its slots.
    #[inline(always)]
    fn fingerprint(self) -> u8 {
        (self.0 >> 19) as u8 | 1
    }
}

/// Says which slots of a shard are taken. Only one writer at a time may change it.
pub(super) struct Index {
    /// A word for each slot. Their number is a power of two.
    words: Box<[AtomicU16]>,
    len: Len,
}

/// Writers change it, so it shares its cache line with nothing that a hit reads.
#[repr(align(64))]
struct Len(AtomicUsize);

impl Index {
    /// An empty index with room for one more than `len` entries.
    pub(super) fn for_len(len: usize) -> Self {
        let slots = (2 * (len + 1)).next_power_of_two().max(MIN_SLOTS);
        Self { words: (0..slots).map(|_| 0.into()).collect(), len: Len(0.into()) }
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> usize {
        self.words.len()
    }

    pub(super) fn taken(&self) -> impl Iterator<Item = usize> {
        (0..self.slots()).filter(|slot| self.words[*slot].load(Relaxed) & FINGERPRINT != 0)
    }

    /// With more than half of its slots taken, a search would go far.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        2 * self.len.0.load(Relaxed) >= self.slots()
    }

    pub(super) fn is_far_too_large(&self) -> bool {
        8 * MIN_SLOTS.max(2 * self.len.0.load(Relaxed)) <= self.slots()
    }

    /// Offers `look` each slot that may hold an entry with this hash, until it gives something.
    #[inline(always)]
    pub(super) fn search<R>(&self, hash: Hash, look: impl Fn(usize) -> Option<R>) -> Option<R> {
        let first = hash.first_slot(self.slots());
        let mut slot = first;
        loop {
            let word = self.words.get(slot)?.load(Acquire);
            if word as u8 == hash.fingerprint()
                && let Some(found) = look(slot)
            {
                return Some(found);
            }
            slot = (slot + 1) & (self.slots() - 1);
            if word < PASSED_ONCE || slot == first {
                return None;
            }
        }
    }

    /// The slots that an entry with this hash tries, in order and without end.
    fn path(&self, hash: Hash) -> impl Iterator<Item = (usize, &AtomicU16)> {
        let mask = self.words.len() - 1;
        (hash.first_slot(self.slots())..).map(move |at| (at & mask, &self.words[at & mask]))
    }

    /// Takes a slot for an entry. The index must not be [full](Self::is_full).
    pub(super) fn take(&self, hash: Hash) -> usize {
        self.len.0.store(self.len.0.load(Relaxed) + 1, Relaxed);
        for (slot, word) in self.path(hash) {
            let old = word.load(Relaxed);
            if old & FINGERPRINT == 0 {
                word.store(old | u16::from(hash.fingerprint()), Release);
                return slot;
            }
            word.store(old.checked_add(PASSED_ONCE).unwrap_or(old), Release);
        }
        unreachable!("a path has no end")
    }

    /// Frees the slot that an entry with this hash has `taken`.
    pub(super) fn release(&self, hash: Hash, taken: usize) {
        self.len.0.store(self.len.0.load(Relaxed) - 1, Relaxed);
        for (slot, word) in self.path(hash) {
            let old = word.load(Relaxed);
            if slot == taken {
                return word.store(old & !FINGERPRINT, Release);
            } else if old | FINGERPRINT != u16::MAX {
                word.store(old - PASSED_ONCE, Release);
            }
        }
    }
}
