//! Making a new snapshot. Only the holder of the lease publishes, so an older build never wins.

use std::sync::Arc;
use std::time::Duration;

use tracing::Instrument;

use super::follow::Unfollowed;
use super::store::LEASE;
use super::{Loaded, Preload, off_thread};
use crate::engine::MAX_FAILURES;
use crate::front::Returns;
use crate::observe::{Count, Outcome};
use crate::redis::Renewal;
use crate::{Error, LoadError, Value};

/// How often a caller who waits for the first load asks Redis again, in case a notice was lost.
const POLL: Duration = Duration::from_millis(200);
/// After this long, one caller on the node takes the lease from a first load that may be hung. Each
/// time doubles it, so that a load that is merely slow gets to finish.
pub(super) const PATIENCE: Duration = Duration::from_secs(600);

/// The lease, on this node and in Redis. Dropping it gives it back, with whatever was written.
pub(crate) struct Build<V: Value> {
    preload: Arc<Preload<V>>,
    pub(super) id: u64,
    token: Option<String>,
    /// Whether Redis may hold something of this build.
    in_redis: bool,
    /// This node's snapshot when the build began.
    replaces: Option<u64>,
    /// A snapshot that need not keep it from taking the lease.
    pub(super) may_replace: Option<u64>,
    /// When its value was loaded, or zero for a new one, and the last change that the value has.
    loaded_at: u64,
    position: u64,
    slot: usize,
    cleared_at: u64,
    /// How many clears this node had heard of when the build began.
    clears: u64,
}

impl<V: Value> Preload<V> {
    /// Replaces the snapshot on every node with what `load` gives.
    pub(crate) async fn reload<E>(
        self: &Arc<Self>,
        load: impl Future<Output = Result<V, E>>,
    ) -> Result<(), LoadError<E>> {
        if let Some(fault) = &self.fault {
            return Err(Error::Config(fault.clone()).into());
        }
        // That finds the slot which this code uses.
        self.sync().await;
        let mut build = self.start(true).ok_or(Error::Superseded)?;
        if !build.lease(true).await.map_err(Error::Redis)? {
            return Err(Error::Superseded.into());
        }
        let value = self.run(load).await.map_err(LoadError::Origin)?;
        Ok(build.publish(value).await?)
    }

    /// The snapshot. If no node has one, one caller in the fleet runs `load`.
    pub(crate) async fn get<R: Returns<V>>(self: &Arc<Self>, load: impl Future<Output = R>) -> R {
        let failures = self.state.lock().failures;
        let clears = self.state.lock().clears;
        let (mut outcome, mut reason) = (Outcome::SharedHit, "fresh");
        let build = loop {
            let changed = self.changed.notified();
            self.sync().await;
            if let Some(loaded) = self.current().and_then(|_| self.witnessed()) {
                self.stats.record(&self.name, outcome, reason);
                return R::from_result(Ok(V::clone(&loaded.value)));
            }
            let overtaken = self.overtaken.lock().clone().filter(|(before, _)| clears <= *before);
            if let Some((_, value)) = overtaken.filter(|_| outcome == Outcome::Wait) {
                self.stats.record(&self.name, outcome, reason);
                crate::context::note_declined(&self.name);
                return R::from_result(Ok(V::clone(&value)));
            }
            if self.state.lock().failures >= failures + MAX_FAILURES as usize {
                self.stats.record(&self.name, Outcome::Pass, "loads_failing");
                crate::context::note_declined(&self.name);
                return R::from_result(self.run(async { load.await.into_result() }).await);
            }
            let force = self.fault.is_some() || self.has_lost_patience();
            // Without Redis, each node loads for itself.
            if let Some(mut build) = self.start(force)
                && build.lease(force).await.unwrap_or(true)
            {
                break build;
            }
            (outcome, reason) = (Outcome::Wait, "another_load");
            let _ = tokio::time::timeout(POLL, changed).await;
        };
        self.stats.record(&self.name, Outcome::Miss, "absent");
        let value = match self.run(async { load.await.into_result() }).await {
            Ok(value) => value,
            Err(error) => return R::from_result(Err(error)),
        };
        let id = build.id;
        build.publish_or_keep(value.clone()).await;
        if self.witnessed().is_none_or(|loaded| loaded.version != id) {
            // The value was not kept, so nothing that is made from it may be.
            crate::context::note_declined(&self.name);
        }
        R::from_result(Ok(value))
    }

