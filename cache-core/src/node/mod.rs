//! What one backend's caches share in the process: the clock, tags, and the delivery of events.

mod caveats;
mod deaths;
mod event;
mod hearing;
mod pattern;
mod recent;
mod tags;
mod witness;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::Notify;

pub(crate) use self::caveats::Caveats;
pub(crate) use self::deaths::{DeathCounter, Group};
pub(crate) use self::event::{Event, Listener, News, TagId, Target, Topic};
use self::hearing::Hearing;
pub(crate) use self::pattern::Pattern;
use self::pattern::RecentPatterns;
use self::recent::Moment;
pub(crate) use self::recent::Recent;
pub(crate) use self::tags::{Pinned, Tag, Tags, Token};
pub(crate) use self::witness::{Proof, Witness};
use crate::clock::{AtomicInstant, Clock, Instant};
use crate::key::{Key, local_hash};

const BELLS: u64 = 1024;

/// The least time for which a tag's invalidation is remembered: for `hold_off`, which a cache may
/// have only on other nodes, and for loads that name the tag only when they end.
pub(crate) const TAG_MEMORY: Duration = Duration::from_secs(600);

type Listeners = HashMap<Topic, Vec<Weak<dyn Listener>>, foldhash::fast::RandomState>;

pub(crate) struct Node {
    pub(crate) id: u64,
    pub(crate) clock: Clock,
    pub(crate) tags: Tags,
    pub(crate) hearing: Hearing,
    /// Rings when a tag that someone held has died.
    pub(crate) tag_died: Notify,
    nonces: AtomicU64,
    /// When each tag was last invalidated, and how many invalidations of tags there have been.
    invalidated: Recent,
    invalidated_patterns: RecentPatterns,
    invalidations: AtomicU64,
    tag_memory: Mutex<Duration>,
    /// Until when a write to each target may still land, and the latest of those times.
    doubts: Recent,
    last_doubt: AtomicInstant,
    listeners: RwLock<Listeners>,
    /// Wake callers that wait for a lease. Keys share bells, so nobody has to register.
    bells: Box<[Notify]>,
}

impl Node {
    pub(crate) fn new(clock: Clock) -> Self {
        let random = RandomState::new();
        let id = random.hash_one(0);
        Self {
            id,
            clock,
            tags: Tags::new(id),
            hearing: Hearing::new(),
            tag_died: Notify::new(),
            // The top bit leaves room to count up.
            nonces: (random.hash_one(1) >> 1).into(),
            invalidated: Recent::default(),
            invalidated_patterns: RecentPatterns::default(),
            invalidations: 0.into(),
            tag_memory: Mutex::new(TAG_MEMORY),
            doubts: Recent::default(),
            last_doubt: AtomicInstant::new(Instant::LONG_AGO),
            listeners: RwLock::default(),
            bells: (0..BELLS).map(|_| Notify::new()).collect(),
        }
    }

    /// A number that no other request in the fleet has.
    pub(crate) fn nonce(&self) -> u64 {
        self.nonces.fetch_add(1, Relaxed)
    }

    pub(crate) fn bell(&self, cache: &str, key: &Key) -> &Notify {
        &self.bells[(local_hash((cache, key.address_hash())) % BELLS) as usize]
    }

    pub(crate) fn listen(&self, topic: Topic, listener: Weak<dyn Listener>) {
        let mut listeners = self.listeners.write();
        let list = listeners.entry(topic).or_default();
        list.retain(|listener| listener.strong_count() > 0);
        list.push(listener);
    }

    /// Frees what is left of the listeners and tags that are gone.
    pub(crate) fn sweep(&self) {
        let mut listeners = self.listeners.write();
        listeners.retain(|_, list| {
            list.retain(|listener| listener.strong_count() > 0);
            !list.is_empty()
        });
        listeners.shrink_to_fit();
        drop(listeners);
        self.tags.sweep();
    }

