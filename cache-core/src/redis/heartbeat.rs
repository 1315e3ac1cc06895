//! The heartbeat, which answers two questions about each master.
//!
//! **Has this node heard every notice?** A beat is published to the node's own channel. When it
//! comes back, so has every notice that the master published before it.
//!
//! **Has the master lost writes?** Each beat also writes its time to a key, the node's mark. If the
//! mark is later found older than it was written, so is everything else: the master was replaced by
//! a replica that lagged, restarted from a file, or flushed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Remote;
use super::client::{Connection, Request, slot_of};
use super::script::PROBE;
use super::shard::Shard;
use crate::RedisError;
use crate::clock::Instant;

/// The first byte of a beat, which no permit's notice has. Its shard's number and its time follow.
const BEAT: u8 = 0;

const SHORTEST_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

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

    /// Sends beats, until one fails for want of a connection.
    pub(super) async fn beat(&self, shard: &Shard, control: &Connection) -> RedisError {
        loop {
            let (sent, news) = (self.node.clock.now(), self.outbox.remembered.notified());
            let message =
                [&[BEAT][..], &shard.number.to_be_bytes(), &sent.as_nanos().to_be_bytes()].concat();
            let publish = Request::command("PUBLISH").arg(&self.inbox).arg(message);
            let beat = async {
                // A master that has lost writes must not first make the node's copies look proven.
                self.renew_mark(shard, control).await?;
                control.send::<()>(&publish, false).await
            };
            match beat.await {
                Err(error) if !error.is_refusal() => return error,
                Err(_) => self.link.doubted.notify_one(),
                Ok(()) => shard.beats_sent.advance(sent),
            }
            let period =
                (self.node.hearing.shortest_trust() / 3).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
            tokio::time::sleep(SHORTEST_PERIOD).await;
            // A mark soon after an invalidation shows that it need not be sent again.
            let _ = tokio::time::timeout(period - SHORTEST_PERIOD, news).await;
        }
    }

    /// Ends the wait for the next beat, unless the last one was less than the shortest period ago.
    #[cfg(feature = "postgres")]
    pub(crate) fn beat_soon(&self) {
        self.outbox.remembered.notify_waiters();
    }

    /// Takes a message from this node's own channel, if it is a beat. One that came over a Cluster's
    /// bus from another master proves nothing, since the bus may have dropped what went before it.
    pub(super) fn hear_beat(&self, shard: &Shard, message: &[u8]) -> bool {
        let Some((&[number, sent], [])) = message.strip_prefix(&[BEAT]).map(<[u8]>::as_chunks)
        else {
            return false;
        };
        if number != shard.number.to_be_bytes() {
            return true;
        }
        shard
            .heard
            .advance(Instant::from_nanos(u64::from_be_bytes(sent)).min(self.node.clock.now()));
        let heard = self.link.shards().iter().map(|shard| shard.heard.get()).min();
        self.node.hearing.advance(heard.unwrap_or(Instant::LONG_AGO));
        true
    }

    /// Returns when the subscription is dead, though its socket may be open.
    pub(super) async fn deafness(&self, shard: &Shard) {
        // It is counted in short sleeps, so that a stall of this process uses up only one.
        let (mut heard, mut silent_rounds) = (shard.heard.get(), 0);
        let mut sent_by_then = Instant::LONG_AGO;
        while silent_rounds < 4 {
            tokio::time::sleep(LONGEST_PERIOD / 2).await;
            let before = std::mem::replace(&mut heard, shard.heard.get());
            let is_owed = std::mem::replace(&mut sent_by_then, shard.beats_sent.get()) > heard;
            silent_rounds = if is_owed && heard == before { silent_rounds + 1 } else { 0 };
        }
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.link.shards().iter().all(|shard| shard.subscribed.load(Relaxed))
    }
}
