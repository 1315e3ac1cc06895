//! Asks Redis whether all that a value was made from is unchanged.

use std::time::Duration;

use futures::future::try_join_all;

use super::Remote;
use super::script::hex;
use super::tokens::Need;
use super::wire::{Action, Meta, Op, Slot, parse_id, parse_token};
use crate::RedisError;
use crate::node::{Proof, Target, Witness};

impl Remote {
    /// Whether Redis still has what every witness saw, in one round trip. Their keys are made to
    /// live for at least `life`.
    pub(crate) async fn confirms(
        &self,
        witnesses: &[Witness],
        life: Duration,
    ) -> Result<bool, RedisError> {
        if self.outbox.covers(witnesses.iter().map(|witness| witness.tag.target.clone())) {
            return Err(RedisError::Unreachable(
                "an invalidation has not been confirmed yet".into(),
            ));
        }
        let mut checks = Vec::new();
        for witness in witnesses {
            let Some(proof) = &witness.proof else { return Ok(false) };
            checks.push(self.confirms_one(&witness.tag.target, proof, life));
        }
        Ok(try_join_all(checks).await?.into_iter().all(|holds| holds))
    }

    async fn confirms_one(
        &self,
        target: &Target,
        proof: &Proof,
        life: Duration,
    ) -> Result<bool, RedisError> {
        let names = match proof {
            Proof::Token(_) => ["t".into(), String::new()],
            Proof::Entry { slot, .. } => [format!("e{slot}"), format!("m{slot}")],
            Proof::Snapshot { slot, .. } => [format!("s{slot}"), format!("n{slot}")],
        };
        let op = Op::new(Action::Get, &self.names.of(target).into(), &Slot::default());
        let answer = self.operate(op.text(&names[0]).text(&names[1]).millis_as_text(life)).await?;
        let (first, second) = (answer.fields[0].as_deref(), answer.fields[1].as_deref());
        Ok(match proof {
            Proof::Token(sum) => {
                // The caller has just had the token of everything, so this seldom asks Redis.
                let inherited =
                    self.inherited(target, Need::ANY).await?.map_or(0, |token| token.sum);
                first
                    .and_then(parse_token)
                    .is_some_and(|(_, own)| own.wrapping_add(inherited) == *sum)
            }
            Proof::Entry { first_id, .. } => {
                let current = second.and_then(Meta::parse).map(|meta| meta.id);
                current.is_some() && first.map_or(current, parse_id) == Some(*first_id)
            }
            Proof::Snapshot { build, position, .. } => {
                first.is_some_and(|snapshot| snapshot.starts_with(&hex(*build)))
                    && second.unwrap_or(b" 0").ends_with(format!(" {position}").as_bytes())
            }
        })
    }
}