    /// Puts this node's snapshot in Redis, with its changes merged in. It takes the place of its own
    /// build, of an older one, or of none.
    pub(super) async fn republish(self: Arc<Self>, held: Arc<Loaded<V>>) {
        self.state.lock().slot = held.slot.unwrap_or(0);
        let Some(mut build) = self.start(false) else { return };
        build.may_replace = Some(held.version);
        if build.lease(false).await == Ok(true) && build.cleared_at <= held.cleared_at {
            (build.loaded_at, build.position) = (held.loaded_at, held.position);
            let _ = build.send(held.value.clone()).await;
        }
    }

    fn has_lost_patience(&self) -> bool {
        let (now, mut state) = (self.hub.node.clock.now(), self.state.lock());
        let (since, takeovers) = state.waiting.get_or_insert((now, 0));
        let has_lost = now >= *since + PATIENCE * (1 << (*takeovers).min(8));
        if has_lost {
            (*since, *takeovers) = (now, *takeovers + 1);
        }
        has_lost
    }

    pub(super) async fn run<T, E>(&self, load: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.stats.bump(Count::Load);
        let (started, span) = (
            self.hub.node.clock.now(),
            tracing::info_span!("cache_load", cache = &*self.name, keys = 1, refresh = false),
        );
        let result = crate::untracked(load).instrument(span).await;
        self.load_timer.record(self.hub.node.clock.now(), started);
        result.inspect_err(|_| {
            self.stats.bump(Count::LoadError);
            let mut state = self.state.lock();
            (state.failures, state.waiting) = (state.failures + 1, None);
        })
    }

    /// Takes this node's lease, from another build only by `force`.
    pub(super) fn start(self: &Arc<Self>, force: bool) -> Option<Build<V>> {
        let mut state = self.state.lock();
        (force || state.building.is_none()).then(|| {
            let id = *state.building.insert(self.hub.node.nonce());
            state.changed_while_building.clear();
            Build {
                may_replace: None,
                loaded_at: 0,
                position: 0,
                preload: self.clone(),
                id,
                token: None,
                in_redis: false,
                replaces: self.version(),
                slot: state.slot,
                clears: state.clears,
                cleared_at: state.last_clear.map_or(0, |(at, _)| at),
            }
        })
    }
}

impl<V: Value> Build<V> {
    /// Takes the fleet's lease, and says whether the build may go ahead.
    pub(super) async fn lease(&mut self, force: bool) -> Result<bool, crate::RedisError> {
        let Some(store) = &self.preload.store else {
            return Ok(force || self.preload.version() == self.may_replace);
        };
        let useless = self.preload.state.lock().useless[self.slot].map(|(build, _)| build);
        let ignored =
            useless.or(self.may_replace).map_or(String::new(), |build| format!("{build:016x}"));
        self.in_redis = store.remote.link.outage().is_none();
        let request = store.request(
            self.slot,
            if force { "seize" } else { "take" },
            &format!("{:016x}", self.id),
        );
        let state = store.run(self.slot, request.arg(ignored)).await?;
        (self.token, self.cleared_at, self.position) = (state.token, state.cleared_at, state.head);
        self.in_redis = self.token.is_some();
        if let Some(token) = &self.token {
            let renewal = Renewal::Request(store.request(self.slot, "renew", token).into());
            store.remote.keep_lease(self.id, renewal, LEASE, cache_options::LONGEST);
        }
        Ok(self.in_redis)
    }

    async fn publish(mut self, value: V) -> Result<(), Error> {
        self.send(value.into()).await
    }

