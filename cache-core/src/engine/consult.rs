//! Brings the local tier up to date with Redis for one key, and asks for the right to load it.

use std::sync::Arc;
use std::time::Duration;

use super::copy::{Backoff, Times};
use super::flight::Flight;
use super::{Engine, Hit, LocalCopy, Source, Value};
use crate::RedisError;
use crate::clock::Instant;
use crate::observe::Count;
use crate::redis::{
    Address, Ending, History, Lease, Need, Query, Remote, Stamp, Status, Stored, Take,
};

pub(super) enum Answer<V> {
    Found(Hit<V>),
    /// There is no value, and no other node is loading one as far as this node can tell.
    Free(Grant),
    /// Another load has the lease.
    Busy {
        until: Instant,
    },
}

/// What a load needs in order to keep its result.
pub(super) struct Grant {
    /// Missing without Redis, in an outage, and for `local` values.
    pub(super) lease: Option<Lease>,
    /// Missing without Redis and in an outage.
    pub(super) stamp: Option<Stamp>,
    /// The last invalidation that Redis knows of.
    pub(super) invalidated: Instant,
}

impl Grant {
    pub(super) const ALONE: Self =
        Self { lease: None, stamp: None, invalidated: Instant::LONG_AGO };
}

impl<V: Value> Engine<V> {
    /// Redis, if it is up and has confirmed every invalidation that covers the flight.
    pub(super) fn remote_for(&self, flight: &Flight<V>) -> Option<&Arc<Remote>> {
        let remote = self.hub.remote.as_ref()?;
        let usable = remote.link.outage().is_none()
            && !remote.outbox.covers_entry(&self.name, &flight.key, &flight.tags);
        usable.then_some(remote)
    }

