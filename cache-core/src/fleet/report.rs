//! What a node tells the others about itself.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Activity;
use crate::limit::LimitTerms;
use crate::observe::{CacheReport, LimitReport};
use crate::rate::RateReport;
use crate::{BudgetReport, FeedHealth, RedisError};

/// How many items of one kind a report holds, and how long their names may be.
const MAX_ITEMS: usize = 1000;
pub(super) const MAX_NAME: usize = 512;

/// The live nodes, as one of them sees them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FleetReport {
    /// This node's report, which is of this moment, and then the others' latest.
    pub nodes: Vec<Arc<NodeReport>>,
    /// How many further nodes are alive, though their reports could not be read.
    pub unread: usize,
    /// Why nothing is known of the other nodes, if that is so.
    pub error: Option<RedisError>,
}

/// One node's state and figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeReport {
    /// As [`Console::node`](crate::adapter::Console::node) gives it.
    pub id: String,
    /// `CACHE_NODE_NAME` from its environment, or else its host's name.
    pub host: String,
    /// The file name of its executable.
    pub program: String,
    /// `CACHE_NODE_VERSION` from its environment, or else its release of this crate.
    pub version: String,
    /// The time since its backend was made.
    pub uptime: Duration,
    /// The time since it was last heard from.
    #[serde(skip)]
    pub silence: Duration,
    /// Why one of its breakers is open, if any is.
    pub outage: Option<String>,
    /// Whether it hears the other nodes' notices.
    pub subscribed: bool,
    /// How many of its invalidations Redis has yet to confirm.
    pub pending_invalidations: u64,
    /// The bytes that its caches hold.
    pub memory: u64,
    /// Its `max_memory`.
    pub max_memory: u64,
    /// Its caches and preloaded data.
    pub caches: Vec<CacheReport>,
    /// Its concurrency limits.
    pub limits: Vec<LimitReport>,
    /// Its rate limits.
    pub rates: Vec<RateReport>,
    /// Its budgets.
    pub budgets: Vec<BudgetReport>,
    /// Its feeds of database changes.
    pub feeds: Vec<FeedHealth>,
    /// How many items are left out of those lists, for their number or the length of their names.
    pub omitted: usize,
    /// What it has done in about the last minute.
    pub recent: Activity,
    /// What another node needs in order to invalidate in a cache that it has never used.
    pub(crate) hold_offs: BTreeMap<String, Duration>,
    /// And in order to change such a limit.
    pub(crate) terms: BTreeMap<String, LimitTerms>,
}

impl NodeReport {
    /// A report that only says which process this is.
    pub(crate) fn of_this_process() -> Self {
        static PROCESS: LazyLock<NodeReport> = LazyLock::new(|| {
            let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
            let program = std::env::current_exe().unwrap_or_default();
            NodeReport {
                host: variable("CACHE_NODE_NAME")
                    .unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into()),
                program: program.file_name().unwrap_or_default().to_string_lossy().into(),
                version: variable("CACHE_NODE_VERSION")
                    .unwrap_or_else(|| env!("CARGO_PKG_VERSION").into()),
                ..NodeReport::default()
            }
        });
        PROCESS.clone()
    }

    /// Leaves out what would make the report too large to send.
    pub(crate) fn bound(&mut self) {
        fn cut<T>(items: &mut Vec<T>, name: impl Fn(&T) -> &String) -> usize {
            let before = items.len();
            items.retain(|item| name(item).len() <= MAX_NAME);
            items.truncate(MAX_ITEMS);
            before - items.len()
        }
        self.omitted = cut(&mut self.caches, |cache| &cache.name)
            + cut(&mut self.limits, |limit| &limit.name)
            + cut(&mut self.rates, |rate| &rate.name)
            + cut(&mut self.budgets, |budget| &budget.name);
        // The lists are sorted by name.
        self.hold_offs
            .retain(|name, _| self.caches.binary_search_by(|cache| cache.name.cmp(name)).is_ok());
        self.terms
            .retain(|name, _| self.limits.binary_search_by(|limit| limit.name.cmp(name)).is_ok());
    }
}
