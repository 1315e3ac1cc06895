//! A read that finds a fresh value in this process. It takes no lock and allocates nothing.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::watch::Watch;
use super::{Age, Engine};
use crate::context::Mode;
use crate::key::{Identify, Key, KeyRef, OneWord, Short};
use crate::local::{Guard, OfHit, Probe};
use crate::value::{Erased, Value};

/// Looks at a value, and says whether it suits the caller.
type Visit<'a> = &'a mut dyn FnMut(&Erased, Age<'_>) -> bool;

impl Engine {
    /// A clone of the key's value. `tagger` is as in [`Call::tagged`](super::Call::tagged), or zero.
    #[inline(always)]
    pub fn hit<V: Value, Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
    ) -> Option<V> {
        let mut found = None;
        self.lend(key, identify, tagger, &mut |value, _| {
            found = value.get::<V>().cloned();
            true
        });
        found
    }

    /// While this is held, hits on this thread spare the atomic operation with which each one ends.
    #[inline]
    pub(crate) fn pin(&self) -> impl Sized {
        self.table.guard()
    }

    /// Lends the key's value and its age to `visit`. It is a hit if that returns `true`.
    #[inline(always)]
    pub fn lend<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
        visit: Visit<'_>,
    ) -> bool {
        match OneWord::of(key) {
            Some(word) if !self.identifies => self.lend_by_word(word, tagger, visit),
            _ => self.lend_encoded(key, identify, tagger, visit),
        }
    }

    #[inline(never)]
    fn lend_encoded<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
        visit: Visit<'_>,
    ) -> bool {
        let (mut short, mut long) = (Short::new(), None);
        let key = short.encode(key, self.identifies.then_some(identify), &mut long);
        key.is_some_and(|key| self.lend_by_words(key, tagger, visit))
    }

    #[inline(never)]
    fn lend_by_word(&self, key: OneWord, tagger: u32, visit: Visit<'_>) -> bool {
        match Mode::current() {
            Mode::PLAIN => self.visit(key, tagger, visit, None),
            mode => self.lend_in_mode(&key.to_key(), tagger, visit, mode),
        }
    }

    #[inline(never)]
    fn lend_by_words(&self, key: KeyRef<'_>, tagger: u32, visit: Visit<'_>) -> bool {
        match Mode::current() {
            Mode::PLAIN => self.visit(OfHit(key), tagger, visit, None),
            mode => self.lend_in_mode(&key.to_key(), tagger, visit, mode),
        }
    }

    #[cold]
    fn lend_in_mode(&self, key: &Key, tagger: u32, visit: Visit<'_>, mode: Mode) -> bool {
        !self.must_ask_redis(mode)
            && self.visit(key.borrowed(), tagger, visit, self.watch(key, mode).as_deref())
    }

    pub(super) fn must_ask_redis(&self, mode: Mode) -> bool {
        mode.has(Mode::FRESH) && self.hub.remote.is_some()
    }

    #[inline(always)]
    fn visit(&self, key: impl Probe, tagger: u32, visit: Visit<'_>, watch: Option<&Watch>) -> bool {
        let guard = self.table.guard();
        let Some(copy) = self.table.read(key, &guard) else { return false };
        let is_hit = copy.has_tags_of(tagger)
            && (copy.is_surely_fresh(&self.node, self.trust.load(Relaxed))
                || copy.is_fresh(&self.node, self.settings().local_ttl))
            && !(self.verifies.load(Relaxed) && self.draw_check())
            && visit(&copy.value, Age(&self.node.clock, &copy.born));
        if is_hit {
            self.stats.record_local_hit(&self.name, guard.thread_id());
            if let Some(watch) = watch {
                watch.saw(self, &copy.basis());
            }
        }
        is_hit
    }
}
