//! One large value that every node holds whole. It is replaced whole, and a set can be changed too.

mod build;
mod changes;
mod contents;
mod doubt;
mod follow;
mod format;
mod managed;
mod members;
mod renew;
mod set;
mod store;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::contents::Contents;
use self::doubt::Doubt;
use self::format::Change;
pub(crate) use self::format::Format;
pub use self::members::Member;
pub use self::renew::Schedule;
pub use self::set::{PreloadedSet, Progress, Snapshot};
use self::store::{SLOTS, Store};
use crate::clock::{AtomicInstant, Instant};
use crate::context::{self, Mode};
use crate::hub::Hub;
use crate::node::{Listener, News, Proof, Target, Topic, Witness};
use crate::observe::{Counters, LoadTimer, Outcome};
use crate::policy::{Given, Settings, Tuning};
use crate::registry::Managed;
use crate::{ConfigError, Error, Invalidation, Stats, Value};

/// How long Redis remembers a clear, for nodes that were cut off when it happened.
const CLEAR_MEMORY: Duration = Duration::from_secs(7 * 86_400);

/// One preloaded value on one node.
pub struct Preload<V> {
    current: ArcSwapOption<Loaded<V>>,
    stats: Counters,
    /// When the value should be loaded anew.
    due: AtomicInstant,
    /// How many schedules run on this node.
    schedules: AtomicUsize,
    name: Arc<str>,
    hub: Arc<Hub>,
    store: Option<Store>,
    format: Format<V>,
    load_timer: LoadTimer,
    fault: Option<ConfigError>,
    /// As the code has it, and with the config file's changes.
    coded: Timing,
    timing: Mutex<Timing>,
    state: Mutex<State>,
    /// The value of a first load that a clear overtook, and how many clears there had been before that
    /// load. It is good for those who were waiting by then.
    overtaken: Mutex<Option<(u64, Arc<V>)>>,
    /// Held while this node's snapshot is compared with Redis's. It says when that last began.
    syncing: tokio::sync::Mutex<Instant>,
    /// Wakes those who wait for a first load.
    changed: Notify,
    /// Wakes the watcher.
    news: Arc<Notify>,
    /// Whether the watcher has heard of anything but changes.
    must_check: AtomicBool,
    doubt: Doubt,
}

#[derive(Clone, Copy)]
struct Timing {
    local_ttl: Duration,
    refresh_after: Option<Duration>,
}

#[derive(Clone)]
pub(crate) struct Loaded<V> {
    value: Arc<V>,
    version: u64,
    /// Never later than the truth.
    born: Instant,
    /// Where Redis has it, unless it is this node's alone.
    slot: Option<usize>,
    /// The time on Redis's clock of the last clear before it, or zero.
    cleared_at: u64,
    /// As in [`store::Published`], or zero.
    loaded_at: u64,
    /// The position in the log of changes at which it was built, and the one that it has now.
    start: u64,
    position: u64,
    /// About how many items the changes between those have.
    log_weight: usize,
    /// Whether this code could not read one of them.
    lacks_changes: bool,
}

#[derive(Default)]
struct State {
    /// The build that has this node's lease.
    building: Option<u64>,
    /// Without Redis, what that build must not lose.
    changed_while_building: Vec<Change>,
    /// Whether this node has a snapshot that Redis does not.
    is_lost: bool,
    clears: u64,
    /// For each slot, a snapshot in it that is of no use, and whether other code may be using it.
    useless: [Option<(u64, bool)>; SLOTS],
    /// Where this node's next build goes.
    slot: usize,
    /// The time on Redis's clock of the last clear, and when this node first saw that.
    last_clear: Option<(u64, Instant)>,
    /// Whether a value has turned out not to survive the trip.
    is_unshareable: bool,
    /// How many loads have failed on this node.
    failures: usize,
    /// Since when callers have waited for a first load, and how often one has been taken over.
    waiting: Option<(Instant, u32)>,
    last_rebuild: Option<Instant>,
}

impl<V: Value> Preload<V> {
    pub(crate) fn new(
        hub: &Arc<Hub>,
        name: &str,
        settings: Result<&Settings, ConfigError>,
        format: Format<V>,
    ) -> Arc<Self> {
        let name: Arc<str> = name.into();
        let shared = hub.remote.as_ref().zip(settings.as_ref().ok().copied());
        let local_ttl = shared.map_or(Duration::ZERO, |(_, settings)| settings.local_ttl);
        let refresh_after = settings.as_ref().ok().and_then(|settings| settings.refresh_after);
        let coded = Timing { local_ttl, refresh_after };
        let preload = Arc::new(Self {
            current: ArcSwapOption::empty(),
            stats: Counters::default(),
            due: AtomicInstant::new(Instant::NEVER),
            schedules: 0.into(),
            must_check: false.into(),
            doubt: Doubt::new(),
            store: shared.map(|(remote, settings)| Store::new(remote, &name, settings.version)),
            name: name.clone(),
            hub: hub.clone(),
            format,
            load_timer: LoadTimer::new(&name),
            coded,
            timing: coded.into(),
            fault: settings.err(),
            state: Mutex::default(),
            overtaken: Mutex::default(),
            syncing: Instant::LONG_AGO.into(),
            changed: Notify::new(),
            news: Arc::default(),
        });
        for topic in [Topic::Cache(store::topic_of_changes(&name)), Topic::Preload(name)] {
            hub.node.listen(topic, Arc::downgrade(&preload) as Weak<Self>);
        }
        if let Some((remote, _)) = shared {
            remote.spawn_daemon(Self::watch(
                Arc::downgrade(&preload),
                preload.news.clone(),
                local_ttl,
            ));
        }
        preload
    }

