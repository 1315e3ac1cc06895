//! The engine's one way to Redis. It brings the local tier up to date for one key, and asks for the
//! right to load it. No other part of the engine knows how Redis is spoken to.

use std::sync::Arc;
use std::time::Duration;

use super::copy::{Backoff, Basis, Details, LocalCopy, Times, Trust};
use super::flight::FlightRef;
use super::{Engine, Hit, Source};
use crate::RedisError;
use crate::clock::{AtomicInstant, Instant};
use crate::codec::{Unreadable, split_witnesses};
use crate::node::{Proof, Tag, Token, Witness};
use crate::observe::Count;
use crate::policy::Settings;
use crate::redis::{Address, History, Need, Query, Remote, Slot, Status, Stored, Unsent};
pub(super) use crate::redis::{Ending, Fill, Lease, MAX_IN_FLIGHT, Take};
use crate::value::Erased;

/// How many shapes of a value can have a slot in one entry. The last slot goes to whoever comes last.
const SHAPES: u8 = 3;

/// Before a value is kept, the tokens that only it may need live no longer than this, and a load.
const SHORT_TOKEN_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct Ask {
    pub(super) take: Take,
    pub(super) only_fresh: bool,
    /// Whether nothing that this node remembers will do.
    pub(super) distrusts: bool,
}

pub(super) enum Finding {
    Found(Hit),
    /// There is no value, and no other node is loading one.
    Free(Box<Grant>),
    /// Another load has this lease.
    Busy {
        until: Instant,
        lease: u64,
    },
    /// There is no value to be had and no lease, most often since Redis cannot be asked.
    Nothing,
}

/// What a load needs in order to keep its result beyond `local_ttl`.
pub(super) struct Grant {
    /// Missing for `local` values.
    pub(super) lease: Option<Lease>,
    /// The tokens of the entry's tags, with what Redis knows of the entry's own invalidations.
    pub(super) stamp: Token,
    /// The token that a `local` value has in place of an entry.
    pub(super) own_token: u64,
}

/// What one caller has seen of an entry over several reads.
#[derive(Default)]
pub(super) struct Session {
    address: Option<Arc<Address>>,
    /// How many slots it has found to hold another shape.
    shape: u8,
    history: History,
    waited_in_earlier_slot: bool,
}

impl Session {
    pub(super) fn has_waited(&self) -> bool {
        self.waited_in_earlier_slot || self.history.has_waited()
    }
}

/// Why an entry in Redis gave no value.
enum Unusable {
    Unreadable(Unreadable),
    /// Something that it was made from has changed.
    Outdated,
    /// The value was not sent because this node had it, and it has been evicted since.
    Gone,
}

/// What an operator is told of an entry in Redis.
#[derive(Default)]
pub(super) struct Sighting {
    pub(super) entry: Option<(Times, Vec<Witness>)>,
    pub(super) is_loading_elsewhere: bool,
}

impl Engine {
    /// Redis, unless an invalidation that covers the flight is still on its way there.
    fn remote_for(&self, flight: &FlightRef) -> Option<&Arc<Remote>> {
        self.hub.remote.as_ref().filter(|remote| !remote.outbox.covers(flight.targets(&self.name)))
    }

    fn address(&self, remote: &Remote, flight: &FlightRef, shape: u8) -> Arc<Address> {
        let (settings, mut suffix) = (self.settings(), String::new());
        for id in
            [flight.key.identity().map(Into::into), self.partition.map(|partition| partition.id)]
                .into_iter()
                .flatten()
        {
            suffix.push('.');
            suffix.push_str(&blake3::Hash::from_bytes(id).to_hex()[..32]);
        }
        if shape > 0 {
            suffix.push_str(&format!("~{shape}"));
        }
        Arc::new(Address {
            cache: self.name.clone(),
            key: flight.key.address(),
            redis_key: remote.names.entry(&self.name, &flight.key).into(),
            slot: Slot { version: settings.version, suffix },
            lease: settings.lease,
            max_load: settings.max_load,
        })
    }

    /// What is asked of the tokens that all entries share, and of those that few do.
    fn needs(&self, reread: bool) -> (Need, Need) {
        let (settings, now) = (self.settings(), self.node.clock.now());
        let life = settings.longest_life() + settings.stale_if_error;
        let since = if reread { now } else { now - settings.token_age() };
        let need =
            |life| Need { since, trusts_notices: !reread, until: now + life + settings.max_load };
        (need(life), need(life.min(SHORT_TOKEN_LIFE)))
    }