    pub(super) fn address<'a>(&self, remote: &Remote, flight: &'a Flight<V>) -> &'a Arc<Address> {
        let settings = flight.policy.settings();
        flight.address.get_or_init(|| {
            Arc::new(Address {
                cache: self.name.clone(),
                key: flight.key.clone(),
                redis_key: remote.names.entry(&self.name, &flight.key),
                version: settings.version,
                lease: settings.lease,
                max_load: settings.max_load,
            })
        })
    }

    /// The tokens of the flight's tags. A `local` value also has one of its own, in place of an entry.
    pub(super) async fn stamp(
        &self,
        remote: &Remote,
        flight: &Flight<V>,
        reread: bool,
    ) -> Result<Stamp, RedisError> {
        let settings = flight.policy.settings();
        let need = Need {
            now: self.clock.now(),
            within: if reread { Duration::ZERO } else { settings.token_age() },
            life: settings.longest_life() + settings.stale_if_error + settings.max_load,
        };
        if self.codec.is_some() {
            return remote.stamp(&flight.tags, need).await;
        }
        let own = remote.token(&self.address(remote, flight).redis_key, need);
        let (own, tags) =
            Box::pin(futures::future::try_join(own, remote.stamp(&flight.tags, need))).await?;
        Ok(own.and(tags))
    }

    /// Also says how the load that the caller was waiting for ended, if it gave no value.
    pub(super) async fn consult(
        &self,
        flight: &Arc<Flight<V>>,
        only_fresh: bool,
        take: Take,
        history: &mut History,
    ) -> (Answer<V>, Option<Ending>) {
        let answer = match self.remote_for(flight) {
            Some(remote) if self.codec.is_some() => {
                self.read_shared(remote, flight, only_fresh, take, history).await
            }
            Some(remote) => {
                self.check_local(remote, flight, only_fresh).await.map(|answer| (answer, None))
            }
            None => Ok((Answer::Free(Grant::ALONE), None)),
        };
        answer.unwrap_or_else(|error| {
            self.note_redis_error(&error);
            (Answer::Free(Grant::ALONE), None)
        })
    }

    /// A usable value from Redis, without taking or waiting for anything.
    pub(super) async fn peek(&self, flight: &Arc<Flight<V>>) -> Option<Hit<V>> {
        match self.consult(flight, false, Take::Nothing, &mut History::default()).await.0 {
            Answer::Found(hit) => Some(hit),
            _ => None,
        }
    }

    pub(super) async fn read_shared(
        &self,
        remote: &Arc<Remote>,
        flight: &Arc<Flight<V>>,
        only_fresh: bool,
        take: Take,
        history: &mut History,
    ) -> Result<(Answer<V>, Option<Ending>), RedisError> {
        let settings = flight.policy.settings();
        let max_age =
            settings.refresh_after.filter(|_| only_fresh).unwrap_or(settings.longest_life());
        let mut reread = false;
        // Each round but the last removes one obstacle. More mean that nodes are fighting over the key.
        for _ in 0..5 {
            let stamp = self.stamp(remote, flight, reread).await?;
            let have = self.copies.peek(&flight.key, LocalCopy::id);
            let query = Query {
                stamp: Some(stamp),
                stamp_is_new: reread,
                only_fresh,
                max_age,
                take,
                have,
                wants_value: true,
                history,
            };
            let reply = remote.read(self.address(remote, flight), query).await?;
            if matches!(reply.status, Status::Outdated) {
                reread = true;
                continue;
            }

            let found = matches!(reply.status, Status::Found);
            let checked = stamp.checked.min(reply.sent);
            let copy = reply.entry.and_then(|stored| {
                let copy = self.copy_of(flight, stored, have, checked);
                if matches!(copy, Err(Unusable::Unreadable)) {
                    self.stats.bump(Count::Unreadable);
                    history.reject_last();
                }
                copy.ok()
            });
            let hit = copy
                .as_ref()
                .filter(|_| found)
                .map(|copy| copy.hit(Source::Shared, self.clock.now()));
            // Redis has the last word: a copy that it no longer has must not stand in for an error.
            self.keep(flight, copy);

            let answer = match (reply.status, hit) {
                (_, Some(hit)) => Answer::Found(hit),
                (Status::Busy { until }, _) => Answer::Busy { until },
                (Status::Granted(lease), _) => {
                    let invalidated = reply.invalidated.max(stamp.invalidated);
                    Answer::Free(Grant { lease: Some(lease), stamp: Some(stamp), invalidated })
                }
                (Status::Missing, _) => Answer::Free(Grant::ALONE),
                (Status::Found | Status::Outdated, _) => continue,
            };
            if take == Take::Lease {
                flight.checked.advance(checked);
            }
            return Ok((answer, reply.ending));
        }
        Ok((Answer::Free(Grant::ALONE), None))
    }

    fn copy_of(
        &self,
        flight: &Flight<V>,
        stored: Option<Stored>,
        have: Option<u64>,
        checked: Instant,
    ) -> Result<LocalCopy<V>, Unusable> {
        let stored = stored.ok_or(Unusable::Unreadable)?;
        if have == Some(stored.id) {
            return self.confirmed_copy(flight, stored.id, checked).ok_or(Unusable::Gone);
        }
        let value = self
            .codec
            .as_ref()
            .zip(stored.value.as_ref())
            .and_then(|(codec, bytes)| (codec.decode)(bytes));
        let times = Times::of(&stored, flight.policy.settings());
        Ok(self.new_copy(
            flight,
            value.ok_or(Unusable::Unreadable)?,
            times,
            Some(stored.id),
            checked,
        ))
    }

    async fn check_local(
        &self,
        remote: &Remote,
        flight: &Arc<Flight<V>>,
        only_fresh: bool,
    ) -> Result<Answer<V>, RedisError> {
        let stamp = self.stamp(remote, flight, false).await?;
        let (copy, now) = (self.confirmed_copy(flight, stamp.sum, stamp.checked), self.clock.now());
        let good = copy.as_ref().filter(|copy| {
            now < if only_fresh { copy.times.fresh_until } else { copy.times.usable_until }
        });
        let hit = good.map(|copy| copy.hit(Source::Local, now));
        self.keep(flight, copy);
        Ok(hit.map_or(
            Answer::Free(Grant { lease: None, stamp: Some(stamp), invalidated: stamp.invalidated }),
            Answer::Found,
        ))
    }

    /// The node's copy, if it has this id, trusted anew from `checked`.
    fn confirmed_copy(
        &self,
        flight: &Flight<V>,
        id: u64,
        checked: Instant,
    ) -> Option<LocalCopy<V>> {
        self.copies.peek(&flight.key, |old| {
            (old.id() == Some(id)).then(|| LocalCopy {
                backoff: old.backoff.duplicate(),
                ..self.new_copy(flight, old.value.clone(), old.times, old.id(), checked)
            })
        })
    }

    pub(super) fn new_copy(
        &self,
        flight: &Flight<V>,
        value: V,
        times: Times,
        id: Option<u64>,
        checked: Instant,
    ) -> LocalCopy<V> {
        let trusted_until = self.trusted_until(flight, checked);
        LocalCopy {
            surely_until: self.clock.rough(times.fresh_until.min(trusted_until)),
            seen_deaths: u64::MAX.into(),
            value,
            tags: flight.tags.clone(),
            tagger: flight.tagger,
            times,
            trusted_until,
            id: id.and_then(std::num::NonZeroU64::new),
            backoff: Backoff::new(),
        }
    }

    /// How long this node may go by what was true at `checked`.
    pub(super) fn trusted_until(&self, flight: &Flight<V>, checked: Instant) -> Instant {
        match self.hub.remote {
            Some(_) => checked + flight.policy.settings().local_ttl,
            None => Instant::NEVER,
        }
    }

    pub(super) fn redis_timeout(&self) -> Duration {
        self.hub.remote.as_ref().map_or(Duration::ZERO, |remote| remote.link.timeout)
    }

    pub(super) fn note_redis_error(&self, error: &RedisError) {
        self.stats.bump(Count::RedisError);
        tracing::debug!(cache = &*self.name, %error, "going on without Redis");
    }
}

enum Unusable {
    Unreadable,
    /// The value was not sent because this node had it, and it has been evicted since.
    Gone,
}
