//! What an operator is told of one key, or of preloaded data.

use std::time::Duration;

use serde::Serialize;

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
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SnapshotReport {
    /// The same on every node that has it.
    pub version: String,
    /// The time since it was loaded.
    pub age_seconds: f64,
}
