//! What the nodes of a fleet share for their operators.
//!
//! | Part | Holds |
//! |---|---|
//! | `members` | which nodes are alive, and the latest [`NodeReport`] of each |
//! | `history` | the fleet's activity over the last quarter of an hour |
//! | `switches` | which caches are turned off |
//! | `search` | a question to every node about its entries, and the answers |
//! | `overrides` | the keys of limits that an operator has changed |
//!
//! Every node follows the switches, and answers searches. The rest is idle until some node of the
//! fleet serves the admin API. Without Redis, the fleet is this node.

mod activity;
mod findings;
mod history;
mod members;
mod overrides;
mod report;
mod search;
mod signal;
mod switches;

use std::time::Duration;

pub use self::activity::{Activity, CacheActivity, LimitActivity, RateActivity};
pub use self::findings::{Entry, Findings, Match, Subject};
pub(crate) use self::findings::{Matches, Question};
pub use self::history::History;
use self::history::Recorder;
use self::members::Members;
use self::overrides::Overrides;
pub use self::overrides::{LimitKind, Override};
pub use self::report::{FleetReport, NodeReport};
pub(crate) use self::search::Searches;
pub(crate) use self::signal::{Signal, Subscriber};
use self::switches::Switches;
use crate::RedisError;
use crate::hub::Hub;
use crate::redis::Remote;
use crate::redis::script::{POST, Request};

/// A larger request goes over the connection for large values, so that it delays no invalidation.
const LARGE: usize = 64 << 10;

/// One node's side of the fleet.
pub(crate) struct Fleet {
    pub(crate) members: Members,
    pub(crate) history: Recorder,
    pub(crate) switches: Switches,
    pub(crate) searches: Searches,
    pub(crate) overrides: Overrides,
}

impl Fleet {
    pub(crate) fn new(hub: &Hub) -> Self {
        Self {
            members: Members::new(hub.node.clock.now()),
            history: Recorder::new(hub.node.clock.clone()),
            switches: Switches::default(),
            searches: Searches::default(),
            overrides: Overrides::default(),
        }
    }
}

/// How a node's id reads in Redis and to operators.
pub(crate) fn id_text(node: u64) -> String {
    format!("{node:016x}")
}

fn redis_key(remote: &Remote, name: &str) -> String {
    remote.names.key("fleet", name, None)
}

/// Sets a field of a hash that lives for `life`.
async fn post(
    remote: &Remote,
    key: &str,
    field: &str,
    value: &[u8],
    life: Duration,
) -> Result<(), RedisError> {
    send(remote, &POST.on(key).arg(field).arg(value).millis(life), value.len()).await
}

/// Runs a script whose arguments take about `size` bytes.
async fn send(remote: &Remote, request: &Request, size: usize) -> Result<(), RedisError> {
    if size > LARGE { remote.link.transfer(request).await } else { remote.link.run(request).await }
}

/// Fields go by name, so that releases with more or fewer of them can read each other.
fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).unwrap_or_default()
}
