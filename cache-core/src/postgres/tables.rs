//! The watched tables, and the patterns of their tags.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::ConfigError;

/// The patterns of each table. They are sorted, so the order of the calls changes no trigger.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Tables(BTreeMap<String, BTreeSet<String>>);

impl Tables {
    pub(super) fn add(&mut self, table: String, patterns: impl Iterator<Item = String>) {
        self.0.entry(table).or_default().extend(patterns);
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The columns that a table's patterns name.
    pub(super) fn columns(&self, table: &str) -> Vec<&str> {
        let patterns = self.0.get(table).into_iter().flatten();
        patterns.filter_map(|pattern| columns_of(pattern)).flatten().collect()
    }

    /// A table that has a pattern here which it lacks in `installed`.
    pub(super) fn first_not_in(&self, installed: &Self) -> Option<&str> {
        self.names().find(|table| {
            installed.0.get(*table).is_none_or(|patterns| !self.0[*table].is_subset(patterns))
        })
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if self.0.is_empty() {
            return Err(ConfigError::invalid("tables", "is empty; name a table and its tags"));
        }
        for (table, patterns) in &self.0 {
            if table.is_empty() || table.contains('\0') {
                return Err(ConfigError::invalid("name", format!("{table:?} is no table's name")));
            }
            if patterns.is_empty() {
                let problem = format!("of `{table}` is empty; give one such as \"item:{{id}}\"");
                return Err(ConfigError::invalid("tags", problem));
            }
            if let Some(pattern) = patterns.iter().find(|pattern| columns_of(pattern).is_none()) {
                let problem = format!(
                    "of `{table}` has {pattern:?}; a pattern is text with columns in braces, such as \"item:{{id}}\""
                );
                return Err(ConfigError::invalid("tags", problem));
            }
        }
        Ok(())
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::json!(self.0).to_string()
    }
}

/// `None` if it is not a pattern.
fn columns_of(pattern: &str) -> Option<Vec<&str>> {
    if pattern.is_empty() || pattern.contains('\0') {
        return None;
    }
    let (mut columns, mut rest) = (Vec::new(), pattern);
    while let Some((text, open)) = rest.split_once('{') {
        let (column, after) = open.split_once('}')?;
        if text.contains('}') || column.is_empty() || column.contains('{') {
            return None;
        }
        columns.push(column);
        rest = after;
    }
    (!rest.contains('}')).then_some(columns)
}
