//! The invalidations that Redis has not confirmed, and the latest of those that it has.
//!
//! While one is pending, this node leaves Redis alone for what it covers. Otherwise a read could
//! overtake it, and bring the old value back. The confirmed ones are sent again if Redis loses them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::{Clock, Instant};
use crate::node::{Pattern, TAG_MEMORY, TagId, Target};

/// Past this many retries they collapse into clears: the first bound in an outage, the second always.
const MAX_IN_OUTAGE: usize = 10_000;
const MAX_PENDING: usize = 200_000;

/// How many confirmed invalidations are remembered, this node's and those that it heard of.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Clone)]
pub(super) struct Item {
    pub(super) target: Target,
    pub(super) retention: Retention,
    /// Only the confirmation of a target's latest invalidation covers the earlier ones.
    number: u64,
}

/// What Redis keeps of an invalidation.
#[derive(Clone, Copy)]
pub(crate) struct Retention {
    /// How long it remembers the time of the invalidation.
    pub(crate) memory: Duration,
    /// Until when the write behind it may still land.
    pub(crate) doubt_until: Instant,
}

impl Retention {
    fn and(self, other: Self) -> Self {
        Self {
            memory: self.memory.max(other.memory),
            doubt_until: self.doubt_until.max(other.doubt_until),
        }
    }
}

pub(crate) struct Outbox {
    state: Mutex<State>,
    len: AtomicUsize,
    losses: AtomicUsize,
    clock: Clock,
    /// Rings when there may be something to send.
    pub(super) changed: Notify,
    /// Rings when an invalidation has been remembered.
    pub(super) remembered: Notify,
}

#[derive(Default)]
struct State {
    /// On their way, in the care of their callers.
    sending: HashMap<Target, Item>,
    retrying: HashMap<Target, Item>,
    /// The patterns that are pending, and perhaps some that no longer are.
    patterns: HashSet<Pattern>,
    confirmed: VecDeque<(Instant, Target, Retention)>,
    /// The time of the latest one that has dropped out of `confirmed`.
    forgotten: Option<Instant>,
    numbered: u64,
}

impl State {
    /// It takes the place of any that is pending for the target, and so takes on their retention.
    fn item(&mut self, target: Target, mut retention: Retention) -> Item {
        for pending in [self.sending.get(&target), self.retrying.get(&target)].into_iter().flatten()
        {
            retention = retention.and(pending.retention);
        }
        if let Target::Tag(TagId::Matching(pattern)) = &target {
            self.patterns.insert(pattern.clone());
        }
        self.numbered += 1;
        Item { target, retention, number: self.numbered }
    }

    fn is_pending(&self, target: &Target) -> bool {
        self.sending.contains_key(target) || self.retrying.contains_key(target)
    }

    fn covers(&self, target: &Target) -> bool {
        self.is_pending(target)
            || self.patterns.iter().any(|pattern| {
                self.is_pending(&Target::Tag(TagId::Matching(pattern.clone())))
                    && pattern.covers(target)
            })
    }

    fn retry(&mut self, target: Target, retention: Retention) {
        let item = self.item(target, retention);
        self.retrying.insert(item.target.clone(), item);
    }

    fn bound(&mut self, most: usize) {
        if self.retrying.len() > most {
            self.collapse(|target| match target {
                Target::Entry(cache, _) => Some(TagId::Cache(cache.clone())),
                _ => None,
            });
            if self.retrying.len() > most / 2 {
                self.collapse(|target| matches!(target, Target::Tag(_)).then_some(TagId::All));
            }
        }
    }

    fn collapse(&mut self, wider: impl Fn(&Target) -> Option<TagId>) {
        for (target, Item { retention, .. }) in std::mem::take(&mut self.retrying) {
            self.retry(wider(&target).map_or(target, Target::Tag), retention);
        }
    }

    fn remember(&mut self, now: Instant, target: &Target, retention: Retention) {
        // Preloaded data sees to that itself. A clear that was repeated could destroy a later load.
        if !matches!(target, Target::Preload(_)) {
            self.confirmed.push_back((now, target.clone(), retention));
        }
        if self.confirmed.len() > MAX_REMEMBERED {
            self.forgotten = self.confirmed.pop_front().map(|(at, ..)| at);
        }
    }
}

