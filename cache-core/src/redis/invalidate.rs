//! Sends invalidations, and retries them until they land.

use std::sync::Arc;

use futures::future::join_all;

use super::Remote;
use super::outbox::{Item, Retention};
use super::script::{INVALIDATE, PATTERN, Request};
use super::supervisor::Backoff;
use super::wire::pack_pattern;
use crate::node::{Event, TagId, Target};
use crate::{Error, RedisError};

/// How many retries are on their way at once.
const RETRY_BATCH: usize = 256;

/// An invalidation that applies on this node already. If it is dropped before Redis confirms it,
/// the outbox sends it in the background.
pub(crate) struct Unsent {
    pub(super) remote: Arc<Remote>,
    item: Item,
}

impl Unsent {
    pub(crate) async fn send(self) -> Result<(), Error> {
        self.transmit().await.map_err(Error::Unconfirmed)?;
        self.confirm(true);
        Ok(())
    }

    pub(crate) async fn transmit(&self) -> Result<(), RedisError> {
        self.remote.link.run(&self.request()).await
    }

    pub(super) fn request(&self) -> Request {
        self.remote.invalidation(&self.item)
    }

    /// `void` drops what this node loaded meanwhile, without Redis and so without a lease.
    pub(crate) fn confirm(&self, void: bool) {
        if void {
            self.remote.node.invalidate(&self.item.target);
        }
        self.remote.outbox.confirm(&self.item);
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.remote.outbox.retry(&self.item, self.remote.link.outage().is_some());
    }
}

impl Remote {
    pub(crate) fn invalidate(self: &Arc<Self>, target: Target, retention: Retention) -> Unsent {
        // In this order, a flight either sees the outbox or is voided.
        let item = self.outbox.begin(target, retention);
        self.node.invalidate(&item.target);
        Unsent { remote: self.clone(), item }
    }

    fn invalidation(&self, item: &Item) -> Request {
        let (doubt, mut notice) = (item.retention.doubt_until - self.node.clock.now(), Vec::new());
        self.write_notice(&Event::Invalidated(item.target.clone()), doubt, &mut notice);
        let key = self.names.of(&item.target);
        let start = |request: Request| {
            request.arg(&self.names.notices).arg(notice).millis(item.retention.memory)
        };
        match &item.target {
            Target::Tag(TagId::Matching(pattern)) => {
                start(PATTERN.on(&key)).arg(pack_pattern(pattern)).arg(&self.token_nonce()[..])
            }
            _ => start(INVALIDATE.on(&key)).millis(doubt),
        }
    }

    pub(super) async fn retry_invalidations(&self) {
        let mut backoff = Backoff::new();
        loop {
            let shards = self.link.shards();
            let down = shards.iter().filter(|shard| shard.outage().is_some()).count();
            let can_send = |target: &Target| {
                down == 0 || self.link.outage_at(&self.names.of(target)).is_none()
            };
            let due = if down < shards.len() {
                self.outbox.due(RETRY_BATCH, can_send)
            } else {
                Vec::new()
            };
            if due.is_empty() {
                self.outbox.changed.notified().await;
                if down > 0 {
                    backoff.pause().await;
                }
                continue;
            }
            let attempts = due.into_iter().map(|item| async move {
                self.link.run::<()>(&self.invalidation(&item)).await?;
                self.node.invalidate(&item.target);
                self.outbox.confirm(&item);
                Ok::<_, RedisError>(())
            });
            if join_all(attempts).await.iter().all(Result::is_ok) {
                backoff = Backoff::new();
            } else {
                backoff.pause().await;
            }
        }
    }
}
