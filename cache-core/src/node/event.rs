//! What nodes tell each other. The names of variants and fields are part of the notice format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Pattern;
use crate::clock::Instant;
use crate::key::Key;

/// Something that can be invalidated.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Target {
    Entry(Arc<str>, Key),
    Tag(TagId),
    Preload(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum TagId {
    /// Every entry of every cache has this tag.
    All,
    /// Every entry of one cache has this tag.
    Cache(Arc<str>),
    Named(Key),
    /// Every named tag that matches. Nothing has this tag; it is only ever invalidated.
    Matching(Pattern),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Event {
    Invalidated(Target),
    /// A load replaced or removed an entry.
    Changed(Arc<str>, Key),
    /// A load gave up its lease, and left the entry as it was.
    Released(Arc<str>, Key),
    /// A build of preloaded data ended.
    Built(Arc<str>),
}

/// What a listener hears of the events that concern it.
#[derive(Clone, Copy)]
pub(crate) enum News<'a> {
    Invalidated(&'a Key),
    Changed(&'a Key),
    Cleared,
    /// Every entry of every cache was invalidated.
    AllInvalidated,
    Built,
    /// A write to preloaded data may still land until then.
    InDoubt(Instant),
    /// One of this node's claims was handed a permit, or had it revoked.
    Permit(&'a [u8]),
    /// Notices may have been missed.
    Gap,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Cache(Arc<str>),
    Preload(Arc<str>),
    Permits,
}

impl Topic {
    /// The [reserved](Self::reserved) kind for changes to a set.
    pub(crate) const SET: &str = "set";

    /// A name that no cache has, for sending [`Event::Changed`] about something else. A new kind of
    /// event would make nodes of an earlier release distrust all that they hold.
    pub(crate) fn reserved(kind: &str, name: &str) -> Arc<str> {
        format!("\0{kind}/{name}").into()
    }

    /// The kind and the name that [`reserved`](Self::reserved) has joined.
    pub(crate) fn split_reserved(topic: &str) -> Option<(&str, &str)> {
        topic.strip_prefix('\0')?.split_once('/')
    }
}

pub(crate) trait Listener: Send + Sync {
    fn hear(&self, news: News<'_>);
}
