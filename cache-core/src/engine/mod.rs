//! The engine: every caching decision, for any interface and with or without Redis.
//!
//! A hit ends in [`Engine::hit`]. Anything else goes through [`Engine::begin`] (`read`), which
//! boards a flight (`flight`), asks Redis if there is one (`consult`), and either has a value or
//! gives the caller a [`Ticket`] to load one (`ticket`, `load`).

mod batch;
mod call;
mod consult;
mod copy;
mod flight;
mod inspect;
#[cfg(test)]
mod interleavings;
mod load;
mod managed;
mod read;
mod refresh;
mod run;
mod ticket;
mod write;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::Serialize;
use tokio::sync::Semaphore;

pub use self::call::Call;
use self::copy::LocalCopy;
pub use self::copy::{Age, Hit, Source};
use self::flight::Flights;
pub use self::inspect::{Inspection, Loader, Tier};
pub(crate) use self::read::MAX_FAILURES;
pub use self::read::Step;
pub use self::refresh::Refresh;
pub use self::run::{OnTimeout, Returns};
pub use self::ticket::Ticket;
use crate::backend::Hub;
use crate::clock::{AtomicInstant, Clock};
use crate::codec::Codec;
use crate::key::{Key, Short, Word};
use crate::local::{Local, Probe};
use crate::node::{Listener, News, Node, Pinned, Recent, TagId, Topic};
use crate::observe::{Count, Counters};
use crate::{ConfigError, Error, Policy, Stats};

/// How long calls go straight to the origin after a declined result.
const MARK_LIFE: Duration = Duration::from_secs(5);
const MAX_MARKS: u64 = 100_000;

/// What any cached value must be.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached, as it is not `Clone + Send + Sync + 'static`",
    label = "each caller gets a clone of this",
    note = "derive `Clone`, or return it in an `Arc`"
)]
pub trait Value: Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Clone + Send + Sync + 'static> Value for V {}

/// One cache on one node, without a key type. See the [module](crate::adapter) for its use.
pub struct Engine<V> {
    copies: Local<LocalCopy<V>>,
    node: Arc<Node>,
    clock: Clock,
    stats: Counters,
    name: Arc<str>,
    hub: Arc<Hub>,
    /// The policy in the code, and that with the config file's changes.
    coded: Policy<V>,
    policy: ArcSwap<Policy<V>>,
    /// Missing for `local` values.
    codec: Option<Codec<V>>,
    /// Why the cache keeps nothing.
    fault: Option<ConfigError>,
    tag: Pinned,
    flights: Flights<V>,
    /// Until when each declined key's calls skip the cache.
    marks: Local<AtomicInstant>,
    recent: Recent,
    refreshes: Arc<Semaphore>,
    warned: AtomicBool,
    /// Whether any call has had tags.
    tagged: AtomicBool,
}

impl<V: Value> Engine<V> {
    pub(crate) fn new(
        hub: &Arc<Hub>,
        name: &str,
        policy: Policy<V>,
        codec: Option<Codec<V>>,
        fault: Option<ConfigError>,
    ) -> Arc<Self> {
        let name: Arc<str> = name.into();
        hub.node.remember_tags_for(policy.settings().hold_off);
        let engine = Arc::new(Self {
            copies: Local::new(policy.local_bound()),
            node: hub.node.clone(),
            clock: hub.node.clock.clone(),
            stats: Counters::default(),
            tag: Pinned::new(&hub.node.tags, &TagId::Cache(name.clone())),
            name: name.clone(),
            hub: hub.clone(),
            coded: policy.clone(),
            policy: ArcSwap::from_pointee(policy),
            codec,
            fault,
            flights: Flights::new(),
            marks: Local::new(MAX_MARKS),
            recent: Recent::default(),
            refreshes: Arc::new(Semaphore::new(refresh::MAX_REFRESHES)),
            warned: AtomicBool::new(false),
            tagged: AtomicBool::new(false),
        });
        hub.node.listen(Topic::Cache(name), Arc::downgrade(&engine) as Weak<Self>);
        engine
    }

    /// Lends a fresh local value and its age to `read`. It takes no lock and allocates nothing.
    ///
    /// `tagger` is as in [`Call::tagged`], or zero.
    #[inline(always)]
    pub fn hit<Q: Serialize + ?Sized, R>(
        &self,
        key: &Q,
        tagger: u32,
        read: impl FnOnce(&V, Age<'_>) -> Option<R>,
    ) -> Option<R> {
        match Word::of(key) {
            Some(word) => self.hit_by(word, tagger, read),
            None => self.hit_encoded(key, tagger, read),
        }
    }

    #[inline(never)]
    fn hit_encoded<Q: Serialize + ?Sized, R>(
        &self,
        key: &Q,
        tagger: u32,
        read: impl FnOnce(&V, Age<'_>) -> Option<R>,
    ) -> Option<R> {
        self.hit_by(Short::new().encode(key, &mut None)?, tagger, read)
    }

    #[inline(always)]
    fn hit_by<R>(
        &self,
        key: impl Probe,
        tagger: u32,
        read: impl FnOnce(&V, Age<'_>) -> Option<R>,
    ) -> Option<R> {
        self.copies.read(
            key,
            #[inline(always)]
            |copy, thread| {
                if !copy.is_fresh_for(tagger, &self.node) {
                    return None;
                }
                let found = read(&copy.value, Age(&self.clock, &copy.times.born))?;
                self.stats.record_local_hit(&self.name, thread);
                Some(found)
            },
        )
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the cache has done on this node.
    pub fn stats(&self) -> Stats {
        self.stats.read(self.copies.size())
    }

    pub(crate) fn fault(&self) -> Option<&ConfigError> {
        self.fault.as_ref()
    }

    fn is_marked(&self, key: &Key) -> bool {
        self.marks.read(key.borrowed(), |until, _| Some(self.clock.now() < until.get()))
            == Some(true)
    }

    fn mark(&self, key: &Key) {
        if self.policy.load().settings().is_lock() {
            return;
        }
        let now = self.clock.now();
        let renew = |until: &AtomicInstant| {
            until.advance(now + MARK_LIFE);
            Some(())
        };
        if self.marks.peek(key, renew).is_none() {
            self.marks
                .insert(key, AtomicInstant::new(now + MARK_LIFE), 1, |until| until.get() <= now);
        }
    }

    fn note_unencodable(&self, error: &Error) {
        self.stats.bump(Count::Unencodable);
        if !self.warned.swap(true, Relaxed) {
            tracing::warn!(cache = &*self.name, %error, "a call was not cached; further ones are only counted");
        }
    }
}

impl<V: Value> Listener for Engine<V> {
    fn hear(&self, news: News<'_>) {
        match news {
            News::Invalidated(key) => {
                let hold_off = self.policy.load().settings().hold_off;
                if !hold_off.is_zero() {
                    self.recent.record(key.hash(), self.clock.now(), hold_off);
                }
                self.void(key);
                self.marks.remove(key);
            }
            News::Changed(key) => {
                // A fresh copy is the new value itself, which a waiter has fetched already.
                let now = self.clock.now();
                if self
                    .copies
                    .peek(key, |copy| (now >= copy.times.fresh_until).then_some(()))
                    .is_some()
                {
                    self.copies.remove(key);
                }
            }
            // The copies died with the cache's tag. This frees their memory.
            News::Cleared | News::Gap => {
                self.copies.clear();
                self.marks.clear();
            }
            News::Built | News::Permit(_) => {}
        }
    }
}

impl<V> std::fmt::Debug for Engine<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("name", &self.name)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
