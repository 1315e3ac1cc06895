//! The right to fill one entry.

use std::sync::Arc;
use std::time::Duration;

use super::script::{Request, SETTLE, hex};
use super::{Remote, Stamp, Unsent};
use crate::RedisError;
use crate::key::Key;
use crate::node::Event;
use crate::policy::Lifetime;

/// One version of one entry.
pub(crate) struct Address {
    pub(crate) cache: Arc<str>,
    pub(crate) key: Key,
    pub(crate) redis_key: String,
    pub(crate) version: u32,
    pub(crate) lease: Duration,
}

/// How a load ended without a value to store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Declined,
    Failed,
    Abandoned,
}

/// Given back when it is dropped.
pub(crate) struct Lease {
    remote: Arc<Remote>,
    address: Arc<Address>,
    nonce: u64,
    /// The nonce alone, until Redis has answered.
    token: Option<Vec<u8>>,
    /// What to tell Redis on drop; nothing if the lease is settled or another's.
    on_drop: Option<Ending>,
    /// Whether it is another caller's lease too.
    shared: bool,
}

impl Lease {
    /// Made before the request is sent, since one that is abandoned may still be granted.
    pub(super) fn requested(remote: &Arc<Remote>, address: &Arc<Address>) -> Self {
        let nonce = remote.node.nonce();
        Self {
            remote: remote.clone(),
            address: address.clone(),
            nonce,
            token: None,
            on_drop: Some(Ending::Abandoned),
            shared: false,
        }
    }

    pub(super) fn granted(mut self, token: Vec<u8>, shared: bool) -> Self {
        (self.token, self.shared) = (Some(token), shared);
        if shared {
            self.on_drop = None;
        } else {
            self.remote.leases.lock().insert(self.nonce, self.address.clone());
        }
        self
    }

    pub(super) fn forget(mut self) {
        self.on_drop = None;
    }

    /// Sends an invalidation that also takes the lease.
    pub(crate) async fn seize(
        unsent: &Unsent,
        address: &Arc<Address>,
        stamp: Stamp,
    ) -> Result<Self, RedisError> {
        let lease = Self::requested(&unsent.remote, address);
        let request = unsent
            .request()
            .arg(address.version)
            .arg(stamp.text().as_flattened())
            .hex(lease.nonce)
            .millis(address.lease);
        let token = unsent.remote.link.run(&request).await?;
        Ok(lease.granted(token, false))
    }

    /// Identifies the entry that this lease fills.
    pub(crate) fn id(&self) -> u64 {
        self.nonce
    }

    /// Whether the lease is still held.
    pub(crate) async fn renew(&self) -> Result<bool, RedisError> {
        self.remote.link.run(&self.request("renew").millis(self.address.lease)).await
    }

    /// Whether the value was stored. Without a lifetime, it only goes to those who wait.
    pub(crate) async fn fill(
        mut self,
        value: &[u8],
        lifetime: Option<Lifetime>,
    ) -> Result<bool, RedisError> {
        let life = lifetime.unwrap_or(Lifetime::NONE);
        let request = self
            .announce(if lifetime.is_some() { "fill" } else { "hand" }, lifetime.is_some())
            .hex(self.nonce)
            .arg(value)
            .millis(life.fresh)
            .millis(life.usable)
            .millis(life.if_error)
            .millis(life.total());
        let stored = self.remote.link.run(&request).await?;
        self.on_drop = None;
        Ok(stored)
    }

    /// Ends the lease, and returns once Redis knows. Failing that, Redis is told in the background.
    pub(crate) async fn end(mut self, ending: Ending) {
        self.end_on_drop(ending);
        if self.on_drop.is_some()
            && self.remote.link.run::<()>(&self.farewell(ending)).await.is_ok()
        {
            self.on_drop = None;
        }
    }

    pub(crate) fn end_on_drop(&mut self, ending: Ending) {
        // The failure of one who shares a lease says nothing about its owner's load.
        self.on_drop = (!self.shared || ending == Ending::Declined).then_some(ending);
    }

    fn request(&self, action: &str) -> Request {
        let nonce = hex(self.nonce);
        SETTLE
            .on(&self.address.redis_key)
            .arg(self.address.version)
            .arg(self.token.as_deref().unwrap_or(&nonce))
            .arg(action)
    }

    fn announce(&self, action: &str, changes_entry: bool) -> Request {
        let event = if changes_entry { Event::Changed } else { Event::Released };
        let notice =
            self.remote.notice(&event(self.address.cache.clone(), self.address.key.clone()));
        self.request(action).arg(&self.remote.names.notices).arg(notice)
    }

    fn farewell(&self, ending: Ending) -> Request {
        match ending {
            Ending::Declined => self.announce("decline", true),
            Ending::Failed => self.announce("fail", false),
            Ending::Abandoned => self.announce("abandon", false),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.token.is_some() {
            self.remote.leases.lock().remove(&self.nonce);
        }
        if let Some(ending) = self.on_drop {
            self.remote.deliver(self.farewell(ending), self.address.lease);
        }
    }
}

impl Remote {
    pub(crate) fn holds_lease(&self, address: &Address) -> bool {
        self.leases.lock().values().any(|held| held.redis_key == address.redis_key)
    }

    pub(super) fn abandon_leases(self: &Arc<Self>) {
        let leases = std::mem::take(&mut *self.leases.lock());
        for (nonce, address) in leases {
            let mut twin = Lease::requested(self, &address);
            twin.nonce = nonce;
        }
    }
}
