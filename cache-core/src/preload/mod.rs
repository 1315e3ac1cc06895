//! One large value that every node holds whole, and that is replaced whole.

mod build;
mod managed;
mod members;
mod set;
mod store;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::members::Member;
pub use self::set::{PreloadedSet, Progress, Snapshot};
use self::store::{Published, Store};
use crate::backend::{Hub, Identity, Managed, Owner};
use crate::clock::Instant;
use crate::codec::Codec;
use crate::engine::Value;
use crate::node::{Listener, News, Target, Topic};
use crate::observe::{Count, Counters, Outcome};
use crate::policy::Settings;
use crate::{Backend, ConfigError, Error, Invalidation, RedisError, Stats};

/// How long Redis remembers a clear, for nodes that were cut off when it happened.
const CLEAR_MEMORY: Duration = Duration::from_secs(7 * 86_400);

/// One preloaded value on one node.
pub struct Preload<V> {
    current: ArcSwapOption<Loaded<V>>,
    stats: Counters,
    /// This node has a snapshot that Redis does not.
    missing: AtomicBool,
    name: Arc<str>,
    hub: Arc<Hub>,
    store: Option<Store>,
    codec: Codec<V>,
    /// How many items a value has.
    len: fn(&V) -> usize,
    fault: Option<ConfigError>,
    /// As the code has it, and with the config file's change.
    local_ttl: (Duration, Mutex<Duration>),
    state: Mutex<State>,
    /// Held while this node's snapshot is compared with Redis's. It says when that last began.
    syncing: tokio::sync::Mutex<Instant>,
    /// Wakes those who wait for a first load.
    changed: Notify,
    /// Wakes the watcher.
    news: Arc<Notify>,
}

pub(crate) struct Loaded<V> {
    value: V,
    version: u64,
    born: Instant,
}

#[derive(Default)]
struct State {
    /// The build that has this node's lease.
    building: Option<u64>,
    clears: u64,
    /// A snapshot in Redis that this code cannot decode.
    unreadable: Option<u64>,
    /// How many loads have failed on this node.
    failures: usize,
    /// Since when callers have waited for a first load, and how often one has been taken over.
    waiting: Option<(Instant, u32)>,
    last_rebuild: Option<Instant>,
}

impl Backend {
    pub(crate) fn preload<V: Value>(
        &self,
        name: &str,
        owner: Owner,
        settings: Settings,
        codec: Codec<V>,
        len: fn(&V) -> usize,
    ) -> Arc<Preload<V>> {
        let make =
            || self.registry().enlist(Preload::new(self.hub(), name, Ok(&settings), codec, len));
        self.registry()
            .claim(name, Identity { owner, settings: settings.clone() }, make)
            .unwrap_or_else(|fault| self.faulty_preload(name, fault, codec))
    }

    pub(crate) fn faulty_preload<V: Value>(
        &self,
        name: &str,
        fault: ConfigError,
        codec: Codec<V>,
    ) -> Arc<Preload<V>> {
        tracing::error!(cache = name, error = %fault, "the preloaded data is misconfigured, so it is never kept");
        Preload::new(self.hub(), name, Err(fault), codec, |_| 0)
    }
}

impl<V: Value> Preload<V> {
    fn new(
        hub: &Arc<Hub>,
        name: &str,
        settings: Result<&Settings, ConfigError>,
        codec: Codec<V>,
        len: fn(&V) -> usize,
    ) -> Arc<Self> {
        let name: Arc<str> = name.into();
        let shared = hub.remote.as_ref().zip(settings.as_ref().ok().copied());
        let local_ttl = shared.map_or(Duration::ZERO, |(_, settings)| settings.local_ttl);
        let preload = Arc::new(Self {
            current: ArcSwapOption::empty(),
            stats: Counters::default(),
            missing: AtomicBool::new(false),
            store: shared.map(|(remote, settings)| Store::new(remote, &name, settings.version)),
            name: name.clone(),
            hub: hub.clone(),
            codec,
            len,
            local_ttl: (local_ttl, Mutex::new(local_ttl)),
            fault: settings.err(),
            state: Mutex::default(),
            syncing: Instant::LONG_AGO.into(),
            changed: Notify::new(),
            news: Arc::default(),
        });
        hub.node.listen(Topic::Preload(name), Arc::downgrade(&preload) as Weak<Self>);
        if let Some((remote, _)) = shared {
            remote.spawn_daemon(Self::watch(
                Arc::downgrade(&preload),
                preload.news.clone(),
                local_ttl,
            ));
        }
        preload
    }

