//! Making a new snapshot. Only the holder of the lease publishes, so an older build never wins.

use std::sync::Arc;
use std::time::Duration;

use super::store::LEASE;
use super::{Loaded, Preload, off_thread};
use crate::engine::{Returns, Value};
use crate::observe::{Count, Outcome, observe_load};
use crate::{Error, LoadError};

/// How often a caller who waits for the first load asks Redis again, in case a notice was lost.
const POLL: Duration = Duration::from_millis(200);
/// After this long, it takes the lease from a first load that may be hung.
const PATIENCE: Duration = Duration::from_secs(600);

/// The lease, on this node and in Redis. Dropping it gives it back, with whatever was written.
pub(crate) struct Build<V: Value> {
    preload: Arc<Preload<V>>,
    id: u64,
    token: Option<String>,
    /// Whether Redis may hold something of this build.
    in_redis: bool,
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
        let value = build.watch(load).await.map_err(LoadError::Origin)?;
        Ok(build.publish(value).await?)
    }

    /// The snapshot. If no node has one, one caller in the fleet runs `load`.
    pub(crate) async fn get<R: Returns<V>>(self: &Arc<Self>, load: impl Future<Output = R>) -> R {
        let impatient_at = self.hub.node.clock.now() + PATIENCE;
        let (mut outcome, mut reason) = (Outcome::SharedHit, "fresh");
        let build = loop {
            let changed = self.changed.notified();
            self.sync().await;
            if let Some(loaded) = self.current() {
                self.stats.record(&self.name, outcome, reason);
                return R::from_result(Ok(loaded.value.clone()));
            }
            let force = self.fault.is_some() || self.hub.node.clock.now() >= impatient_at;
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
        let value = match build.watch(async { load.await.into_result() }).await {
            Ok(value) => value,
            Err(error) => return R::from_result(Err(error)),
        };
        build.publish_or_keep(value.clone()).await;
        R::from_result(Ok(value))
    }

    /// Puts a snapshot back into a Redis that has lost it, unless another node is doing so.
    pub async fn rebuild<R: Returns<V>>(self: Arc<Self>, load: impl Future<Output = R>) {
        if let Some(mut build) = self.start(false)
            && build.lease(false).await == Ok(true)
            && let Some(value) =
                build.watch(async { load.await.into_result().map_err(drop) }).await.ok()
        {
            build.publish_or_keep(value).await;
        }
    }

    /// Takes this node's lease, from another build only by `force`.
    fn start(self: &Arc<Self>, force: bool) -> Option<Build<V>> {
        let mut state = self.state.lock();
        (force || state.building.is_none()).then(|| {
            let id = *state.building.insert(self.hub.node.nonce());
            Build { preload: self.clone(), id, token: None, in_redis: false }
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
        Ok(self.in_redis)
    }

    /// Runs `load`, and renews the lease meanwhile.
    async fn watch<T, E>(&self, load: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.preload.stats.bump(Count::Load);
        let load = observe_load(&self.preload.name, &self.preload.hub.node.clock, 1, false, load);
        self.renewing(load).await.inspect_err(|_| self.preload.stats.bump(Count::LoadError))
    }

    async fn renewing<F: Future>(&self, work: F) -> F::Output {
        let renewals = async {
            while let Some((store, token)) = self.preload.store.as_ref().zip(self.token.as_ref()) {
                tokio::time::sleep(LEASE / 3).await;
                // A lease that is lost shows when the build writes.
                let _ = store.run(store.request("renew", token)).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            output = work => output,
            never = renewals => never,
        }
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
        let bytes = self.renewing(off_thread(move || encode(&value.value))).await;
        store
            .upload(token, &bytes.ok_or(Error::Value("its `Serialize` panicked".into()))??)
            .await?;
        // No check of Redis may come between the publishing and this node's own swap.
        let _syncing = self.renewing(preload.syncing.lock()).await;
        let clears = preload.state.lock().clears;
        store.publish(token, self.id).await?;
        self.in_redis = false;
        preload
            .swap(Some(loaded), |state| state.clears == clears)
            .then_some(())
            .ok_or(Error::Superseded)
    }

    /// Swaps the snapshot in on this node alone, if the build still has this node's lease.
    fn install(&self, loaded: Arc<Loaded<V>>) -> Result<(), Error> {
        let allowed = self.preload.fault.is_none()
            && self.preload.swap(Some(loaded), |state| state.building == Some(self.id));
        allowed.then_some(()).ok_or(Error::Superseded)
    }
}

impl<V: Value> Drop for Build<V> {
    fn drop(&mut self) {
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
