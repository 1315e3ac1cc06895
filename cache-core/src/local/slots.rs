//! The part of the local tier that is compiled for each type of value, so that values can lie
//! inside their entries. It is kept small for that.

use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Release};

use sdd::{AtomicShared, Shared, Tag};

use super::entry::{Entry, New, Stored, StoredKey};
use super::trash::ReadGuard;
use crate::key::Words;

/// An array of places that each hold an entry or none.
pub(super) trait Slots<T>: Any + Send + Sync {
    fn get<'g>(&self, slot: usize, guard: &'g ReadGuard) -> Option<Entry<'g, T>>;

    fn put(&self, slot: usize, key: &Words, new: New<T>);

    /// Makes `slot` hold the entry that another array has at `from`.
    fn share(&self, slot: usize, other: &dyn Any, from: usize, guard: &ReadGuard);

    fn clear(&self, slot: usize);

    /// Something that keeps the slot's entry alive.
    fn hold(&self, slot: usize, guard: &ReadGuard) -> Box<dyn Send>;
}

/// Makes this many empty slots.
pub(super) type NewSlots<T> = fn(usize) -> Box<dyn Slots<T>>;

pub(super) struct Typed<T, V, K>(Vec<AtomicShared<Stored<T, V, K>>>);

impl<T: Send + Sync + 'static, V: Any + Send + Sync, K: StoredKey> Typed<T, V, K> {
    pub(super) const NEW: NewSlots<T> = |len| {
        let mut slots = Vec::with_capacity(len);
        while slots.len() < len {
            slots.push(AtomicShared::null());
        }
        Box::new(Self(slots))
    };

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn with_key<'g>(
        &self,
        slot: usize,
        key: &[u64],
        guard: &'g ReadGuard,
    ) -> Option<&'g Stored<T, V, K>> {
        let entry = self.load(slot, guard)?;
        if entry.key.is(key) { Some(entry) } else { None }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn load<'g>(&self, slot: usize, guard: &'g ReadGuard) -> Option<&'g Stored<T, V, K>> {
        self.0.get(slot)?.load(Acquire, guard).as_ref()
    }

    fn store(&self, slot: usize, entry: Option<Shared<Stored<T, V, K>>>) {
        self.0[slot].swap((entry, Tag::None), Release);
    }
}

impl<T: Send + Sync + 'static, V: Any + Send + Sync, K: StoredKey> Slots<T> for Typed<T, V, K> {
    fn get<'g>(&self, slot: usize, guard: &'g ReadGuard) -> Option<Entry<'g, T>> {
        let Stored { item, value, key, cost } = self.load(slot, guard)?;
        Some(Entry { item, value, words: key.words(), cost: *cost })
    }

    fn put(&self, slot: usize, key: &Words, New { item, value, cost }: New<T>) {
        let Ok(value) = value.downcast() else { unreachable!("a cache has one type of value") };
        self.store(slot, Some(Shared::new(Stored { item, value: *value, key: K::new(key), cost })));
    }

    fn share(&self, slot: usize, other: &dyn Any, from: usize, guard: &ReadGuard) {
        if let Some(other) = other.downcast_ref::<Self>() {
            self.store(slot, other.0[from].get_shared(Acquire, guard));
        }
    }

    fn hold(&self, slot: usize, guard: &ReadGuard) -> Box<dyn Send> {
        Box::new(self.0[slot].get_shared(Acquire, guard))
    }

    fn clear(&self, slot: usize) {
        self.store(slot, None);
    }
}
