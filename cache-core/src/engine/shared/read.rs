//! Brings the local tier up to date for one key, and asks for the right to load it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Ask, Ending, Finding, Grant, Session, stored_trust, times_of};
use crate::RedisError;
use crate::clock::{AtomicInstant, Instant};
use crate::codec::{Unreadable, split_witnesses};
use crate::engine::copy::{Backoff, Basis, Details, LocalCopy, Times, Trust};
use crate::engine::flight::FlightRef;
use crate::engine::{Engine, Hit, Source};
use crate::local::{Entry, New};
use crate::node::{Caveats, Token, Witness};
use crate::observe::Count;
use crate::redis::{Address, Query, Remote, Status, Stored};
use crate::value::Erased;

/// How many shapes of a value can have a slot in one entry. The last slot goes to whoever comes last.
const SHAPES: u8 = 3;

/// Why an entry in Redis gave no value.
enum Unusable {
    Unreadable(Unreadable),
    /// Something that it was made from has changed.
    Outdated,
    /// The value was not sent because this node had it, and it has been evicted since.
    Gone,
}

impl Engine {
    /// Also says how the load that the caller was waiting for ended, if it gave no value.
    pub(in crate::engine) async fn consult(
        &self,
        flight: &FlightRef,
        session: &mut Session,
        ask: Ask,
    ) -> (Finding, Option<Ending>) {
        while let Some(losses) = self.hub.remote.as_ref().map(|remote| remote.outbox.losses())
            && let Some(remote) = self.remote_for(flight)
        {
            let address = session.address.get_or_insert_with(|| self.address(remote, flight, 0));
            if remote.link.outage_at(&address.redis_key).is_none() {
                let finding = match self.functions.codec {
                    Some(_) => self.read_shared(remote, flight, session, ask).await,
                    None => Box::pin(self.check_local(remote, flight, ask))
                        .await
                        .map(|finding| (finding, None)),
                };
                match finding {
                    Ok(_) if remote.outbox.losses() != losses => continue,
                    Ok(finding) => return finding,
                    Err(error) => self.note_redis_error(&error),
                }
            }
            break;
        }
        (self.unconfirmed_copy(flight, ask).map_or(Finding::Nothing, Finding::Found), None)
    }

    /// A copy that is due for a check after a gap serves until `local_ttl` if Redis cannot be asked.
    fn unconfirmed_copy(&self, flight: &FlightRef, ask: Ask) -> Option<Hit> {
        let (guard, now) = (self.table.guard(), self.node.clock.now());
        let copy = self
            .table
            .find(flight.key.borrowed(), &guard)
            .filter(|copy| !ask.distrusts && copy.serves(flight.tagger))?;
        let until = deadline(copy.times(), ask)
            .min(copy.trusted_until(&self.node, self.settings().local_ttl).0);
        if now < until { self.hit_of(copy, Source::Local, now) } else { None }
    }

    /// The details of the node's copy, if it has one that Redis could confirm.
    pub(super) fn held(&self, flight: &FlightRef) -> Option<Arc<Details>> {
        let guard = self.table.guard();
        let copy = self
            .table
            .find(flight.key.borrowed(), &guard)
            .filter(|copy| copy.serves(flight.tagger))?;
        copy.details.clone().filter(|details| details.id().is_some())
    }

    /// When the node's copy was loaded, if it could not go to Redis and heartbeats vouch for it.
    /// That Redis lacks such a copy says nothing against it.
    fn private_copy_born(&self, flight: &FlightRef, ask: Ask) -> Option<Instant> {
        let guard = self.table.guard();
        let copy = self.table.find(flight.key.borrowed(), &guard)?;
        let is_vouched = matches!(copy.details.as_ref()?.trust, Trust::Private)
            && copy.trusted_until(&self.node, self.settings().local_ttl).1;
        (is_vouched && !ask.distrusts).then_some(copy.born)
    }

    fn drop_unless_private(&self, flight: &FlightRef, ask: Ask) {
        if self.private_copy_born(flight, ask).is_none() {
            self.replace_copy(flight, None);
        }
    }

