//! Tags as this node knows them.
//!
//! Each copy and flight holds the [`Tag`]s that it depends on. Invalidating a tag kills that one
//! object, which ends them all at once; whoever asks for the tag next gets a new one.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::TagId;
use crate::redis::Remembered;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub(crate) struct Tag {
    pub(crate) id: TagId,
    alive: AtomicBool,
    pub(crate) token: Remembered,
}

impl Tag {
    #[inline(always)]
    pub(crate) fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }
}

/// The tags of one entry.
#[derive(Clone)]
pub(crate) struct TagSet {
    /// The cache's own tag. It also dies with [`TagId::All`].
    pub(crate) cache: Arc<Tag>,
    pub(crate) named: Box<[Arc<Tag>]>,
}

impl TagSet {
    #[inline(always)]
    pub(crate) fn is_alive(&self) -> bool {
        self.cache.is_alive() && self.named.iter().all(|tag| tag.is_alive())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Tag>> {
        std::iter::once(&self.cache).chain(&self.named)
    }

    /// Every tag whose invalidation ends the entry.
    pub(crate) fn ids(&self) -> impl Iterator<Item = &TagId> {
        self.iter().map(|tag| &tag.id).chain([&TagId::All])
    }
}

#[derive(Default)]
pub(crate) struct Tags {
    table: Mutex<Table>,
    /// Raised after each kill. While it stays the same, what was alive still is.
    deaths: Deaths,
}

/// Every hit reads this, so it shares its cache line with nothing that is written more often.
#[derive(Default)]
#[repr(align(128))]
struct Deaths(AtomicU64);

#[derive(Default)]
struct Table {
    tags: HashMap<TagId, Weak<Tag>>,
    sweep_at: usize,
}

impl Tags {
    pub(crate) fn get(&self, id: &TagId) -> Arc<Tag> {
        let mut table = self.table.lock();
        if let Some(tag) = table.tags.get(id).and_then(Weak::upgrade).filter(|tag| tag.is_alive()) {
            return tag;
        }
        if table.tags.len() >= table.sweep_at {
            table.tags.retain(|_, tag| tag.strong_count() > 0);
            table.sweep_at = 2 * table.tags.len() + 64;
        }
        let tag =
            Arc::new(Tag { id: id.clone(), alive: true.into(), token: Remembered::default() });
        table.tags.insert(id.clone(), Arc::downgrade(&tag));
        tag
    }

    pub(crate) fn kill(&self, id: &TagId) {
        let mut table = self.table.lock();
        match id {
            TagId::All => table
                .tags
                .drain()
                .filter_map(|(_, tag)| tag.upgrade())
                .for_each(|tag| self.bury(&tag)),
            _ => table
                .tags
                .remove(id)
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|tag| self.bury(&tag)),
        }
    }

    /// Spares a newer tag of the same name.
    pub(crate) fn kill_one(&self, tag: &Tag) {
        let _table = self.table.lock();
        self.bury(tag);
    }

    /// The table must be locked, or a second killer could return between the two steps.
    fn bury(&self, tag: &Tag) {
        tag.alive.store(false, Ordering::SeqCst);
        self.deaths.0.fetch_add(1, Ordering::SeqCst);
    }

    #[inline(always)]
    pub(crate) fn deaths(&self) -> u64 {
        self.deaths.0.load(Ordering::Acquire)
    }
}

/// A tag that is needed on every miss, and so is kept at hand.
pub(crate) struct Pinned(ArcSwap<Tag>);

impl Pinned {
    pub(crate) fn new(tags: &Tags, id: &TagId) -> Self {
        Self(ArcSwap::new(tags.get(id)))
    }

    pub(crate) fn get(&self, tags: &Tags) -> Arc<Tag> {
        let mut tag = self.0.load_full();
        if !tag.is_alive() {
            tag = tags.get(&tag.id);
            self.0.store(tag.clone());
        }
        tag
    }
}
