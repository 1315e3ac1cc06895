//! A backend's budgets by name, and what operators see of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::holders::Holders;
use crate::hub::Hub;

/// How long a shutdown waits for credit to go back.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);

/// What a budget has done on this node, over all its keys. Sums stop at `u64::MAX`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BudgetReport {
    /// Its name.
    pub name: String,
    /// Keys that are in memory.
    pub keys: u64,
    /// Credit that is in memory, and that a crash would lose.
    pub held: u64,
    /// Credit that was taken from the store.
    pub taken: u64,
    /// Credit that went back to it.
    pub given_back: u64,
    /// Credit that may be lost, since the outcome of its statement is unknown. Each case is logged.
    pub in_doubt: u64,
    /// Calls of `take` and `give_back`.
    pub statements: u64,
    /// Spends that were refused because the balance was too low.
    pub refused: u64,
}

#[derive(Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    pub(super) fn add(&self, amount: u64) {
        let _ = self.0.try_update(Relaxed, Relaxed, |sum| Some(sum.saturating_add(amount)));
    }
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) taken: Count,
    pub(super) given_back: Count,
    pub(super) in_doubt: Count,
    pub(super) statements: Count,
    pub(super) refused: Count,
}

impl Holders {
    pub(super) fn report(&self) -> BudgetReport {
        let (purses, counts) = (self.purses(), &self.counts);
        BudgetReport {
            name: self.name.to_string(),
            keys: purses.len() as u64,
            held: purses.iter().map(|purse| purse.credit()).fold(0, u64::saturating_add),
            taken: counts.taken.0.load(Relaxed),
            given_back: counts.given_back.0.load(Relaxed),
            in_doubt: counts.in_doubt.0.load(Relaxed),
            statements: counts.statements.0.load(Relaxed),
            refused: counts.refused.0.load(Relaxed),
        }
    }
}

/// The budgets of one backend. A name goes once it has no handle and no credit.
#[derive(Default)]
pub(crate) struct Budgets(Mutex<BTreeMap<String, Weak<Holders>>>);

impl Budgets {
    pub(super) fn holders(&self, hub: &Arc<Hub>, name: &str) -> Arc<Holders> {
        let mut named = self.0.lock();
        named.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let holders = Holders::new(hub, name);
            named.insert(name.into(), Arc::downgrade(&holders));
            holders
        })
    }

    fn all(&self) -> Vec<Arc<Holders>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn sweep(&self) {
        self.0.lock().retain(|_, holders| holders.strong_count() > 0);
    }

    pub(crate) fn reports(&self) -> Vec<BudgetReport> {
        self.all().iter().map(|holders| holders.report()).collect()
    }

    /// Gives back all credit. Later spends take only what they need.
    pub(crate) async fn shut_down(&self) {
        let all = self.all();
        for holders in &all {
            holders.is_shut_down.store(true, SeqCst);
            holders.tasks.close();
            holders.purses().iter().for_each(|purse| purse.recall());
        }
        let done = futures::future::join_all(all.iter().map(|holders| holders.tasks.wait()));
        if !all.is_empty() && tokio::time::timeout(SHUTDOWN_WAIT, done).await.is_err() {
            tracing::error!("shutting down while a budget's store has not answered");
        }
    }
}
