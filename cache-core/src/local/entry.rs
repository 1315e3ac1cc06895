//! An entry: one allocation for a key, its value, and what is known of that.
//!
//! Each pointer that a hit follows is a wait for memory. So the value lies inside the entry, and so
//! does a short key. A key of one word would pay for that room in vain, and has entries of its own kind.

use std::any::Any;
use std::num::NonZeroU8;
use std::ops::Deref;

use super::order::{Place, Queue};
use crate::key::{Key, KeyRef, Words};
use crate::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

/// Enough for a tenant and a UUID, or for a host, a path and a query of 16 bytes each.
const INLINE_WORDS: usize = 11;

/// What an entry takes besides its key and its value: its allocation, its link and its slot.
const ENTRY_BYTES: usize = 128;

/// How many reads an entry can save up against eviction.
const MAX_READS: u8 = 3;

/// What a hit reads lies together: the end of the item, the value, and the start of the key.
#[repr(C)]
pub(super) struct Stored<T, V, K> {
    pub(super) item: T,
    pub(super) value: V,
    pub(super) standing: Standing,
    pub(super) key: K,
}

/// A borrowed entry. Only a hit knows the type of its value.
pub(crate) struct Entry<'g, T, V: ?Sized = dyn Any> {
    item: &'g T,
    pub(crate) value: &'g V,
    pub(super) standing: &'g Standing,
    pub(super) words: &'g [u64],
}

impl<T, V, K: StoredKey> Stored<T, V, K> {
    #[inline(always)]
    pub(super) fn typed(&self) -> Entry<'_, T, V> {
        let Self { item, value, standing, key } = self;
        Entry { item, value, standing, words: key.words() }
    }

    pub(super) fn erased(&self) -> Entry<'_, T>
    where
        V: Any,
    {
        let Self { item, value, standing, key } = self;
        Entry { item, value, standing, words: key.words() }
    }
}

impl<'g, T, V: ?Sized> Entry<'g, T, V> {
    #[inline(always)]
    pub(crate) fn item(self) -> &'g T {
        self.item
    }

    pub(crate) fn key(self) -> Key {
        KeyRef::from_words(self.words).to_key()
    }

    /// Counts as a use, which keeps it from being evicted.
    #[inline(always)]
    pub(crate) fn touch(self) {
        let reads = self.standing.reads.load(Relaxed);
        if reads < MAX_READS {
            self.standing.reads.store(reads + 1, Relaxed);
        }
    }
}

impl<T, V: ?Sized> Deref for Entry<'_, T, V> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.item
    }
}

impl<T, V: ?Sized> Copy for Entry<'_, T, V> {}

impl<T, V: ?Sized> Clone for Entry<'_, T, V> {
    fn clone(&self) -> Self {
        *self
    }
}

/// An entry's standing in the order of eviction.
pub(super) struct Standing {
    pub(super) place: Place,
    pub(super) reads: AtomicU8,
    pub(super) is_in_main: AtomicBool,
}

impl Standing {
    /// Lower for an entry that is likelier to be read: one that has been, or else one that came early.
    pub(super) fn rank(&self) -> (u8, Place) {
        (MAX_READS - self.reads.load(Relaxed), self.place)
    }

    pub(super) fn queue(&self) -> Queue {
        if self.is_in_main.load(Relaxed) { Queue::Main } else { Queue::Small }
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

/// A key of several words.
pub(super) enum Wide {
    Inline(Inline),
    Long(Words),
}

/// `len` doubles as the tag of a [`Wide`].
#[repr(C)]
pub(super) struct Inline {
    len: NonZeroU8,
    words: [u64; INLINE_WORDS],
}

impl StoredKey for Wide {
    fn new(key: &Words) -> Self {
        let (mut words, len) = ([0; INLINE_WORDS], key.as_slice().len());
        let Some((room, len)) = words.get_mut(..len).zip(NonZeroU8::new(len as u8)) else {
            return Self::Long(key.clone());
        };
        room.copy_from_slice(key.as_slice());
        Self::Inline(Inline { len, words })
    }

    #[inline(always)]
    fn words(&self) -> &[u64] {
        match self {
            Self::Inline(Inline { len, words }) => &words[..INLINE_WORDS.min(len.get().into())],
            Self::Long(words) => words.as_slice(),
        }
    }

    #[inline(always)]
    fn is(&self, key: &[u64]) -> bool {
        match self {
            // It goes by the length of `key`, so that the words can be read before its own length is.
            Self::Inline(Inline { len, words }) => {
                usize::from(len.get()) == key.len() && words.iter().zip(key).all(|(a, b)| a == b)
            }
            Self::Long(words) => words.as_slice() == key,
        }
    }
}

/// What an entry with this key takes besides its value.
#[inline]
pub(crate) fn entry_bytes(key: &Key) -> usize {
    ENTRY_BYTES
        + match key.words.as_slice() {
            [_] => size_of::<Narrow>(),
            words if words.len() <= INLINE_WORDS => size_of::<Wide>(),
            words => size_of::<Wide>() + size_of_val(words),
        }
}
