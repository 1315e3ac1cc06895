//! Where the entries of a [`Table`](super::Table) lie, and how they are found.
//!
//! Each pointer that a hit follows is a wait for memory. So a short key lies inside its entry. That
//! makes the entry larger, which a key of one word would pay for in vain, and so there are two maps.

use std::hash::{Hash, Hasher};
use std::num::NonZeroU8;
use std::sync::Arc;

use papaya::{Equivalent, Guard, LocalGuard};
use seize::Collector;

use super::order::Place;
use crate::key::{Key, KeyRef, OneWord, Prehashed, Words};
use crate::sync::atomic::AtomicU8;

/// Enough for a tenant and a UUID, or for a host, a path and a query of 16 bytes each.
const INLINE_WORDS: usize = 11;

/// What an entry takes besides its key and its value: its allocation, its link and its slot.
const ENTRY_BYTES: usize = 136;

/// An entry's standing in the order of eviction.
pub(super) struct Standing {
    pub(super) place: Place,
    pub(super) reads: AtomicU8,
    pub(super) state: AtomicU8,
}

/// An entry, from either map.
pub(crate) struct Entry<'g, T> {
    pub(super) words: &'g [u64],
    pub(super) standing: &'g Standing,
    pub(super) item: &'g T,
}

impl<'g, T> Entry<'g, T> {
    #[inline(always)]
    fn of<W: AsRef<[u64]>>((resident, item): (&'g Resident<W>, &'g T)) -> Self {
        Self { words: resident.words.as_ref(), standing: &resident.standing, item }
    }

    pub(super) fn key(&self) -> Key {
        KeyRef::from_words(self.words).to_key()
    }
}

pub(crate) struct Map<T> {
    narrow: papaya::HashMap<Resident<[u64; 1]>, T, Prehashed>,
    wide: papaya::HashMap<Resident<Wide>, T, Prehashed>,
}

/// The item follows this, so that what a hit reads lies together.
#[repr(C)]
struct Resident<W> {
    words: W,
    standing: Standing,
}

/// A key of several words.
enum Wide {
    Inline(Inline),
    Long(Words),
}

/// The key is the last `len` of `words`, and `len` doubles as the tag of a [`Wide`]. So all that a
/// hit reads lies at the end, next to the item.
#[repr(C)]
struct Inline {
    words: [u64; INLINE_WORDS],
    len: NonZeroU8,
}

impl Wide {
    fn new(key: &Words) -> Self {
        let (mut words, len) = ([0; INLINE_WORDS], key.as_slice().len());
        let Some((start, len)) = INLINE_WORDS.checked_sub(len).zip(NonZeroU8::new(len as u8))
        else {
            return Self::Long(key.clone());
        };
        words[start..].copy_from_slice(key.as_slice());
        Self::Inline(Inline { words, len })
    }

    #[inline(always)]
    fn is(&self, key: &[u64]) -> bool {
        // It goes by the length of `key`, so that the words can be read before its own length is.
        match (INLINE_WORDS.checked_sub(key.len()), self) {
            (Some(start), Self::Inline(Inline { words, len })) => {
                usize::from(len.get()) == key.len()
                    && words[start..].iter().zip(key).all(|(a, b)| a == b)
            }
            (_, Self::Long(words)) => words.as_slice() == key,
            (None, Self::Inline(_)) => false,
        }
    }
}

impl AsRef<[u64]> for Wide {
    #[inline(always)]
    fn as_ref(&self) -> &[u64] {
        match self {
            Self::Inline(Inline { words, len }) => {
                &words[INLINE_WORDS.saturating_sub(len.get().into())..]
            }
            Self::Long(words) => words.as_slice(),
        }
    }
}

/// What an entry with this key takes besides its value.
#[inline]
pub(crate) fn entry_bytes(key: &Key) -> usize {
    ENTRY_BYTES
        + match key.words.as_slice() {
            [_] => size_of::<u64>(),
            words if words.len() <= INLINE_WORDS => size_of::<Wide>(),
            words => size_of::<Wide>() + size_of_val(words),
        }
}

