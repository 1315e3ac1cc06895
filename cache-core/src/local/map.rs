//! A hash map for one writer at a time, whose readers take no lock.
//!
//! A library's map could hold values in place only if all of it were compiled for each type of value.
//! Of this one, only the [`Slots`] are.

use std::any::Any;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Release};

use sdd::{AtomicOwned, Owned, Tag};

use super::entry::{Entry, Item, New, StoredKey};
use super::index::{Hash, Index, SHARDS};
use super::order::Place;
use super::slots::{NewSlots, Slots, Typed};
use super::trash::{Guard, HEAVY, ReadGuard};
use crate::key::{Key, KeyRef};

/// A shard grows in one go, so a map that outgrows this many slots is split to keep that short.
const MAX_WHOLE: usize = 1 << 16;

/// Only one caller at a time may change it.
pub(super) struct Map<T> {
    /// The one shard of a map that has not been split. A hit can fetch it before it has its hash.
    whole: AtomicOwned<Shard<T>>,
    shards: Box<[AtomicOwned<Shard<T>>; SHARDS]>,
    new_slots: NewSlots<T>,
}

struct Shard<T> {
    slots: Box<dyn Slots<T>>,
    index: Index,
}

/// An entry, and where it lies.
pub(super) struct Found<'g, T> {
    pub(super) entry: Entry<'g, T>,
    shard: &'g Shard<T>,
    slot: usize,
}

/// Why an entry leaves the map.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// For another entry. The thread that brings that is likely to be back soon.
    MakesRoom,
    Other,
}

impl<T: 'static> Found<'_, T> {
    /// Sees to it that the entry is freed, which `vacate` takes out of its slot.
    #[inline]
    fn let_go(&self, cause: Cause, guard: &Guard<'_>, vacate: impl FnOnce(&dyn Slots<T>)) {
        let (slots, bytes) = (&*self.shard.slots, guard.bytes_of(self.entry.cost));
        let held = (cause == Cause::Other || bytes >= HEAVY).then(|| slots.hold(self.slot, guard));
        vacate(slots);
        if let Some(held) = held {
            guard.discard(held, bytes);
        }
    }
}

