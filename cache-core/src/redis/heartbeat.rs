//! The heartbeat, which shows that this node has heard every notice.
//!
//! A beat is published to the node's own channel at each master. When it comes back, so has every
//! notice that the master published before it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Remote;
use super::client::{Connection, Request};
use super::shard::Shard;
use crate::RedisError;
use crate::clock::Instant;

/// The first byte of a beat, which no permit's notice has. Its shard's number and its time follow.
const BEAT: u8 = 0;

const SHORTEST_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

impl Remote {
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
