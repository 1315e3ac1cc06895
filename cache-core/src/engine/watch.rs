//! A read inside another cache's load, which that load's value comes to depend on.

use std::sync::Arc;

use super::copy::{Basis, Trust};
use super::{Engine, Hit};
use crate::clock::Instant;
use crate::context::{self, Collector, Deadlines, Mode, Read};
use crate::key::Key;
use crate::node::{Tag, Target, Witness};

/// Reports to the outer load what one read gave.
#[derive(Clone)]
pub(super) struct Watch {
    collector: Collector,
    /// The tag of the entry. It is taken before the entry is read, so no invalidation falls between.
    entry: Arc<Tag>,
}

impl Engine {
    #[inline]
    pub(super) fn watch(&self, key: &Key, mode: Mode) -> Option<Box<Watch>> {
        if !mode.has(Mode::TRACKED) {
            return None;
        }
        let entry = self.node.tags.get(&Target::Entry(self.name.clone(), key.address()));
        Some(Box::new(Watch { collector: context::collector()?, entry }))
    }

    /// Makes the load that is running depend on all that `expired` did. It is for a loader that gives
    /// that value again on the origin's word, and so does not repeat its reads.
    pub fn inherit_dependencies<V>(&self, expired: &Hit<V>) {
        let details =
            expired.basis.details.as_ref().filter(|details| !details.witnesses.is_empty());
        let Some((details, collector)) =
            details.and_then(|details| Some((details, context::collector()?)))
        else {
            return;
        };
        let mut reads = collector.lock();
        reads.add_read(&Read {
            cache: &self.name,
            deadlines: Deadlines::NONE,
            checked: details.checked.get(),
            is_unchecked: matches!(details.trust, Trust::Unchecked),
        });
        for witness in &details.witnesses {
            reads.add_witness(witness.clone(), &self.node);
        }
    }
}

impl Watch {
    /// The read gave a value. The outer one depends on its entry, and on all that this depends on.
    pub(super) fn saw(&self, engine: &Engine, Basis { cache, times, details }: &Basis) {
        let (mut reads, node) = (self.collector.lock(), &engine.node);
        let trust = details.as_ref().map_or(&Trust::Alone, |details| &details.trust);
        reads.add_read(&Read {
            cache: &engine.name,
            deadlines: Deadlines { fresh: times.fresh_until, usable: times.usable_until },
            checked: details.as_ref().map_or(Instant::NEVER, |details| details.checked.get()),
            is_unchecked: matches!(trust, Trust::Unchecked),
        });
        let proof =
            if let Trust::Stored { proof, .. } = trust { Some(proof.clone()) } else { None };
        reads.add_witness(Witness { tag: self.entry.clone(), proof }, node);
        reads.add_witness(Witness::of_tag(cache), node);
        let Some(details) = details else { return };
        for tag in details.tags.as_deref().unwrap_or_default() {
            reads.add_witness(Witness::of_tag(tag), node);
        }
        for witness in &details.witnesses {
            reads.add_witness(witness.clone(), node);
        }
    }

    /// The read gave a result that this cache, or one inside it, would not keep.
    pub(super) fn declined(&self, cache: &Arc<str>) {
        self.collector.lock().declined_by.get_or_insert_with(|| cache.clone());
    }
}
