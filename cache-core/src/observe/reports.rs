//! What an operator is told of one node's caches, keys and limits.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Stats;

/// One cache, or one piece of preloaded data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CacheReport {
    /// Its name.
    pub name: String,
    /// Its strategy's name.
    pub strategy: String,
    /// The options in force, as a config file would state them.
    pub policy: BTreeMap<String, String>,
    /// What it has done on this node.
    pub stats: Stats,
    /// This node's snapshot, for preloaded data that has one.
    pub snapshot: Option<SnapshotReport>,
    /// Whether this node loads it again after a clear. Only a preloaded set without a schedule does not.
    pub reloads_itself: bool,
}

/// One limit on this node, over all its keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LimitReport {
    /// Its name.
    pub name: String,
    /// Permits that are held.
    pub held: u64,
    /// Callers who wait for one.
    pub queued: u64,
    /// Requests that got none, since the start.
    pub refused: u64,
    /// Up to 20 of the keys that are in use.
    pub keys: Vec<String>,
}

/// The state of one key. It never holds the value.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The nearest tier that has a usable value.
    pub tier: Option<Tier>,
    /// The time since that value's load ended.
    pub age: Option<Duration>,
    /// How much longer it is fresh.
    pub fresh_for: Option<Duration>,
    /// How much longer it is usable, which differs from `fresh_for` only under `refresh`.
    pub ttl: Option<Duration>,
    /// Who is loading the key.
    pub loading: Option<Loader>,
    /// Whether this node sends the key's calls straight to the origin, after a declined result.
    pub passing: bool,
    /// Whether the entry in Redis may have been invalidated by a tag. Only the admin router, which
    /// does not know a key's tags, can be in doubt.
    pub unverified: bool,
    /// Its tags, and the entries and preloaded data that it was made from.
    pub depends_on: Vec<String>,
}

/// Where a value is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// In this process.
    Local,
    /// In Redis.
    Shared,
}

/// Who is loading a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Loader {
    /// A caller on this node.
    ThisNode,
    /// A caller on another node, which holds the lease.
    AnotherNode,
}

/// One version of preloaded data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SnapshotReport {
    /// The same on every node that has it.
    pub version: String,
    /// The time since it was loaded.
    pub age_seconds: f64,
}
