//! Changes to a set. Redis keeps them in a log beside the snapshot, and each node applies them in
//! that order. A reload drops only those that were made before it began.

use std::sync::Arc;

use super::follow::Unfollowed;
use super::format::Change;
use super::store::{Standing, Store};
use super::{Loaded, Preload, off_thread};
use crate::observe::Count;
use crate::{Error, NotLoaded, RedisError, Value};

/// A larger change is refused, since a reload does that better.
const MAX_ITEMS: usize = 1_000_000;

/// More than this is encoded and applied away from the runtime's threads.
const HEAVY: usize = 2000;

/// What a change weighs in the log besides its items.
const OVERHEAD: usize = 16;

fn weight(changes: &[Change]) -> usize {
    changes.iter().map(|change| change.items + OVERHEAD).sum()
}

async fn compute<T: Send + 'static>(
    weight: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if weight < HEAVY {
        return Ok(work());
    }
    off_thread(work).await.ok_or(Error::Value("its `Hash` or `Serialize` panicked".into()))
}

impl<V: Value> Preload<V> {
    /// Makes a change on every node. It shows on this one before this returns.
    pub(super) async fn change(self: &Arc<Self>, change: Change) -> Result<(), Error> {
        if let Some(fault) = &self.fault {
            return Err(Error::Config(fault.clone()));
        } else if change.items > MAX_ITEMS {
            return Err(Error::Value("a change has at most a million items; use `replace`".into()));
        } else if change.items == 0 {
            return Ok(());
        }
        match &self.store {
            Some(store) => self.change_in_fleet(store, change).await,
            None => self.change_in_process(change).await,
        }
    }

    async fn change_in_process(&self, change: Change) -> Result<(), Error> {
        let _syncing = self.syncing.lock().await;
        let is_loading = {
            let mut state = self.state.lock();
            let is_loading = state.building.is_some();
            state.changed_while_building.extend(is_loading.then(|| change.clone()));
            is_loading
        };
        match self.current() {
            Some(held) => {
                self.advance(self.changed_by(&held, vec![change], held.position + 1).await?)
            }
            None if is_loading => {}
            None => return Err(NotLoaded.into()),
        }
        Ok(())
    }

    async fn change_in_fleet(self: &Arc<Self>, store: &Store, change: Change) -> Result<(), Error> {
        let Some(format) = self.format.changes.clone() else { return Ok(()) };
        let copy = change.clone();
        let bytes = compute(change.items, move || (format.encode)(&copy)).await?;
        let bytes = bytes.map_err(|problem| Error::Value(problem.to_string().into()))?;
        if bytes.len() > self.hub.max_value_size {
            return Err(Error::Value(
                "the change is larger than `max_value_size`; use `replace`".into(),
            ));
        }
        if self.current().is_none_or(|held| held.slot.is_none()) {
            self.sync().await;
        }
        let add = async || {
            let held = self.current();
            let slot = held.as_ref().and_then(|held| held.slot).unwrap_or(self.state.lock().slot);
            let build = held.map_or(0, |held| held.version);
            Ok::<_, Error>((build, store.add_change(slot, build, &bytes).await?))
        };
        let unfollowed = Unfollowed::new(self);
        let (mut build, mut page) = add().await?;
        if page.standing == Standing::NotLoaded {
            // The set may be in the other slot by now. If Redis has lost it, this node puts it back.
            self.sync().await;
            if let Some(held) = self.current().filter(|_| self.is_lost()) {
                self.clone().republish(held).await;
            }
            (build, page) = add().await?;
        }
        if page.standing == Standing::NotLoaded {
            return Err(NotLoaded.into());
        }

        let ((before, after), syncing) = (page.positions, self.syncing.lock().await);
        match self.current().filter(|held| held.version == build && page.standing == Standing::Same)
        {
            Some(held) if held.position == before => {
                self.advance(self.changed_by(&held, vec![change], after).await?)
            }
            Some(held) if held.position >= after => {}
            _ => {
                self.fetch_changes(store).await?;
                // Redis has the change for the load that is running, but no snapshot to give.
                if let Some(held) = self.current().filter(|_| self.is_lost()) {
                    self.advance(self.changed_by(&held, vec![change], held.position).await?);
                    self.note_loss();
                }
            }
        }
        drop(syncing);
        unfollowed.followed();
        if let Some(held) = self.current().filter(|held| self.has_long_log(held)) {
            store.remote.spawn(self.clone().republish(held));
        }
        Ok(())
    }

