//! The invalidations that Redis has not confirmed.
//!
//! While one is here, this node leaves Redis alone for what it covers. Otherwise a read could
//! overtake it, and bring the old value back.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Instant;
use crate::key::Key;
use crate::node::{TagId, TagSet, Target};

/// Past this many retries, they collapse into clears.
const CAPACITY: usize = 10_000;
/// What was confirmed this long before a connection broke is sent again, in case a failover lost it.
/// A Cluster's master that is cut off takes writes for 15 seconds by default.
const RESEND_WINDOW: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(super) struct Item {
    pub(super) target: Target,
    /// How long Redis should remember the time of the invalidation.
    pub(super) memory: Duration,
    /// Only the confirmation of a target's latest invalidation covers the earlier ones.
    number: u64,
}

#[derive(Default)]
pub(crate) struct Outbox {
    state: Mutex<State>,
    len: AtomicUsize,
    pub(super) changed: Notify,
}

#[derive(Default)]
struct State {
    /// On their way, in the care of their callers.
    sending: HashMap<Target, Item>,
    retrying: HashMap<Target, Item>,
    confirmed: VecDeque<(Instant, Item)>,
    numbered: u64,
}

impl State {
    fn item(&mut self, target: Target, memory: Duration) -> Item {
        self.numbered += 1;
        Item { target, memory, number: self.numbered }
    }

    fn covers(&self, target: &Target) -> bool {
        self.sending.contains_key(target) || self.retrying.contains_key(target)
    }

    fn retry(&mut self, target: Target, memory: Duration) {
        let item = self.item(target, memory);
        self.retrying.insert(item.target.clone(), item);
        if self.retrying.len() > CAPACITY {
            self.collapse(|target| match target {
                Target::Entry(cache, _) => Some(TagId::Cache(cache.clone())),
                _ => None,
            });
            if self.retrying.len() > CAPACITY / 2 {
                self.collapse(|target| matches!(target, Target::Tag(_)).then_some(TagId::All));
            }
        }
    }

    fn collapse(&mut self, wider: impl Fn(&Target) -> Option<TagId>) {
        for (target, Item { memory, .. }) in std::mem::take(&mut self.retrying) {
            let target = wider(&target).map_or(target, Target::Tag);
            let memory =
                self.retrying.get(&target).map_or(memory, |other| other.memory.max(memory));
            let item = self.item(target.clone(), memory);
            self.retrying.insert(target, item);
        }
    }
}

impl Outbox {
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.len.store(state.sending.len() + state.retrying.len(), SeqCst);
        result
    }

    pub(super) fn begin(&self, target: Target, memory: Duration) -> Item {
        self.change(|state| {
            let item = state.item(target, memory);
            state.sending.insert(item.target.clone(), item.clone());
            item
        })
    }

    pub(super) fn confirm(&self, item: &Item, now: Option<Instant>) {
        self.change(|state| {
            for pending in [&mut state.sending, &mut state.retrying] {
                if pending.get(&item.target).is_some_and(|latest| latest.number <= item.number) {
                    pending.remove(&item.target);
                }
            }
            // A clear of preloaded data is not repeated: that could destroy a later load.
            if let Some(now) = now.filter(|_| !matches!(item.target, Target::Preload(_))) {
                state.confirmed.push_back((now, item.clone()));
                while state.confirmed.len() > CAPACITY / 2
                    || state.confirmed.front().is_some_and(|(at, _)| *at + RESEND_WINDOW < now)
                {
                    state.confirmed.pop_front();
                }
            }
        });
    }

    /// Takes over from a caller that failed or was cancelled.
    pub(super) fn retry(&self, item: &Item) {
        self.change(|state| {
            if state.sending.get(&item.target).is_some_and(|latest| latest.number == item.number) {
                state.sending.remove(&item.target);
                state.retry(item.target.clone(), item.memory);
                self.changed.notify_one();
            }
        });
    }

    pub(super) fn resend_recent(&self, lost: Instant) {
        self.change(|state| {
            for (at, item) in std::mem::take(&mut state.confirmed) {
                if at + RESEND_WINDOW >= lost {
                    state.retry(item.target, item.memory);
                }
            }
        });
        self.changed.notify_one();
    }

    pub(super) fn due(&self, most: usize) -> Vec<Item> {
        self.state.lock().retrying.values().take(most).cloned().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    pub(crate) fn covers(&self, target: &Target) -> bool {
        self.len() > 0 && self.state.lock().covers(target)
    }

    pub(crate) fn covers_entry(&self, cache: &Arc<str>, key: &Key, tags: &TagSet) -> bool {
        self.len() > 0 && {
            let state = self.state.lock();
            state.covers(&Target::Entry(cache.clone(), key.clone()))
                || tags.ids().any(|id| state.covers(&Target::Tag(id.clone())))
        }
    }
}
