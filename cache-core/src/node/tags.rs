//! Tags as this node knows them.
//!
//! Each copy holds the [`Tag`]s that it depends on: its cache's, those that it was given, and one for
//! each entry that its load read. An invalidation kills that one object, which ends them all at once.
//! Whoever asks for the tag next gets a new one.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::deaths::{DeathCounter, Deaths, Dependents, Group};
use super::{TagId, Target};
use crate::clock::Instant;
use crate::key::Key;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Tag {
    pub(crate) target: Target,
    /// The node whose invalidations reach it.
    pub(crate) node: u64,
    alive: AtomicBool,
    dependents: Dependents,
    /// As this node last read it from Redis. A tag whose token changes is killed.
    token: parking_lot::Mutex<Option<Token>>,
    /// Held while the token is read.
    pub(crate) fetching: tokio::sync::Mutex<()>,
}

/// A tag's token in Redis, or the sum of several.
#[derive(Clone, Copy)]
pub(crate) struct Token {
    /// When the newest was made, in microseconds on Redis's clock.
    pub(crate) made: u64,
    pub(crate) sum: u64,
    /// All were current at this time or later.
    pub(crate) checked: Instant,
    /// The last invalidation of any of the tags; and the same in microseconds on Redis's clock.
    pub(crate) invalidated: Instant,
    pub(crate) invalidated_micros: u64,
    /// Until when a write whose outcome is unknown may still land.
    pub(crate) doubt_until: Instant,
    pub(crate) expires: Instant,
}

impl Token {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            made: self.made.max(other.made),
            sum: self.sum.wrapping_add(other.sum),
            checked: self.checked.min(other.checked),
            invalidated: self.invalidated.max(other.invalidated),
            invalidated_micros: self.invalidated_micros.max(other.invalidated_micros),
            doubt_until: self.doubt_until.max(other.doubt_until),
            expires: self.expires.min(other.expires),
        }
    }
}

impl Tag {
    fn new(target: Target, node: u64, alive: bool) -> Arc<Self> {
        Arc::new(Self {
            target,
            node,
            alive: alive.into(),
            dependents: Dependents::default(),
            token: None.into(),
            fetching: ().into(),
        })
    }

    /// Stands for a tag that was invalidated before anyone held it.
    pub(crate) fn dead_twin(&self) -> Arc<Self> {
        Self::new(self.target.clone(), self.node, false)
    }

    #[inline(always)]
    pub(crate) fn is_alive(&self) -> bool {
        self.alive.load(Ordering::SeqCst)
    }

    /// Makes its death raise this count of a copy in this group, if it is found to be alive after this call.
    #[inline]
    pub(crate) fn count_in(&self, group: Group, count: DeathCounter) {
        self.dependents.add(group, count);
    }

    /// Its name, unless it stands for an entry or a cache.
    pub(crate) fn name(&self) -> Option<&Key> {
        if let Target::Tag(TagId::Named(name)) = &self.target { Some(name) } else { None }
    }

    pub(crate) fn token(&self) -> Option<Token> {
        *self.token.lock()
    }

    /// Gives the token that it had. If that is another, the tag keeps it, for those who went by it.
    pub(crate) fn replace_token(&self, new: Token) -> Option<Token> {
        let mut token = self.token.lock();
        let old = *token;
        if old.is_none_or(|old| old.sum == new.sum) {
            *token = Some(new);
        }
        old
    }
}

pub(crate) struct Tags {
    node: u64,
    table: Mutex<Table>,
    pub(crate) deaths: Deaths,
}

#[derive(Default)]
struct Table {
    tags: HashMap<Target, Weak<Tag>, foldhash::fast::RandomState>,
    sweep_at: usize,
    /// Whether anyone has asked for a tag that stands for many.
    has_wide_tags: bool,
}

impl Target {
    /// The target that dies along with every entry of this one's cache, or with every named tag.
    pub(crate) fn widened(&self) -> Option<Self> {
        match self {
            Self::Entry(cache, _) => Some(Self::Entry(cache.clone(), Key::any())),
            Self::Tag(TagId::Named(_)) => Some(Self::Tag(TagId::Named(Key::any()))),
            _ => None,
        }
    }
}

impl Tags {
    pub(super) fn new(node: u64) -> Self {
        Self { node, table: Mutex::default(), deaths: Deaths::new() }
    }

    pub(crate) fn get(&self, target: &Target) -> Arc<Tag> {
        let mut table = self.table.lock();
        if let Some(tag) = table.tags.get(target).and_then(Weak::upgrade) {
            return tag;
        }
        if table.tags.len() >= table.sweep_at {
            table.sweep();
        }
        let tag = Tag::new(target.clone(), self.node, true);
        table.tags.insert(target.clone(), Arc::downgrade(&tag));
        tag
    }

    /// The tag of a [widened](Target::widened) target.
    pub(crate) fn get_wide(&self, target: &Target) -> Arc<Tag> {
        self.table.lock().has_wide_tags = true;
        self.get(target)
    }

    /// Says whether anyone held the tag.
    pub(super) fn kill(&self, target: &Target) -> bool {
        // The table stays locked, or a second killer could return before the count has gone up.
        let mut table = self.table.lock();
        let mut found = false;
        let mut kill = |tag: Weak<Tag>| {
            if let Some(tag) = tag.upgrade() {
                tag.alive.store(false, Ordering::SeqCst);
                self.deaths.record(&tag.dependents, tag.name());
                found = true;
            }
        };
        if *target == Target::Tag(TagId::All) {
            table.tags.drain().for_each(|(_, tag)| kill(tag));
        } else if let Target::Tag(TagId::Matching(pattern)) = target {
            table.tags.extract_if(|held, _| pattern.covers(held)).for_each(|(_, tag)| kill(tag));
        } else if !table.tags.is_empty() {
            table.tags.remove(target).into_iter().for_each(&mut kill);
            if table.has_wide_tags
                && let Some(wide) = target.widened()
            {
                table.tags.remove(&wide).into_iter().for_each(&mut kill);
            }
        }
        found
    }

    /// Frees what is left of the tags that nobody holds.
    pub(crate) fn sweep(&self) {
        self.table.lock().sweep();
    }
}

impl Table {
    fn sweep(&mut self) {
        self.tags.retain(|_, tag| tag.strong_count() > 0);
        self.sweep_at = 2 * self.tags.len() + 64;
        self.tags.shrink_to(self.sweep_at);
    }
}

/// A tag that is needed on every miss, and so is kept at hand.
pub(crate) struct Pinned(ArcSwap<Tag>);

impl Pinned {
    pub(crate) fn new(tags: &Tags, target: &Target) -> Self {
        Self(ArcSwap::new(tags.get(target)))
    }

    pub(crate) fn get(&self, tags: &Tags) -> Arc<Tag> {
        let mut tag = self.0.load_full();
        if !tag.is_alive() {
            tag = tags.get(&tag.target);
            self.0.store(tag.clone());
        }
        tag
    }
}
