//! What one backend's caches share in the process: the clock, tags, and the delivery of events.

mod event;
mod recent;
mod tags;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::Notify;

pub(crate) use self::event::{Event, Listener, News, TagId, Target, Topic};
pub(crate) use self::recent::Recent;
pub(crate) use self::tags::{Pinned, Tag, TagSet, Tags};
use crate::clock::{Clock, Instant};
use crate::key::{Key, local_hash};

const BELLS: u64 = 1024;

/// The least time for which a tag's invalidation is remembered. It is not zero, because a cache
/// with a `hold_off` may exist only on other nodes, or only later.
const TAG_MEMORY: Duration = Duration::from_secs(600);

pub(crate) struct Node {
    pub(crate) id: u64,
    pub(crate) clock: Clock,
    pub(crate) tags: Tags,
    nonces: AtomicU64,
    recent_tags: Recent,
    tag_memory: Mutex<Duration>,
    listeners: RwLock<HashMap<Topic, Vec<Weak<dyn Listener>>>>,
    /// Wake callers that wait for a lease. Keys share bells, so nobody has to register.
    bells: Box<[Notify]>,
}

impl Node {
    pub(crate) fn new(clock: Clock) -> Self {
        let random = RandomState::new();
        Self {
            id: random.hash_one(0),
            clock,
            tags: Tags::default(),
            // The top bit leaves room to count up.
            nonces: (random.hash_one(1) >> 1).into(),
            recent_tags: Recent::default(),
            tag_memory: Mutex::new(TAG_MEMORY),
            listeners: RwLock::default(),
            bells: (0..BELLS).map(|_| Notify::new()).collect(),
        }
    }

    /// A number that no other request in the fleet has.
    pub(crate) fn nonce(&self) -> u64 {
        self.nonces.fetch_add(1, Relaxed)
    }

    pub(crate) fn bell(&self, cache: &str, key: &Key) -> &Notify {
        &self.bells[(local_hash((cache, key.hash())) % BELLS) as usize]
    }

    pub(crate) fn listen(&self, topic: Topic, listener: Weak<dyn Listener>) {
        let mut listeners = self.listeners.write();
        let list = listeners.entry(topic).or_default();
        list.retain(|listener| listener.strong_count() > 0);
        list.push(listener);
    }

    /// Applies an event on this node.
    pub(crate) fn apply(&self, event: &Event) {
        match event {
            Event::Invalidated(target) => self.invalidate(target),
            Event::Changed(cache, key) => {
                self.tell(Some(Topic::Cache(cache.clone())), News::Changed(key))
            }
            Event::Built(name) => self.tell(Some(Topic::Preload(name.clone())), News::Built),
            Event::Released(..) => {}
        }
        self.wake(event);
    }

    /// Wakes those who wait for the lease that an event has ended.
    pub(crate) fn wake(&self, event: &Event) {
        if let Event::Invalidated(Target::Entry(cache, key))
        | Event::Changed(cache, key)
        | Event::Released(cache, key) = event
        {
            self.bell(cache, key).notify_waiters();
        }
    }

    pub(crate) fn invalidate(&self, target: &Target) {
        match target {
            Target::Entry(cache, key) => {
                self.tell(Some(Topic::Cache(cache.clone())), News::Invalidated(key))
            }
            Target::Preload(name) => self.tell(Some(Topic::Preload(name.clone())), News::Cleared),
            Target::Tag(id) => {
                self.recent_tags.record(local_hash(id), self.clock.now(), self.tag_memory());
                match id {
                    TagId::All => self.distrust(),
                    TagId::Named(_) => self.tags.kill(id),
                    TagId::Cache(cache) => {
                        self.tags.kill(id);
                        self.tell(Some(Topic::Cache(cache.clone())), News::Cleared);
                    }
                }
            }
        }
    }

    /// Voids every copy, flight and remembered token, since any of them may be out of date.
    pub(crate) fn distrust(&self) {
        self.tags.kill(&TagId::All);
        self.tell(None, News::Gap);
        self.bells.iter().for_each(Notify::notify_waiters);
    }

    /// Tells the listeners of one topic, or of all.
    pub(crate) fn tell(&self, topic: Option<Topic>, news: News<'_>) {
        let audience: SmallVec<[Arc<dyn Listener>; 2]> = {
            let listeners = self.listeners.read();
            match topic {
                Some(topic) => {
                    listeners.get(&topic).into_iter().flatten().filter_map(Weak::upgrade).collect()
                }
                None => listeners.values().flatten().filter_map(Weak::upgrade).collect(),
            }
        };
        audience.iter().for_each(|listener| listener.hear(news));
    }

    pub(crate) fn last_invalidation(&self, tags: &TagSet) -> Instant {
        tags.ids()
            .map(|id| self.recent_tags.last(local_hash(id)))
            .fold(Instant::LONG_AGO, Instant::max)
    }

    pub(crate) fn tag_memory(&self) -> Duration {
        *self.tag_memory.lock()
    }

    pub(crate) fn remember_tags_for(&self, hold_off: Duration) {
        let mut memory = self.tag_memory.lock();
        *memory = hold_off.max(*memory);
    }
}
