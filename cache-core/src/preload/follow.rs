//! Keeps a node's snapshot in step with Redis, and Redis from going back to an older one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::store::{Published, Store};
use super::{Loaded, Preload, State, off_thread};
use crate::codec::Unreadable;
use crate::observe::Count;
use crate::{RedisError, Value};

impl<V: Value> Preload<V> {
    /// Follows Redis in the background, so that readers never wait for it.
    pub(super) async fn watch(preload: Weak<Self>, news: Arc<Notify>, mut pause: Duration) {
        loop {
            let _ = tokio::time::timeout(pause, news.notified()).await;
            let Some(preload) = preload.upgrade() else { return };
            let period = Duration::from_millis(10).max(*preload.local_ttl.1.lock());
            pause = if preload.sync().await { period } else { period.min(Duration::from_secs(1)) };
        }
    }

    /// Catches up with Redis, and says whether it could be asked.
    pub(super) async fn sync(self: &Arc<Self>) -> bool {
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

    /// Takes the newest snapshot that this code can read.
    async fn fetch(self: &Arc<Self>, store: &Store) -> Result<(), RedisError> {
        let clears = self.state.lock().clears;
        let uncleared = |state: &State| state.clears == clears;
        let mut incomplete = None;
        loop {
            let (slots, cleared_at) = store.check().await?;
            let (held, newest) = (self.current(), self.choose(&slots, cleared_at));
            let Some(published) = newest else {
                if held.is_some_and(|held| held.cleared_at < cleared_at) {
                    self.swap(None, uncleared);
                }
                self.missing.store(self.may_rebuild() && self.current.load().is_some(), Relaxed);
                return Ok(());
            };
            if held.as_ref().is_some_and(|held| held.version == published.build) {
                return Ok(());
            }
            // A Redis that restarts from a file brings back what was cleared or replaced since.
            let last_clear = self.state.lock().last_clear;
            if last_clear.is_some_and(|(at, seen)| cleared_at < at && published.born_by < seen) {
                let (clearing, remote) = (self.clearing(), store.remote.clone());
                remote.spawn(clearing.committed());
                return Ok(());
            }
            if let Some(held) =
                held.filter(|held| held.slot.is_some() && published.born_by < held.born)
            {
                self.state.lock().useless[published.slot] = Some((published.build, false));
                store.remote.spawn(self.clone().republish(held));
                return Ok(());
            }
            let value = match store.download(published).await? {
                // Chunks vanish when a newer snapshot is published.
                None if incomplete.replace(published.build) != Some(published.build) => continue,
                None => Err(Unreadable::Damaged),
                Some(chunks) => {
                    let decode = self.format.decode.clone();
                    off_thread(move || decode(&chunks.concat()))
                        .await
                        .unwrap_or(Err(Unreadable::Damaged))
                }
            };
            match value {
                Ok(value) => {
                    let (version, born, slot) =
                        (published.build, published.born, Some(published.slot));
                    self.swap(
                        Some(Arc::new(Loaded {
                            value: value.into(),
                            version,
                            born,
                            slot,
                            cleared_at,
                        })),
                        uncleared,
                    );
                    return Ok(());
                }
                Err(problem) => {
                    tracing::warn!(
                        cache = &*self.name,
                        "the snapshot in Redis is damaged, or is of another type"
                    );
                    self.stats.bump(Count::Unreadable);
                    self.state.lock().useless[published.slot] =
                        Some((published.build, problem == Unreadable::OtherShape));
                }
            }
        }
    }

    /// The newest snapshot that may be of use. It also picks the slot for this node's next build, so
    /// that old and new code each keep one during a deploy.
    fn choose(&self, slots: &[Option<Published>], cleared_at: u64) -> Option<Published> {
        let mut state = self.state.lock();
        if state.last_clear.map_or(0, |(at, _)| at) < cleared_at {
            state.last_clear = Some((cleared_at, self.hub.node.clock.now()));
        }
        let verdict = |published: &Published| {
            state.useless[published.slot].filter(|(build, _)| *build == published.build)
        };
        let newest = slots
            .iter()
            .flatten()
            .filter(|published| verdict(published).is_none())
            .max_by_key(|published| published.born)
            .copied();
        let free = slots.iter().position(|slot| {
            slot.as_ref()
                .is_none_or(|published| verdict(published).is_some_and(|(_, is_in_use)| !is_in_use))
        });
        let oldest = slots
            .iter()
            .flatten()
            .min_by_key(|published| published.born)
            .map(|published| published.slot);
        state.slot = newest.map(|published| published.slot).or(free).or(oldest).unwrap_or(0);
        newest
    }
}