    /// Whether the log should be merged into a new snapshot. Every node fetches that, so the log
    /// may grow in proportion to the set. A node that lacks a change must leave that to others.
    fn has_long_log(&self, held: &Loaded<V>) -> bool {
        !held.lacks_changes
            && held.log_weight > ((self.format.len)(&held.value) / 4).clamp(4096, 200_000)
    }

    /// The next version of a snapshot.
    pub(super) async fn changed_by(
        &self,
        held: &Loaded<V>,
        changes: Vec<Change>,
        position: u64,
    ) -> Result<Loaded<V>, Error> {
        let (value, weight) = (held.value.clone(), weight(&changes));
        let value = match self.format.changes.clone().filter(|_| weight > 0) {
            Some(format) => compute(weight, move || (format.apply)(&value, &changes)).await?.into(),
            None => value,
        };
        Ok(Loaded { value, position, log_weight: held.log_weight + weight, ..*held })
    }

    /// Swaps in a later version of this node's snapshot, unless that has been cleared.
    fn advance(&self, next: Loaded<V>) {
        let version = next.version;
        self.swap(Some(next.into()), |_| self.version() == Some(version));
    }

    /// The snapshot with every change that Redis has for it, or why it cannot have them.
    pub(super) async fn with_log(
        &self,
        store: &Store,
        mut loaded: Loaded<V>,
    ) -> Result<Result<Loaded<V>, Standing>, RedisError> {
        let Some((slot, format)) = loaded.slot.zip(self.format.changes.clone()) else {
            return Ok(Ok(loaded));
        };
        loop {
            let page = store.read_changes(slot, loaded.version, loaded.position).await?;
            if page.standing != Standing::Same {
                return Ok(Err(page.standing));
            }
            let ((end, head), count) = (page.positions, page.changes.len());
            let size = page.changes.iter().map(Vec::len).sum::<usize>() / 8;
            let decode =
                move || page.changes.iter().flat_map(|bytes| (format.decode)(bytes)).collect();
            let changes: Vec<_> = compute(size, decode).await.unwrap_or_default();
            if changes.len() < count {
                loaded.lacks_changes = true;
                self.stats.bump(Count::Unreadable);
                tracing::error!(
                    cache = &*self.name,
                    "a change in Redis is damaged or of another type, and is left out; reload the set"
                );
            }
            let Ok(next) = self.changed_by(&loaded, changes, end).await else {
                return Ok(Err(Standing::Replaced));
            };
            if end == head {
                return Ok(Ok(next));
            }
            loaded = next;
        }
    }

    /// Brings this node's snapshot up to the head of its log, and says whether Redis still has that
    /// build. The caller holds `syncing`.
    pub(super) async fn follow_log(self: &Arc<Self>, store: &Store) -> Result<bool, RedisError> {
        let Some(held) = self.current().filter(|held| held.slot.is_some()) else {
            return Ok(false);
        };
        match self.with_log(store, Loaded::clone(&held)).await? {
            Ok(next) if next.position == held.position => {}
            Ok(next) => self.advance(next),
            Err(Standing::Lost) => store.remote.spawn(self.clone().republish(held)),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Catches up after a change, in one request if the build is the same. The caller holds `syncing`.
    pub(super) async fn fetch_changes(self: &Arc<Self>, store: &Store) -> Result<(), RedisError> {
        if self.follow_log(store).await? { Ok(()) } else { self.fetch(store).await }
    }
}
