//! A read inside another cache's load, which that load's value comes to depend on.

use std::sync::Arc;

use super::copy::{Basis, Details, Trust};
use super::{Engine, Hit};
use crate::clock::Instant;
use crate::context::{self, Collector, Deadlines, Mode, Read};
use crate::key::Key;
use crate::node::{Caveats, Tag, Target, Witness};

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

    /// Gives the load that is running the tags that the load of `expired` named. It is for a loader
    /// that gives that value again on the origin's word, and so does not name them itself.
    pub fn inherit_tags<V>(&self, expired: &Hit<V>) {
        let details =
            expired.basis.details.as_ref().filter(|details| !details.witnesses.is_empty());
        if let Some(details) = details
            && let Some(collector) = context::collector()
        {
            let mut reads = collector.lock();
            reads.add_read(&self.read_of(Some(details), Deadlines::NONE));
            for witness in &details.witnesses {
                reads.add_witness(witness.clone(), &self.node);
            }
        }
    }

    fn read_of(&self, details: Option<&Details>, deadlines: Deadlines) -> Read<'_> {
        let checked = details.map_or(Instant::NEVER, |details| match details.trust {
            Trust::Alone => Instant::NEVER,
            Trust::Unchecked => details.checked.get(),
            _ => self.node.hearing.vouch(details.checked.get()).0,
        });
        let local_ttl = self.settings().local_ttl;
        let trusted_until = details
            .map_or(Instant::NEVER, |details| details.trusted_until(&self.node, local_ttl).0);
        let mut caveats = details.map_or(Caveats::NONE, |details| details.caveats);
        if self.hub.remote.is_some() {
            caveats = caveats.and(Caveats::of_local_ttl(local_ttl));
        }
        let is_unchecked = details.is_some_and(|details| matches!(details.trust, Trust::Unchecked));
        Read { cache: &self.name, deadlines, checked, trusted_until, is_unchecked, caveats }
    }
}

impl Watch {
    /// The read gave a value. The outer one depends on its entry, and on all that this depends on.
    pub(super) fn saw(&self, engine: &Engine, Basis { cache, times, details }: &Basis) {
        let (mut reads, node) = (self.collector.lock(), &engine.node);
        let trust = details.as_ref().map_or(&Trust::Alone, |details| &details.trust);
        let deadlines = Deadlines { fresh: times.fresh_until, usable: times.usable_until };
        reads.add_read(&engine.read_of(details.as_deref(), deadlines));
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
