//! A read that finds a fresh value in this process. It takes no lock and allocates nothing.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::watch::Watch;
use super::{Age, Engine, LocalCopy};
use crate::context::Mode;
use crate::key::{Identify, Key, KeyRef, OneWord, Short};
use crate::local::{Guard, LocalGuard, OfHit, Probe};
use crate::value::{Erased, Held, Value};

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
        let guard = self.table.guard();
        let found = match OneWord::of(key, &self.seed) {
            Some(word) if !self.identifies => self.find_by_word(word, tagger, &guard),
            _ => self.find_encoded(key, identify, tagger, &guard),
        };
        found?.cloned()
    }

    /// While this is held, hits on this thread spare the atomic operation with which each one ends.
    #[inline]
    pub(crate) fn pin(&self) -> impl Sized {
        self.table.guard()
    }

    #[inline(never)]
    fn find_encoded<'g, Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held> {
        let (mut short, mut long) = (Short::new(), None);
        let key = short.encode(key, self.identifies.then_some(identify), &self.seed, &mut long)?;
        self.find_by_words(key, tagger, guard)
    }

    // A debug build gains nothing from a copy for each cached function.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn find_by_word<'g>(
        &self,
        key: OneWord,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held> {
        match Mode::current() {
            Mode::PLAIN => self.find(key, tagger, guard),
            mode => self.find_in_mode(&key.to_key(), tagger, guard, mode),
        }
    }

    #[inline(never)]
    fn find_by_words<'g>(
        &self,
        key: KeyRef<'_>,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held> {
        match Mode::current() {
            Mode::PLAIN => self.find(OfHit(key), tagger, guard),
            mode => self.find_in_mode(&key.to_key(), tagger, guard, mode),
        }
    }

    #[inline(always)]
    fn find<'g>(
        &self,
        key: impl Probe,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held> {
        let copy = self.fresh_copy(key, tagger, guard)?;
        self.count_hit(copy, guard, None);
        Some(&copy.value)
    }

    #[cold]
    fn find_in_mode<'g>(
        &self,
        key: &Key,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
        mode: Mode,
    ) -> Option<&'g Held> {
        if self.must_ask_redis(mode) {
            return None;
        }
        let watch = self.watch(key, mode);
        let copy = self.fresh_copy(key.borrowed(), tagger, guard)?;
        self.count_hit(copy, guard, watch.as_deref());
        Some(&copy.value)
    }

    /// Lends the key's value and its age to `visit`. It is a hit if that returns `true`.
    #[inline]
    pub fn lend<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
        visit: Visit<'_>,
    ) -> bool {
        let (mut short, mut long) = (Short::new(), None);
        let key = short.encode(key, self.identifies.then_some(identify), &self.seed, &mut long);
        key.is_some_and(|key| self.lend_by_words(key, tagger, visit))
    }

    fn lend_by_words(&self, key: KeyRef<'_>, tagger: u32, visit: Visit<'_>) -> bool {
        let watch = match Mode::current() {
            Mode::PLAIN => None,
            mode if self.must_ask_redis(mode) => return false,
            mode => self.watch(&key.to_key(), mode),
        };
        let guard = self.table.guard();
        let suits = |copy: &&LocalCopy| {
            copy.value.lend(|value| visit(value, Age(&self.node.clock, &copy.born)))
        };
        let found = self.fresh_copy(key, tagger, &guard).filter(suits);
        found.inspect(|copy| self.count_hit(copy, &guard, watch.as_deref())).is_some()
    }

    pub(super) fn must_ask_redis(&self, mode: Mode) -> bool {
        mode.has(Mode::FRESH) && self.hub.remote.is_some()
    }

    #[inline(always)]
    fn fresh_copy<'g>(
        &self,
        key: impl Probe,
        tagger: u32,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g LocalCopy> {
        let copy = self.table.read(key, guard)?;
        let is_hit = copy.has_tags_of(tagger)
            && (copy.is_surely_fresh(&self.node, self.group, self.trust.load(Relaxed))
                || self.is_fresh(copy))
            && !(self.verifies.load(Relaxed) && self.draw_check());
        is_hit.then_some(copy)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn is_fresh(&self, copy: &LocalCopy) -> bool {
        copy.is_fresh(&self.node, self.group, self.settings().local_ttl)
    }

    #[inline(always)]
    fn count_hit(&self, copy: &LocalCopy, guard: &LocalGuard<'_>, watch: Option<&Watch>) {
        self.stats.record_local_hit(&self.name, guard.thread_id());
        if let Some(watch) = watch {
            watch.saw(self, &copy.basis());
        }
    }
}
