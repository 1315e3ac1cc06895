//! A backend's caches and limits by name, without their types.

mod caches;
mod limits;
mod search;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::member::DEFAULT_SERVES_ADMIN;
use crate::Backend;
use crate::fleet::{FleetReport, History, id_text};
use crate::redis::Remote;

/// What an operator can see and do through one node. It never shows a value.
///
/// A cache or a limit exists from its first use. Keys are written as they are in Redis: `7`,
/// `('acme',3)`, `UserId=7`. A method gives `None` for a name that it does not know.
#[derive(Clone, Debug)]
pub struct Console(pub Backend);

impl Console {
    /// Tells this node from the others behind a load balancer.
    pub fn node(&self) -> String {
        id_text(self.0.hub().node.id)
    }

    /// Makes every node of the fleet report and keep a history, for as long as this one lives.
    pub fn start_reports(&self) {
        self.0.hub().keep_house();
        if self.0.member().fleet.members.note_admin() {
            self.0.member().do_chores();
        }
    }

    /// Does [that](Self::start_reports) for the process's default backend, once there is one.
    pub fn start_reports_on_default() {
        DEFAULT_SERVES_ADMIN.store(true, Relaxed);
    }

    /// The reports of the live nodes.
    pub async fn fleet(&self) -> FleetReport {
        let mut fleet = self.other_nodes().await;
        fleet.nodes.insert(0, Arc::new(self.0.member().report(self.0.hub())));
        fleet
    }

    fn remote(&self) -> Option<&Remote> {
        self.0.hub().remote.as_deref()
    }

    async fn other_nodes(&self) -> FleetReport {
        match self.remote() {
            Some(remote) => self.0.member().fleet.members.others(remote).await,
            None => FleetReport::default(),
        }
    }

    /// What the fleet has done in the last quarter of an hour.
    pub async fn history(&self) -> Arc<History> {
        self.0.member().fleet.history.read(self.remote()).await
    }
}
