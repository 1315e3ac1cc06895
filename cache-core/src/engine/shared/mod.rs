//! The engine's one way to Redis. No other part of the engine knows how Redis is spoken to.

mod read;
mod write;

use std::sync::Arc;
use std::time::Duration;

use super::copy::{Times, Trust};
use super::flight::FlightRef;
use super::{Engine, Hit};
use crate::RedisError;
use crate::clock::Instant;
use crate::codec::split_witnesses;
use crate::node::{Proof, Token, Witness};
use crate::observe::Count;
use crate::policy::Settings;
use crate::redis::{Address, History, Need, Query, Remote, Slot, Status, Stored};
pub(super) use crate::redis::{Ending, Fill, Lease, MAX_IN_FLIGHT, Take};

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

    /// For a load whose result stays out of Redis, as a `local` value does.
    pub(super) async fn grant_without_lease(&self, flight: &FlightRef) -> Option<Box<Grant>> {
        let grant = self.local_grant(self.remote_for(flight)?, flight, false).await;
        grant.inspect_err(|error| self.note_redis_error(error)).ok()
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
        let stamp = self.stamp(remote, flight, true).await?;
        let query = Query {
            stamp: knows_tags.then_some(stamp),
            stamp_is_new: true,
            only_fresh: true,
            adopts: false,
            // No entry is acceptable, so the reply also says whether the lease is taken.
            max_age: Duration::ZERO,
            take: Take::Nothing,
            have: self.held(flight).and_then(|details| details.id()),
            expects_big: false,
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
                .and_then(|(bytes, _)| Some(Witness::decode_all(bytes, &self.node.tags)?.0)),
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