impl<T: Item> Map<T> {
    pub(super) fn new(new_slots: NewSlots<T>) -> Self {
        let shards = Box::new([const { AtomicOwned::null() }; SHARDS]);
        Self { whole: AtomicOwned::null(), shards, new_slots }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn shard<'g>(&self, hash: Hash, guard: &'g ReadGuard) -> Option<&'g Shard<T>> {
        match self.whole.load(Acquire, guard).as_ref() {
            None => self.shards[hash.shard()].load(Acquire, guard).as_ref(),
            whole => whole,
        }
    }

    /// The lookup of a hit, which knows the types. It may miss an entry while its shard is replaced.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn get<'g, V: Any + Send + Sync, K: StoredKey>(
        &self,
        key: KeyRef<'_>,
        guard: &'g ReadGuard,
    ) -> Option<(&'g T, &'g V)> {
        let hash = Hash::of(key.hash);
        let Shard { slots, index } = self.shard(hash, guard)?;
        let slots: &Typed<T, V, K> = <dyn Any>::downcast_ref(&**slots)?;
        let look = move |slot| slots.with_key(slot, key.words, guard);
        // Most entries lie in the first slot that they tried, and a look there spares one at the index.
        let entry = match look(hash.first_slot(slots.len())) {
            Some(entry) => entry,
            None => index.search(hash, look)?,
        };
        Some((&entry.item, &entry.value))
    }

    #[inline]
    pub(super) fn by_key<'g>(&self, key: KeyRef<'_>, guard: &'g ReadGuard) -> Option<Found<'g, T>> {
        let is_it = |entry: Entry<'_, T>| {
            entry.words.len() == key.words.len()
                && entry.words.iter().zip(key.words).all(|(a, b)| a == b)
        };
        self.find(Hash::of(key.hash), is_it, guard)
    }

    #[inline]
    pub(super) fn by_place<'g>(
        &self,
        hash: Hash,
        place: Place,
        guard: &'g ReadGuard,
    ) -> Option<Found<'g, T>> {
        self.find(hash, |entry| entry.standing().place() == place, guard)
    }

    #[inline]
    fn find<'g>(
        &self,
        hash: Hash,
        is_it: impl Fn(Entry<'_, T>) -> bool,
        guard: &'g ReadGuard,
    ) -> Option<Found<'g, T>> {
        let mut shard = self.shard(hash, guard)?;
        loop {
            let found = shard.index.search(hash, |slot| {
                let entry = shard.slots.get(slot, guard).filter(|entry| is_it(*entry))?;
                Some(Found { entry, shard, slot })
            });
            if found.is_some() {
                return found;
            }
            // A shard that has been replaced is emptied, so the entry may be in its successor.
            let searched = std::mem::replace(&mut shard, self.shard(hash, guard)?);
            if std::ptr::eq(searched, shard) {
                return None;
            }
        }
    }

    /// Adds an entry, in place of the one with its key if it `replaces` one.
    #[inline]
    pub(super) fn insert(&self, key: &Key, new: New<T>, replaces: bool, guard: &Guard<'_>) {
        let old = if replaces { self.by_key(key.borrowed(), guard) } else { None };
        let Some(old) = old else {
            let (shard, slot) = self.take_slot(Hash::of(key.hash), guard);
            return shard.slots.put(slot, &key.words, new);
        };
        old.let_go(Cause::MakesRoom, guard, |slots| slots.put(old.slot, &key.words, new));
    }

    #[inline]
    fn take_slot<'g>(&self, hash: Hash, guard: &'g Guard<'_>) -> (&'g Shard<T>, usize) {
        loop {
            match self.shard(hash, guard) {
                Some(shard) if !shard.index.is_full() => return (shard, shard.index.take(hash)),
                _ => self.resize(hash, guard),
            }
        }
    }

    /// Removes what has been found since the last change.
    #[inline]
    pub(super) fn remove(&self, hash: Hash, found: &Found<'_, T>, cause: Cause, guard: &Guard<'_>) {
        found.let_go(cause, guard, |slots| slots.clear(found.slot));
        found.shard.index.release(hash, found.slot);
        if found.shard.index.is_far_too_large() {
            self.resize(hash, guard);
        }
    }

    /// Leaves it empty. Only its owner can be sure that nobody is about to change it.
    pub(super) fn discard_all(&mut self, guard: &Guard<'_>) {
        self.shards.iter().chain([&self.whole]).for_each(|shard| replace(shard, None, guard));
    }

    /// Moves the entries of this hash's shard to one that suits their number, or to several.
    #[cold]
    fn resize(&self, hash: Hash, guard: &Guard<'_>) {
        let Some(old) = self.shard(hash, guard) else {
            return replace(&self.whole, Some(self.new_shard(0)), guard);
        };
        let is_whole = !self.whole.is_null(Acquire);
        let splits = is_whole && old.index.slots() >= MAX_WHOLE && old.index.is_full();
        let successors = match is_whole {
            true if splits => &self.shards[..],
            true => slice::from_ref(&self.whole),
            false => slice::from_ref(&self.shards[hash.shard()]),
        };
        let mut parts = vec![Vec::new(); successors.len()];
        for slot in old.index.taken() {
            if let Some(entry) = old.slots.get(slot, guard) {
                let hash = Hash::of(KeyRef::from_words(entry.words).hash);
                parts[hash.shard() % successors.len()].push((entry.standing().rank(), hash, slot));
            }
        }
        for (successor, mut part) in successors.iter().zip(parts) {
            let new = self.new_shard(part.len());
            // Those that come first get their first slots.
            part.sort_unstable_by_key(|(rank, ..)| *rank);
            for (_, hash, slot) in part {
                new.slots.share(new.index.take(hash), &*old.slots, slot, guard);
            }
            replace(successor, Some(new), guard);
        }
        if splits {
            replace(&self.whole, None, guard);
        }
        // The old shard may wait long to be freed, and must not keep entries alive meanwhile.
        old.index.taken().for_each(|slot| old.slots.clear(slot));
    }

    fn new_shard(&self, len: usize) -> Shard<T> {
        let index = Index::for_len(len);
        Shard { slots: (self.new_slots)(index.slots()), index }
    }
}

fn replace<T: 'static>(shard: &AtomicOwned<Shard<T>>, new: Option<Shard<T>>, guard: &Guard<'_>) {
    if let (Some(old), _) = shard.swap((new.map(Owned::new), Tag::None), Release) {
        let bytes = old.index.slots() * size_of::<usize>();
        guard.discard(Box::new(old), bytes as u64);
    }
}
