//! Notices between nodes, over pub/sub. A node subscribes at every master, since a Cluster's bus
//! can drop a message without a sign.
//!
//! | Bytes | Content |
//! |---|---|
//! | 1 | [`FORMAT`] |
//! | 8 | the sender's id, little-endian |
//! | some | the [`Event`] in MessagePack |
//! | 8 | a number that no other notice of the sender has; absent in release 0.1 |
//! | 4 | for how many milliseconds the write behind an invalidation may still land; likewise |

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use serde::Deserialize;
use tokio::time::Instant;

use super::Remote;
use super::shard::Shard;
use super::supervisor::Backoff;
use crate::RedisError;
use crate::node::{Event, News, Topic};

const FORMAT: u8 = 1;

/// How many notices are remembered, in order to know the copies that other masters pass on.
const MAX_SEEN: usize = 4096;

pub(super) type Subscription = BoxStream<'static, (bool, Vec<u8>)>;

struct Notice {
    from: u64,
    event: Event,
    number: Option<u64>,
    doubt: Duration,
}

impl Notice {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (from, mut rest) = payload.strip_prefix(&[FORMAT])?.split_first_chunk()?;
        let event = Event::deserialize(&mut rmp_serde::Deserializer::new(&mut rest)).ok()?;
        let (number, rest) = rest.split_first_chunk().unzip();
        let doubt =
            rest.and_then(|rest| rest.first_chunk()).map_or(0, |doubt| u32::from_le_bytes(*doubt));
        Some(Self {
            from: u64::from_le_bytes(*from),
            event,
            number: number.copied().map(u64::from_le_bytes),
            doubt: Duration::from_millis(doubt.into()),
        })
    }
}

/// The senders and numbers of the latest notices.
#[derive(Default)]
pub(super) struct Seen {
    set: HashSet<(u64, u64), foldhash::fast::RandomState>,
    order: VecDeque<(u64, u64)>,
}

impl Seen {
    fn is_new(&mut self, notice: (u64, u64)) -> bool {
        if !self.set.insert(notice) {
            return false;
        }
        self.order.push_back(notice);
        if self.order.len() > MAX_SEEN
            && let Some(oldest) = self.order.pop_front()
        {
            self.set.remove(&oldest);
        }
        true
    }
}

impl Remote {
    pub(crate) fn notice(&self, event: &Event) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(96);
        self.write_notice(event, Duration::ZERO, &mut bytes);
        bytes
    }

    pub(super) fn write_notice(&self, event: &Event, doubt: Duration, bytes: &mut Vec<u8>) {
        bytes.push(FORMAT);
        bytes.extend(self.node.id.to_le_bytes());
        // This cannot fail, and a notice that was cut short would still be safe.
        let _ = rmp_serde::encode::write(bytes, event);
        bytes.extend(self.node.nonce().to_le_bytes());
        bytes.extend((doubt.as_millis() as u32).to_le_bytes());
    }

    pub(super) async fn subscribe(&self, shard: &Shard) -> Result<Subscription, RedisError> {
        let endpoint = self.endpoint(shard).await?;
        let subscription =
            self.link.server.subscribe(&endpoint, [&self.names.notices, &self.inbox]).await?;
        // What was published before now may have been missed.
        self.node.note_gap();
        shard.subscribed.store(true, Relaxed);
        Ok(subscription)
    }

    pub(super) async fn listen(&self, shard: &Shard, mut subscription: Option<Subscription>) {
        let mut backoff = Backoff::new();
        loop {
            if let Some(messages) = subscription {
                let since = Instant::now();
                tokio::select! {
                    () = self.receive(shard, messages) => {}
                    () = self.deafness(shard) => {}
                    () = self.moved.notified() => {}
                }
                shard.subscribed.store(false, Relaxed);
                backoff.reset_if_stable(since);
            }
            backoff.pause().await;
            subscription = self.subscribe(shard).await.ok();
            if subscription.is_some() {
                tracing::info!(
                    "notices may have been missed, so local copies are checked when next read"
                );
            }
        }
    }

    async fn receive(&self, shard: &Shard, mut messages: Subscription) {
        while let Some((is_personal, payload)) = messages.next().await {
            if !is_personal {
                self.hear_notice(&payload);
            } else if !self.hear_beat(shard, &payload) {
                self.node.tell(Some(Topic::Permits), News::Permit(&payload));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn hear_notice(&self, payload: &[u8]) {
        let Some(Notice { from, event, number, doubt }) = Notice::parse(payload) else {
            // It may have been an invalidation, from a later release.
            return self.node.note_gap();
        };
        if from == self.node.id {
            // This node has applied its own events already.
            return self.node.wake(&event);
        }
        if self.link.server.is_cluster()
            && number.is_some_and(|number| !self.seen.lock().is_new((from, number)))
        {
            return;
        }
        if let Event::Invalidated(target) = &event {
            self.outbox.remember_heard(target, doubt);
            self.node.doubt(target, doubt);
        }
        self.node.apply(&event);
    }
}
