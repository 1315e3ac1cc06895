//! What the feeds of database changes tell operators.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

/// How a feed of database changes stands on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct FeedHealth {
    /// The feed's name.
    pub name: String,
    /// Whether this node is the one that applies its changes now.
    pub working: bool,
    /// How many changes wait to be applied, if that is known.
    pub backlog: Option<u64>,
    /// How long the oldest of them has waited, if that is known.
    pub lag: Option<Duration>,
    /// Why it makes no progress, if it does not.
    pub error: Option<String>,
}

/// The feeds that run on a backend. Each keeps its own report up to date.
#[derive(Default)]
pub(crate) struct Feeds(Mutex<Vec<Weak<Mutex<FeedHealth>>>>);

impl Feeds {
    /// The report is listed until it is dropped.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(crate) fn add(&self, report: &Arc<Mutex<FeedHealth>>) {
        let mut reports = self.0.lock();
        reports.retain(|report| report.strong_count() > 0);
        reports.push(Arc::downgrade(report));
    }

    pub(crate) fn health(&self) -> Vec<FeedHealth> {
        self.0.lock().iter().filter_map(Weak::upgrade).map(|report| report.lock().clone()).collect()
    }
}
