//! What a node remembers of keys whose last load gave no value to keep.

use std::collections::HashMap;
use std::time::Duration;

use crate::clock::Instant;
use crate::key::{Key, Prehashed};

const MAX_MARKS: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    /// Calls go straight to the origin.
    Declined,
    /// This many loads in a row have failed.
    Failed(u32),
}

/// Keys go by their hashes. A collision only costs a load.
#[derive(Default)]
pub(super) struct Marks(HashMap<u64, (Mark, Instant), Prehashed>);

impl Marks {
    #[inline]
    pub(super) fn get(&self, key: &Key, now: Instant) -> Option<Mark> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&key.hash).filter(|(_, until)| now < *until).map(|(mark, _)| *mark)
    }

    pub(super) fn set(&mut self, key: &Key, mark: Mark, now: Instant) {
        if self.0.len() >= MAX_MARKS {
            self.0.clear();
        }
        let life = Duration::from_secs(if mark == Mark::Declined { 5 } else { 1 });
        self.0.insert(key.hash, (mark, now + life));
    }

    #[inline]
    pub(super) fn remove(&mut self, key: &Key) {
        if !self.0.is_empty() {
            self.0.remove(&key.hash);
        }
    }

    /// Frees those that have run out, and says whether any are left.
    pub(super) fn sweep(&mut self, now: Instant) -> bool {
        self.0.retain(|_, (_, until)| now < *until);
        self.0.shrink_to(2 * self.0.len());
        !self.0.is_empty()
    }
}
