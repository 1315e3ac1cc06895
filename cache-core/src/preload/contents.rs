//! The contents of a set: the items that were loaded, and the changes since then.
//!
//! A version never changes, and the next one shares nearly all of its memory. The items that differ
//! from the loaded ones are spread over small tables, and a change copies only those that it touches.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use hashbrown::HashTable;

use super::format::{Change, ChangeFormat, Format};
use super::members::{Member, Members, integer};
use crate::codec::{Codec, Unreadable, Unshareable, compare_by_eq};
use crate::key::local_hash;

const TABLES: usize = 256;

type Tables<T> = [Option<Arc<HashTable<Arc<T>>>>; TABLES];

pub(crate) struct Contents<T> {
    loaded: Arc<Members<T>>,
    /// Items that were loaded and have been removed, or were not and have been inserted.
    flipped: Option<Box<Tables<T>>>,
    len: usize,
}

/// Whether the items are inserted or removed, and the items. This is the stored form of a change.
type Edit<T> = (bool, Vec<Arc<T>>);

/// A table itself goes by the lowest and the highest bits of a hash.
#[inline]
fn table_of(hash: u64) -> usize {
    (hash >> 32) as usize % TABLES
}

impl<T: Member> Contents<T> {
    pub(super) fn new(loaded: Members<T>) -> Arc<Self> {
        Arc::new(Self { len: loaded.len(), loaded: loaded.into(), flipped: None })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn contains<Q: Eq + Hash + ?Sized>(&self, item: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        self.loaded.contains(item)
            != self.flipped.as_deref().is_some_and(|tables| Self::is_flipped(tables, item))
    }

    /// It stays out of line, so that a lookup in a set without changes is small enough to inline.
    #[inline(never)]
    fn is_flipped<Q: Eq + Hash + ?Sized>(tables: &Tables<T>, item: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        let hash = local_hash(item);
        let table = tables[table_of(hash)].as_ref();
        table.is_some_and(|table| table.find(hash, |other| T::borrow(other) == item).is_some())
    }

    pub(super) fn change(is_insert: bool, items: impl IntoIterator<Item = T>) -> Change {
        Self::erased((is_insert, items.into_iter().map(Arc::new).collect()))
    }

    fn erased(edit: Edit<T>) -> Change {
        Change { items: edit.1.len(), body: Arc::new(edit) }
    }

    fn with(&self, changes: &[Change]) -> Self {
        let mut next = Self { loaded: self.loaded.clone(), flipped: self.flipped.clone(), ..*self };
        let edits = changes.iter().filter_map(|change| change.body.downcast_ref::<Edit<T>>());
        for (is_insert, items) in edits {
            for item in items {
                if next.contains::<T>(item) != *is_insert {
                    next.flip(item);
                    next.len = if *is_insert { next.len + 1 } else { next.len - 1 };
                }
            }
        }
        next
    }

    fn flip(&mut self, item: &Arc<T>) {
        let tables = self.flipped.get_or_insert_with(|| Box::new([const { None }; TABLES]));
        let hash = local_hash(item);
        let table = Arc::make_mut(tables[table_of(hash)].get_or_insert_default());
        match table.entry(hash, |other| other == item, |other| local_hash(other)) {
            hashbrown::hash_table::Entry::Occupied(entry) => drop(entry.remove()),
            hashbrown::hash_table::Entry::Vacant(entry) => drop(entry.insert(item.clone())),
        }
    }

    /// The stored form of the set as it is now.
    fn encode(&self) -> Result<Vec<u8>, Unshareable> {
        let Some(tables) = &self.flipped else { return self.loaded.encode() };
        let flipped = tables.iter().flatten().flat_map(|table| table.iter().cloned());
        let (removed, inserted): (Vec<_>, Vec<_>) =
            flipped.partition(|item| self.loaded.contains::<T>(item));
        if let Some(mut ids) = self.loaded.integers() {
            let removed: foldhash::HashSet<u64> = removed.iter().map(integer).collect();
            ids.retain(|id| !removed.contains(id));
            ids.extend(inserted.iter().map(integer));
            return Members::<T>::of_integers(&ids).encode();
        }
        // Items need not be `Clone`, but they are known to survive serde.
        let (loaded, inserted) = (self.loaded.encode()?, Self::codec().encode(&(true, inserted))?);
        let (Ok(Members::Other(mut merged)), Ok((_, inserted))) =
            (Members::<T>::decode(&loaded), Self::codec().decode_as::<Edit<T>>(&inserted))
        else {
            return Err(Unshareable::Altered("it cannot be deserialized".into()));
        };
        merged.1.retain(|item| self.contains(item));
        merged.1.extend(inserted.into_iter().filter_map(Arc::into_inner));
        Members::Other(merged).encode()
    }

    fn codec() -> Codec {
        let mut codec = Codec::new::<Edit<T>>();
        codec.compare = Some(compare_by_eq::<Edit<T>>);
        codec
    }

    fn decode_change(bytes: &[u8]) -> Result<Change, Unreadable> {
        Self::codec().decode_as(bytes).map(Self::erased)
    }

    pub(crate) fn format() -> Format<Arc<Self>> {
        Format {
            encode: Arc::new(|contents| contents.encode()),
            decode: Arc::new(|bytes| Members::decode(bytes).map(Self::new)),
            len: |contents| contents.len,
            changes: Some(ChangeFormat {
                encode: |change| Self::codec().encode(&*change.body),
                decode: Self::decode_change,
                apply: |contents, changes| contents.with(changes).into(),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn follows_a_hash_set<T: Member + Clone>(item: impl Fn(i32) -> T) {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut expected: HashSet<T> = (-200..200).step_by(3).map(&item).collect();
        let mut contents = Contents::new(Members::new(expected.iter().cloned().collect()));
        for round in 0..300 {
            let is_insert = rng.bool();
            let items: Vec<T> = (0..rng.u8(..6)).map(|_| item(rng.i32(-300..300))).collect();
            let (before, expected_before) = (contents.clone(), expected.clone());
            for item in items.clone() {
                let _ = if is_insert { expected.insert(item) } else { expected.remove(&item) };
            }
            contents = contents.with(&[Contents::change(is_insert, items)]).into();
            if round % 50 == 49 {
                contents = Contents::new(Members::decode(&contents.encode().unwrap()).unwrap());
            }
            assert_eq!(contents.len(), expected.len());
            for probe in (-300..300).map(&item) {
                assert_eq!(contents.contains(&probe), expected.contains(&probe));
                assert_eq!(before.contains(&probe), expected_before.contains(&probe));
            }
        }
    }

    #[test]
    fn changes_and_merges_give_what_a_hash_set_would_and_leave_older_versions_alone() {
        follows_a_hash_set(|n| n);
        follows_a_hash_set(|n| (n + 300) as u64);
        follows_a_hash_set(|n| n.to_string());
    }
}
