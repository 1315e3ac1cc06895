//! Notices between nodes, over pub/sub on a connection of their own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use tokio::time::Instant;

use super::Remote;
use super::script::Request;
use super::supervisor::Backoff;
use crate::node::{Event, News, Topic};

const FORMAT: u8 = 1;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A subscription that misses this many heartbeats in a row is dead, even if its socket is open.
const MAX_MISSED: u32 = 2;

pub(super) type Subscription = BoxStream<'static, redis::Msg>;

impl Remote {
    /// [`FORMAT`], this node's id, and the event in MessagePack.
    pub(crate) fn notice(&self, event: &Event) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(96);
        bytes.push(FORMAT);
        bytes.extend(self.node.id.to_le_bytes());
        // This cannot fail, and a notice that was cut short would still be safe.
        let _ = rmp_serde::encode::write(&mut bytes, event);
        bytes
    }

    pub(super) async fn subscribe(&self) -> Result<Subscription, crate::RedisError> {
        self.server.subscribe([&self.names.notices, &self.inbox]).await
    }

    pub(super) async fn listen(&self, mut subscription: Option<Subscription>) {
        let mut backoff = Backoff::new();
        loop {
            if let Some(messages) = subscription {
                let (since, missed) = (Instant::now(), AtomicU32::new(0));
                self.subscribed.store(true, Relaxed);
                tokio::select! {
                    () = self.receive(messages, &missed) => {}
                    () = self.beat(&missed) => {}
                }
                self.subscribed.store(false, Relaxed);
                backoff.reset_if_stable(since);
            }
            backoff.pause().await;
            subscription = self.subscribe().await.ok();
            if subscription.is_some() {
                self.node.distrust();
            }
        }
    }

    async fn receive(&self, mut messages: Subscription, missed: &AtomicU32) {
        while let Some(message) = messages.next().await {
            missed.store(0, Relaxed);
            let payload = message.get_payload_bytes();
            if message.get_channel_name() == self.inbox {
                self.node.tell(Some(Topic::Permits), News::Permit(payload));
                continue;
            }
            match parse(payload) {
                // This node has applied its own events already.
                Some((from, event)) if from == self.node.id => self.node.wake(&event),
                Some((_, event)) => self.node.apply(&event),
                // It may have been an invalidation, from a later release.
                None => self.node.distrust(),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Returns when the subscription is dead. The beats also keep the other connection in use.
    async fn beat(&self, missed: &AtomicU32) {
        let beat = Request::plain(redis::cmd("PUBLISH")).arg(&self.inbox).arg("");
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if missed.fetch_add(1, Relaxed) >= MAX_MISSED {
                return;
            }
            if self.link.run::<()>(&beat).await.is_err() {
                missed.store(0, Relaxed);
            }
        }
    }
}

fn parse(payload: &[u8]) -> Option<(u64, Event)> {
    let (from, event) = payload.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    Some((u64::from_le_bytes(*from), rmp_serde::from_slice(event).ok()?))
}
