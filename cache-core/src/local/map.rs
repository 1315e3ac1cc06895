//! A hash map for one writer at a time, whose readers take no lock.
//!
//! It is compiled for each type of value, so that values lie inside their entries. It is kept small
//! for that: a library's map would take several times as long to build. Only a hit knows that type,
//! and the rest of the engine sees a `dyn Map`.

use std::any::Any;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Release};

use sdd::{AtomicOwned, AtomicShared, Owned, Shared, Tag};

use super::entry::{Entry, Standing, Stored, StoredKey};
use super::guard::ReadGuard;
use super::index::{Hash, Index, SHARDS};
use super::order::Place;
use crate::key::{Key, KeyRef};

/// A shard grows in one go, so a map that has outgrown this many slots is split to keep that short.
const MAX_WHOLE: usize = 1 << 16;

/// Tells an entry from the others with its hash.
#[derive(Clone, Copy)]
pub(super) enum Sought<'a> {
    Key(&'a [u64]),
    Place(Place),
}

/// Only one caller at a time may be in `insert` or `remove`.
pub(super) trait Map<T>: Any + Send + Sync {
    fn find<'g>(
        &self,
        hash: Hash,
        sought: Sought<'_>,
        guard: &'g ReadGuard,
    ) -> Option<Entry<'g, T>>;

    /// Adds an entry, in place of the one with the same place in the order if there is one.
    fn insert(
        &self,
        key: &Key,
        standing: Standing,
        item: T,
        value: Box<dyn Any>,
        guard: &ReadGuard,
    );

    fn remove(&self, hash: Hash, place: Place, guard: &ReadGuard);
}

pub(super) struct Typed<E> {
    /// The one shard of a map that has not been split. A hit can fetch it before it has its hash.
    whole: AtomicOwned<Shard<E>>,
    shards: [AtomicOwned<Shard<E>>; SHARDS],
}

struct Shard<E> {
    slots: Box<[AtomicShared<E>]>,
    index: Index,
}

impl<E> Shard<E> {
    fn for_len(len: usize) -> Self {
        let index = Index::for_len(len);
        let mut slots = Vec::with_capacity(index.slots());
        for _ in 0..index.slots() {
            slots.push(AtomicShared::null());
        }
        Self { slots: slots.into_boxed_slice(), index }
    }

    #[inline(always)]
    fn search<'g>(
        &self,
        hash: Hash,
        is_it: impl Fn(&E) -> bool,
        guard: &'g ReadGuard,
    ) -> Option<(usize, &'g E)> {
        self.index.search(hash, |slot| {
            let entry = self.slots.get(slot)?.load(Acquire, guard).as_ref()?;
            if is_it(entry) { Some((slot, entry)) } else { None }
        })
    }

    fn put(&self, slot: usize, entry: Option<Shared<E>>) {
        self.slots[slot].swap((entry, Tag::None), Release);
    }
}

