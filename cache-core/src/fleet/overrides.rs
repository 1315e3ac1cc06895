//! The keys of limits that an operator has changed.
//!
//! An override is kept with its limit. This list is only there so that one on a key which nobody
//! uses can still be found.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::redis_key;
use crate::RedisError;
use crate::redis::Remote;
use crate::redis::script::Request;

const MOST_LISTED: usize = 1000;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LimitKind {
    /// Callers at a time.
    Concurrency,
    /// Calls in a period.
    Rate,
}

/// One key of a limit, whose size an operator has set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Override {
    /// The limit's kind.
    pub kind: LimitKind,
    /// Its name.
    pub name: String,
    /// The key's text.
    pub key: String,
}

/// Holds the list when there is no Redis.
#[derive(Default)]
pub(crate) struct Overrides(Mutex<BTreeSet<Override>>);

impl Overrides {
    pub(crate) async fn note(
        &self,
        remote: Option<&Remote>,
        item: Override,
        is_set: bool,
    ) -> Result<(), RedisError> {
        let Some(remote) = remote else {
            let mut list = self.0.lock();
            if is_set {
                list.insert(item);
            } else {
                list.remove(&item);
            }
            return Ok(());
        };
        let key = redis_key(remote, "overrides");
        let request = match is_set {
            true => Request::command("ZADD").arg(key).arg(0),
            false => Request::command("ZREM").arg(key),
        };
        remote.link.run(&request.arg(serde_json::to_vec(&item).unwrap_or_default())).await
    }

    pub(crate) async fn list(&self, remote: Option<&Remote>) -> Result<Vec<Override>, RedisError> {
        let Some(remote) = remote else {
            return Ok(self.0.lock().iter().take(MOST_LISTED).cloned().collect());
        };
        let range = Request::command("ZRANGE").arg(redis_key(remote, "overrides"));
        let items: Vec<Vec<u8>> = remote.link.run(&range.arg(0).arg(MOST_LISTED - 1)).await?;
        Ok(items.iter().filter_map(|item| serde_json::from_slice(item).ok()).collect())
    }
}
