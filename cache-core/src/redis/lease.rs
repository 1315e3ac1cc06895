//! The right to fill one entry.

use std::sync::Arc;
use std::time::Duration;

use super::entries::{Op, number_at};
use super::{Remote, Stamp, Unsent};
use crate::RedisError;
use crate::clock::Instant;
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
    pub(crate) max_load: Duration,
}

/// How a load ended without a value to store.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Ending {
    Declined = b'd',
    Failed = b'e',
    Abandoned = b'a',
}

type Token = ([u8; 8], u64);

/// What the backend knows of a lease that one of its callers holds.
pub(super) struct Held {
    address: Arc<Address>,
    token: Option<Token>,
    since: Instant,
    renewed: Instant,
}

/// Given back when it is dropped.
pub(crate) struct Lease {
    remote: Arc<Remote>,
    address: Arc<Address>,
    nonce: u64,
    /// The nonce in the lease and its time of issue, once Redis has answered.
    token: Option<Token>,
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

    /// A lease that Redis has issued just now, for this request.
    pub(super) fn issued(self, micros: u64) -> Self {
        let nonce = self.nonce.to_be_bytes();
        self.with_token(nonce, micros, false)
    }

    /// A lease as Redis has it.
    pub(super) fn granted(self, lease: &[u8], shared: bool) -> Self {
        let nonce = lease.as_chunks().0.get(2).copied().unwrap_or_default();
        self.with_token(nonce, number_at(lease, 3).unwrap_or(0), shared)
    }

    fn with_token(mut self, nonce: [u8; 8], issued: u64, shared: bool) -> Self {
        (self.token, self.shared) = (Some((nonce, issued)), shared);
        if shared {
            self.on_drop = None;
        } else {
            let now = self.remote.node.clock.now();
            let held =
                Held { address: self.address.clone(), token: self.token, since: now, renewed: now };
            self.remote.leases.lock().insert(self.nonce, held);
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
            .arg(stamp.packed().as_flattened())
            .arg(&lease.nonce.to_be_bytes()[..])
            .millis(address.lease);
        let granted: Vec<u8> = unsent.remote.link.run(&request).await?;
        Ok(lease.granted(&granted, false))
    }

    /// Identifies the entry that this lease fills.
    pub(crate) fn id(&self) -> u64 {
        self.nonce
    }

    /// Whether the lease is still held.
    pub(crate) async fn renew(&self) -> Result<bool, RedisError> {
        let now = self.remote.node.clock.now();
        self.remote.leases.lock().entry(self.nonce).and_modify(|held| held.renewed = now);
        self.settle(self.op(b'n', Lifetime::NONE, self.address.lease)).await
    }

    /// Whether the value was stored. Without a lifetime, it only goes to those who wait.
    pub(crate) async fn fill(
        mut self,
        value: Vec<u8>,
        lifetime: Option<Lifetime>,
    ) -> Result<bool, RedisError> {
        let mut op = self.announced(if lifetime.is_some() { b'f' } else { b'h' }, lifetime);
        op.payload = value;
        let stored = self.settle(op).await?;
        self.on_drop = None;
        Ok(stored)
    }

    /// Ends the lease, and returns once Redis knows. Failing that, Redis is told in the background.
    pub(crate) async fn end(mut self, ending: Ending) {
        self.end_on_drop(ending);
        if self.on_drop.is_some() && self.settle(self.farewell(ending)).await.is_ok() {
            self.on_drop = None;
        }
    }

    pub(crate) fn end_on_drop(&mut self, ending: Ending) {
        // The failure of one who shares a lease says nothing about its owner's load.
        self.on_drop = (!self.shared || ending == Ending::Declined).then_some(ending);
    }

    /// Whether the lease was this one's.
    async fn settle(&self, op: Op) -> Result<bool, RedisError> {
        const DONE: u64 = 7;
        Ok(self.remote.operate(op).await?.status == DONE)
    }

    fn op(&self, action: u8, life: Lifetime, key_life: Duration) -> Op {
        settlement(action, &self.address, self.nonce, self.token, life, key_life)
    }

    fn announced(&self, action: u8, life: Option<Lifetime>) -> Op {
        let event = if matches!(action, b'f' | b'd') { Event::Changed } else { Event::Released };
        let life = life.unwrap_or(Lifetime::NONE);
        let mut op = self.op(action, life, life.total());
        self.remote.write_notice(
            &event(self.address.cache.clone(), self.address.key.clone()),
            &mut op.head,
        );
        op
    }

    fn farewell(&self, ending: Ending) -> Op {
        self.announced(ending as u8, None)
    }
}

fn settlement(
    action: u8,
    address: &Arc<Address>,
    id: u64,
    token: Option<Token>,
    life: Lifetime,
    key_life: Duration,
) -> Op {
    let id = id.to_be_bytes();
    let (nonce, issued) = token.unwrap_or((id, 0));
    let op = Op::new(action, address).bytes(&nonce).number(issued).bytes(&id);
    op.millis(life.fresh).millis(life.usable).millis(life.if_error).millis_as_text(key_life)
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.token.is_some() {
            self.remote.leases.lock().remove(&self.nonce);
        }
        if let Some(ending) = self.on_drop {
            let (remote, op, within) =
                (self.remote.clone(), self.farewell(ending), self.address.lease);
            self.remote
                .spawn(async move { remote.persist(within, || remote.operate(op.clone())).await });
        }
    }
}

impl Remote {
    pub(crate) fn holds_lease(&self, address: &Address) -> bool {
        self.leases.lock().values().any(|held| held.address.redis_key == address.redis_key)
    }

    /// A load renews its own lease, but cannot while it computes or blocks without yielding.
    pub(super) async fn renew_neglected_leases(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let (now, mut renewals) = (self.node.clock.now(), Vec::new());
            for (nonce, Held { address, token, since, renewed }) in self.leases.lock().iter_mut() {
                if now > *renewed + address.lease / 2
                    && now + address.lease / 2 < *since + address.max_load
                {
                    *renewed = now;
                    renewals.push(self.operate(settlement(
                        b'n',
                        address,
                        *nonce,
                        *token,
                        Lifetime::NONE,
                        address.lease,
                    )));
                }
            }
            futures::future::join_all(renewals).await;
        }
    }

    pub(super) fn abandon_leases(self: &Arc<Self>) {
        let leases = std::mem::take(&mut *self.leases.lock());
        for (nonce, held) in leases {
            let mut twin = Lease::requested(self, &held.address);
            twin.nonce = nonce;
        }
    }
}