    async fn read_shared(
        &self,
        remote: &Arc<Remote>,
        flight: &FlightRef,
        session: &mut Session,
        ask: Ask,
    ) -> Result<(Finding, Option<Ending>), RedisError> {
        let max_age = {
            let settings = self.settings();
            settings.refresh_after.filter(|_| ask.only_fresh).unwrap_or(settings.longest_life())
        };
        let mut reread = ask.distrusts;
        // Each round but the last removes one obstacle. More mean that nodes are fighting over the key.
        for _ in 0..5 + SHAPES {
            let address = session
                .address
                .get_or_insert_with(|| self.address(remote, flight, session.shape))
                .clone();
            let (stamp, held) = (self.stamp(remote, flight, reread).await?, self.held(flight));
            let query = Query {
                stamp: Some(stamp),
                stamp_is_new: reread,
                only_fresh: ask.only_fresh,
                adopts: session.shape == 0
                    && self.partition.is_some_and(|partition| partition.adopts),
                max_age,
                take: ask.take,
                have: held.as_ref().and_then(|details| details.id()),
                expects_big: self.last_read_was_big.load(Relaxed),
                history: &mut session.history,
            };
            let reply = remote.read(&address, query).await?;
            if self.last_read_was_big.load(Relaxed) != reply.has_big_value() {
                self.last_read_was_big.store(reply.has_big_value(), Relaxed);
            }
            if matches!(reply.status, Status::Outdated) {
                reread = true;
                continue;
            }

            let (is_found, checked) =
                (matches!(reply.status, Status::Found), stamp.checked.min(reply.sent));
            let is_in_use = is_found
                || matches!(&reply.entry, Some(Some(stored)) if reply.sent < stored.usable_until);
            let outcome = match reply.entry {
                Some(Some(stored))
                    if !is_found && Some(stored.born) <= self.private_copy_born(flight, ask) =>
                {
                    None
                }
                Some(Some(stored)) => Some(
                    self.take_in(remote, flight, (&address, stored, held), checked, is_found)
                        .await?,
                ),
                Some(None) => Some(Err(Unusable::Unreadable(Unreadable::Damaged))),
                None => None,
            };
            if matches!(outcome, Some(Err(Unusable::Unreadable(_)))) {
                self.stats.bump(Count::Unreadable);
            }
            match outcome {
                Some(Ok(Some(hit))) => return Ok((Finding::Found(hit), reply.ending)),
                Some(Ok(None) | Err(Unusable::Gone)) => {}
                Some(Err(Unusable::Unreadable(Unreadable::OtherShape)))
                    if is_in_use && session.shape + 1 < SHAPES =>
                {
                    let waited_in_earlier_slot = session.has_waited();
                    *session = Session {
                        shape: session.shape + 1,
                        waited_in_earlier_slot,
                        ..Session::default()
                    };
                    continue;
                }
                // Redis has the last word: a copy that it no longer has must not stand in for an error.
                Some(Err(_)) => {
                    session.history.reject_last();
                    self.drop_unless_private(flight, ask);
                }
                None => self.drop_unless_private(flight, ask),
            }
            let finding = match reply.status {
                Status::Busy { until, lease } => Finding::Busy { until, lease },
                Status::Granted(lease) => {
                    let (invalidated, doubt_until) = (
                        stamp.invalidated.max(reply.invalidated),
                        stamp.doubt_until.max(reply.doubt_until),
                    );
                    let stamp = Token { checked, invalidated, doubt_until, ..stamp };
                    Finding::Free(Box::new(Grant { lease: Some(lease), stamp, own_token: 0 }))
                }
                Status::Missing => Finding::Nothing,
                Status::Found | Status::Outdated => continue,
            };
            return Ok((finding, reply.ending));
        }
        Ok((Finding::Nothing, None))
    }

