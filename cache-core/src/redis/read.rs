//! Asks Redis for an entry or its lease, in one round trip.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::maybe_done;

use super::client::Request;
use super::wire::{self, Action, Answer, LeaseField, Meta, Op, pack_stamp, parse_id, parse_time};
use super::{Address, Ending, Lease, Remote};
use crate::RedisError;
use crate::clock::Instant;
use crate::node::Token;

/// What to do if there is no acceptable value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Take {
    Nothing,
    Lease,
    /// The lease, or a share in it if another holds it.
    Share,
}

pub(crate) struct Query<'a> {
    /// The sum of the tokens of the entry's tags. Without one, any stamp is accepted.
    pub(crate) stamp: Option<Token>,
    /// Whether those tokens were read for this query, so that no newer ones can be had.
    pub(crate) stamp_is_new: bool,
    pub(crate) only_fresh: bool,
    /// Whether an entry that release 0.1 left in the slot of the version moves to this slot.
    pub(crate) adopts: bool,
    pub(crate) max_age: Duration,
    pub(crate) take: Take,
    /// The id of the copy that this node has.
    pub(crate) have: Option<u64>,
    /// Whether the value is likely to be too big for the script to carry.
    pub(crate) expects_big: bool,
    pub(crate) history: &'a mut History,
}

/// What one caller has seen of a slot over several reads.
#[derive(Default)]
pub(crate) struct History {
    /// When it first found the lease taken, on Redis's clock.
    waiting_since: u64,
    last_ending: Option<Vec<u8>>,
    last_meta: Vec<u8>,
    rejected: Vec<u8>,
}

impl History {
    pub(crate) fn has_waited(&self) -> bool {
        self.waiting_since > 0
    }

    fn is_empty(&self) -> bool {
        !self.has_waited() && self.rejected.is_empty()
    }

    /// Makes later reads pass over the entry that the last one gave.
    pub(crate) fn reject_last(&mut self) {
        self.rejected = std::mem::take(&mut self.last_meta);
    }
}

pub(crate) enum Status {
    Found,
    Granted(Lease),
    /// Another load has the lease, which has this nonce.
    Busy {
        until: Instant,
        lease: u64,
    },
    Missing,
    /// Another node has used newer tokens.
    Outdated,
}

/// All times are on this node's clock, and err on the side of caution.
pub(crate) struct Reply {
    pub(crate) status: Status,
    pub(crate) sent: Instant,
    /// `Some(None)` is an entry that is damaged.
    pub(crate) entry: Option<Option<Stored>>,
    /// How a load ended since this caller's last read, if it gave no value.
    pub(crate) ending: Option<Ending>,
    pub(crate) invalidated: Instant,
    /// Until when a write whose outcome is unknown may still land.
    pub(crate) doubt_until: Instant,
}

pub(crate) struct Stored {
    pub(crate) id: u64,
    /// The id of the slot's first value since an invalidation. A refresh does not change it.
    pub(crate) first_id: u64,
    pub(crate) born: Instant,
    pub(crate) fresh_until: Instant,
    pub(crate) usable_until: Instant,
    pub(crate) if_error: Duration,
    /// Left out if the caller has this entry.
    pub(crate) value: Option<Vec<u8>>,
}

impl Reply {
    /// Whether it has brought a value that is too big for the script to carry.
    pub(crate) fn has_big_value(&self) -> bool {
        matches!(&self.entry, Some(Some(Stored { value: Some(value), .. })) if value.len() > wire::BIG)
    }
}

