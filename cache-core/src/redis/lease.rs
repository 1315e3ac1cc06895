//! The right to fill one entry.

use std::sync::Arc;
use std::time::Duration;

use super::keeper::Renewal;
use super::wire::{Action, LeaseField, Op, Slot, Status, pack_stamp, parse_id};
use super::{Remote, Unsent};
use crate::RedisError;
use crate::key::Key;
use crate::node::{Event, Token};
use crate::policy::Lifetime;

/// One slot of one entry.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) cache: Arc<str>,
    /// Without its identity, which is in the slot.
    pub(crate) key: Key,
    pub(crate) redis_key: Arc<str>,
    pub(crate) slot: Slot,
    pub(crate) lease: Duration,
    pub(crate) max_load: Duration,
}

/// How a load ended without a value to store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Declined,
    Failed,
    Abandoned,
}

/// A value for Redis.
pub(crate) struct Fill {
    pub(crate) bytes: Vec<u8>,
    /// How long ago its lifetime began.
    pub(crate) age: Duration,
    /// Without one, it only goes to those who were waiting by then.
    pub(crate) life: Option<Lifetime>,
}

/// What identifies a lease to Redis.
#[derive(Clone)]
pub(crate) struct LeaseRef {
    address: Arc<Address>,
    /// The nonce of the request for it, and so the id of the entry that it fills.
    id: u64,
    /// The lease as Redis has it. Until Redis has answered, its time of issue is zero.
    field: LeaseField,
}

impl LeaseRef {
    fn op(&self, action: Action, age: Duration, life: Lifetime, key_life: Duration) -> Op {
        Op::new(action, &self.address.redis_key, &self.address.slot)
            .id(self.field.nonce)
            .number(self.field.issued)
            .id(self.id)
            .millis(age)
            .millis(life.fresh)
            .millis(life.usable)
            .millis(life.if_error)
            .millis_as_text(key_life)
    }

    pub(super) fn renewal(&self) -> Op {
        self.op(Action::Renew, Duration::ZERO, Lifetime::NONE, self.address.lease)
    }

    /// An operation that ends the lease, with the notice for those who wait.
    fn last_op(&self, remote: &Remote, action: Action, age: Duration, life: Lifetime) -> Op {
        let event = if matches!(action, Action::Fill | Action::Decline) {
            Event::Changed
        } else {
            Event::Released
        };
        let mut op = self.op(
            action,
            age,
            life,
            life.total().saturating_sub(age).max(Duration::from_millis(1)),
        );
        remote.write_notice(
            &event(self.address.cache.clone(), self.address.key.clone()),
            Duration::ZERO,
            &mut op.head,
        );
        op
    }

    fn release(&self, remote: &Remote, ending: Ending) -> Op {
        let action = match ending {
            Ending::Declined => Action::Decline,
            Ending::Failed => Action::Fail,
            Ending::Abandoned => Action::Abandon,
        };
        self.last_op(remote, action, Duration::ZERO, Lifetime::NONE)
    }

    fn release_in_background(&self, remote: &Arc<Remote>, ending: Ending) {
        let (owned, op, within) =
            (remote.clone(), self.release(remote, ending), self.address.lease);
        remote.spawn(async move { owned.persist(within, || owned.operate(op.clone())).await });
    }
}

/// Renewed while it lives, up to `max_load`, and given back when it is dropped.
pub(crate) struct Lease {
    remote: Arc<Remote>,
    reference: LeaseRef,
    /// What to tell Redis on drop; nothing if the lease is settled or another's.
    on_drop: Option<Ending>,
    /// Whether it is another caller's lease too.
    shared: bool,
}

impl Lease {
    /// Made before the request is sent, since one that is abandoned may still be granted.
    pub(super) fn requested(remote: &Arc<Remote>, address: &Arc<Address>) -> Self {
        let id = remote.node.nonce();
        let reference = LeaseRef {
            address: address.clone(),
            id,
            field: LeaseField { nonce: id, ..LeaseField::default() },
        };
        Self { remote: remote.clone(), reference, on_drop: Some(Ending::Abandoned), shared: false }
    }