    /// Makes an entry of Redis this node's copy, or confirms the copy that it has of it. Gives the
    /// value if it is wanted.
    async fn take_in(
        &self,
        remote: &Remote,
        flight: &FlightRef,
        (address, stored, held): (&Address, Stored, Option<Arc<Details>>),
        checked: Instant,
        is_wanted: bool,
    ) -> Result<Result<Option<Hit>, Unusable>, RedisError> {
        if let Some(held) = held.filter(|details| details.id() == Some(stored.id)) {
            return self
                .confirm(remote, flight, &held, checked, is_wanted.then_some(Source::Shared))
                .await;
        }
        let (value, witnesses, caveats) = match self.decode(stored.value.as_deref()) {
            Ok(decoded) => decoded,
            Err(unreadable) => return Ok(Err(Unusable::Unreadable(unreadable))),
        };
        if !witnesses.is_empty() && !Box::pin(remote.confirms(&witnesses, Duration::ZERO)).await? {
            return Ok(Err(Unusable::Outdated));
        }
        caveats.local_ttl().into_iter().for_each(|local_ttl| self.node.hearing.serve(local_ttl));
        let times = times_of(&stored, &self.settings());
        let details = Details {
            times,
            tagger: flight.tagger,
            tags: flight.tags.clone(),
            witnesses,
            caveats,
            trust: stored_trust(address, stored.id, stored.first_id),
            checked: AtomicInstant::new(checked),
            backoff: Backoff::new(),
        };
        let basis = Basis { cache: flight.cache.clone(), times, details: Some(Arc::new(details)) };
        let cost = self.cost(&flight.key, &value, &basis);
        let (for_caller, to_keep) = match self.has_room_for(cost) {
            true => {
                (is_wanted.then(|| (self.functions.copy)(value.as_any())).flatten(), Some(value))
            }
            false => (is_wanted.then_some(value), None),
        };
        let hit = for_caller
            .map(|value| Hit::new(value, Source::Shared, basis.clone(), self.node.clock.now()));
        self.replace_copy(flight, to_keep.map(|value| self.copy_of(value, basis, cost)));
        Ok(Ok(hit))
    }

    fn decode(&self, bytes: Option<&[u8]>) -> Result<(Erased, Vec<Witness>, Caveats), Unreadable> {
        let (codec, bytes) = self.functions.codec.as_ref().zip(bytes).ok_or(Unreadable::Damaged)?;
        let (witnesses, value) = split_witnesses(bytes)?;
        let (witnesses, caveats) =
            Witness::decode_all(witnesses, &self.node.tags).ok_or(Unreadable::OtherShape)?;
        Ok((Erased(codec.decode(value)?), witnesses, caveats))
    }

    /// Trusts the node's copy anew from `checked`, if all that it was made from is unchanged too.
    async fn confirm(
        &self,
        remote: &Remote,
        flight: &FlightRef,
        held: &Arc<Details>,
        checked: Instant,
        wanted_as: Option<Source>,
    ) -> Result<Result<Option<Hit>, Unusable>, RedisError> {
        if !held.witnesses.is_empty()
            && !Box::pin(remote.confirms(&held.witnesses, Duration::ZERO)).await?
        {
            return Ok(Err(Unusable::Outdated));
        }
        held.checked.advance(checked);
        let guard = self.table.guard();
        let is_held = |copy: &Entry<'_, LocalCopy>| {
            copy.is_alive()
                && copy.details.as_ref().is_some_and(|details| Arc::ptr_eq(details, held))
        };
        let Some(copy) = self.table.find(flight.key.borrowed(), &guard).filter(is_held) else {
            return Ok(Err(Unusable::Gone));
        };
        Ok(Ok(wanted_as.and_then(|source| self.hit_of(copy, source, self.node.clock.now()))))
    }

    /// Replaces or removes the key's copy, unless the flight is void.
    fn replace_copy(&self, flight: &FlightRef, new: Option<New<LocalCopy>>) {
        let guard = self.table.guard();
        if new.is_none() && self.table.find(flight.key.borrowed(), &guard).is_none() {
            return;
        }
        let mut state = self.state.lock();
        match new {
            _ if !state.flights.is_current(flight) => {}
            Some(copy) => self.keep(&mut state, &flight.key, copy, self.node.clock.now(), &guard),
            None => self.drop_copy(&mut state, &flight.key, &guard),
        }
        drop((state, guard));
        self.after_keeping();
    }

    async fn check_local(
        &self,
        remote: &Remote,
        flight: &FlightRef,
        ask: Ask,
    ) -> Result<Finding, RedisError> {
        let grant = self.local_grant(remote, flight, ask.distrusts).await?;
        if let Some(held) =
            self.held(flight).filter(|details| details.id() == Some(grant.stamp.sum))
        {
            let wanted_as =
                (self.node.clock.now() < deadline(held.times, ask)).then_some(Source::Local);
            match self.confirm(remote, flight, &held, grant.stamp.checked, wanted_as).await? {
                Ok(Some(hit)) => return Ok(Finding::Found(hit)),
                Ok(None) => return Ok(Finding::Free(grant)),
                Err(_) => {}
            }
        }
        self.drop_unless_private(flight, ask);
        Ok(Finding::Free(grant))
    }
}

fn deadline(times: Times, ask: Ask) -> Instant {
    if ask.only_fresh { times.fresh_until } else { times.usable_until }
}
