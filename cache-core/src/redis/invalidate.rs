//! Sends invalidations, and retries them until they land.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::Remote;
use super::outbox::Item;
use super::script::{INVALIDATE, Request};
use super::supervisor::Backoff;
use crate::node::{Event, Target};
use crate::{Error, RedisError};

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
        self.remote.outbox.confirm(&self.item, Some(self.remote.node.clock.now()));
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.remote.outbox.retry(&self.item);
    }
}

impl Remote {
    pub(crate) fn invalidate(self: &Arc<Self>, target: Target, memory: Duration) -> Unsent {
        // In this order, a flight either sees the outbox or is voided.
        let item = self.outbox.begin(target, memory);
        self.node.invalidate(&item.target);
        Unsent { remote: self.clone(), item }
    }

    fn invalidation(&self, item: &Item) -> Request {
        let notice = self.notice(&Event::Invalidated(item.target.clone()));
        INVALIDATE
            .on(&self.names.of(&item.target))
            .arg(&self.names.notices)
            .arg(notice)
            .millis(item.memory)
    }

    pub(super) async fn retry_invalidations(&self) {
        let mut backoff = Backoff::new();
        loop {
            if self.outbox.due(1).is_empty() {
                self.outbox.changed.notified().await;
                continue;
            }
            self.link.up().await;
            let attempts = self.outbox.due(256).into_iter().map(|item| async move {
                self.link.run::<()>(&self.invalidation(&item)).await?;
                self.node.invalidate(&item.target);
                // Not noted for resending, or a flapping connection would repeat it for ever.
                self.outbox.confirm(&item, None);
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
