//! The statements on a feed's outbox and its lease.

use std::time::Duration;

use serde::Deserialize;

use super::FeedError;
use super::connection::Connection;
use super::schema::{MAX_TAGS, Schema};
use super::tables::Tables;

/// How long after its last sign of life a node is replaced.
pub(super) const LEASE: Duration = Duration::from_secs(3);

/// Who reads the outbox.
pub(super) struct Reader {
    pub(super) node: String,
    /// The same for all nodes that hear each other's invalidations.
    pub(super) audience: String,
}

/// The lease, after an attempt to take it.
#[derive(Deserialize)]
pub(super) struct Lease {
    /// Whether this node has it.
    pub(super) is_held: bool,
    /// Whether a node of this audience has it.
    pub(super) is_ours: bool,
    /// It changes whenever the lease goes to another audience, which then misses what this one reads.
    pub(super) term: String,
    pub(super) until: String,
    /// The list of the last `install`, by whichever node.
    pub(super) installed: Tables,
    pub(super) backlog: Option<u64>,
    pub(super) lag_seconds: f64,
}

/// Which transactions had committed at some time, in the text of PostgreSQL's `pg_snapshot`.
#[derive(Deserialize)]
pub(super) struct Snapshot(String);

impl Snapshot {
    pub(super) fn before_all() -> Self {
        Self("1:1:".into())
    }
}

/// What was committed between two snapshots.
#[derive(Deserialize)]
pub(super) struct Changes {
    pub(super) term: String,
    pub(super) snapshot: Snapshot,
    read_at: String,
    pub(super) count: u64,
    pub(super) tags: Vec<String>,
    /// Those of the tables whose changed rows are too many, or are not known.
    pub(super) patterns: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Outbox<'a> {
    pub(super) connection: &'a Connection,
    pub(super) schema: &'a Schema,
}

impl Outbox<'_> {
    pub(super) async fn claim(self, reader: &Reader) -> Result<Lease, FeedError> {
        let lease = format!("{} ms", LEASE.as_millis());
        let values = [("node", &*reader.node), ("audience", &reader.audience), ("lease", &lease)];
        self.connection.query(&self.schema.fill(include_str!("sql/claim.sql"), &values)).await
    }

    pub(super) async fn release(self, reader: &Reader) -> Result<(), FeedError> {
        let sql = self.schema.fill(include_str!("sql/release.sql"), &[("node", &reader.node)]);
        self.connection.execute(&sql).await
    }

    pub(super) async fn read(self, since: &Snapshot) -> Result<Changes, FeedError> {
        match self.read_up_to(MAX_TAGS, since).await {
            // A database in SQL_ASCII can hold a tag that is not UTF-8. It must not block the rest.
            Err(FeedError::Refused { code, .. }) if code.starts_with("22") => {
                self.read_up_to(0, since).await
            }
            outcome => outcome,
        }
    }

    async fn read_up_to(self, tags: usize, since: &Snapshot) -> Result<Changes, FeedError> {
        let values = [("since", &*since.0), ("readable", &tags.to_string())];
        self.connection.query(&self.schema.fill(include_str!("sql/read.sql"), &values)).await
    }

    pub(super) async fn delete(self, since: &Snapshot, changes: &Changes) -> Result<(), FeedError> {
        let values = [
            ("since", &*since.0),
            ("snapshot", &changes.snapshot.0),
            ("read_at", &changes.read_at),
            ("term", &changes.term),
        ];
        self.connection.execute(&self.schema.fill(include_str!("sql/delete.sql"), &values)).await
    }
}
