//! What a value needs from Redis on its way there.

use std::sync::Arc;

use super::{Grant, Lease, SHORT_TOKEN_LIFE};
use crate::RedisError;
use crate::clock::Instant;
use crate::engine::Engine;
use crate::engine::copy::{Details, Trust};
use crate::engine::flight::FlightRef;
use crate::node::{Proof, Tag, Token, Witness};
use crate::redis::Unsent;

impl Engine {
    /// Sends a `put`'s invalidation, and takes the entry's lease in the same step.
    pub(in crate::engine) async fn seize(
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
    pub(in crate::engine) async fn late_tokens(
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
    pub(in crate::engine) fn extend_keys(&self, flight: &FlightRef, details: &Details) {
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
}