    async fn stamp(
        &self,
        remote: &Remote,
        flight: &FlightRef,
        reread: bool,
    ) -> Result<Token, RedisError> {
        let (common, rare) = self.needs(reread);
        remote.stamp(&flight.cache, flight.named_tags(), common, rare).await
    }

    /// Also says how the load that the caller was waiting for ended, if it gave no value.
    pub(super) async fn consult(
        &self,
        flight: &FlightRef,
        session: &mut Session,
        ask: Ask,
    ) -> (Finding, Option<Ending>) {
        if let Some(remote) = self.remote_for(flight) {
            let address = session.address.get_or_insert_with(|| self.address(remote, flight, 0));
            if remote.link.outage_at(&address.redis_key).is_none() {
                let finding = match self.functions.codec {
                    Some(_) => self.read_shared(remote, flight, session, ask).await,
                    None => Box::pin(self.check_local(remote, flight, ask))
                        .await
                        .map(|finding| (finding, None)),
                };
                match finding {
                    Ok(finding) => return finding,
                    Err(error) => self.note_redis_error(&error),
                }
            }
        }
        (self.unconfirmed_copy(flight, ask).map_or(Finding::Nothing, Finding::Found), None)
    }

    /// A copy that is due for a check after a gap serves until `local_ttl` if Redis cannot be asked.
    fn unconfirmed_copy(&self, flight: &FlightRef, ask: Ask) -> Option<Hit> {
        let (guard, now) = (self.table.guard(), self.node.clock.now());
        let copy = self
            .table
            .peek(&flight.key, &guard)
            .filter(|copy| !ask.distrusts && copy.serves(flight.tagger))?;
        let until = deadline(copy.times(), ask)
            .min(copy.trusted_until(&self.node, self.settings().local_ttl).0);
        if now < until { self.hit_of(copy, Source::Local, now) } else { None }
    }

    /// The details of the node's copy, if it has one that Redis could confirm.
    fn held(&self, flight: &FlightRef) -> Option<Arc<Details>> {
        let guard = self.table.guard();
        let copy =
            self.table.peek(&flight.key, &guard).filter(|copy| copy.serves(flight.tagger))?;
        copy.details.clone().filter(|details| details.id().is_some())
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
                    && flight.key.identity().is_none()
                    && self.partition.is_some_and(|partition| partition.adopts),
                max_age,
                take: ask.take,
                have: held.as_ref().and_then(|details| details.id()),
                history: &mut session.history,
            };
            let reply = remote.read(&address, query).await?;
            if matches!(reply.status, Status::Outdated) {
                reread = true;
                continue;
            }

