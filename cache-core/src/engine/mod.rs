//! The engine: every caching decision, for any interface and with or without Redis. It is compiled
//! once, and knows a value's type only through its [`Functions`].
//!
//! A hit ends in `hit`. Anything else goes through `read`: the caller joins the key's flight or leads
//! a new one (`flight`), and `decide` says what it does while it must `wait`. A leader asks Redis (`shared`), and has
//! either a value or a [`Ticket`] to load one (`ticket`), whose result `load` and `store` deal with.

mod batch;
mod call;
mod copy;
mod decide;
mod drive;
mod flight;
mod hit;
mod inspect;
#[cfg(test)]
mod interleavings;
mod load;
mod managed;
mod marks;
mod read;
mod refresh;
mod shared;
mod soon;
mod store;
mod ticket;
mod verify;
mod wait;
mod watch;
mod write;

use std::any::Any;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwapOption;
use tokio::sync::Semaphore;

pub(crate) use self::batch::{Batch, Round};
pub use self::call::Call;
pub(crate) use self::copy::LocalCopy;
pub use self::copy::{Age, Hit, Source};
pub(crate) use self::decide::MAX_FAILURES;
pub(crate) use self::drive::{Driver, End, Loaded, Origin};
use self::flight::Flights;
use self::marks::Marks;
pub use self::read::Step;
pub use self::refresh::Refresh;
pub use self::soon::Soon;
pub use self::store::Kept;
pub use self::ticket::Ticket;
use crate::clock::Instant;
use crate::codec::{Codec, Comparison};
use crate::hub::Hub;
use crate::key::Seed;
use crate::local::{Order, Sizes, Table};
use crate::node::{Group, Node, Recent, Tag, TagId, Target, Topic};
use crate::observe::{Count, Counters, LoadTimer};
use crate::policy::{Recipe, Rules, Settings};
use crate::sync::Mutex;
use crate::value::Functions;
use crate::{ConfigError, Stats};

/// All that makes one cache what it is.
#[derive(Clone)]
pub(crate) struct Blueprint {
    pub(crate) name: Arc<str>,
    pub(crate) recipe: Recipe,
    pub(crate) functions: Functions,
    /// Whether its keys need an identity.
    pub(crate) identifies: bool,
    pub(crate) partition: Option<Partition>,
}

/// Keeps a cache's entries in Redis apart from those of others with its name. They still share
/// invalidations.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    /// The same on the nodes that are to share entries.
    pub id: [u8; 32],
    /// Whether it takes over the entries that release 0.1 stored under the name.
    pub adopts: bool,
}

/// One cache on one node, without its types. See the [module](crate::adapter) for its use.
pub struct Engine {
    table: Table<LocalCopy>,
    node: Arc<Node>,
    group: Group,
    seed: Seed,
    identifies: bool,
    /// As [`copy::least_trust`] gives it. Without Redis, it has no end.
    trust: AtomicU64,
    /// Whether `verify` is on, and how many hits it has drawn that no reader has taken on yet.
    verifies: AtomicBool,
    owed_checks: AtomicU32,
    stats: Counters,
    state: Mutex<State>,
    name: Arc<str>,
    hub: Arc<Hub>,
    functions: Functions,
    /// How a `#[cached]` function that was given this cache can compare its values.
    comparison: OnceLock<Comparison>,
    rules: Rules,
    /// The numbers in the code, and those with the config file's changes if it has any.
    coded: Settings,
    tuned: ArcSwapOption<Settings>,
    is_tuned: AtomicBool,
    partition: Option<Partition>,
    /// Why the cache keeps nothing.
    fault: Option<ConfigError>,
    /// When keys were last invalidated, for `hold_off` without Redis.
    invalidated: Recent,
    refreshes: Arc<Semaphore>,
    load_timer: LoadTimer,
    /// Whether the last read from Redis gave a value that takes a request of its own.
    last_read_was_big: AtomicBool,
    /// Which problems have been logged, and whether any call has had tags.
    logged_unencodable: AtomicBool,
    logged_unshareable: AtomicBool,
    has_tags: AtomicBool,
}

/// What writers need. One lock covers both the flights and the local tier, so that an invalidation
/// voids a key's flight and drops its copy as one step.
struct State {
    order: Order,
    flights: Flights,
    marks: Marks,
    /// The tag that all of the cache's copies have. It is replaced once it is dead.
    tag: Arc<Tag>,
    /// A sweep is due when the first copy runs out, or when a tag in its group has died since the last.
    sweep_at: Instant,
    swept_deaths: u32,
}

/// The settings in force. Most caches are never tuned, and need no counted reference.
enum SettingsRef<'a> {
    Coded(&'a Settings),
    Tuned(Arc<Settings>),
}