    /// Follows Redis in the background, so that readers never wait for it.
    async fn watch(preload: Weak<Self>, news: Arc<Notify>, mut pause: Duration) {
        loop {
            let _ = tokio::time::timeout(pause, news.notified()).await;
            let Some(preload) = preload.upgrade() else { return };
            let period = Duration::from_millis(10).max(*preload.local_ttl.1.lock());
            pause = if preload.sync().await { period } else { period.min(Duration::from_secs(1)) };
        }
    }

    #[inline]
    pub(crate) fn read<R>(&self, read: impl FnOnce(&V) -> R) -> Option<R> {
        let found = self.current.load().as_ref().map(|loaded| read(&loaded.value));
        found.inspect(|_| self.stats.record(&self.name, Outcome::LocalHit, "fresh"))
    }

    fn current(&self) -> Option<Arc<Loaded<V>>> {
        self.current.load_full()
    }

    fn version(&self) -> Option<u64> {
        self.current.load().as_ref().map(|loaded| loaded.version)
    }

    /// Whether Redis has lost the snapshot. Of the callers who could rebuild it, one is told so.
    #[inline]
    pub(crate) fn take_missing(&self) -> bool {
        self.missing.load(Relaxed) && self.missing.swap(false, Relaxed)
    }

    #[inline]
    pub(crate) fn is_missing(&self) -> bool {
        self.missing.load(Relaxed)
    }

    /// Without a pause, nodes whose rebuilds fail would prompt each other for ever.
    fn may_rebuild(&self) -> bool {
        let (last, pause) = (self.state.lock().last_rebuild, *self.local_ttl.1.lock());
        last.is_none_or(|last| self.hub.node.clock.now() >= last + pause)
    }

    /// Catches up with Redis, and says whether it could be asked.
    async fn sync(&self) -> bool {
        let Some(store) = &self.store else { return true };
        let asked = self.hub.node.clock.now();
        let mut last_began = self.syncing.lock().await;
        if *last_began > asked {
            return true;
        }
        let began = self.hub.node.clock.now();
        let outcome = self.fetch(store).await;
        match &outcome {
            Ok(()) => *last_began = began,
            Err(_) => self.stats.bump(Count::RedisError),
        }
        outcome.is_ok()
    }

    async fn fetch(&self, store: &Store) -> Result<(), RedisError> {
        let clears = self.state.lock().clears;
        let uncleared = |state: &State| state.clears == clears;
        let mut incomplete = None;
        loop {
            let state = store.run(store.request("check", "")).await?;
            let unreadable = self.state.lock().unreadable;
            let Some(published) =
                state.published.filter(|published| Some(published.build) != unreadable)
            else {
                if state.cleared && state.published.is_none() {
                    self.swap(None, uncleared);
                }
                self.missing.store(self.may_rebuild() && self.current.load().is_some(), Relaxed);
                return Ok(());
            };
            if self.version() == Some(published.build) {
                return Ok(());
            }
            let loaded = match store.download(published).await? {
                // Chunks vanish when a newer snapshot is published.
                None if incomplete.replace(published.build) != Some(published.build) => continue,
                None => None,
                Some(chunks) => self.decode(published, chunks).await,
            };
            if loaded.is_some() {
                self.swap(loaded, uncleared);
                return Ok(());
            }
            tracing::warn!(
                cache = &*self.name,
                "the snapshot in Redis is damaged, or is of another type"
            );
            self.stats.bump(Count::Unreadable);
            self.state.lock().unreadable = Some(published.build);
        }
    }

    async fn decode(&self, published: Published, chunks: Vec<Vec<u8>>) -> Option<Arc<Loaded<V>>> {
        let (decode, born) = (self.codec.decode, self.hub.node.clock.now() - published.age);
        let value = off_thread(move || decode(&chunks.concat())).await??;
        Some(Arc::new(Loaded { value, version: published.build, born }))
    }

    /// Replaces this node's snapshot if `allowed`, and says whether it did.
    fn swap(&self, loaded: Option<Arc<Loaded<V>>>, allowed: impl FnOnce(&State) -> bool) -> bool {
        let mut state = self.state.lock();
        if !allowed(&state) {
            return false;
        }
        state.waiting = None;
        let arrived = loaded.is_some();
        let old = self.current.swap(loaded);
        self.missing.store(false, Relaxed);
        drop(state);
        if arrived {
            self.changed.notify_waiters();
        }
        // Freeing millions of elements takes a while.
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
        if matches!(news, News::Cleared) {
            let mut state = self.state.lock();
            (state.clears, state.building) = (state.clears + 1, None);
            drop(state);
            self.swap(None, |_| true);
        }
        self.news.notify_one();
        self.changed.notify_waiters();
    }
}

/// Runs heavy work away from the runtime's threads. Gives `None` if it panics.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}
