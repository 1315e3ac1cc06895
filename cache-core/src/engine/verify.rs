//! `verify`: a share of hits loads as well, which measures how often the cache is wrong.
//!
//! A hit that is drawn reports a miss, and leaves a *check* owed. The next reader who finds a fresh
//! copy, most often the same call, takes that on and gets a ticket to load.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::watch::Watch;
use super::{Engine, Hit};
use crate::hub::Write;
use crate::key::Key;
use crate::node::{Tag, Target};
use crate::observe::Count;

/// A write commits before it invalidates. A difference counts only if no invalidation of the entry,
/// or of what it was made from, arrives within this time.
const GRACE: Duration = Duration::from_secs(1);

/// Checks that nobody takes on must not pile up into a burst.
const MAX_OWED: u32 = 1024;

/// A hit that is being compared with a new load.
pub(super) struct Check {
    pub(super) engine: Arc<Engine>,
    pub(super) key: Key,
    pub(super) hit: Hit,
    /// The entry's tag, from before the hit was read.
    pub(super) entry: Arc<Tag>,
}

impl Engine {
    /// Whether this hit is one to verify.
    #[cold]
    pub(super) fn draw_check(&self) -> bool {
        let one_more = |owed| (owed < MAX_OWED).then_some(owed + 1);
        fastrand::f64() < self.settings().verify
            && self.owed_checks.try_update(Relaxed, Relaxed, one_more).is_ok()
    }

    /// Takes on a check if one is owed, and gives the tag of the key's entry.
    #[inline]
    pub(super) fn take_check(&self, key: &Key) -> Option<Arc<Tag>> {
        if !self.verifies.load(Relaxed) {
            return None;
        }
        self.owed_checks.try_update(Relaxed, Relaxed, |owed| owed.checked_sub(1)).ok()?;
        Some(self.node.tags.get(&Target::Entry(self.name.clone(), key.address())))
    }

    pub(super) fn start_or_stop_verifying(&self) {
        let is_wanted = self.settings().verify > 0.0;
        let can_compare = self.functions.codec.is_some() || self.rules.compare.is_some();
        if is_wanted && !can_compare {
            tracing::error!(
                cache = &*self.name,
                "`verify` cannot compare `local` values; add `check_equality` to the policy"
            );
        }
        self.verifies.store(is_wanted && can_compare, Relaxed);
    }

    fn is_same(&self, cached: &dyn Any, loaded: &dyn Any) -> bool {
        match (self.rules.same, &self.functions.codec, self.rules.compare) {
            (Some(same), ..) | (None, None, Some(same)) => same(cached, loaded),
            (None, Some(codec), _) => codec.is_same(cached, loaded),
            (None, None, None) => true,
        }
    }
}

impl Check {
    /// Compares the hit with what was loaded, which is `None` if that may not be kept. If they
    /// differ, the entry goes on every node.
    pub(super) fn conclude(self, loaded: Option<&dyn Any>, watch: Option<&Watch>) {
        let engine = self.engine.clone();
        engine.stats.bump(Count::Verified);
        let is_same = loaded.is_some_and(|loaded| engine.is_same(self.hit.value.as_any(), loaded));
        match watch {
            Some(watch) if is_same => watch.saw(&engine, &self.hit.basis),
            Some(watch) => watch.declined(&engine.name),
            None => {}
        }
        if is_same || self.is_explained() {
            return;
        }
        let target = self.entry.target.clone();
        let unsent = engine.hub.invalidate(target.clone(), Duration::ZERO, Write::Done);
        let check = Self { entry: engine.node.tags.get(&target), ..self };
        engine.hub.carried.spawn(Box::pin(async move {
            if let Some(unsent) = unsent
                && unsent.transmit().await.is_ok()
            {
                unsent.confirm(false);
            }
            tokio::time::sleep(GRACE).await;
            if !check.is_explained() {
                check.engine.stats.bump(Count::Diverged);
                tracing::warn!(
                    cache = &*check.engine.name,
                    key = %check.key.full_text(),
                    age = ?check.hit.age,
                    "a cached value differed from the origin's, and nothing had invalidated it"
                );
            }
        }));
    }

    /// Whether anything that the hit stood on has been invalidated, or may be about to be written.
    fn is_explained(&self) -> bool {
        let (node, basis) = (&self.engine.node, &self.hit.basis);
        let mut tags = vec![&self.entry, &basis.cache];
        tags.extend(basis.details.iter().flat_map(|details| details.all_tags()));
        tags.iter().any(|tag| !tag.is_alive() || basis.times.born < node.doubt_until(&tag.target))
    }
}