impl Deref for SettingsRef<'_> {
    type Target = Settings;

    #[inline]
    fn deref(&self) -> &Settings {
        match self {
            Self::Coded(settings) => settings,
            Self::Tuned(settings) => settings,
        }
    }
}

impl Engine {
    pub(crate) fn new(
        hub: &Arc<Hub>,
        blueprint: Blueprint,
        fault: Option<ConfigError>,
    ) -> Arc<Self> {
        let Blueprint {
            name,
            recipe: Recipe { settings, rules },
            mut functions,
            identifies,
            partition,
        } = blueprint;
        if let Some(codec) = &mut functions.codec {
            codec.compare = rules.compare.or(codec.compare);
        }
        let state = State {
            order: Order::new(rules.capacity(&settings)),
            flights: Flights::default(),
            marks: Marks::default(),
            tag: hub.node.tags.get(&Target::Tag(TagId::Cache(name.clone()))),
            sweep_at: Instant::NEVER,
            swept_deaths: 0,
        };
        let sizes = if rules.has_weigher() || functions.measures_all() {
            Sizes::Known
        } else {
            Sizes::Unknown
        };
        let engine = Arc::new(Self {
            table: (functions.new_table)(hub.budget.trash.clone(), sizes),
            node: hub.node.clone(),
            group: hub.node.tags.deaths.next_group(),
            seed: Seed::of_process(),
            identifies,
            trust: copy::ENDLESS_TRUST.into(),
            verifies: false.into(),
            owed_checks: 0.into(),
            stats: Counters::default(),
            state: Mutex::new(state),
            name: name.clone(),
            hub: hub.clone(),
            functions,
            comparison: OnceLock::new(),
            rules,
            coded: settings,
            tuned: ArcSwapOption::empty(),
            is_tuned: false.into(),
            partition,
            fault,
            invalidated: Recent::default(),
            refreshes: Arc::new(Semaphore::new(refresh::MAX_REFRESHES)),
            load_timer: LoadTimer::new(&name),
            last_read_was_big: false.into(),
            logged_unencodable: false.into(),
            logged_unshareable: false.into(),
            has_tags: false.into(),
        });
        engine.announce_settings();
        hub.node.listen(Topic::Cache(name), Arc::downgrade(&engine) as Weak<Self>);
        hub.budget.admit(Arc::downgrade(&engine) as Weak<Self>);
        hub.keep_house();
        engine
    }

    /// Puts into effect the settings that are not read on each call.
    fn announce_settings(&self) {
        let settings = self.settings();
        self.node.remember_tags_for(settings.hold_off);
        self.node.hearing.serve(settings.local_ttl);
        if self.hub.remote.is_some() {
            self.trust.store(copy::least_trust(settings.local_ttl), Relaxed);
        }
        self.start_or_stop_verifying();
    }

    #[inline]
    fn settings(&self) -> SettingsRef<'_> {
        if self.is_tuned.load(Acquire)
            && let Some(tuned) = self.tuned.load_full()
        {
            return SettingsRef::Tuned(tuned);
        }
        SettingsRef::Coded(&self.coded)
    }

    pub(crate) fn compare_by(&self, comparison: Comparison) {
        self.comparison.get_or_init(|| comparison);
    }

    /// The codec for writing, which checks a value by the best comparison that is known.
    fn checking_codec(&self) -> Option<Codec> {
        let mut codec = self.functions.codec?;
        codec.compare = codec.compare.or(self.comparison.get().copied());
        Some(codec)
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the cache has done on this node.
    pub fn stats(&self) -> Stats {
        self.stats.read(crate::registry::Managed::size(self))
    }

    pub(crate) fn fault(&self) -> Option<&ConfigError> {
        self.fault.as_ref()
    }

    /// Whether the policy's `stale_if` lets an expired value stand in for this error. Without the
    /// error, or with one of a type that it does not know, it says no.
    pub fn allows_stand_in(&self, error: Option<&dyn Any>) -> bool {
        let Some(stale_if) = &self.rules.stale_if else { return true };
        error.and_then(|error| stale_if(error)).unwrap_or_else(|| {
            self.log_once(&self.logged_unencodable, || {
                tracing::error!(
                    cache = &*self.name,
                    "`stale_if` is for another type of error than the loader's"
                );
            });
            false
        })
    }

    fn log_once(&self, logged: &AtomicBool, log: impl FnOnce()) {
        if !logged.swap(true, Relaxed) || self.hub.for_tests {
            log();
        }
    }

    fn note_unencodable(&self, error: &crate::Error) {
        self.stats.bump(Count::Unencodable);
        self.log_once(&self.logged_unencodable, || {
            tracing::error!(cache = &*self.name, %error, "a call was not cached; further ones are only counted");
        });
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.hub.budget.charge(self.state.get_mut().order.bytes(), 0);
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("name", &self.name)
            .field("settings", &*self.settings())
            .finish_non_exhaustive()
    }
}
