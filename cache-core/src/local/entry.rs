//! An entry: one allocation for a key, its value, and what is known of that.
//!
//! Each pointer that a hit follows is a wait for memory. So the value lies inside the entry, and so
//! does the key. A short key would pay in vain for the room of a long one, so there are three widths.

use std::any::Any;
use std::num::NonZeroU8;
use std::ops::Deref;

use super::order::{Cost, Place, Queue};
use super::trash::Guard;
use crate::key::{Key, KeyRef, Words};
use crate::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

/// What an entry takes besides its key and its value: its allocation, its link and its slot.
const ENTRY_BYTES: usize = 128;

/// How many reads an entry can save up against eviction.
const MAX_READS: u8 = 3;

/// What a table holds beside each value.
pub(crate) trait Item: Send + Sync + 'static {
    /// It lies inside the item, so that it can share a word with what a hit reads of that.
    fn standing(&self) -> &Standing;

    fn standing_mut(&mut self) -> &mut Standing;
}

/// What a hit reads lies together: the end of the item, the value, and the start of the key.
#[repr(C)]
pub(super) struct Stored<T, V, K> {
    pub(super) item: T,
    pub(super) value: V,
    pub(super) key: K,
    pub(super) cost: Cost,
}

/// A borrowed entry.
pub(crate) struct Entry<'g, T> {
    pub(crate) item: &'g T,
    pub(crate) value: &'g dyn Any,
    pub(super) words: &'g [u64],
    pub(super) cost: Cost,
}

/// An entry on its way into a table.
pub(crate) struct New<T> {
    pub(crate) item: T,
    pub(crate) value: Box<dyn Any + Send + Sync>,
    pub(crate) cost: Cost,
}

impl<T> New<T> {
    /// Gives it up, while a lock is held under which the value's `Drop` must not run.
    pub(crate) fn discard(self, guard: &Guard<'_>) {
        guard.discard(self.value, guard.bytes_of(self.cost));
    }
}

impl<T> Entry<'_, T> {
    pub(crate) fn key(self) -> Key {
        KeyRef::from_words(self.words).to_key()
    }
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.item
    }
}

impl<T> Copy for Entry<'_, T> {}

impl<T> Clone for Entry<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// An entry's standing in the order of eviction.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Standing {
    /// As bytes, which leaves this without padding.
    place: [u8; size_of::<Place>()],
    reads: AtomicU8,
    is_in_main: AtomicBool,
}

impl Standing {
    pub(super) fn new(place: Place, queue: Queue, reads: u8) -> Self {
        Self {
            place: place.to_ne_bytes(),
            reads: reads.into(),
            is_in_main: (queue == Queue::Main).into(),
        }
    }

    #[inline]
    pub(super) fn place(&self) -> Place {
        Place::from_ne_bytes(self.place)
    }

    #[inline]
    pub(super) fn queue(&self) -> Queue {
        if self.is_in_main.load(Relaxed) { Queue::Main } else { Queue::Small }
    }

    #[inline(always)]
    pub(super) fn reads(&self) -> u8 {
        self.reads.load(Relaxed)
    }

    /// Counts a read, which keeps the entry from being evicted.
    #[inline(always)]
    pub(crate) fn touch(&self) {
        let reads = self.reads();
        if reads < MAX_READS {
            self.reads.store(reads + 1, Relaxed);
        }
    }

    /// Spends a read on a round in the main queue.
    #[inline]
    pub(super) fn go_round(&self) {
        self.reads.store(self.reads().saturating_sub(1), Relaxed);
        self.is_in_main.store(true, Relaxed);
    }

    /// Lower for an entry that is likelier to be read: one that has been, or else one that came early.
    pub(super) fn rank(&self) -> (u8, Place) {
        (MAX_READS - self.reads(), self.place())
    }
}

/// A key, as it lies in an entry.
pub(super) trait StoredKey: Send + Sync + 'static {
    fn new(key: &Words) -> Self;

    fn words(&self) -> &[u64];

    fn is(&self, key: &[u64]) -> bool;
}

/// A key of one word.
pub(super) struct Narrow([u64; 1]);

impl StoredKey for Narrow {
    fn new(key: &Words) -> Self {
        Self([key.as_slice()[0]])
    }

    #[inline(always)]
    fn words(&self) -> &[u64] {
        &self.0
    }

    #[inline(always)]
    fn is(&self, key: &[u64]) -> bool {
        self.0 == key
    }
}

/// A key of several words, with room for `N`.
pub(super) enum Wide<const N: usize> {
    Inline(Inline<N>),
    Long(Words),
}

/// `len` doubles as the tag of a [`Wide`].
#[repr(C)]
pub(super) struct Inline<const N: usize> {
    len: NonZeroU8,
    words: [u64; N],
}

impl<const N: usize> StoredKey for Wide<N> {
    fn new(key: &Words) -> Self {
        let (mut words, len) = ([0; N], key.as_slice().len());
        let Some((room, len)) = words.get_mut(..len).zip(NonZeroU8::new(len as u8)) else {
            return Self::Long(key.clone());
        };
        room.copy_from_slice(key.as_slice());
        Self::Inline(Inline { len, words })
    }

    #[inline(always)]
    fn words(&self) -> &[u64] {
        match self {
            Self::Inline(Inline { len, words }) => &words[..N.min(len.get().into())],
            Self::Long(words) => words.as_slice(),
        }
    }

    #[inline(always)]
    fn is(&self, key: &[u64]) -> bool {
        match self {
            // It goes by the length of `key`, so that the words can be read before its own length is.
            Self::Inline(Inline { len, words }) => {
                usize::from(len.get()) == key.len()
                    && words.iter().zip(key).fold(0, |differences, (a, b)| differences | (a ^ b))
                        == 0
            }
            Self::Long(words) => words.as_slice() == key,
        }
    }
}

/// Enough for a tenant and a UUID, or for a host, a path and a query of 16 bytes each.
pub(super) type Medium = Wide<MEDIUM_WORDS>;
const MEDIUM_WORDS: usize = 11;

/// Enough for a struct of a few fields, or for a request and its audience.
pub(super) type Large = Wide<LARGE_WORDS>;
const LARGE_WORDS: usize = 31;

/// The kinds of entry, by the room that they have for the key.
#[derive(Clone, Copy)]
pub(super) enum Width {
    Narrow,
    Medium,
    Large,
}

impl Width {
    #[inline(always)]
    pub(super) fn of(key: &[u64]) -> Self {
        match key.len() {
            1 => Self::Narrow,
            len if len > MEDIUM_WORDS && len <= LARGE_WORDS => Self::Large,
            // A key that is longer still lies outside its entry.
            _ => Self::Medium,
        }
    }
}

/// What an entry with this key takes besides its value.
#[inline]
pub(crate) fn entry_bytes(key: &Key) -> usize {
    let words = key.words.as_slice();
    let outside = if words.len() > LARGE_WORDS { size_of_val(words) } else { 0 };
    let inside = match Width::of(words) {
        Width::Narrow => size_of::<Narrow>(),
        Width::Medium => size_of::<Medium>(),
        Width::Large => size_of::<Large>(),
    };
    ENTRY_BYTES + inside + outside
}
