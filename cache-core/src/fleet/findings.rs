//! What a search asks, and what it finds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RedisError;
use crate::key::Key;
use crate::node::{TagId, Target};

/// How many entries one node lists, and how many the fleet's findings do. The rest are only counted.
const MAX_ENTRIES: usize = 200;

/// Which entries are sought: those with one of these tags or keys, and all that were made from them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Question {
    pub(crate) tags: Vec<(String, Key)>,
    pub(crate) keys: Vec<Key>,
    /// The cache that the keys are in. Without one, they may be in any.
    pub(crate) cache: Option<String>,
}

impl Question {
    pub(crate) fn covers(&self, cache: &str) -> bool {
        self.cache.as_ref().is_none_or(|only| only == cache)
    }

    /// The subject of the question that this target is, if it is one.
    pub(crate) fn subject(&self, target: &Target) -> Option<Subject> {
        match target {
            Target::Tag(TagId::Named(tag)) => {
                let (text, _) = self.tags.iter().find(|(_, sought)| sought == tag)?;
                Some(Subject::Tag(text.clone()))
            }
            Target::Entry(cache, key)
                if self.covers(cache) && self.keys.iter().any(|sought| sought.stands_for(key)) =>
            {
                Some(Subject::Key { cache: cache.to_string(), key: key.full_text() })
            }
            _ => None,
        }
    }
}

/// Something that can be invalidated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    /// A tag.
    Tag(String),
    /// A key of a cache.
    Key {
        /// The cache's name.
        cache: String,
        /// The key's text.
        key: String,
    },
}

/// One entry that a search found. It never holds the value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Entry {
    /// Its cache's name.
    pub cache: String,
    /// Its key's text.
    pub key: String,
    /// The ids of the nodes that have a copy. There are none if only Redis has it.
    pub nodes: Vec<String>,
    /// The age of the oldest copy, if that is known.
    pub age: Option<Duration>,
    /// How much longer that copy is fresh.
    pub fresh_for: Option<Duration>,
    /// How much longer it is usable.
    pub ttl: Option<Duration>,
    /// Up to 20 of its tags, and of the entries and preloaded data that it was made from.
    pub depends_on: Vec<String>,
    /// Whether it may have been invalidated already. That is so only for one that no node has.
    pub unverified: bool,
}

impl Entry {
    pub(crate) const MAX_DEPENDENCIES: usize = 20;
}

/// The entries that the invalidation of one subject would drop.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Match {
    /// The entries, or some of them.
    pub entries: Vec<Entry>,
    /// How many there are at least. It is exact if it is the length of `entries`.
    pub count: usize,
    /// Whether Redis may have further entries with this tag, of which no node has a copy.
    pub may_have_more: bool,
}

/// What a search found in the fleet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// Each tag and key that matched anything.
    pub matches: BTreeMap<Subject, Match>,
    /// How many nodes did not answer in time.
    pub unanswered: usize,
    /// Why Redis or the other nodes could not be asked, if that is so.
    pub error: Option<RedisError>,
}

/// Collects matches, within a bound.
#[derive(Default)]
pub(crate) struct Matches {
    pub(crate) by_subject: BTreeMap<Subject, Match>,
    listed: usize,
}

impl Matches {
    /// Counts an entry, and lists it if there is room.
    pub(crate) fn add(&mut self, subject: Subject, entry: impl FnOnce() -> Entry) {
        let found = self.by_subject.entry(subject).or_default();
        found.count += 1;
        if self.listed < MAX_ENTRIES {
            self.listed += 1;
            found.entries.push(entry());
        }
    }

    /// Takes in one node's matches. An entry that several nodes have is listed once.
    pub(crate) fn merge(&mut self, node: &str, theirs: impl IntoIterator<Item = (Subject, Match)>) {
        for (subject, Match { entries, count, .. }) in theirs {
            for entry in entries {
                let known = self.by_subject.get_mut(&subject).and_then(|found| {
                    let is_same = |it: &&mut Entry| it.cache == entry.cache && it.key == entry.key;
                    found.entries.iter_mut().find(is_same)
                });
                let Some(known) = known else {
                    if self.listed < MAX_ENTRIES {
                        self.add(subject.clone(), || Entry { nodes: vec![node.into()], ..entry });
                    }
                    continue;
                };
                if entry.age > known.age {
                    *known = Entry { nodes: std::mem::take(&mut known.nodes), ..entry };
                }
                if known.nodes.last().is_none_or(|last| last != node) {
                    known.nodes.push(node.into());
                }
            }
            let found = self.by_subject.entry(subject).or_default();
            found.count = found.count.max(count);
        }
    }
}
