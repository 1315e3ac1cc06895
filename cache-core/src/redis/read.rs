//! Asks Redis for an entry or its lease, in one round trip.

use std::sync::Arc;
use std::time::Duration;

use super::client::Request;
use super::entries::{Answer, Op, number_at};
use super::{Address, Ending, Lease, Remote, Stamp};
use crate::RedisError;
use crate::clock::Instant;

/// What to do if there is no acceptable value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Take {
    Nothing,
    Lease,
    /// The lease, or a share in it if another holds it.
    Share,
}

pub(crate) struct Query<'a> {
    /// Without one, any stamp is accepted.
    pub(crate) stamp: Option<Stamp>,
    /// Whether the stamp's tokens were read for this query, so that no newer ones can be had.
    pub(crate) stamp_is_new: bool,
    pub(crate) only_fresh: bool,
    pub(crate) max_age: Duration,
    pub(crate) take: Take,
    /// The id of the copy that this node has.
    pub(crate) have: Option<u64>,
    pub(crate) wants_value: bool,
    pub(crate) history: &'a mut History,
}

/// What one caller has seen of an entry over several reads.
#[derive(Default)]
pub(crate) struct History {
    /// When it first found the lease taken, on Redis's clock.
    waiting_since: u64,
    last_ending: Option<Vec<u8>>,
    last_meta: Vec<u8>,
    unreadable: Vec<u8>,
}

impl History {
    pub(crate) fn has_waited(&self) -> bool {
        self.waiting_since > 0
    }

    /// Makes later reads pass over the entry that the last one gave.
    pub(crate) fn reject_last(&mut self) {
        self.unreadable = std::mem::take(&mut self.last_meta);
    }
}

pub(crate) enum Status {
    Found,
    Granted(Lease),
    Busy {
        until: Instant,
    },
    Missing,
    /// Another node has used newer tokens.
    Outdated,
}

/// All times are on this node's clock, and no later than they are in Redis.
pub(crate) struct Reply {
    pub(crate) status: Status,
    pub(crate) sent: Instant,
    /// `Some(None)` is an entry that is damaged.
    pub(crate) entry: Option<Option<Stored>>,
    /// How a load ended since this caller's last read, if it gave no value.
    pub(crate) ending: Option<Ending>,
    pub(crate) invalidated: Instant,
}

pub(crate) struct Stored {
    pub(crate) id: u64,
    pub(crate) born: Instant,
    pub(crate) fresh_until: Instant,
    pub(crate) usable_until: Instant,
    pub(crate) if_error: Duration,
    /// Left out if the caller has this entry.
    pub(crate) value: Option<Vec<u8>>,
}

impl Remote {
    pub(crate) async fn read(
        self: &Arc<Self>,
        address: &Arc<Address>,
        query: Query<'_>,
    ) -> Result<Reply, RedisError> {
        let history = query.history;
        let lease = (query.take != Take::Nothing).then(|| Lease::requested(self, address));
        let take = if query.stamp.is_some() { b"pls"[query.take as usize] } else { b'a' };
        let mut op = Op::new(b'r', address)
            .bytes(&[take, query.only_fresh.into(), query.stamp_is_new.into()])
            .bytes(query.stamp.map(Stamp::packed).unwrap_or_default().as_flattened())
            .millis(query.max_age)
            .number(history.waiting_since)
            .bytes(&query.have.unwrap_or(0).to_be_bytes())
            .bytes(&lease.as_ref().map_or(0, Lease::id).to_be_bytes())
            .millis_as_text(address.lease);
        op.payload.clone_from(&history.unreadable);

        let sent = self.node.clock.now();
        let Answer { status, micros, mut meta, mut value, lease: holder, ending, invalidated } =
            match self.operate(op).await {
                Ok(answer) => answer,
                Err(error) => {
                    if matches!(error, RedisError::Refused(_) | RedisError::Denied(_)) {
                        lease.into_iter().for_each(Lease::forget);
                    }
                    return Err(error);
                }
            };
        let now = micros / 1000;
        let until = holder.as_deref().and_then(|lease| number_at(lease, 4)).unwrap_or(0);
        // Redis's clock is rounded down, so it may be a millisecond later there.
        let local = |time: u64| {
            sent + Duration::from_millis(time.saturating_sub(now + 1))
                - Duration::from_millis(now.saturating_sub(time))
        };
        let status = match (status, lease, holder) {
            (2, Some(lease), None) => Status::Granted(lease.issued(micros)),
            (2 | 3, Some(lease), Some(holder)) => {
                Status::Granted(lease.granted(&holder, status == 3))
            }
            (_, lease, _) => {
                lease.into_iter().for_each(Lease::forget);
                match status {
                    1 => Status::Found,
                    4 => Status::Busy { until: local(until.saturating_add(2)) },
                    6 => Status::Outdated,
                    _ => Status::Missing,
                }
            }
        };

        if value.is_none()
            && meta.as_deref().and_then(id_of).is_some_and(|id| Some(id) != query.have)
            && query.wants_value
        {
            // A big value stays out of Lua, which would copy and hash it. It may have changed since.
            let fields = ['m', 'b'].map(|field| format!("{field}{}", address.version));
            let request = Request::command("HMGET").arg(&address.redis_key).arg(&fields[..]);
            let (current, big): (Option<Vec<u8>>, Option<Vec<u8>>) =
                Box::pin(self.link.run(&request)).await?;
            (meta, value) = (meta.filter(|meta| Some(meta) == current.as_ref()), big);
        }
        let news =
            ending.as_ref().filter(|_| history.waiting_since > 0 && ending != history.last_ending);
        let reply = Reply {
            sent,
            entry: meta.as_deref().map(|meta| parse(meta, value, local)),
            ending: news.map(|ending| {
                if ending.starts_with(b"d") { Ending::Declined } else { Ending::Failed }
            }),
            invalidated: self.node.clock.now()
                - Duration::from_millis(now.saturating_sub(invalidated)),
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
}

fn id_of(meta: &[u8]) -> Option<u64> {
    meta.as_chunks().0.get(2).filter(|_| meta.len() == 56).copied().map(u64::from_be_bytes)
}

fn parse(meta: &[u8], value: Option<Vec<u8>>, local: impl Fn(u64) -> Instant) -> Option<Stored> {
    Some(Stored {
        id: id_of(meta)?,
        born: local(number_at(meta, 3)?),
        fresh_until: local(number_at(meta, 4)?),
        usable_until: local(number_at(meta, 5)?),
        if_error: Duration::from_millis(number_at(meta, 6)?),
        value,
    })
}