    #[inline]
    pub(crate) fn read<R>(&self, read: impl FnOnce(&V) -> R) -> Option<R> {
        let found = match Mode::current().has(Mode::TRACKED) {
            true => self.witnessed().map(|loaded| read(&loaded.value)),
            false => self.current.load().as_ref().map(|loaded| read(&loaded.value)),
        };
        found.inspect(|_| self.stats.record(&self.name, Outcome::LocalHit, "fresh"))
    }

    /// The snapshot, on which the load around the caller comes to depend.
    #[cold]
    fn witnessed(&self) -> Option<Arc<Loaded<V>>> {
        let Some(collector) = context::tracking_collector() else {
            return self.current();
        };
        // The tag is taken first, so no swap falls between.
        let tag = self.hub.node.tags.get(&Target::Preload(self.name.clone()));
        let loaded = self.current();
        let proof = self.store.as_ref().zip(loaded.as_ref()).and_then(|(store, loaded)| {
            Some(Proof::Snapshot {
                slot: store.slots[loaded.slot?].clone(),
                build: loaded.version,
                position: loaded.position,
            })
        });
        collector.lock().add_witness(Witness { tag, proof }, &self.hub.node);
        loaded
    }

    #[inline]
    pub(crate) fn must_ask_redis(&self) -> bool {
        Mode::current().has(Mode::FRESH) && self.store.is_some()
    }

    fn current(&self) -> Option<Arc<Loaded<V>>> {
        self.current.load_full()
    }

    fn version(&self) -> Option<u64> {
        self.current.load().as_ref().map(|loaded| loaded.version)
    }

    /// The timing in the code, with the config file's changes. Only a function can refresh.
    fn tuned(&self, tuning: &Tuning) -> Result<Timing, ConfigError> {
        let mut timing = self.coded;
        for &(option, given) in &tuning.0 {
            match (option, given) {
                ("local_ttl", Given::Duration(time)) => timing.local_ttl = time,
                ("refresh_after", Given::Duration(time)) if self.format.changes.is_none() => {
                    timing.refresh_after = Some(time)
                }
                _ => {
                    let problem = "cannot be changed for preloaded data; only `local_ttl` and a function's `refresh_after` can";
                    return Err(ConfigError::invalid(option, problem));
                }
            }
        }
        Ok(timing)
    }

    fn reset_due(&self) {
        let due = self.current().zip(self.timing.lock().refresh_after);
        self.due.set(due.map_or(Instant::NEVER, |(held, period)| held.born + period));
    }

    /// Without a pause, nodes whose rebuilds fail would prompt each other for ever.
    fn may_rebuild(&self) -> bool {
        let (pause, state) = (self.timing.lock().local_ttl, self.state.lock());
        !state.is_unshareable
            && state.last_rebuild.is_none_or(|last| self.hub.node.clock.now() >= last + pause)
    }

    /// Replaces this node's snapshot if `allowed`, and says whether it did.
    fn swap(&self, loaded: Option<Arc<Loaded<V>>>, allowed: impl FnOnce(&State) -> bool) -> bool {
        let mut state = self.state.lock();
        if !allowed(&state) {
            return false;
        }
        (state.waiting, state.is_lost) = (None, false);
        let arrived = loaded.as_ref().map(|loaded| loaded.version);
        let old = self.current.swap(loaded);
        self.reset_due();
        drop(state);
        if old.is_some() || arrived.is_some() {
            self.hub.node.kill(&Target::Preload(self.name.clone()));
            drop(arrived.and_then(|_| self.overtaken.lock().take()));
            self.changed.notify_waiters();
        }
        // Freeing millions of elements takes a while. A change leaves them in use.
        let old = old.filter(|old| Some(old.version) != arrived);
        if let Some((old, runtime)) = old.zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn_blocking(move || drop(old));
        }
        true
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    pub(crate) fn clearing(&self) -> Invalidation {
        Invalidation::new(
            self.hub.clone(),
            Ok(Target::Preload(self.name.clone())),
            CLEAR_MEMORY,
            self.fault.clone(),
        )
    }

    pub(crate) async fn clear(&self) -> Result<(), Error> {
        self.clearing().finish().await
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats.read(self.size())
    }
}

impl<V: Value> Listener for Preload<V> {
    fn hear(&self, news: News<'_>) {
        if let News::InDoubt(until) = news {
            return self.doubt.extend(until, &self.hub, &self.name);
        } else if matches!(news, News::Cleared) {
            let mut state = self.state.lock();
            (state.clears, state.building) = (state.clears + 1, None);
            drop(state);
            self.swap(None, |_| true);
            self.doubt.restart_wait(&self.hub, &self.name);
        }
        if !matches!(news, News::Changed(_)) {
            self.must_check.store(true, Relaxed);
            self.changed.notify_waiters();
        }
        self.news.notify_one();
    }
}

/// Runs heavy work away from the runtime's threads. Gives `None` if it panics.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}
