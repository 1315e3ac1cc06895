//! Finds out whether a master has lost writes.
//!
//! With each heartbeat, a node writes the time to a key, its mark. If the mark is later found older
//! than it was written, so is everything else: the master was replaced by a replica that lagged,
//! restarted from a file, or flushed.

use std::time::Duration;

use super::Remote;
use super::client::{Connection, Request, slot_of};
use super::script::PROBE;
use super::shard::Shard;
use crate::RedisError;
use crate::clock::Instant;

/// A mark that has expired counts as lost, which is safe.
const MARK_LIFE: Duration = Duration::from_secs(3600);

/// The key of this node's mark on one master, and the last time that it is known to have held.
#[derive(Clone)]
pub(super) struct Mark {
    key: String,
    written: Option<Instant>,
    /// Whether its slot is migrating, so that the master needs another.
    is_leaving: bool,
}

/// `MOVED` or `ASK`, if the error is one of them.
fn redirection(error: &RedisError) -> Option<&str> {
    let RedisError::Refused(text) = error else { return None };
    text.split(' ').next().filter(|word| matches!(*word, "MOVED" | "ASK"))
}

impl Remote {
    /// On a Cluster, a mark stays in its slot for as long as the master has that, and the master's
    /// successor takes it over. A new one goes in the highest slot, which a reshard moves last.
    /// A master without slots has none.
    fn mark(&self, shard: &Shard) -> Option<(u16, Mark)> {
        let slots = self.link.slots_of(shard);
        let is_own = |slot: &u16| slots.iter().any(|range| range.contains(slot));
        let mut marks = self.marks.lock();
        let stays = |slot: &u16| marks.get(slot).is_none_or(|mark| !mark.is_leaving);
        let in_use = marks.keys().copied().filter(is_own).filter(stays).max();
        let slot = in_use.or_else(|| slots.iter().cloned().flatten().rfind(stays))?;
        // One that came along with a slot would not be renewed, and would look lost if it were used again.
        marks.retain(|other, mark| *other == slot || mark.is_leaving || !is_own(other));
        let new_mark = || {
            let is_in_slot = |n: &u32| slot_of(itoa::Buffer::new().format(*n).as_bytes()) == slot;
            Mark {
                key: self.names.mark(self.node.id, (0..).find(is_in_slot).unwrap_or(0)),
                written: None,
                is_leaving: false,
            }
        };
        Some((slot, marks.entry(slot).or_insert_with(new_mark).clone()))
    }

    /// Has the master run each command that any script does.
    pub(super) async fn probe(
        &self,
        shard: &Shard,
        control: &Connection,
    ) -> Result<(), RedisError> {
        let Some((_, Mark { key, .. })) = self.mark(shard) else { return Ok(()) };
        let probe = PROBE.on(&format!("{key}/probe"));
        match control.send::<()>(&probe, false).await {
            Err(error) if redirection(&error).is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// For a master whose connections have just broken. No mark will show whether it still has the
    /// invalidations that came after the last one, so those are sent again.
    pub(super) fn resend_unmarked(&self, shard: &Shard) {
        if let Some((_, Mark { written: Some(written), .. })) = self.mark(shard) {
            self.outbox.resend_remembered(written);
        }
    }

    /// Checks the mark and writes it anew. If it had gone back, what was lost goes into the outbox.
    pub(super) async fn renew_mark(
        &self,
        shard: &Shard,
        control: &Connection,
    ) -> Result<(), RedisError> {
        let Some((slot, Mark { key, written, .. })) = self.mark(shard) else { return Ok(()) };
        // The loss is dealt with before the mark is overwritten, in case that write's reply never comes.
        let read = Request::command("HGET").arg(&key).arg("at");
        let found = match control.send::<Option<u64>>(&read, false).await {
            Ok(found) => found.map_or(Instant::LONG_AGO, Instant::from_nanos),
            Err(error) => {
                if redirection(&error).ok_or(error.clone())? == "MOVED" {
                    self.link.doubted.notify_one();
                    return Ok(());
                }
                // The key has gone ahead of its slot. On a master that was away, it may be lost instead.
                self.marks.lock().entry(slot).and_modify(|mark| mark.is_leaving = true);
                if written.is_some() && !shard.is_up() {
                    self.make_up_for_loss(Instant::LONG_AGO);
                }
                return Ok(());
            }
        };
        if written.is_some_and(|written| found < written) {
            self.make_up_for_loss(found);
        }
        let now = self.node.clock.now();
        let set = Request::command("HSET").arg(&key).arg("at").arg(now.as_nanos());
        let expire = Request::command("PEXPIRE").arg(&key).millis(MARK_LIFE);
        let (set, _) =
            tokio::join!(control.send::<()>(&set, false), control.send::<()>(&expire, false));
        if let Some(mark) = self.marks.lock().get_mut(&slot) {
            mark.written = Some(if set.is_ok() { now } else { found });
        }
        match set {
            // Redis is out of memory, and the older mark stands.
            Err(RedisError::Refused(_)) => Ok(()),
            outcome => outcome,
        }
    }

    fn make_up_for_loss(&self, since: Instant) {
        tracing::warn!("Redis has lost writes; the invalidations among them are sent again");
        self.outbox.resend_since(since);
        self.node.note_gap();
    }

    pub(super) async fn remove_marks(&self) {
        let keys: Vec<_> = self.marks.lock().drain().map(|(_, mark)| mark.key).collect();
        let remove = async |key| self.link.run::<()>(&Request::command("DEL").arg(key)).await;
        futures::future::join_all(keys.into_iter().map(remove)).await;
    }
}
