//! Notices the changes that fire no trigger.
//!
//! Rows come and go unseen when a partition is attached, detached or dropped, when a table is
//! replaced, and while a trigger is missing or disabled. All of that shows in the catalog. So the
//! feed keeps what the catalog last said, and invalidates everything if the difference may hide rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::FeedError;
use super::outbox::Outbox;

#[derive(PartialEq, Serialize, Deserialize)]
struct Layout {
    term: String,
    members: BTreeMap<String, Member>,
}

/// A watched table, or one of its partitions.
#[derive(PartialEq, Serialize, Deserialize)]
struct Member {
    id: u32,
    /// Whether it is a partition or a child whose rows are on this server.
    is_local_child: bool,
    /// It changes with the link to the parent, the columns in the patterns, and the triggers for writes.
    definition: String,
    /// It changes with each `TRUNCATE`, and also when the table is only rewritten.
    file: u32,
    /// A partition that was made after `install` has none.
    truncate_trigger: Option<String>,
}

impl Member {
    fn may_have_changed_since(&self, before: &Self) -> bool {
        let saw_truncates =
            before.truncate_trigger.is_some() && before.truncate_trigger == self.truncate_trigger;
        self.definition != before.definition || (self.file != before.file && !saw_truncates)
    }
}

#[derive(Deserialize)]
pub(super) struct Survey {
    /// Any JSON, since another release may have written it.
    before: serde_json::Value,
    now: Layout,
    missing_tables: Vec<String>,
    missing_columns: Vec<(String, String)>,
    unwatched_tables: Vec<String>,
}

impl Survey {
    pub(super) async fn take(outbox: Outbox<'_>) -> Result<Self, FeedError> {
        outbox.connection.query(&outbox.schema.fill(include_str!("sql/layout.sql"), &[])).await
    }

    /// What an operator has to put right, the worst first.
    pub(super) fn problems(&self) -> impl Iterator<Item = FeedError> {
        let unwatched = self.unwatched_tables.iter().cloned();
        let (tables, columns) =
            (self.missing_tables.iter().cloned(), self.missing_columns.iter().cloned());
        unwatched
            .map(|table| FeedError::NotInstalled { table })
            .chain(tables.map(|table| FeedError::UnknownTable { table }))
            .chain(columns.map(|(table, column)| FeedError::UnknownColumn { table, column }))
    }

    pub(super) fn differs(&self) -> bool {
        Layout::deserialize(&self.before).ok().is_none_or(|before| before != self.now)
    }

    pub(super) async fn may_hide_changes(&self, outbox: Outbox<'_>) -> Result<bool, FeedError> {
        let (Ok(before), now) = (Layout::deserialize(&self.before), &self.now) else {
            return Ok(true);
        };
        if before.term != now.term || before.members.keys().any(|id| !now.members.contains_key(id))
        {
            return Ok(true);
        }
        let mut new_partitions = Vec::new();
        for (id, member) in &now.members {
            match before.members.get(id) {
                Some(earlier) if !member.may_have_changed_since(earlier) => {}
                None if member.is_local_child => new_partitions.push(member.id),
                _ => return Ok(true),
            }
        }
        if new_partitions.is_empty() {
            return Ok(false);
        }
        let has_rows = format!(
            "select to_json(bool_or(pg_relation_size(id) is distinct from 0)) \
             from unnest(array{new_partitions:?}::oid[]) id"
        );
        outbox.connection.query(&has_rows).await
    }

    pub(super) async fn save(&self, outbox: Outbox<'_>) -> Result<(), FeedError> {
        let layout = serde_json::json!(self.now).to_string();
        let values = [("layout", &*layout), ("term", &self.now.term)];
        let sql = outbox.schema.fill(include_str!("sql/save_layout.sql"), &values);
        outbox.connection.execute(&sql).await
    }
}
