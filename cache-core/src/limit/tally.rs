//! What this node has done with each limit, for metrics and for operators.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Ledgers;
use super::{Limiter, Terms};
use crate::key::Key;
use crate::observe::LimitReport;

/// Names are labels of metrics. Past this many, a limit works but is not reported.
const MAX_NAMES: usize = 1000;
/// How many of a limit's keys are reported.
const MAX_KEYS: usize = 20;

pub(crate) struct Tally {
    pub(crate) name: Arc<str>,
    /// Its key in the ledgers.
    pub(super) key: Arc<str>,
    /// Those of the latest request, which an operator's requests must not contradict.
    pub(super) terms: Mutex<Terms>,
    pub(crate) held: AtomicU64,
    pub(crate) queued: AtomicU64,
    pub(crate) refused: AtomicU64,
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    pub(crate) exported: AtomicU64,
}

impl Tally {
    pub(super) fn new(name: &str, key: String, terms: Terms) -> Arc<Self> {
        let [held, queued, refused, exported] = Default::default();
        let (name, key, terms) = (name.into(), key.into(), terms.into());
        Arc::new(Self { name, key, terms, held, queued, refused, exported })
    }
}

/// How one node uses a limit. Another node that is to change the limit must go by the same terms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LimitTerms {
    latest: Terms,
    /// For some of the keys that are in use, by their text.
    by_key: BTreeMap<String, Terms>,
}

#[derive(Default)]
pub(crate) struct Tallies(papaya::HashMap<Arc<str>, Arc<Tally>, foldhash::fast::RandomState>);

impl Tallies {
    pub(crate) fn find(&self, name: &str) -> Option<Arc<Tally>> {
        self.0.pin().get(name).cloned()
    }

    pub(super) fn add(&self, tally: Arc<Tally>) -> Arc<Tally> {
        match self.0.len() < MAX_NAMES {
            true => self.0.pin().get_or_insert(tally.name.clone(), tally).clone(),
            false => tally,
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Tally>> {
        self.0.pin().values().cloned().collect()
    }
}

/// Counts as one in a gauge while it lives.
pub(super) struct Counted(Arc<Tally>, fn(&Tally) -> &AtomicU64);

impl Counted {
    pub(super) fn new(tally: &Arc<Tally>, gauge: fn(&Tally) -> &AtomicU64) -> Self {
        gauge(tally).fetch_add(1, Relaxed);
        Self(tally.clone(), gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Relaxed);
    }
}

impl Ledgers {
    /// The limits that this node has claims on, each with the terms of one.
    fn visit(&self, mut visit: impl FnMut(&str, Terms)) {
        self.local.visit(&mut visit);
        self.fleet.iter().for_each(|fleet| fleet.visit(&mut visit));
    }
}

impl Limiter {
    pub(crate) fn of_tally(ledgers: &Arc<Ledgers>, tally: &Arc<Tally>) -> Self {
        let terms = *tally.terms.lock();
        Self::new(ledgers, tally.clone(), terms)
    }

    fn key_text<'a>(&self, limit: &'a str) -> Option<&'a str> {
        limit.strip_prefix(&*self.tally.key)?.strip_prefix('#')
    }

    /// This node's limits, sorted by name.
    pub(crate) fn reports(ledgers: &Arc<Ledgers>) -> Vec<(LimitReport, LimitTerms)> {
        let mut in_use = HashMap::<String, BTreeMap<String, Terms>>::new();
        ledgers.visit(|limit, terms| {
            if let Some((limit, key)) = limit.split_once('#') {
                let by_key = in_use.entry(limit.into()).or_default();
                if by_key.len() < MAX_KEYS {
                    by_key.insert(key.into(), terms);
                }
            }
        });
        let mut reports = Vec::new();
        for tally in ledgers.tallies.all() {
            let [held, queued, refused] =
                [&tally.held, &tally.queued, &tally.refused].map(|count| count.load(Relaxed));
            let by_key = in_use.remove(&*tally.key).unwrap_or_default();
            let (name, keys) = (tally.name.to_string(), by_key.keys().cloned().collect());
            let terms = LimitTerms { latest: *tally.terms.lock(), by_key };
            reports.push((LimitReport { name, held, queued, refused, keys }, terms));
        }
        reports.sort_unstable_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        reports
    }

    /// A limit that only other nodes have used. It does not become one of this node's.
    pub(crate) fn of_terms(ledgers: &Arc<Ledgers>, name: &str, terms: &LimitTerms) -> Self {
        Self::new(ledgers, ledgers.new_tally(name, terms.latest), terms.latest)
    }

    /// Takes a key's text, or one that a report gives. The key gets the terms under
    /// which this node uses it, or else one of the `others`.
    pub(crate) fn for_key_text(mut self, text: &str, others: &[&LimitTerms]) -> Self {
        // The text of a key within a key cannot be parsed, and is good only if it is in use.
        let parsed = text.parse().map(|key: Key| key.to_string());
        let text = parsed.as_deref().unwrap_or(text);
        let mut terms = None;
        self.ledgers.visit(|limit, its| {
            if self.key_text(limit) == Some(text) {
                terms = Some(its);
            }
        });
        let terms = terms.or_else(|| others.iter().find_map(|it| it.by_key.get(text).copied()));
        self.key = match (&parsed, terms) {
            (Err(error), None) => Err(error.clone()),
            _ => Ok(format!("{}#{text}", self.tally.key).into()),
        };
        self.terms = terms.unwrap_or(self.terms);
        self
    }
}