    /// Applies an event on this node.
    pub(crate) fn apply(&self, event: &Event) {
        match event {
            Event::Invalidated(target) => self.invalidate(target),
            Event::Changed(cache, key) => {
                // This node may hold what was made from a set without having opened the set.
                if let Some((Topic::SET, set)) = Topic::split_reserved(cache) {
                    self.kill(&Target::Preload(set.into()));
                }
                self.tell(Some(Topic::Cache(cache.clone())), News::Changed(key))
            }
            Event::Built(name) => {
                self.kill(&Target::Preload(name.clone()));
                self.tell(Some(Topic::Preload(name.clone())), News::Built);
            }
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
        if let Target::Tag(id) = target {
            // This comes first, so that a load which names the tag late finds it here or sees it die.
            let (now, count) = (self.clock.now(), self.invalidations.fetch_add(1, SeqCst) + 1);
            let (moment, memory) = ((now, count), self.tag_memory());
            match id {
                TagId::Matching(pattern) => {
                    self.invalidated_patterns.record(pattern, moment, memory)
                }
                _ => self.invalidated.record(local_hash(target), moment, now, memory),
            }
        }
        self.drop_dependents(target);
    }

    /// Drops what depends on a tag whose token Redis no longer has.
    pub(crate) fn forget(&self, tag: &Tag) {
        if tag.is_alive() {
            self.drop_dependents(&tag.target);
        }
    }

    /// A load takes the tag of an entry or a snapshot before it reads that. So the value goes first
    /// and then its tag: whoever read the old value holds the tag that dies.
    fn drop_dependents(&self, target: &Target) {
        match target {
            Target::Entry(cache, key) => {
                self.tell(Some(Topic::Cache(cache.clone())), News::Invalidated(key));
                self.kill(target);
            }
            Target::Preload(name) => {
                self.tell(Some(Topic::Preload(name.clone())), News::Cleared);
                self.kill(target);
            }
            Target::Tag(id) => {
                self.kill(target);
                match id {
                    TagId::All => self.tell(None, News::AllInvalidated),
                    TagId::Cache(cache) => {
                        self.tell(Some(Topic::Cache(cache.clone())), News::Cleared)
                    }
                    TagId::Named(_) | TagId::Matching(_) => {}
                }
            }
        }
    }

    pub(crate) fn kill(&self, target: &Target) {
        if self.tags.kill(target) {
            self.tag_died.notify_waiters();
        }
    }

    /// Notices may have been missed. Nothing is dropped, but all must be checked before it is used.
    pub(crate) fn note_gap(&self) {
        self.hearing.start_anew(self.clock.now());
        self.tags.deaths.doubt_all();
        self.tell(None, News::Gap);
        self.bells.iter().for_each(Notify::notify_waiters);
    }

    /// Tells the listeners of one topic, or of all.
    pub(crate) fn tell(&self, topic: Option<Topic>, news: News<'_>) {
        let audience: SmallVec<Arc<dyn Listener>, 2> = {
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

    /// Notes that a write to the target may still land for this long.
    pub(crate) fn doubt(&self, target: &Target, time: Duration) {
        if !time.is_zero() {
            let now = self.clock.now();
            self.doubts.record(local_hash(target), (now + time, 0), now, Duration::ZERO);
            self.last_doubt.advance(now + time);
            if let Target::Preload(name) = target {
                self.tell(Some(Topic::Preload(name.clone())), News::InDoubt(now + time));
            }
        }
    }

    /// Whether a write to anything may still land after `time`.
    #[inline]
    pub(crate) fn has_doubts_after(&self, time: Instant) -> bool {
        time < self.last_doubt.get()
    }

    pub(crate) fn doubt_until(&self, target: &Target) -> Instant {
        self.doubts.last(local_hash(target)).0
    }

    /// How many invalidations of tags there have been.
    #[inline]
    pub(crate) fn invalidations(&self) -> u64 {
        self.invalidations.load(SeqCst)
    }

    /// When the tag was last invalidated, and what that made of [`invalidations`](Self::invalidations).
    pub(crate) fn last_invalidation(&self, tag: &Target) -> Moment {
        let by_pattern = self.invalidated_patterns.last(|pattern| pattern.covers(tag));
        let by_name = self.invalidated.last(local_hash(tag));
        (by_name.0.max(by_pattern.0), by_name.1.max(by_pattern.1))
    }

    pub(crate) fn last_invalidation_of_any_pattern(&self) -> Instant {
        self.invalidated_patterns.last(|_| true).0
    }

    pub(crate) fn tag_memory(&self) -> Duration {
        *self.tag_memory.lock()
    }

    pub(crate) fn remember_tags_for(&self, time: Duration) {
        let mut memory = self.tag_memory.lock();
        *memory = time.max(*memory);
    }
}
