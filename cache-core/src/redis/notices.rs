//! Notices between nodes, over pub/sub on a connection of their own.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use tokio::time::Instant;

use super::Remote;
use super::client::Connection;
use super::supervisor::Backoff;
use crate::node::{Event, News, Topic};

const FORMAT: u8 = 1;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub(super) type Subscription = BoxStream<'static, (bool, Vec<u8>)>;

impl Remote {
    /// [`FORMAT`], this node's id, and the event in MessagePack.
    pub(crate) fn notice(&self, event: &Event) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(96);
        self.write_notice(event, &mut bytes);
        bytes
    }

    pub(super) fn write_notice(&self, event: &Event, bytes: &mut Vec<u8>) {
        bytes.push(FORMAT);
        bytes.extend(self.node.id.to_le_bytes());
        // This cannot fail, and a notice that was cut short would still be safe.
        let _ = rmp_serde::encode::write(bytes, event);
    }

    pub(super) async fn subscribe(&self) -> Result<Subscription, crate::RedisError> {
        self.server.subscribe(&self.names.notices, &self.inbox).await
    }

    pub(super) async fn listen(&self, mut subscription: Option<Subscription>) {
        let mut backoff = Backoff::new();
        loop {
            if let Some(messages) = subscription {
                let (since, pulse) = (Instant::now(), Pulse::default());
                self.subscribed.store(true, Relaxed);
                tokio::select! {
                    () = self.receive(messages, &pulse) => {}
                    () = self.beat(&pulse) => {}
                    () = self.moved.notified() => {}
                }
                self.subscribed.store(false, Relaxed);
                backoff.reset_if_stable(since);
                // An idle node learns here that the other connection has broken too.
                self.broadcast(&[]).await;
            }
            backoff.pause().await;
            subscription = self.subscribe().await.ok();
            if subscription.is_some() {
                tracing::info!("notices may have been missed, so local copies are read again");
                self.node.distrust();
            }
        }
    }

    async fn receive(&self, mut messages: Subscription, pulse: &Pulse) {
        while let Some((is_personal, payload)) = messages.next().await {
            match (is_personal, &payload[..]) {
                (true, &[beat]) if beat == pulse.beat.load(Relaxed) => {
                    pulse.heard.fetch_add(1, Relaxed);
                }
                (true, notice) => self.node.tell(Some(Topic::Permits), News::Permit(notice)),
                (false, notice) => match parse(notice) {
                    // This node has applied its own events already.
                    Some((from, event)) if from == self.node.id => self.node.wake(&event),
                    Some((_, event)) => self.node.apply(&event),
                    // It may have been an invalidation, from a later release.
                    None => self.node.distrust(),
                },
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// How many copies of the message this node should now hear.
    async fn broadcast(&self, message: &[u8]) -> usize {
        let send = |mut connection: Connection| async move {
            connection.broadcast(&self.inbox, message).await
        };
        self.link.exchange(1, send).await.unwrap_or(0)
    }

    /// Returns when the subscription is dead, though its socket may be open. A beat goes through
    /// every master, since a Cluster drops messages silently between two nodes that are apart.
    async fn beat(&self, pulse: &Pulse) {
        tokio::time::sleep(HEARTBEAT).await;
        loop {
            let beat = &[pulse.beat.fetch_add(1, Relaxed).wrapping_add(1)];
            pulse.heard.store(0, Relaxed);
            let sent = self.broadcast(beat).await;
            // Two sleeps and not one long one, so that a stall of this process uses up only one.
            for is_last in [false, true] {
                tokio::time::sleep(HEARTBEAT).await;
                if pulse.heard.load(Relaxed) >= sent {
                    break;
                } else if is_last {
                    return;
                }
            }
        }
    }
}

/// The number of the latest beat, and how many of its copies have come back.
#[derive(Default)]
struct Pulse {
    beat: AtomicU8,
    heard: AtomicUsize,
}

fn parse(payload: &[u8]) -> Option<(u64, Event)> {
    let (from, event) = payload.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    Some((u64::from_le_bytes(*from), rmp_serde::from_slice(event).ok()?))
}