impl Remote {
    pub(crate) async fn read(
        self: &Arc<Self>,
        address: &Arc<Address>,
        query: Query<'_>,
    ) -> Result<Reply, RedisError> {
        if self.queue.is_behind() {
            return Err(RedisError::Timeout);
        }
        let history = query.history;
        let lease = (query.take != Take::Nothing).then(|| Lease::requested(self, address));
        let take = match (query.stamp, query.take) {
            (None, _) => b'a',
            (_, Take::Nothing) => b'p',
            (_, Take::Lease) => b'l',
            (_, Take::Share) => b's',
        };
        let mut op = Op::new(Action::Read, &address.redis_key, &address.slot)
            .bytes(&[take, query.only_fresh.into(), query.stamp_is_new.into(), query.adopts.into()])
            .bytes(&query.stamp.map_or([0; 16], |stamp| pack_stamp(stamp.made, stamp.sum)))
            .millis(query.max_age)
            .number(history.waiting_since)
            .id(query.have.unwrap_or(0))
            .id(lease.as_ref().map_or(0, Lease::id))
            .millis(address.lease)
            // A lease that has run out can still be filled, as long as nobody else has taken it.
            .millis_as_text(address.lease.max(address.max_load));
        op.payload.clone_from(&history.rejected);

        let sent = self.node.clock.now();
        // Such a value is asked for at once, which saves a round trip if the script vouches for it.
        let mut early = (query.expects_big && query.have.is_none() && history.is_empty())
            .then(|| Box::pin(maybe_done(self.read_big(address))));
        let mut operation = pin!(self.operate(op));
        let answer = poll_fn(|cx| {
            let answer = operation.as_mut().poll(cx);
            if let Some(early) = &mut early {
                let _ = early.as_mut().poll(cx);
            }
            answer
        });
        let Answer { status, micros, fields } = match answer.await {
            Ok(answer) => answer,
            Err(error) => {
                if let Some(lease) = lease.filter(|_| error.is_refusal()) {
                    lease.forget();
                }
                return Err(error);
            }
        };
        let [mut meta, mut value, first_id, holder, ending, invalidated, doubt] = fields;
        let (now, received) = (micros / 1000, self.node.clock.now());
        // Redis's clock is rounded down, so it may be a millisecond later there.
        let local = |time: u64| {
            sent + Duration::from_millis(time.saturating_sub(now + 1))
                - Duration::from_millis(now.saturating_sub(time))
        };
        let holder = holder.as_deref().and_then(LeaseField::parse);
        let status = match (status, lease) {
            (wire::Status::Granted | wire::Status::Shared, Some(lease)) => {
                let field =
                    holder.unwrap_or(LeaseField { nonce: lease.id(), issued: micros, expiry: 0 });
                Status::Granted(lease.granted(field, status == wire::Status::Shared))
            }
            (_, lease) => {
                if let Some(lease) = lease {
                    lease.forget();
                }
                let holder = holder.unwrap_or_default();
                match status {
                    wire::Status::Found => Status::Found,
                    wire::Status::Busy => Status::Busy {
                        until: local(holder.expiry.saturating_add(2)),
                        lease: holder.nonce,
                    },
                    wire::Status::Outdated => Status::Outdated,
                    _ => Status::Missing,
                }
            }
        };

        let id = meta.as_deref().and_then(Meta::parse).map(|meta| meta.id);
        if value.is_none() && id.is_some() && id != query.have {
            let mut found = None;
            if let Some(mut early) = early {
                early.as_mut().await;
                found = early.as_mut().take_output().transpose()?.filter(|(its, _)| *its == meta);
            }
            let (current, big) = match found {
                Some(found) => found,
                None => Box::pin(self.read_big(address)).await?,
            };
            // It may have changed since the script ran.
            (meta, value) = (meta.filter(|meta| Some(meta) == current.as_ref()), big);
        }
        let stored = |meta: Meta| Stored {
            id: meta.id,
            first_id: first_id.as_deref().and_then(parse_id).unwrap_or(meta.id),
            born: local(meta.born),
            fresh_until: local(meta.fresh_until),
            usable_until: local(meta.usable_until),
            if_error: meta.if_error,
            value,
        };
        let news =
            ending.as_ref().filter(|_| history.has_waited() && ending != history.last_ending);
        let reply = Reply {
            sent,
            entry: meta.as_deref().map(|meta| Meta::parse(meta).map(stored)),
            ending: news.map(|ending| {
                if ending.starts_with(b"d") { Ending::Declined } else { Ending::Failed }
            }),
            invalidated: received.shifted(micros, parse_time(invalidated.as_deref())),
            doubt_until: received.shifted(micros, parse_time(doubt.as_deref())),
            status,
        };
        history.last_meta = meta.unwrap_or_default();
        if matches!(reply.status, Status::Busy { .. }) && query.take != Take::Nothing {
            history.last_ending = ending;
            if history.waiting_since == 0 {
                history.waiting_since = now;
            }
        }
        Ok(reply)
    }

    /// A slot's meta and its big value, which stays out of Lua since that would copy and hash it.
    async fn read_big(
        &self,
        address: &Address,
    ) -> Result<(Option<Vec<u8>>, Option<Vec<u8>>), RedisError> {
        let fields = ['m', 'b'].map(|field| format!("{field}{}", address.slot.name()));
        self.link
            .transfer(&Request::command("HMGET").arg(&*address.redis_key).arg(&fields[..]))
            .await
    }
}