            let (is_found, checked) =
                (matches!(reply.status, Status::Found), stamp.checked.min(reply.sent));
            let is_in_use = is_found
                || matches!(&reply.entry, Some(Some(stored)) if reply.sent < stored.usable_until);
            let outcome = match reply.entry {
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
                    self.replace_copy(flight, None);
                }
                None => self.replace_copy(flight, None),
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
        let (value, witnesses) = match self.decode(stored.value.as_deref()) {
            Ok(decoded) => decoded,
            Err(unreadable) => return Ok(Err(Unusable::Unreadable(unreadable))),
        };
        if !witnesses.is_empty() && !Box::pin(remote.confirms(&witnesses, Duration::ZERO)).await? {
            return Ok(Err(Unusable::Outdated));
        }
        let times = times_of(&stored, &self.settings());
        let details = Details {
            times,
            tagger: flight.tagger,
            tags: flight.tags.clone(),
            witnesses,
            trust: stored_trust(address, stored.id, stored.first_id),
            checked: AtomicInstant::new(checked),
            backoff: Backoff::new(),
        };
        let basis = Basis { cache: flight.cache.clone(), times, details: Some(Arc::new(details)) };
        let copy = is_wanted.then(|| (self.functions.copy)(value.as_any())).flatten();
        let hit =
            copy.map(|copy| Hit::new(copy, Source::Shared, basis.clone(), self.node.clock.now()));
        self.replace_copy(flight, Some((value, basis)));
        Ok(Ok(hit))
    }

    fn decode(&self, bytes: Option<&[u8]>) -> Result<(Erased, Vec<Witness>), Unreadable> {
        let (codec, bytes) = self.functions.codec.as_ref().zip(bytes).ok_or(Unreadable::Damaged)?;
        let (witnesses, value) = split_witnesses(bytes)?;
        let witnesses =
            Witness::decode_all(witnesses, &self.node.tags).ok_or(Unreadable::OtherShape)?;
        Ok((self.functions.adopt(codec.decode(value)?), witnesses))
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
        let is_held = |copy: &&LocalCopy| {
            copy.is_alive()
                && copy.details.as_ref().is_some_and(|details| Arc::ptr_eq(details, held))
        };
        let Some(copy) = self.table.peek(&flight.key, &guard).filter(is_held) else {
            return Ok(Err(Unusable::Gone));
        };
        Ok(Ok(wanted_as.and_then(|source| self.hit_of(copy, source, self.node.clock.now()))))
    }

    /// Replaces or removes the key's copy, unless the flight is void.
    fn replace_copy(&self, flight: &FlightRef, new: Option<(Erased, Basis)>) {
        let guard = self.table.guard();
        if new.is_none() && self.table.peek(&flight.key, &guard).is_none() {
            return;
        }
        let new = new.map(|(value, basis)| {
            (self.cost(&flight.key, &value, &basis), LocalCopy::new(value, basis, &self.node))
        });
        let mut state = self.state.lock();
        match new {
            _ if !state.flights.is_current(flight) => {}
            Some((cost, copy)) => {
                self.keep(&mut state, (&flight.key, copy, cost), self.node.clock.now(), &guard)
            }
            None => self.drop_copy(&mut state, &flight.key, &guard),
        }
        drop(state);
        self.after_keeping();
    }

    /// A `local` value has a token of its own in place of an entry.
    async fn local_grant(
        &self,
        remote: &Remote,
        flight: &FlightRef,
        reread: bool,
    ) -> Result<Box<Grant>, RedisError> {
        let key = remote.names.entry(&self.name, &flight.key).into();
        let (own, tags) = tokio::try_join!(
            remote.token(&key, self.needs(reread).1.until),
            self.stamp(remote, flight, reread)
        )?;
        Ok(Box::new(Grant { lease: None, stamp: own.and(tags), own_token: own.sum }))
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
        self.replace_copy(flight, None);
        Ok(Finding::Free(grant))
    }

    /// Sends a `put`'s invalidation, and takes the entry's lease in the same step.
    pub(super) async fn seize(
        &self,
        unsent: &Unsent,
        flight: &FlightRef,
    ) -> Result<Option<Box<Grant>>, RedisError> {
        let Some(remote) = &self.hub.remote else { return Ok(None) };
        if self.functions.codec.is_none() {
            unsent.transmit().await?;
            return Ok(self.local_grant(remote, flight, false).await.ok());
        }
        let stamp = self.stamp(remote, flight, false).await?;
        let (lease, doubt) = Lease::seize(unsent, &self.address(remote, flight, 0), stamp).await?;
        let doubt_until = if doubt.is_zero() {
            stamp.doubt_until
        } else {
            stamp.doubt_until.max(self.node.clock.now() + doubt)
        };
        Ok(Some(Box::new(Grant {
            lease: Some(lease),
            stamp: Token { doubt_until, ..stamp },
            own_token: 0,
        })))
    }

    /// The tokens of tags that a load has named, each with whether it has been invalidated since that load began.
    pub(super) async fn late_tokens(
        &self,
        tags: &[Arc<Tag>],
        grant: &Grant,
        started: Instant,
    ) -> Result<Vec<(Token, bool)>, RedisError> {
        let targets = tags.iter().map(|tag| tag.target.clone());
        let remote = self.hub.remote.as_ref().filter(|remote| !remote.outbox.covers(targets));
        let remote = remote.ok_or_else(|| {
            RedisError::Unreachable("an invalidation has not been confirmed yet".into())
        })?;
        let need = self.needs(false).1;
        let tokens =
            futures::future::try_join_all(tags.iter().map(|tag| remote.token_of(tag, need)))
                .await?;
        // The lease was issued before the load began. A duration has to allow for a reply's travel.
        let issued = grant.lease.as_ref().map(Lease::issued).filter(|_| remote.has_one_clock());
        let is_recent = |token: &Token| {
            issued.map_or(token.invalidated >= started, |issued| token.invalidated_micros > issued)
        };
        Ok(tokens.into_iter().map(|token| (token, is_recent(&token))).collect())
    }

    /// Makes the keys that a kept value depends on last as long as it does, where they might not.
    pub(super) fn extend_keys(&self, flight: &FlightRef, details: &Details) {
        let Some(remote) = self.hub.remote.clone() else { return };
        let life = details.times.stand_in_until - self.node.clock.now();
        let (is_long, outlives_witnesses) =
            (life > SHORT_TOKEN_LIFE, details.times.stand_in_until > details.times.usable_until);
        let mut keys: Vec<_> =
            flight.named_tags().iter().filter(|_| is_long).map(Witness::of_tag).collect();
        keys.extend(
            details
                .witnesses
                .iter()
                .filter(|witness| {
                    outlives_witnesses || is_long && matches!(witness.proof, Some(Proof::Token(_)))
                })
                .cloned(),
        );
        if let (true, Trust::Stored { proof: proof @ Proof::Token(_), .. }) =
            (is_long, &details.trust)
        {
            let entry = crate::node::Target::Entry(self.name.clone(), flight.key.address());
            keys.push(Witness { tag: self.node.tags.get(&entry), proof: Some(proof.clone()) });
        }
        if !keys.is_empty() {
            // If this fails, the value only becomes a miss early.
            remote.clone().spawn(async move { drop(remote.confirms(&keys, life).await) });
        }
    }

    /// Looks at the entry without taking or keeping anything. Without `knows_tags`, any stamp will do.
    pub(super) async fn sight(
        &self,
        flight: &FlightRef,
        knows_tags: bool,
    ) -> Result<Sighting, RedisError> {
        let Some(remote) = self.remote_for(flight).filter(|_| self.functions.codec.is_some())
        else {
            return Ok(Sighting::default());
        };
        let address = self.address(remote, flight, 0);
        if remote.link.outage_at(&address.redis_key).is_some() {
            return Ok(Sighting::default());
        }
        let query = Query {
            stamp: Some(self.stamp(remote, flight, true).await?).filter(|_| knows_tags),
            stamp_is_new: true,
            only_fresh: true,
            adopts: false,
            // No entry is acceptable, so the reply also says whether the lease is taken.
            max_age: Duration::ZERO,
            take: Take::Nothing,
            have: self.held(flight).and_then(|details| details.id()),
            history: &mut History::default(),
        };
        let reply = remote.read(&address, query).await?;
        let is_loading_elsewhere =
            matches!(reply.status, Status::Busy { .. }) && !remote.holds_lease(&address);
        let Some(Some(stored)) = reply.entry else {
            return Ok(Sighting { entry: None, is_loading_elsewhere });
        };
        let witnesses = match (&stored.value, self.held(flight)) {
            (Some(bytes), _) => split_witnesses(bytes)
                .ok()
                .and_then(|(bytes, _)| Witness::decode_all(bytes, &self.node.tags)),
            (None, held) => held.map(|details| details.witnesses.clone()),
        };
        let witnesses = witnesses.unwrap_or_default();
        let is_current = remote.confirms(&witnesses, Duration::ZERO).await?;
        Ok(Sighting {
            entry: is_current.then(|| (times_of(&stored, &self.settings()), witnesses)),
            is_loading_elsewhere,
        })
    }

    pub(super) fn redis_timeout(&self) -> Duration {
        self.hub.remote.as_ref().map_or(Duration::ZERO, |remote| remote.link.timeout)
    }

    /// Runs work on Redis that must not depend on its caller.
    pub(super) fn spawn_errand(&self, errand: impl Future<Output = ()> + Send + 'static) {
        if let Some(remote) = &self.hub.remote {
            remote.spawn(errand);
        }
    }

    pub(super) fn note_redis_error(&self, error: &RedisError) {
        self.stats.bump(Count::RedisError);
        tracing::debug!(cache = &*self.name, %error, "going on without Redis");
    }
}

fn deadline(times: Times, ask: Ask) -> Instant {
    if ask.only_fresh { times.fresh_until } else { times.usable_until }
}

pub(super) fn stored_trust(address: &Address, id: u64, first_id: u64) -> Trust {
    Trust::Stored { id, proof: Proof::Entry { slot: address.slot.name(), first_id } }
}

/// The writer's deadlines, or this node's if its policy is stricter.
fn times_of(stored: &Stored, settings: &Settings) -> Times {
    let usable_until = stored.usable_until.min(stored.born + settings.longest_life());
    let refresh_at = settings.refresh_after.map_or(usable_until, |after| stored.born + after);
    Times {
        born: stored.born,
        fresh_until: stored.fresh_until.min(refresh_at).min(usable_until),
        usable_until,
        stand_in_until: usable_until + stored.if_error.min(settings.stale_if_error),
    }
}
