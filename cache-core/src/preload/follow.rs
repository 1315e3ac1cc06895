//! Keeps a node's snapshot in step with Redis, and Redis from going back to an older one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::store::{Published, Store};
use super::{Loaded, Preload, State, off_thread};
use crate::clock::Instant;
use crate::codec::Unreadable;
use crate::observe::Count;
use crate::{RedisError, Value};

impl<V> Loaded<V> {
    pub(super) fn published(value: Arc<V>, published: &Published, cleared_at: u64) -> Self {
        let &Published { build, slot, born, loaded_at, start, .. } = published;
        Self {
            value,
            version: build,
            born,
            slot: Some(slot),
            cleared_at,
            loaded_at,
            start,
            position: start,
            log_weight: 0,
            lacks_changes: false,
        }
    }

    fn is_newer_than(&self, published: &Published) -> bool {
        if self.loaded_at == published.loaded_at {
            published.start < self.start || published.head < self.position
        } else {
            self.slot.is_some() && published.born_by < self.born
        }
    }
}

/// A write to Redis that this node has yet to follow. No notice tells a node of its own writes, so
/// if the caller leaves or the reply is lost, this has the watcher look.
pub(super) struct Unfollowed<'a, V>(Option<&'a Preload<V>>);

impl<'a, V> Unfollowed<'a, V> {
    pub(super) fn new(preload: &'a Preload<V>) -> Self {
        Self(Some(preload))
    }

    pub(super) fn followed(mut self) {
        self.0 = None;
    }
}

impl<V> Drop for Unfollowed<'_, V> {
    fn drop(&mut self) {
        if let Some(preload) = self.0 {
            preload.must_check.store(true, Relaxed);
            preload.news.notify_one();
        }
    }
}

impl<V: Value> Preload<V> {
    /// Follows Redis in the background, so that readers never wait for it.
    pub(super) async fn watch(preload: Weak<Self>, news: Arc<Notify>, mut pause: Duration) {
        loop {
            let has_news = tokio::time::timeout(pause, news.notified()).await.is_ok();
            let Some(preload) = preload.upgrade() else { return };
            let period = Duration::from_millis(10).max(preload.timing.lock().local_ttl);
            let is_in_step = match &preload.store {
                Some(store) if !preload.must_check.swap(false, Relaxed) && has_news => {
                    let _syncing = preload.syncing.lock().await;
                    preload.fetch_changes(store).await.is_ok()
                }
                _ => preload.sync().await,
            };
            pause = if is_in_step { period } else { period.min(Duration::from_secs(1)) };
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
    pub(super) async fn fetch(self: &Arc<Self>, store: &Store) -> Result<(), RedisError> {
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
                self.note_loss();
                return Ok(());
            };
            if let Some(held) = held.as_ref().filter(|held| held.version == published.build) {
                if held.position == published.head || self.follow_log(store).await? {
                    return Ok(());
                }
                continue;
            }
            // A Redis that restarts from a file brings back what was cleared or replaced since.
            if self.was_cleared(&published, cleared_at) {
                let (clearing, remote) = (self.clearing(), store.remote.clone());
                remote.spawn(clearing.committed());
                return Ok(());
            }
            if let Some(held) = held.filter(|held| held.is_newer_than(&published)) {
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
            let loaded =
                match value.map(|value| Loaded::published(value.into(), &published, cleared_at)) {
                    Ok(loaded) if published.head == published.start => Ok(loaded),
                    Ok(loaded) => match self.with_log(store, loaded).await? {
                        Ok(loaded) => Ok(loaded),
                        Err(_) if incomplete.replace(published.build) != Some(published.build) => {
                            continue;
                        }
                        Err(_) => Err(Unreadable::Damaged),
                    },
                    Err(problem) => Err(problem),
                };
            match loaded {
                Ok(loaded) => {
                    self.swap(Some(loaded.into()), uncleared);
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

    /// Whether Redis has forgotten a clear that ended this snapshot, and nothing has been loaded since.
    fn was_cleared(&self, published: &Published, cleared_at: u64) -> bool {
        let Some((at, seen)) = self.state.lock().last_clear else { return false };
        let precedes = |loaded_at: u64| loaded_at < at / 1000;
        // The clock of a new master may be behind, so this node's must agree.
        cleared_at < at
            && precedes(published.loaded_at)
            && published.born_by < seen
            && self.current().is_none_or(|held| precedes(held.loaded_at))
    }

    /// Redis has no snapshot. If this node has, the next caller who can loads it anew.
    pub(super) fn note_loss(&self) {
        let is_lost = self.current.load().is_some();
        self.state.lock().is_lost = is_lost;
        if is_lost && self.may_rebuild() {
            self.due.set(Instant::LONG_AGO);
            self.changed.notify_waiters();
        }
    }

    /// The newest snapshot that may be of use. It also picks the slot for this node's next build, so
    /// that old and new code each keep one during a deploy.
    fn choose(&self, slots: &[Option<Published>], cleared_at: u64) -> Option<Published> {
        let mut state = self.state.lock();
        if state.last_clear.map_or(0, |(at, _)| at) < cleared_at {
            state.last_clear = Some((cleared_at, self.hub.node.clock.now()));
        }
        for (verdict, slot) in state.useless.iter_mut().zip(slots) {
            verdict.take_if(|(build, _)| slot.is_none_or(|published| published.build != *build));
        }
        let verdict = |published: &Published| state.useless[published.slot];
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