impl<T: Send + Sync + 'static> Map<T> {
    pub(super) fn new(collector: &Arc<Collector>) -> Self {
        fn new<K: Send + 'static, T: Send + 'static>(
            collector: &Arc<Collector>,
        ) -> papaya::HashMap<K, T, Prehashed> {
            let builder = papaya::HashMap::builder().hasher(Prehashed::default());
            builder.shared_collector(collector.clone()).build()
        }
        Self { narrow: new(collector), wide: new(collector) }
    }

    pub(super) fn clear(&self) {
        let guard = self.guard();
        self.narrow.clear(&guard);
        self.wide.clear(&guard);
        guard.flush();
    }

    /// It is good for both maps, since they have one collector.
    #[inline(always)]
    pub(super) fn guard(&self) -> LocalGuard<'_> {
        self.narrow.guard()
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    /// Makes room for more keys like this one.
    pub(super) fn reserve(&self, like: &Key, more: usize, guard: &LocalGuard<'_>) {
        match like.words.as_slice() {
            [_] => self.narrow.reserve(more, guard),
            _ => self.wide.reserve(more, guard),
        }
    }

    #[inline]
    pub(super) fn insert(&self, key: &Key, standing: Standing, item: T, guard: &LocalGuard<'_>) {
        match *key.words.as_slice() {
            [word] => self.narrow.insert(Resident { words: [word], standing }, item, guard),
            _ => self.wide.insert(Resident { words: Wide::new(&key.words), standing }, item, guard),
        };
    }

    pub(super) fn at<'g>(&self, at: ByPlace, guard: &'g LocalGuard<'_>) -> Option<Entry<'g, T>> {
        let narrow = self.narrow.get_key_value(&at, guard).map(Entry::of);
        narrow.or_else(|| self.wide.get_key_value(&at, guard).map(Entry::of))
    }

    /// Gives the entry as `Ok` if it has been removed, and as `Err` if it stays.
    #[inline]
    pub(super) fn remove_if<'g>(
        &self,
        at: ByPlace,
        must_go: impl Fn(Entry<'_, T>) -> bool,
        guard: &'g LocalGuard<'_>,
    ) -> Option<Result<Entry<'g, T>, Entry<'g, T>>> {
        macro_rules! from {
            ($map:ident) => {
                match self.$map.remove_if(&at, |key, item| must_go(Entry::of((key, item))), guard) {
                    Ok(removed) => removed.map(Entry::of).map(Ok),
                    Err(kept) => Some(Err(Entry::of(kept))),
                }
            };
        }
        from!(narrow).or_else(|| from!(wide))
    }

    /// If a map is moving to a new table, this finishes that before it returns.
    pub(super) fn iter<'g>(&self, guard: &'g LocalGuard<'_>) -> impl Iterator<Item = Entry<'g, T>> {
        self.narrow.iter(guard).map(Entry::of).chain(self.wide.iter(guard).map(Entry::of))
    }
}

/// A key, in a form that finds its entry.
pub(crate) trait Probe {
    fn find<'g, T>(self, map: &Map<T>, guard: &'g LocalGuard<'_>) -> Option<Entry<'g, T>>;
}

/// The key of a hit. Its own type gives the hit its own copy of the lookup, which is then inlined.
pub(crate) struct OfHit<'a>(pub(crate) KeyRef<'a>);

/// Finds the entry that has a place in the order.
#[derive(Clone, Copy)]
pub(super) struct ByPlace {
    pub(super) hash: u32,
    pub(super) place: Place,
}

impl Probe for OneWord {
    #[inline(always)]
    fn find<'g, T>(self, map: &Map<T>, guard: &'g LocalGuard<'_>) -> Option<Entry<'g, T>> {
        map.narrow.get_key_value(&self, guard).map(Entry::of)
    }
}

impl Probe for KeyRef<'_> {
    #[inline]
    fn find<'g, T>(self, map: &Map<T>, guard: &'g LocalGuard<'_>) -> Option<Entry<'g, T>> {
        match self.words {
            [_] => map.narrow.get_key_value(&self, guard).map(Entry::of),
            _ => map.wide.get_key_value(&self, guard).map(Entry::of),
        }
    }
}

impl Probe for OfHit<'_> {
    #[inline(always)]
    fn find<'g, T>(self, map: &Map<T>, guard: &'g LocalGuard<'_>) -> Option<Entry<'g, T>> {
        match self.0.words {
            [_] => map.narrow.get_key_value(&self.0, guard).map(Entry::of),
            _ => map.wide.get_key_value(&self, guard).map(Entry::of),
        }
    }
}

/// The map goes by 32 bits of a key's hash, which is all that a link has room for.
#[inline(always)]
pub(super) fn short(hash: u64) -> u32 {
    hash as u32
}

/// The map takes its index from the bottom of a hash, and its filter from the top.
#[inline(always)]
fn write_hash(short: u32, state: &mut impl Hasher) {
    state.write_u64(u64::from(short) << 32 | u64::from(short));
}

macro_rules! probes {
    ($($probe:ty: |$this:ident, $resident:ident| $hash:expr, $($words:ty => $finds:expr),+;)*) => {$(
        impl Hash for $probe {
            #[inline(always)]
            fn hash<H: Hasher>(&self, state: &mut H) {
                let $this = self;
                write_hash($hash, state);
            }
        }

        $(impl Equivalent<Resident<$words>> for $probe {
            #[inline(always)]
            fn equivalent(&self, $resident: &Resident<$words>) -> bool {
                let $this = self;
                $finds
            }
        })+
    )*};
}

probes! {
    ByPlace: |at, resident| at.hash,
        [u64; 1] => at.place == resident.standing.place,
        Wide => at.place == resident.standing.place;
    OneWord: |key, resident| short(key.hash), [u64; 1] => resident.words == [key.word];
    KeyRef<'_>: |key, resident| short(key.hash),
        [u64; 1] => resident.words == key.words,
        Wide => resident.words.is(key.words);
    OfHit<'_>: |key, resident| short(key.0.hash), Wide => resident.words.is(key.0.words);
}

impl<W: AsRef<[u64]>> Hash for Resident<W> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        write_hash(short(KeyRef::from_words(self.words.as_ref()).hash), state);
    }
}

/// It must agree with the lookups by key, so it cannot go by the place.
impl<W: AsRef<[u64]>> PartialEq for Resident<W> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.words.as_ref() == other.words.as_ref()
    }
}

impl<W: AsRef<[u64]>> Eq for Resident<W> {}