impl<T: Send + Sync + 'static, V: Any + Send + Sync, K: StoredKey> Typed<Stored<T, V, K>> {
    pub(super) fn new() -> Self {
        Self { whole: AtomicOwned::null(), shards: [const { AtomicOwned::null() }; SHARDS] }
    }

    /// The lookup of a hit.
    #[inline(always)]
    pub(super) fn get<'g>(&self, key: KeyRef<'_>, guard: &'g ReadGuard) -> Option<Entry<'g, T, V>> {
        let (hash, is_it) = (Hash::of(key.hash), |entry: &Stored<T, V, K>| entry.key.is(key.words));
        let slots = &self.shard(hash, guard)?.slots;
        // Most entries lie in the first slot that they tried, and a look there spares one at the index.
        match slots.get(hash.first_slot(slots.len()))?.load(Acquire, guard).as_ref() {
            Some(entry) if is_it(entry) => Some(entry.typed()),
            _ => Some(self.locate(hash, Sought::Key(key.words), guard)?.2.typed()),
        }
    }

    #[inline(always)]
    fn shard<'g>(&self, hash: Hash, guard: &'g ReadGuard) -> Option<&'g Shard<Stored<T, V, K>>> {
        match self.whole.load(Acquire, guard).as_ref() {
            None => self.shards[hash.shard()].load(Acquire, guard).as_ref(),
            whole => whole,
        }
    }

    /// Gives the entry's shard, its slot and itself.
    #[inline(never)]
    fn locate<'g>(
        &self,
        hash: Hash,
        sought: Sought<'_>,
        guard: &'g ReadGuard,
    ) -> Option<(&'g Shard<Stored<T, V, K>>, usize, &'g Stored<T, V, K>)> {
        let is_it = |entry: &Stored<T, V, K>| match sought {
            Sought::Key(key) => entry.key.is(key),
            Sought::Place(place) => entry.standing.place == place,
        };
        let mut shard = self.shard(hash, guard)?;
        loop {
            if let Some((slot, entry)) = shard.search(hash, is_it, guard) {
                return Some((shard, slot, entry));
            }
            // A shard that has been replaced is emptied, so the entry may be in its successor.
            let searched = std::mem::replace(&mut shard, self.shard(hash, guard)?);
            if std::ptr::eq(searched, shard) {
                return None;
            }
        }
    }

    /// Moves the entries of this hash's shard to one that suits their number, or to several.
    #[cold]
    fn resize(&self, hash: Hash, guard: &ReadGuard) {
        let old = self.shard(hash, guard).map_or(&[][..], |shard| &shard.slots);
        let is_split = !self.shards[0].is_null(Acquire);
        let splits = !is_split
            && old.len() == MAX_WHOLE
            && self.shard(hash, guard).is_some_and(|whole| whole.index.is_full());
        let successors = match (is_split, splits) {
            (true, _) => slice::from_ref(&self.shards[hash.shard()]),
            (false, true) => &self.shards,
            (false, false) => slice::from_ref(&self.whole),
        };
        let (mut entries, mut lens) = (Vec::new(), [0; SHARDS]);
        for slot in old {
            if let Some(entry) = slot.get_shared(Acquire, guard) {
                let hash = Hash::of(KeyRef::from_words(entry.key.words()).hash);
                lens[hash.shard() % successors.len()] += 1;
                entries.push((hash, entry));
            }
        }
        for (at, successor) in successors.iter().enumerate() {
            let new = Shard::for_len(lens[at]);
            for (hash, entry) in &entries {
                if hash.shard() % successors.len() == at {
                    new.put(new.index.take(*hash), Some(entry.clone()));
                }
            }
            successor.swap((Some(Owned::new(new)), Tag::None), Release);
        }
        if splits {
            self.whole.swap((None, Tag::None), Release);
        }
        // The old shard may wait long to be freed, and must not keep entries alive meanwhile.
        for slot in old {
            slot.swap((None, Tag::None), Release);
        }
    }
}

impl<T: Send + Sync + 'static, V: Any + Send + Sync, K: StoredKey> Map<T>
    for Typed<Stored<T, V, K>>
{
    fn find<'g>(
        &self,
        hash: Hash,
        sought: Sought<'_>,
        guard: &'g ReadGuard,
    ) -> Option<Entry<'g, T>> {
        Some(self.locate(hash, sought, guard)?.2.erased())
    }

    fn insert(
        &self,
        key: &Key,
        standing: Standing,
        item: T,
        value: Box<dyn Any>,
        guard: &ReadGuard,
    ) {
        let (hash, place) = (Hash::of(key.hash), standing.place);
        let value = *value.downcast().expect("a cache has one type of value");
        let entry = Some(Shared::new(Stored { item, value, standing, key: K::new(&key.words) }));
        if let Some((shard, slot, _)) = self.locate(hash, Sought::Place(place), guard) {
            return shard.put(slot, entry);
        }
        loop {
            match self.shard(hash, guard) {
                Some(shard) if !shard.index.is_full() => {
                    return shard.put(shard.index.take(hash), entry);
                }
                _ => self.resize(hash, guard),
            }
        }
    }

    fn remove(&self, hash: Hash, place: Place, guard: &ReadGuard) {
        if let Some((shard, slot, _)) = self.locate(hash, Sought::Place(place), guard) {
            shard.put(slot, None);
            shard.index.release(hash, slot);
            if shard.index.is_far_too_large() {
                self.resize(hash, guard);
            }
        }
    }
}
