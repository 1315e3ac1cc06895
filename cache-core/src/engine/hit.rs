//! A read that finds a fresh value in this process. It takes no lock and allocates nothing.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::{Age, Engine, LocalCopy};
use crate::context::Mode;
use crate::key::{Identify, KeyRef, OneWord, Short};
use crate::local::{Entry, Item, ReadGuard};
use crate::value::Value;

/// Looks at a value, and says whether it suits the caller.
type Visit<'a> = &'a mut dyn FnMut(&dyn Any, Age<'_>) -> bool;

impl Engine {
    /// A clone of the key's value. `tagger` is as in [`Call::tagged`](super::Call::tagged), or zero.
    #[inline(always)]
    pub fn hit<V: Value, Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
    ) -> Option<V> {
        match OneWord::of(key, &self.seed) {
            Some(OneWord { hash, word }) if !self.identifies && Mode::current() == Mode::PLAIN => {
                self.find_typed(KeyRef { hash, words: &[word] }, tagger, &ReadGuard::new()).cloned()
            }
            _ => self.hit_encoded(key, identify, tagger),
        }
    }

    #[inline(never)]
    fn hit_encoded<V: Value, Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        identify: Identify<'_>,
        tagger: u32,
    ) -> Option<V> {
        let (mut short, mut long) = (Short::new(), None);
        let key = short.encode(key, self.identifies.then_some(identify), &self.seed, &mut long)?;
        let guard = ReadGuard::new();
        let found = match Mode::current() {
            Mode::PLAIN => self.find_typed(key, tagger, &guard),
            _ => self.find_any(key, tagger, &guard)?.downcast_ref(),
        };
        found.cloned()
    }

    /// The short way, for a read outside any load. A debug build gains nothing from a copy of it for
    /// each cached function.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn find_typed<'g, V: Value>(
        &self,
        key: KeyRef<'_>,
        tagger: u32,
        guard: &'g ReadGuard,
    ) -> Option<&'g V> {
        let (copy, value) = self.table.get(key, guard)?;
        if !self.is_hit(copy, tagger) {
            return None;
        }
        self.stats.record_local_hit(&self.name);
        Some(value)
    }

    #[cold]
    fn find_any<'g>(
        &self,
        key: KeyRef<'_>,
        tagger: u32,
        guard: &'g ReadGuard,
    ) -> Option<&'g dyn Any> {
        self.find(key, tagger, guard, |_| true)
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
        let suits =
            |entry: Entry<'_, LocalCopy>| visit(entry.value, Age(&self.node.clock, &entry.born));
        self.find(key, tagger, &ReadGuard::new(), suits).is_some()
    }

    #[inline]
    fn find<'g>(
        &self,
        key: KeyRef<'_>,
        tagger: u32,
        guard: &'g ReadGuard,
        suits: impl FnOnce(Entry<'_, LocalCopy>) -> bool,
    ) -> Option<&'g dyn Any> {
        let watch = match Mode::current() {
            Mode::PLAIN => None,
            mode if self.must_ask_redis(mode) => return None,
            mode => self.watch(&key.to_key(), mode),
        };
        let entry = self.table.find(key, guard)?;
        if !(self.is_hit(&entry, tagger) && suits(entry)) {
            return None;
        }
        self.stats.record_local_hit(&self.name);
        if let Some(watch) = watch {
            watch.saw(self, &entry.basis());
        }
        Some(entry.value)
    }

    pub(super) fn must_ask_redis(&self, mode: Mode) -> bool {
        mode.has(Mode::FRESH) && self.hub.remote.is_some()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_hit(&self, copy: &LocalCopy, tagger: u32) -> bool {
        copy.standing().touch();
        copy.has_tags_of(tagger)
            && (copy.is_surely_fresh(&self.node, self.group, self.trust.load(Relaxed))
                || self.is_fresh(copy))
            && !(self.verifies.load(Relaxed) && self.draw_check())
    }

    #[cold]
    #[inline(never)]
    pub(super) fn is_fresh(&self, copy: &LocalCopy) -> bool {
        copy.is_fresh(&self.node, self.settings().local_ttl)
    }
}
