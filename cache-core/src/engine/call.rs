//! What a caller brings to the engine on a miss.

use serde::Serialize;

use super::Engine;
use crate::Error;
use crate::key::{Identify, Key};

/// One call's key, tags and options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Call {
    pub(super) key: Result<Key, Error>,
    pub(super) tags: Vec<Key>,
    /// Names the code that made the tags; zero if there is none.
    pub(super) tagger: u32,
    pub(super) store: bool,
    pub(super) may_time_out: bool,
}

impl Engine {
    /// A call for this key. If the key cannot be serialized, the call goes to the origin.
    ///
    /// `identify` is not called if the cache's keys are of a type that serde sees whole.
    #[inline(never)]
    pub fn call<Q: Serialize + ?Sized>(&self, key: &Q, identify: Identify<'_>) -> Call {
        Call::of(Key::encode(key, self.identifies.then_some(identify)))
    }
}

impl Call {
    /// A call for a key that needs no identity, or for an invalidation, which goes by the address.
    pub fn new<Q: Serialize + ?Sized>(key: &Q) -> Self {
        Self::of(Key::encode(key, None))
    }

    #[inline]
    pub(super) fn of(key: Result<Key, Error>) -> Self {
        Self { key, tags: Vec::new(), tagger: 0, store: true, may_time_out: false }
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.key.as_ref().ok()
    }

    /// Adds tags, which must depend on the key alone.
    ///
    /// `tagger` is a non-zero number that stands for the code that makes them. Where several
    /// such pieces of code use one cache, a caller never gets an entry that lacks its tags.
    pub fn tagged(mut self, tagger: u32, tags: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.tagger ^= tagger;
        self.tags.extend(tags.into_iter().map(|tag| Key::of_text(tag.as_ref())));
        self
    }

    /// With `false`, the call reads both tiers, but its own result is neither kept nor shared.
    pub fn store_if(mut self, store: bool) -> Self {
        self.store = store;
        self
    }

    /// Under `lock`, gives up after `wait` instead of waiting for its turn.
    pub fn may_time_out(mut self, may: bool) -> Self {
        self.may_time_out = may;
        self
    }
}
