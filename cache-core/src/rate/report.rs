//! What operators see of the rates.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{RateLimiter, Rates, Terms};
use crate::key::Key;
use crate::redis::Names;

/// Names are labels of metrics. Past this many, a rate works but is not reported.
const MAX_NAMES: usize = 1000;

/// How busy a rate is, in the whole fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RateUsage {
    /// The limit in force: the operator's if there is one, or else the code's.
    pub limit: u32,
    /// The time that the limit is for.
    pub period: Duration,
    /// How many admissions count against the limit now.
    pub used: u32,
    /// Whether the limit is the operator's.
    pub is_overridden: bool,
}

/// One rate on this node, over all its keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RateReport {
    /// Its name.
    pub name: String,
    /// The limit in the code.
    pub limit: u32,
    /// The time that the limit is for.
    pub period: Duration,
    /// Callers who were admitted, since the start.
    pub admitted: u64,
    /// Callers who were not.
    pub refused: u64,
    /// Callers who wait for an answer.
    pub queued: u64,
}

pub(super) struct Tally {
    /// How its keys start, in Redis and among the windows.
    pub(super) key: Arc<str>,
    /// Those of the latest handle.
    terms: Mutex<Terms>,
    pub(super) admitted: AtomicU64,
    pub(super) refused: AtomicU64,
}

impl Rates {
    pub(super) fn tally(&self, name: &str, terms: Terms) -> Arc<Tally> {
        let tallies = self.tallies.pin();
        if let Some(tally) = tallies.get(name) {
            *tally.terms.lock() = terms;
            return tally.clone();
        }
        let tally = self.new_tally(name, terms);
        if tallies.len() < MAX_NAMES {
            tallies.get_or_insert(name.into(), tally).clone()
        } else {
            tally
        }
    }

    fn new_tally(&self, name: &str, terms: Terms) -> Arc<Tally> {
        let names = self.hub.remote.as_ref().map_or(Names::NONE, |remote| &remote.names);
        Arc::new(Tally {
            key: names.key("rate", name, None).into(),
            terms: terms.into(),
            admitted: 0.into(),
            refused: 0.into(),
        })
    }

    pub(crate) fn reports(&self) -> Vec<RateReport> {
        let mut queued = std::collections::HashMap::<String, u64>::new();
        self.queues.visit(|key, waiters| {
            let rate = key.split('#').next().unwrap_or(key);
            *queued.entry(rate.into()).or_default() += waiters as u64;
        });
        let mut reports = Vec::new();
        for (name, tally) in &self.tallies.pin() {
            let Terms { limit, period } = *tally.terms.lock();
            reports.push(RateReport {
                name: name.to_string(),
                limit,
                period,
                admitted: tally.admitted.load(Relaxed),
                refused: tally.refused.load(Relaxed),
                queued: queued.get(&*tally.key).copied().unwrap_or(0),
            });
        }
        reports.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        reports
    }

    /// The limit and the period that this node's code has for a rate.
    pub(crate) fn terms_of(&self, name: &str) -> Option<(u32, Duration)> {
        let Terms { limit, period } = *self.tallies.pin().get(name)?.terms.lock();
        Some((limit, period))
    }

    /// An operator's handle to a rate, or to the one for a key of it, which is given as text. It does
    /// not make the rate one of this node's.
    pub(crate) fn unlisted(
        self: &Arc<Self>,
        name: &str,
        limit: u32,
        period: Duration,
        key: Option<&str>,
    ) -> RateLimiter {
        let terms = Terms { limit, period };
        let limiter = RateLimiter::of_tally(self, self.new_tally(name, terms), terms);
        match key {
            Some(text) => limiter.narrowed(text.parse::<Key>()),
            None => limiter,
        }
    }
}
