//! What the cache knows of one key, for a person who is debugging it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::copy::Times;
use super::{Call, Engine, Value};
use crate::Error;
use crate::key::Key;
use crate::node::{Tag, TagId};
use crate::redis::{History, Query, Status, Take};

/// The state of one key. It never holds the value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The nearest tier that has a usable value.
    pub tier: Option<Tier>,
    /// The time since that value's load ended.
    pub age: Option<Duration>,
    /// How much longer it is fresh.
    pub fresh_for: Option<Duration>,
    /// How much longer it is usable, which differs from `fresh_for` only under `refresh`.
    pub ttl: Option<Duration>,
    /// Who is loading the key.
    pub loading: Option<Loader>,
    /// Whether this node sends the key's calls straight to the origin, after a declined result.
    pub passing: bool,
    /// Whether the entry in Redis may have been invalidated by a tag. Only the admin router, which
    /// does not know a key's tags, can be in doubt.
    pub unverified: bool,
}

/// Where a value is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// In this process.
    Local,
    /// In Redis.
    Shared,
}

/// Who is loading a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Loader {
    /// A caller on this node.
    ThisNode,
    /// A caller on another node, which holds the lease.
    AnotherNode,
}

impl<V: Value> Engine<V> {
    /// Looks at the call's key in both tiers, without loading it or counting a read.
    pub async fn inspect(&self, call: Call) -> Result<Inspection, Error> {
        self.look(call, true).await
    }

    /// For an operator, who knows the key alone. A local copy knows its tags.
    pub(super) async fn inspect_untyped(&self, key: Key) -> Result<Inspection, Error> {
        let named =
            |tag: &Arc<Tag>| if let TagId::Named(key) = &tag.id { Some(key.clone()) } else { None };
        let tags =
            self.copies.peek(&key, |copy| Some(copy.tags.named.iter().filter_map(named).collect()));
        let knows_tags = tags.is_some() || !self.tagged.load(Relaxed);
        self.look(Call { tags: tags.unwrap_or_default(), ..Call::of(Ok(key)) }, knows_tags).await
    }

    async fn look(&self, call: Call, knows_tags: bool) -> Result<Inspection, Error> {
        let key = &call.key.clone()?;
        let now = self.clock.now();
        let mut found = self.copies.peek(key, |copy| {
            (copy.serves(call.tagger) && now < copy.trusted_until)
                .then_some((Tier::Local, copy.times))
        });
        let mut loading = self.flights.contains(key).then_some(Loader::ThisNode);

        let flight = self.new_flight(key, &call, false);
        if let Some(remote) = self.remote_for(&flight).filter(|_| self.codec.is_some()) {
            let address = self.address(remote, &flight);
            let query = Query {
                stamp: Some(self.stamp(remote, &flight, true).await?).filter(|_| knows_tags),
                stamp_is_new: true,
                only_fresh: true,
                // No entry is acceptable, so the reply also says whether the lease is taken.
                max_age: Duration::ZERO,
                take: Take::Nothing,
                have: None,
                wants_value: false,
                history: &mut History::default(),
            };
            let reply = remote.read(address, query).await?;
            found = found.or(reply
                .entry
                .flatten()
                .map(|stored| (Tier::Shared, Times::of(&stored, flight.policy.settings()))));
            if matches!(reply.status, Status::Busy { .. }) && !remote.holds_lease(address) {
                loading = Some(Loader::AnotherNode);
            }
        }
        let found = found.filter(|(_, times)| now < times.usable_until);
        Ok(Inspection {
            tier: found.map(|(tier, _)| tier),
            age: found.map(|(_, times)| now - times.born),
            fresh_for: found.map(|(_, times)| times.fresh_until - now),
            ttl: found.map(|(_, times)| times.usable_until - now),
            loading,
            passing: self.is_marked(key),
            unverified: !knows_tags && found.is_some(),
        })
    }
}