    pub(super) fn granted(mut self, field: LeaseField, shared: bool) -> Self {
        (self.reference.field, self.shared) = (field, shared);
        if shared {
            self.on_drop = None;
        } else {
            let Address { lease, max_load, .. } = *self.reference.address;
            self.remote.keep_lease(
                self.reference.id,
                Renewal::Entry(self.reference.clone()),
                lease,
                max_load,
            );
        }
        self
    }

    pub(super) fn forget(mut self) {
        self.on_drop = None;
    }

    /// Sends an invalidation that also takes the lease. Also says for how long an earlier write to
    /// the entry may still land.
    pub(crate) async fn seize(
        unsent: &Unsent,
        address: &Arc<Address>,
        stamp: Token,
    ) -> Result<(Self, Duration), RedisError> {
        let lease = Self::requested(&unsent.remote, address);
        let request = unsent
            .request()
            .arg(&*address.slot.name())
            .arg(&pack_stamp(stamp.made, stamp.sum)[..])
            .arg(&lease.id().to_be_bytes()[..])
            .millis(address.lease);
        let (field, doubt): (Vec<u8>, u64) = unsent.remote.link.run(&request).await?;
        Ok((
            lease.granted(LeaseField::parse(&field).unwrap_or_default(), false),
            Duration::from_millis(doubt),
        ))
    }

    /// Identifies the entry that this lease fills.
    pub(crate) fn id(&self) -> u64 {
        self.reference.id
    }

    pub(crate) fn address(&self) -> &Arc<Address> {
        &self.reference.address
    }

    /// When it was issued, in microseconds on Redis's clock.
    pub(crate) fn issued(&self) -> u64 {
        self.reference.field.issued
    }

    /// Gives the id of the slot's first value since an invalidation, unless the lease was lost.
    pub(crate) async fn fill(
        mut self,
        Fill { bytes, age, life }: Fill,
    ) -> Result<Option<u64>, RedisError> {
        let action = if life.is_some() { Action::Fill } else { Action::HandOver };
        let op = self.reference.last_op(&self.remote, action, age, life.unwrap_or(Lifetime::NONE));
        let answer = self.remote.operate(Op { payload: bytes, ..op }).await?;
        self.on_drop = None;
        let first = answer.fields[0].as_deref().and_then(parse_id);
        Ok((answer.status == Status::Done).then(|| first.unwrap_or(self.id())))
    }

    /// Ends the lease, and returns once Redis knows. Failing that, Redis is told in the background.
    pub(crate) async fn end(mut self, ending: Ending) {
        self.end_on_drop(ending);
        if self.on_drop.is_some()
            && self.remote.operate(self.reference.release(&self.remote, ending)).await.is_ok()
        {
            self.on_drop = None;
        }
    }

    pub(crate) fn end_on_drop(&mut self, ending: Ending) {
        // The failure of one who shares a lease says nothing about its owner's load.
        self.on_drop = (!self.shared || ending == Ending::Declined).then_some(ending);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.reference.field.issued > 0 {
            self.remote.drop_lease(self.reference.id);
        }
        if let Some(ending) = self.on_drop {
            self.reference.release_in_background(&self.remote, ending);
        }
    }
}

impl Remote {
    pub(crate) fn holds_lease(&self, address: &Address) -> bool {
        self.keeper
            .entry_leases()
            .iter()
            .any(|reference| reference.address.redis_key == address.redis_key)
    }

    pub(super) fn abandon_leases(self: &Arc<Self>) {
        for reference in self.keeper.entry_leases() {
            self.drop_lease(reference.id);
            reference.release_in_background(self, Ending::Abandoned);
        }
    }
}
