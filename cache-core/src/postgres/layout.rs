//! Notices the changes that fire no trigger.
//!
//! Rows come and go unseen when a partition is attached, detached or dropped, when a table is
//! replaced, and while a trigger is missing or disabled. All of that shows in the catalog. So the
//! feed keeps what the catalog last said, and invalidates a table's patterns if the difference may hide rows.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::FeedError;
use super::outbox::Outbox;
use crate::node::TagId;

#[derive(PartialEq, Serialize, Deserialize)]
struct Layout {
    term: String,
    members: BTreeMap<String, Member>,
}

/// A watched table, or one of its partitions.
#[derive(PartialEq, Serialize, Deserialize)]
struct Member {
    id: u32,
    patterns: Vec<String>,
    /// Whether it is a partition or a child whose rows are on this server.
    is_local_child: bool,
    /// It changes with the link to the parent, the columns in the patterns and the triggers for writes,
    /// and for an unlogged table with each crash.
    definition: String,
    /// It changes with each `TRUNCATE`, and also when the table is only rewritten.
    file: u32,
    /// A partition that was made after `install` has none.
    truncate_trigger: Option<String>,
}

impl Member {
    fn tags(&self) -> impl Iterator<Item = TagId> {
        self.patterns.iter().map(|pattern| TagId::of_pattern(pattern))
    }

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

    /// What must be invalidated, since its rows may have changed unseen.
    pub(super) async fn suspects(&self, outbox: Outbox<'_>) -> Result<HashSet<TagId>, FeedError> {
        let now = &self.now.members;
        let before = match Option::<Layout>::deserialize(&self.before) {
            Ok(None) => return Ok(now.values().flat_map(Member::tags).collect()),
            Ok(Some(before)) if before.term == self.now.term => before.members,
            // Another audience or release has taken changes, and the tables are not known.
            _ => return Ok([TagId::All].into()),
        };
        let gone = before.iter().filter(|(id, _)| !now.contains_key(*id));
        let mut suspects: Vec<_> = gone.map(|(_, member)| member).collect();
        let mut new_partitions = Vec::new();
        for (id, member) in now {
            match before.get(id) {
                Some(earlier) if !member.may_have_changed_since(earlier) => {}
                None if member.is_local_child => new_partitions.push(member.id),
                _ => suspects.push(member),
            }
        }
        if !new_partitions.is_empty() {
            let with_rows = format!(
                "select to_json(array(select id::bigint from unnest(array{new_partitions:?}::oid[]) id \
                 where pg_relation_size(id) is distinct from 0))"
            );
            let with_rows: HashSet<u32> = outbox.connection.query(&with_rows).await?;
            suspects.extend(now.values().filter(|member| with_rows.contains(&member.id)));
        }
        Ok(suspects.into_iter().flat_map(Member::tags).collect())
    }

    pub(super) async fn save(&self, outbox: Outbox<'_>) -> Result<(), FeedError> {
        let layout = serde_json::json!(self.now).to_string();
        let values = [("layout", &*layout), ("term", &self.now.term)];
        let sql = outbox.schema.fill(include_str!("sql/save_layout.sql"), &values);
        outbox.connection.execute(&sql).await
    }
}
