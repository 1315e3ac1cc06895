//! The engine as its backend sees it: notices, the memory budget, the config file and an operator.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use futures::future::BoxFuture;

use super::marks::Marks;
use super::{Engine, LocalCopy};
use crate::clock::Instant;
use crate::fleet::{Matches, Question};
use crate::key::Key;
use crate::local::Tenant;
use crate::node::{Listener, News, TagId, Target};
use crate::observe::{Count, Counters, Size, SnapshotReport};
use crate::policy::Tuning;
use crate::registry::Managed;
use crate::{ConfigError, Error, Inspection};

impl Listener for Engine {
    fn hear(&self, news: News<'_>) {
        let hold_off = self.settings().hold_off;
        if let (News::Invalidated(key), false) = (news, hold_off.is_zero()) {
            let now = self.node.clock.now();
            self.invalidated.record(key.hash, (now, 0), now, hold_off);
        }
        let guard = self.table.guard();
        let state = &mut *self.state.lock();
        match news {
            News::Invalidated(key) => {
                state.flights.void_at(key);
                state.marks.remove(key);
                self.table.remove_at(&mut state.order, key, |_| true, &guard);
            }
            News::Changed(key) => {
                // A fresh copy is the new value itself, which a waiter has fetched already.
                let now = self.node.clock.now();
                self.table.remove_at(
                    &mut state.order,
                    key,
                    |copy| now >= copy.times().fresh_until,
                    &guard,
                );
            }
            // The copies died with the cache's tag.
            News::Cleared | News::AllInvalidated => {
                state.flights.void_all();
                state.marks = Marks::default();
                self.table.clear(&mut state.order, &guard);
            }
            // A flight may have missed an invalidation. The copies are checked when they are next read.
            News::Gap => state.flights.void_all(),
            News::Built | News::InDoubt(_) | News::Permit(_) => {}
        }
        state.order.report(&self.hub.budget);
    }
}

impl Tenant for Engine {
    fn usage(&self) -> (u64, u64) {
        (self.state.lock().order.bytes(), self.stats.calls())
    }

    fn evict(&self, bytes: u64) {
        let (guard, now) = (self.table.guard(), self.node.clock.now());
        let order = &mut self.state.lock().order;
        self.stats.add(
            Count::Eviction,
            self.table.evict(order, bytes, |copy| copy.is_spent(now), &guard),
        );
        order.report(&self.hub.budget);
    }

    fn sweep(self: Arc<Self>) -> BoxFuture<'static, bool> {
        Box::pin(async move {
            let (now, deaths) = (self.node.clock.now(), self.node.tags.deaths.in_group(self.group));
            let (is_due, has_marks) = {
                let mut state = self.state.lock();
                state.flights.shrink();
                let is_due = state.sweep_at <= now
                    || std::mem::replace(&mut state.swept_deaths, deaths) != deaths;
                if is_due {
                    state.sweep_at = Instant::NEVER;
                }
                (is_due, state.marks.sweep(now))
            };
            let mut next = Instant::NEVER;
            if is_due {
                let spent = |copy: &LocalCopy| {
                    let is_spent = copy.is_spent(now);
                    next = if is_spent { next } else { next.min(copy.times().stand_in_until) };
                    is_spent
                };
                let with_order = |step: &mut dyn FnMut(&mut crate::local::Order)| {
                    let order = &mut self.state.lock().order;
                    step(order);
                    order.report(&self.hub.budget);
                };
                self.table.sweep(spent, with_order).await;
            }
            let mut state = self.state.lock();
            state.sweep_at = state.sweep_at.min(next);
            has_marks || state.order.bytes() > 0
        })
    }
}

impl Managed for Engine {
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    fn check(&self, tuning: &Tuning) -> Result<(), ConfigError> {
        tuning.apply_to(self.coded.clone()).map(drop)
    }

    fn tune(&self, tuning: &Tuning) {
        let Ok(settings) = tuning.apply_to(self.coded.clone()) else { return };
        if settings != *self.settings() {
            self.state.lock().order.capacity = self.rules.capacity(&settings);
            self.tuned.store(Some(Arc::new(settings)));
            self.is_tuned.store(true, Release);
            self.announce_settings();
            // What was kept under the old numbers goes back to Redis, or to the origin.
            self.node.kill(&Target::Tag(TagId::Cache(self.name.clone())));
            self.hear(News::Cleared);
        }
    }

    fn counters(&self) -> &Counters {
        &self.stats
    }

    #[cfg(feature = "metrics")]
    fn load_timer(&self) -> &crate::observe::LoadTimer {
        &self.load_timer
    }

    fn size(&self) -> Size {
        let order = &self.state.lock().order;
        Size { entries: order.len() as u64, weight: order.weight(), bytes: order.bytes() }
    }

    fn is_disposable(&self) -> bool {
        self.state.lock().order.bytes() == 0
            && !self.invalidated.has_any_after(self.node.clock.now() - self.settings().hold_off)
    }

    fn describe(&self) -> (&'static str, BTreeMap<&'static str, String>) {
        let settings = self.settings();
        let mut options = settings.describe();
        options.insert("capacity", self.rules.capacity(&settings).to_string());
        (if self.rules.is_exact() { "http" } else { settings.strategy.as_str() }, options)
    }

    fn snapshot(&self) -> Option<SnapshotReport> {
        None
    }

    fn reloads_itself(&self) -> bool {
        true
    }

    fn keys(&self, most: usize) -> Vec<Key> {
        let mut keys = Vec::new();
        self.visit_copies(|copy| {
            keys.extend((keys.len() < most).then(|| copy.key()));
            if keys.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        keys
    }

    fn search(&self, question: &Question, matches: &mut Matches) {
        self.find_copies(question, matches);
    }

    fn hold_off(&self) -> Duration {
        self.settings().hold_off
    }

    fn inspect_key(&self, key: Key) -> BoxFuture<'_, Result<Inspection, Error>> {
        Box::pin(self.inspect_address(key))
    }
}
