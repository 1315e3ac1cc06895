//! Making a new snapshot. Only the holder of the lease publishes, so an older build never wins.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::store::LEASE;
use super::{Loaded, Preload, off_thread};
use crate::engine::{MAX_FAILURES, Returns, Value};
use crate::observe::{Count, Outcome, observe_load};
use crate::{Error, LoadError};

/// How often a caller who waits for the first load asks Redis again, in case a notice was lost.
const POLL: Duration = Duration::from_millis(200);
/// After this long, one caller on the node takes the lease from a first load that may be hung. Each
/// time doubles it, so that a load that is merely slow gets to finish.
const PATIENCE: Duration = Duration::from_secs(600);

/// The lease, on this node and in Redis. Dropping it gives it back, with whatever was written.
pub(crate) struct Build<V: Value> {
    preload: Arc<Preload<V>>,
    id: u64,
    token: Option<String>,
    /// Whether Redis may hold something of this build.
    in_redis: bool,
    /// This node's snapshot when the build began.
    replaces: Option<u64>,
    ended: CancellationToken,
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
        let (mut outcome, mut reason) = (Outcome::SharedHit, "fresh");
        let build = loop {
            let changed = self.changed.notified();
            self.sync().await;
            if let Some(loaded) = self.current() {
                self.stats.record(&self.name, outcome, reason);
                return R::from_result(Ok(loaded.value.clone()));
            }
            if self.state.lock().failures >= failures + MAX_FAILURES {
                self.stats.record(&self.name, Outcome::Pass, "loads_failing");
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
        build.publish_or_keep(value.clone()).await;
        R::from_result(Ok(value))
    }

    /// Puts a snapshot back into a Redis that has lost it, unless another node is doing so.
    pub async fn rebuild<R: Returns<V>>(self: Arc<Self>, load: impl Future<Output = R>) {
        if let Some(mut build) = self.start(false)
            // The caller may have been told to before the last rebuild began.
            && self.may_rebuild()
            && build.lease(false).await == Ok(true)
        {
            self.state.lock().last_rebuild = Some(self.hub.node.clock.now());
            if let Ok(value) = self.run(async { load.await.into_result().map_err(drop) }).await {
                build.publish_or_keep(value).await;
            }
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

    async fn run<T, E>(&self, load: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.stats.bump(Count::Load);
        observe_load(&self.name, &self.hub.node.clock, 1, false, load).await.inspect_err(|_| {
            self.stats.bump(Count::LoadError);
            let mut state = self.state.lock();
            (state.failures, state.waiting) = (state.failures + 1, None);
        })
    }

    /// Takes this node's lease, from another build only by `force`.
    fn start(self: &Arc<Self>, force: bool) -> Option<Build<V>> {
        let mut state = self.state.lock();
        (force || state.building.is_none()).then(|| {
            let id = *state.building.insert(self.hub.node.nonce());
            Build {
                preload: self.clone(),
                id,
                token: None,
                in_redis: false,
                replaces: self.version(),
                ended: CancellationToken::new(),
            }
        })
    }
}

impl<V: Value> Build<V> {
    /// Takes the fleet's lease, and says whether the build may go ahead.
    async fn lease(&mut self, force: bool) -> Result<bool, crate::RedisError> {
        let Some(store) = &self.preload.store else {
            return Ok(force || self.preload.current().is_none());
        };
        let unreadable = self
            .preload
            .state
            .lock()
            .unreadable
            .map_or(String::new(), |build| format!("{build:016x}"));
        self.in_redis = store.remote.link.outage().is_none();
        let request =
            store.request(if force { "seize" } else { "take" }, &format!("{:016x}", self.id));
        self.token = store.run(request.arg(unreadable)).await?.token;
        self.in_redis = self.token.is_some();
        if let Some(token) = &self.token {
            // In a task of its own, since a loader may compute for long without yielding.
            let (remote, renewal) = (store.remote.clone(), store.request("renew", token));
            store.remote.spawn_daemon(
                self.ended
                    .clone()
                    .run_until_cancelled_owned(async move {
                        loop {
                            tokio::time::sleep(LEASE / 3).await;
                            // A lease that is lost shows when the build writes.
                            let _ = remote.link.run::<()>(&renewal).await;
                        }
                    })
                    .map(drop),
            );
        }
        Ok(self.in_redis)
    }

    async fn publish(mut self, value: V) -> Result<(), Error> {
        let loaded = self.loaded(value);
        self.send(loaded).await
    }

    /// For a reader, whom no failure of Redis may reach.
    async fn publish_or_keep(mut self, value: V) {
        let loaded = self.loaded(value);
        match self.send(loaded.clone()).await {
            Ok(()) | Err(Error::Superseded) => {}
            Err(error) => {
                tracing::warn!(cache = &*self.preload.name, %error, "preloaded data is kept on this node only");
                let _ = self.install(loaded);
            }
        }
    }

    fn loaded(&self, value: V) -> Arc<Loaded<V>> {
        Arc::new(Loaded { value, version: self.id, born: self.preload.hub.node.clock.now() })
    }

    async fn send(&mut self, loaded: Arc<Loaded<V>>) -> Result<(), Error> {
        let preload = self.preload.clone();
        let Some(store) = &preload.store else { return self.install(loaded) };
        let token = self
            .token
            .as_deref()
            .ok_or(crate::RedisError::Unreachable("the lease could not be taken".into()))?;
        let (encode, value) = (preload.codec.encode, loaded.clone());
        let bytes = off_thread(move || encode(&value.value)).await;
        store
            .upload(token, &bytes.ok_or(Error::Value("its `Serialize` panicked".into()))??)
            .await?;
        // No check of Redis may come between the publishing and this node's own swap.
        let _syncing = preload.syncing.lock().await;
        let clears = preload.state.lock().clears;
        store.publish(token, self.id).await?;
        self.in_redis = false;
        preload
            .swap(Some(loaded), |state| state.clears == clears)
            .then_some(())
            .ok_or(Error::Superseded)
    }

    /// Swaps the snapshot in on this node alone, if the build still has this node's lease and no newer
    /// snapshot has come from Redis.
    fn install(&self, loaded: Arc<Loaded<V>>) -> Result<(), Error> {
        let allowed = self.preload.fault.is_none()
            && self.preload.swap(Some(loaded), |state| {
                state.building == Some(self.id) && self.preload.version() == self.replaces
            });
        allowed.then_some(()).ok_or(Error::Superseded)
    }
}

impl<V: Value> Drop for Build<V> {
    fn drop(&mut self) {
        self.ended.cancel();
        self.preload.state.lock().building.take_if(|building| *building == self.id);
        match &self.preload.store {
            Some(store) if self.in_redis => store.abandon(self.id),
            // A build that was refused the lease has nothing to tell those who wait.
            Some(store) if self.token.is_none() && store.remote.link.outage().is_none() => return,
            _ => {}
        }
        self.preload.changed.notify_waiters();
    }
}
