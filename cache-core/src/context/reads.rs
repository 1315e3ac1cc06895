//! What one load has read from other caches, and so what its value depends on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::clock::Instant;
use crate::key::{Key, Prehashed};
use crate::node::{Caveats, Node, Proof, Witness};

/// Past this many entries and tags, a value depends on whole caches instead, and stays in its
/// process. So the work for each load is bounded, and memoised recursion stays linear.
const MAX_WITNESSES: usize = 1000;

/// Until when a value is fresh, and until when it may be served at all.
#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    pub(crate) fresh: Instant,
    pub(crate) usable: Instant,
}

impl Deadlines {
    pub(crate) const NONE: Self = Self { fresh: Instant::NEVER, usable: Instant::NEVER };

    pub(crate) fn both(at: Instant) -> Self {
        Self { fresh: at, usable: at }
    }

    pub(crate) fn min(self, other: Self) -> Self {
        Self { fresh: self.fresh.min(other.fresh), usable: self.usable.min(other.usable) }
    }
}

/// What one cached read adds besides its witnesses.
pub(crate) struct Read<'a> {
    pub(crate) cache: &'a Arc<str>,
    pub(crate) deadlines: Deadlines,
    /// The latest time at which the value is known to have been current.
    pub(crate) checked: Instant,
    /// Until when its own backend serves it, should that hear nothing more.
    pub(crate) trusted_until: Instant,
    /// Whether it was loaded without Redis, so that it must be loaded again after `local_ttl`.
    pub(crate) is_unchecked: bool,
    pub(crate) caveats: Caveats,
}

#[derive(Clone)]
pub(crate) struct Reads {
    pub(crate) witnesses: Vec<Witness>,
    /// Their proofs, by the addresses of their tags.
    known: HashMap<usize, SmallVec<Option<Proof>, 1>, foldhash::fast::RandomState>,
    /// How many of them are entries and named tags.
    narrow: usize,
    /// Whether they have given way to whole caches.
    is_wide: bool,
    /// Tags that the load has named itself.
    pub(crate) late_tags: HashSet<Key, Prehashed>,
    pub(crate) deadlines: Deadlines,
    /// The cache whose value goes stale first.
    pub(crate) bounded_by: Option<Arc<str>>,
    /// A cache that would not keep what it gave.
    pub(crate) declined_by: Option<Arc<str>>,
    pub(crate) checked: Instant,
    pub(crate) trusted_until: Instant,
    pub(crate) is_unchecked: bool,
    pub(crate) caveats: Caveats,
}

impl Default for Reads {
    fn default() -> Self {
        Self {
            witnesses: Vec::new(),
            known: HashMap::default(),
            narrow: 0,
            is_wide: false,
            late_tags: HashSet::default(),
            deadlines: Deadlines::NONE,
            bounded_by: None,
            declined_by: None,
            checked: Instant::NEVER,
            trusted_until: Instant::NEVER,
            is_unchecked: false,
            caveats: Caveats::NONE,
        }
    }
}

impl Reads {
    pub(crate) fn add_read(&mut self, read: &Read<'_>) {
        if read.deadlines.fresh < self.deadlines.fresh {
            self.bounded_by = Some(read.cache.clone());
        }
        self.deadlines = self.deadlines.min(read.deadlines);
        self.checked = self.checked.min(read.checked);
        self.trusted_until = self.trusted_until.min(read.trusted_until);
        self.is_unchecked |= read.is_unchecked;
        self.caveats = self.caveats.and(read.caveats);
    }

    /// Two witnesses of one thing both stay if their proofs differ. Either may be the outdated one,
    /// on a node that has yet to hear of an invalidation.
    pub(crate) fn add_witness(&mut self, witness: Witness, node: &Node) {
        let wide = witness.tag.target.widened();
        let is_wide = wide.as_ref() == Some(&witness.tag.target);
        if !self.is_wide
            && (is_wide || self.narrow >= MAX_WITNESSES && wide.is_some() && !self.has(&witness))
        {
            self.widen(node);
        }
        let witness = match wide {
            Some(wide) if self.is_wide && witness.tag.node == node.id => {
                let tag = node.tags.get_wide(&wide);
                // The wide tag is taken first, so an invalidation is seen in one of the two.
                if witness.tag.is_alive() { Witness { tag, proof: None } } else { witness }
            }
            Some(_) => {
                self.narrow += usize::from(!self.has(&witness));
                witness
            }
            None => witness,
        };
        let proofs = self.known.entry(Arc::as_ptr(&witness.tag).addr()).or_default();
        if !proofs.contains(&witness.proof) {
            proofs.push(witness.proof.clone());
            self.witnesses.push(witness);
        }
    }

    /// Gives up the entries and tags for their whole caches.
    pub(crate) fn widen(&mut self, node: &Node) {
        self.is_wide = true;
        self.known.clear();
        for earlier in std::mem::take(&mut self.witnesses) {
            self.add_witness(earlier, node);
        }
    }

    fn has(&self, witness: &Witness) -> bool {
        self.known
            .get(&Arc::as_ptr(&witness.tag).addr())
            .is_some_and(|proofs| proofs.contains(&witness.proof))
    }
}
