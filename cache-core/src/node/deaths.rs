//! Counts of dead tags, which spare a hit the look at its tags.
//!
//! Each copy goes by one count. While that stays the same, all that it depends on is still alive.
//! Once it rises, each copy that goes by it must look at its tags again, so few should share one.

use crate::key::Key;
use crate::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

const GROUPS: usize = 32;

/// One for each group, and the rest for named tags.
const COUNTS: usize = if cfg!(test) { 2 * GROUPS } else { 1024 };

/// Caches that share a count.
#[derive(Clone, Copy)]
pub(crate) struct Group(u16);

/// The count that a copy goes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeathCounter(u16);

impl DeathCounter {
    #[inline(always)]
    pub(crate) fn of_group(group: Group) -> Self {
        Self(group.0)
    }

    /// For a copy that depends on this named tag and on its cache alone, as most with tags do.
    pub(crate) fn of_tag(name: &Key) -> Self {
        Self((GROUPS + name.hash as usize % (COUNTS - GROUPS)) as u16)
    }
}

/// Where the copies that depend on one tag are. The low half has a bit for each group in which some go
/// by the group's count, and the high half for each in which some go by a named tag's.
#[derive(Default)]
pub(super) struct Dependents(AtomicU64);

impl Dependents {
    #[inline]
    pub(super) fn add(&self, group: Group, count: DeathCounter) {
        let bit = 1 << (usize::from(group.0) + if count.0 == group.0 { 0 } else { GROUPS });
        if self.0.load(SeqCst) & bit == 0 {
            self.0.fetch_or(bit, SeqCst);
        }
    }
}

/// Every hit reads this, so it shares its cache lines with nothing that is written more often.
#[repr(align(128))]
pub(crate) struct Deaths {
    counts: [AtomicU32; COUNTS],
    /// For each group, how many tags have died that any of its copies depended on.
    in_group: [AtomicU32; GROUPS],
    next_group: AtomicU32,
}

impl Deaths {
    pub(super) fn new() -> Self {
        Self {
            counts: std::array::from_fn(|_| 0.into()),
            in_group: std::array::from_fn(|_| 0.into()),
            next_group: 0.into(),
        }
    }

    /// The group for a new cache.
    pub(crate) fn next_group(&self) -> Group {
        Group((self.next_group.fetch_add(1, Relaxed) as usize % GROUPS) as u16)
    }

    /// It wraps around. A copy that is dead is freed long before the count could be the same again.
    #[inline(always)]
    pub(crate) fn get(&self, count: DeathCounter) -> u32 {
        self.counts[usize::from(count.0) % COUNTS].load(Acquire)
    }

    /// While this stays the same, the group's caches have no newly dead copies to free.
    pub(crate) fn in_group(&self, group: Group) -> u32 {
        self.in_group[usize::from(group.0)].load(Acquire)
    }

    /// Counts a tag that has just died. Only a named tag has a `name`.
    pub(super) fn record(&self, dependents: &Dependents, name: Option<&Key>) {
        let bits = dependents.0.load(SeqCst);
        let (by_group, by_name) = (bits as u32, (bits >> GROUPS) as u32);
        raise(ones(by_group).map(|group| &self.counts[group]));
        raise(ones(by_group | by_name).map(|group| &self.in_group[group]));
        match name {
            _ if by_name == 0 => {}
            Some(name) => raise([&self.counts[usize::from(DeathCounter::of_tag(name).0)]]),
            // It is a cache's tag, whose copies may go by any count.
            None => raise(&self.counts[GROUPS..]),
        }
    }

    /// Makes each copy look at its tags and its trust again on its next hit.
    pub(super) fn doubt_all(&self) {
        raise(&self.counts);
    }
}

fn raise<'a>(counts: impl IntoIterator<Item = &'a AtomicU32>) {
    for count in counts {
        count.fetch_add(1, SeqCst);
    }
}

/// The positions of the bits that are set.
fn ones(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(position)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::explore;

    #[test]
    fn a_death_raises_the_counts_of_its_dependents_and_few_others() {
        explore(1, || {
            let (deaths, name) = (Deaths::new(), Key::of_text("user:7"));
            let (ours, other) = (deaths.next_group(), deaths.next_group());
            let counts = [
                DeathCounter::of_tag(&name),
                DeathCounter::of_group(ours),
                DeathCounter::of_group(other),
            ];
            let after_death = |count, name| {
                let dependents = Dependents::default();
                dependents.add(ours, count);
                deaths.record(&dependents, name);
                counts.map(|count| deaths.get(count))
            };
            assert_eq!(after_death(counts[0], Some(&name)), [1, 0, 0]);
            assert_eq!(after_death(counts[0], None), [2, 0, 0]);
            assert_eq!(after_death(counts[1], Some(&name)), [2, 1, 0]);
            assert_eq!([ours, other].map(|group| deaths.in_group(group)), [3, 0]);
        });
    }
}