impl Outbox {
    pub(super) fn new(clock: Clock) -> Self {
        Self {
            state: Mutex::default(),
            len: 0.into(),
            losses: 0.into(),
            clock,
            changed: Notify::new(),
            remembered: Notify::new(),
        }
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let len = state.sending.len() + state.retrying.len();
        if len == 0 {
            state.patterns.clear();
        }
        self.len.store(len, SeqCst);
        result
    }

    pub(super) fn begin(&self, target: Target, retention: Retention) -> Item {
        self.change(|state| {
            let item = state.item(target, retention);
            state.sending.insert(item.target.clone(), item.clone());
            item
        })
    }

    pub(super) fn confirm(&self, item: &Item) {
        self.change(|state| {
            for pending in [&mut state.sending, &mut state.retrying] {
                if pending.get(&item.target).is_some_and(|latest| latest.number <= item.number) {
                    pending.remove(&item.target);
                }
            }
            state.remember(self.clock.now(), &item.target, item.retention);
        });
        self.remembered.notify_waiters();
    }

    /// Notes another node's invalidation, which must not be lost even if that node is gone by then.
    pub(super) fn remember_heard(&self, target: &Target, doubt: Duration) {
        let now = self.clock.now();
        let memory = if matches!(target, Target::Tag(_)) { TAG_MEMORY } else { Duration::ZERO };
        self.state.lock().remember(now, target, Retention { memory, doubt_until: now + doubt });
        self.remembered.notify_waiters();
    }

    /// Takes over from a caller that failed or was cancelled.
    pub(super) fn retry(&self, item: &Item, in_outage: bool) {
        self.change(|state| {
            if state.sending.get(&item.target).is_some_and(|latest| latest.number == item.number) {
                state.sending.remove(&item.target);
                state.retry(item.target.clone(), item.retention);
                state.bound(if in_outage { MAX_IN_OUTAGE } else { MAX_PENDING });
                self.changed.notify_one();
            }
        });
    }

    /// Sends again all that was confirmed from `since` on. If some of that is forgotten, it
    /// invalidates everything.
    pub(super) fn resend_since(&self, since: Instant) {
        self.change(|state| {
            let first = state.confirmed.partition_point(|(at, ..)| *at < since);
            let lost = state.confirmed.split_off(first);
            let is_complete = state.forgotten.is_none_or(|forgotten| forgotten < since);
            for (_, target, retention) in lost {
                state.retry(if is_complete { target } else { Target::Tag(TagId::All) }, retention);
            }
            if !is_complete {
                // Those that are remembered may all be on their way again already.
                let retention = Retention { memory: TAG_MEMORY, doubt_until: Instant::LONG_AGO };
                state.retry(Target::Tag(TagId::All), retention);
            }
        });
        self.losses.fetch_add(1, SeqCst);
        self.changed.notify_one();
    }

    /// Sends again what is remembered from `since` on, in case Redis has lost it. No loss is known,
    /// so it never invalidates everything.
    pub(super) fn resend_remembered(&self, since: Instant) {
        let state = self.state.lock();
        let remembered =
            state.forgotten.map_or(since, |at| since.max(at + Duration::from_nanos(1)));
        let has_any = state.confirmed.back().is_some_and(|(at, ..)| *at >= remembered);
        drop(state);
        if has_any {
            self.resend_since(remembered);
        }
    }

    /// How often Redis has been found to have lost writes. If it rises during a read, that may have
    /// overtaken what is sent again.
    pub(crate) fn losses(&self) -> usize {
        self.losses.load(SeqCst)
    }

    /// Some of the retries that `can_send` accepts.
    pub(super) fn due(&self, most: usize, can_send: impl Fn(&Target) -> bool) -> Vec<Item> {
        let state = self.state.lock();
        state.retrying.values().filter(|item| can_send(&item.target)).take(most).cloned().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    /// How many have failed at least once.
    pub(crate) fn retrying(&self) -> usize {
        self.state.lock().retrying.len()
    }

    /// Returns once no invalidation of any of these is pending.
    pub(crate) async fn settled(&self, targets: &[Target]) {
        while let (news, true) = (self.remembered.notified(), self.covers(targets.iter().cloned()))
        {
            news.await;
        }
    }

    /// Whether an invalidation of any of these is pending.
    pub(crate) fn covers(&self, targets: impl IntoIterator<Item = Target>) -> bool {
        self.len() > 0 && {
            let state = self.state.lock();
            targets.into_iter().any(|target| state.covers(&target))
        }
    }
}
