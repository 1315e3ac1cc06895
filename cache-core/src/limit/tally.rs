//! What this node has done with each limit, for metrics and for operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Ledgers;
use super::{Limiter, Terms};
use crate::key::Key;

/// Names are labels of metrics. Past this many, a limit works but is not reported.
const MAX_NAMES: usize = 1000;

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

#[derive(Default)]
pub(crate) struct Tallies(papaya::HashMap<Arc<str>, Arc<Tally>, foldhash::fast::RandomState>);

impl Tallies {
    pub(crate) fn find(&self, name: &str) -> Option<Arc<Tally>> {
        self.0.pin().get(name).cloned()
    }

    pub(super) fn add(&self, name: &str, key: String, terms: Terms) -> Arc<Tally> {
        let [held, queued, refused, exported] = Default::default();
        let tally = Arc::new(Tally {
            name: name.into(),
            key: key.into(),
            terms: terms.into(),
            held,
            queued,
            refused,
            exported,
        });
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

impl Limiter {
    pub(crate) fn of_tally(ledgers: &Arc<Ledgers>, tally: &Arc<Tally>) -> Self {
        let terms = *tally.terms.lock();
        Self::new(ledgers, tally.clone(), terms)
    }

    /// The limits that this node has claims on, each with the terms of one.
    fn in_use_here(&self, mut visit: impl FnMut(&str, Terms)) {
        self.ledgers.local.visit(&mut visit);
        self.ledgers.fleet.iter().for_each(|fleet| fleet.visit(&mut visit));
    }

    pub(crate) fn keys_in_use(&self, most: usize) -> Vec<String> {
        let mut keys = std::collections::BTreeSet::new();
        self.in_use_here(|limit, _| {
            let key = limit.strip_prefix(&*self.tally.key).and_then(|rest| rest.strip_prefix('#'));
            keys.extend(key.filter(|_| keys.len() < most).map(str::to_owned));
        });
        keys.into_iter().collect()
    }

    /// Takes what [`keys_in_use`](Self::keys_in_use) gives, or a key's text.
    pub(crate) fn for_key_text(mut self, text: &str) -> Self {
        let (listed, mut terms) = (format!("{}#{text}", self.tally.key), None);
        self.in_use_here(|limit, its| terms = terms.or((limit == listed).then_some(its)));
        self.terms = terms.unwrap_or(self.terms);
        self.key = match terms {
            Some(_) => Ok(listed.into()),
            None => text.parse().map(|key: Key| format!("{}#{key}", self.tally.key).into()),
        };
        self
    }
}
