//! Asks Redis for an entry or its lease, in one round trip.

use std::sync::Arc;
use std::time::Duration;

use super::client::Fields;
use super::script::{READ, hex};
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
        let flags = [
            if query.only_fresh { b'f' } else { b'u' },
            b"pls"[query.take as usize],
            if query.stamp_is_new { b'n' } else { b'o' },
        ];
        let request = READ
            .on(&address.redis_key)
            .arg(address.version)
            .arg(query.stamp.map(Stamp::text).as_ref().map_or(&[][..], |text| text.as_flattened()))
            .arg(&flags[..])
            .millis(query.max_age)
            .hex(lease.as_ref().map_or(0, Lease::id))
            .millis(address.lease)
            .arg(query.have.map(hex).as_ref().map_or(&[][..], |id| id))
            .arg(&history.unreadable[..])
            .arg(history.waiting_since);
        let sent = self.node.clock.now();
        let mut fields: Fields = match self.link.run(&request).await {
            Ok(fields) => fields,
            Err(error) => {
                if matches!(error, RedisError::Refused(_) | RedisError::Denied(_)) {
                    lease.into_iter().for_each(Lease::forget);
                }
                return Err(error);
            }
        };

        let (status, now, meta, value) =
            (fields.number(), fields.number(), fields.bytes(), fields.bytes());
        let (token, until, ending, invalidated) =
            (fields.bytes(), fields.number(), fields.bytes(), fields.number());
        // Redis's clock is rounded down, so it may be a millisecond later there.
        let local = |time: u64| {
            sent + Duration::from_millis(time.saturating_sub(now + 1))
                - Duration::from_millis(now.saturating_sub(time))
        };
        let status = match (status, lease, token) {
            (2 | 3, Some(lease), Some(token)) => Status::Granted(lease.granted(token, status == 3)),
            (_, lease, _) => {
                lease.into_iter().for_each(Lease::forget);
                match status {
                    1 => Status::Found,
                    4 => Status::Busy { until: local(until + 2) },
                    6 => Status::Outdated,
                    _ => Status::Missing,
                }
            }
        };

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

fn parse(meta: &[u8], value: Option<Vec<u8>>, local: impl Fn(u64) -> Instant) -> Option<Stored> {
    let mut parts = str::from_utf8(meta).ok()?.split(' ');
    let id = u64::from_str_radix(parts.next()?, 16).ok()?;
    let mut times = parts.skip(1).map(|part| part.parse().ok());
    let [born, fresh, usable, if_error] =
        [times.next()??, times.next()??, times.next()??, times.next()??];
    Some(Stored {
        id,
        born: local(born),
        fresh_until: local(fresh),
        usable_until: local(usable),
        if_error: Duration::from_millis(if_error),
        value,
    })
}