    /// For a reader, whom no failure of Redis may reach.
    pub(super) async fn publish_or_keep(mut self, value: V) {
        let value = Arc::new(value);
        match self.send(value.clone()).await {
            Ok(()) => {}
            Err(Error::Superseded) if self.preload.current().is_none() => {
                *self.preload.overtaken.lock() = Some((self.clears, value))
            }
            Err(Error::Superseded) => {}
            // Redis would bring back its older snapshot, and only it knows the changes made meanwhile.
            Err(Error::Redis(error))
                if self.preload.current().is_some_and(|held| held.slot.is_some()) =>
            {
                tracing::warn!(cache = &*self.preload.name, %error, "a reload is not published");
            }
            Err(error) => {
                let cache = &*self.preload.name;
                if !matches!(error, Error::Value(_)) {
                    tracing::warn!(cache, %error, "preloaded data is kept on this node only");
                } else if !std::mem::replace(&mut self.preload.state.lock().is_unshareable, true) {
                    tracing::error!(cache, %error, "preloaded data stays in this process");
                }
                let _ = self.install(value).await;
            }
        }
    }

    async fn send(&mut self, value: Arc<V>) -> Result<(), Error> {
        let preload = self.preload.clone();
        let Some(store) = &preload.store else { return self.install(value).await };
        let token = self
            .token
            .as_deref()
            .ok_or(crate::RedisError::Unreachable("the lease could not be taken".into()))?;
        let (encode, shared) = (preload.format.encode.clone(), value.clone());
        let bytes = off_thread(move || encode(&shared))
            .await
            .ok_or(Error::Value("its `Serialize` panicked".into()))?;
        store
            .upload(
                self.slot,
                token,
                &bytes.map_err(|problem| Error::Value(problem.to_string().into()))?,
            )
            .await?;
        // No check of Redis may come between the publishing and this node's own swap.
        let _syncing = preload.syncing.lock().await;
        let clears = preload.state.lock().clears;
        let unfollowed = Unfollowed::new(&preload);
        let published =
            store.publish(self.slot, (token, self.id), (self.loaded_at, self.position)).await?;
        self.in_redis = false;
        preload.state.lock().useless[self.slot] = None;
        let mut loaded = Loaded::published(value, &published, self.cleared_at);
        if published.head != published.start {
            // If the changes cannot be had now, the watcher fetches the snapshot with them.
            let with_log = preload.with_log(store, loaded).await.ok().and_then(Result::ok);
            let Some(with_log) = with_log else { return Ok(()) };
            loaded = with_log;
        }
        let is_swapped = preload.swap(Some(loaded.into()), |state| state.clears == clears);
        unfollowed.followed();
        is_swapped.then_some(()).ok_or(Error::Superseded)
    }

    /// Swaps the snapshot in on this node alone, if the build still has this node's lease and no newer
    /// snapshot has come from Redis.
    async fn install(&self, value: Arc<V>) -> Result<(), Error> {
        let loaded = Loaded {
            value,
            version: self.id,
            born: self.preload.hub.node.clock.now(),
            slot: None,
            cleared_at: self.cleared_at,
            loaded_at: 0,
            start: 0,
            position: 0,
            log_weight: 0,
            lacks_changes: false,
        };
        let _syncing = self.preload.syncing.lock().await;
        let changes = self.preload.state.lock().changed_while_building.clone();
        let loaded = Arc::new(self.preload.changed_by(&loaded, changes, 0).await?);
        let allowed = self.preload.fault.is_none()
            && self.preload.swap(Some(loaded), |state| {
                state.building == Some(self.id) && self.preload.version() == self.replaces
            });
        allowed.then_some(()).ok_or(Error::Superseded)
    }
}

impl<V: Value> Drop for Build<V> {
    fn drop(&mut self) {
        self.preload.store.iter().for_each(|store| store.remote.drop_lease(self.id));
        let mut state = self.preload.state.lock();
        if state.building.take_if(|building| *building == self.id).is_some() {
            state.changed_while_building = Vec::new();
        }
        drop(state);
        match &self.preload.store {
            Some(store) if self.in_redis => store.abandon(self.slot, self.id),
            // A build that was refused the lease has nothing to tell those who wait.
            Some(store) if self.token.is_none() && store.remote.link.outage().is_none() => return,
            _ => {}
        }
        self.preload.changed.notify_waiters();
    }
}
