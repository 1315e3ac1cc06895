//! The caches that operators have turned off.
//!
//! Redis has the latest change of each switch, and so has every node. A node merges its own with
//! Redis's when it connects, when it hears of a change, and after a gap in the notices. That brings
//! a late node up to date, and also a Redis that has lost its data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Signal, redis_key};
use crate::RedisError;
use crate::key::Key;
use crate::redis::Remote;
use crate::redis::script::{Request, SWITCHES};

/// How long a cache that is on again stays listed, for nodes that were cut off when it happened.
const MEMORY: Duration = Duration::from_secs(7 * 86_400);

/// A change of a switch, numbered as in `switches.lua`. A later one is greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Change(u64);

impl Change {
    fn new(micros: u64, is_off: bool) -> Self {
        Self(2 * micros + u64::from(is_off))
    }

    fn micros(self) -> u64 {
        self.0 / 2
    }

    fn is_off(self) -> bool {
        self.0 % 2 == 1
    }
}

#[derive(Default)]
pub(crate) struct Switches {
    changes: Mutex<BTreeMap<String, Change>>,
    /// Whether this node and Redis may differ.
    is_due: AtomicBool,
}

impl Switches {
    pub(crate) fn off(&self) -> BTreeSet<String> {
        let changes = self.changes.lock();
        changes.iter().filter(|(_, change)| change.is_off()).map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_due.load(SeqCst)
    }

    fn make_due(&self) {
        self.is_due.store(true, SeqCst);
    }

    /// Changes a switch on this node. `micros` is the time that [`merge`](Self::merge) gave.
    pub(crate) fn set(&self, cache: &str, is_off: bool, micros: u64) {
        let mut changes = self.changes.lock();
        let change = changes.entry(cache.into()).or_default();
        *change = Change::new(micros.max(change.micros() + 1), is_off);
        // So it reaches Redis even if the caller is cancelled.
        self.make_due();
    }

    /// Like [`merge`](Self::merge), but runs no script in a fleet that has never used a switch.
    pub(crate) async fn catch_up(&self, remote: &Remote) {
        self.is_due.store(false, SeqCst);
        let exists = Request::command("EXISTS").arg(redis_key(remote, "switches"));
        let knows_none = self.changes.lock().is_empty();
        let is_used = if knows_none { remote.link.run(&exists).await } else { Ok(true) };
        match is_used {
            Ok(false) => {}
            // A merge that fails stays due.
            Ok(true) => drop(self.merge(remote).await),
            Err(_) => self.make_due(),
        }
    }

    /// Gives Redis and this node the later of each change. Returns Redis's time in microseconds.
    pub(crate) async fn merge(&self, remote: &Remote) -> Result<u64, RedisError> {
        let mut request = SWITCHES
            .on(&redis_key(remote, "switches"))
            .arg(&remote.names.notices)
            .arg(Signal::Switched.notice(remote, Key::any()))
            .millis(MEMORY);
        for (name, change) in self.changes.lock().iter() {
            request = request.arg(name).arg(change.0);
        }
        let reply = remote.link.run(&request).await;
        let (micros, theirs): (u64, Vec<(String, u64)>) = reply.inspect_err(|_| self.make_due())?;
        let mut changes = self.changes.lock();
        for (name, number) in theirs {
            let change = changes.entry(name).or_default();
            *change = Change(number).max(*change);
        }
        let oldest = micros.saturating_sub(MEMORY.as_micros() as u64);
        changes.retain(|_, change| change.is_off() || change.micros() >= oldest);
        Ok(micros)
    }
}
