//! What the feeds of database changes tell operators.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

/// How a feed of database changes stands on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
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
    /// Why it makes no progress, or what an operator has to put right.
    pub error: Option<String>,
}

/// The feeds that run on a backend. Each keeps its own report up to date.
#[derive(Default)]
pub(crate) struct Feeds {
    reports: Mutex<Vec<Weak<Mutex<FeedHealth>>>>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Feeds {
    /// The report is listed until it is dropped.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(crate) fn add(&self, report: &Arc<Mutex<FeedHealth>>) {
        let mut reports = self.reports.lock();
        reports.retain(|report| report.strong_count() > 0);
        reports.push(Arc::downgrade(report));
    }

    pub(crate) fn health(&self) -> Vec<FeedHealth> {
        let reports = self.reports.lock();
        reports.iter().filter_map(Weak::upgrade).map(|report| report.lock().clone()).collect()
    }

    /// Runs a feed's task. Its token is cancelled when the guard is dropped, and at a shutdown.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(crate) fn spawn<F>(&self, task: impl FnOnce(CancellationToken) -> F) -> DropGuard
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let stop = self.stop.child_token();
        self.tasks.spawn(task(stop.clone()));
        stop.drop_guard()
    }

    /// Stops every feed, and waits until each has handed its work over.
    pub(crate) async fn shutdown(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
