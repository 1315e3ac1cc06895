//! The tokens of tags. An entry or a lease counts only while its tags' tokens are current.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;

use super::Remote;
use super::script::hex;
use super::wire::{Action, Meta, Op, Slot, parse_id, parse_time, parse_token};
use crate::RedisError;
use crate::clock::Instant;
use crate::key::local_hash;
use crate::node::{Proof, Tag, Target, Token, Witness};

/// A token is given this much more life than is needed, so that not every miss has to extend it.
const SPARE_LIFE: Duration = Duration::from_secs(5);

/// What a caller asks of a token.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// It must be known to have been current at this time or later.
    pub(crate) since: Instant,
    /// Whether having heard every notice is proof enough of that.
    pub(crate) trusts_notices: bool,
    /// It must live until then in Redis, or an entry would become a miss early.
    pub(crate) until: Instant,
}

impl Remote {
    fn remembered(&self, tag: &Tag, need: Need) -> Option<Token> {
        let mut token = tag.token().filter(|token| token.expires >= need.until)?;
        if need.trusts_notices && tag.is_alive() {
            token.checked = self.node.hearing.proven(token.checked)?;
        } else if need.trusts_notices {
            return None;
        }
        (token.checked >= need.since).then_some(token)
    }

    /// The sum of the tokens of everything, of a cache and of named tags, which are `rare`.
    pub(crate) async fn stamp(
        &self,
        cache: &Tag,
        named: &[Arc<Tag>],
        common: Need,
        rare: Need,
    ) -> Result<Token, RedisError> {
        let all = self.all.get(&self.node.tags);
        let known = || {
            let mut sum = self.remembered(&all, common)?.and(self.remembered(cache, common)?);
            for tag in named {
                sum = sum.and(self.remembered(tag, rare)?);
            }
            Some(sum)
        };
        if let Some(stamp) = known() {
            return Ok(stamp);
        }
        let mut reads = vec![self.token_of(&all, common), self.token_of(cache, common)];
        for tag in named {
            reads.push(self.token_of(tag, rare));
        }
        let tokens = try_join_all(reads).await?;
        Ok(tokens[1..].iter().copied().fold(tokens[0], Token::and))
    }

    pub(crate) async fn token_of(&self, tag: &Tag, need: Need) -> Result<Token, RedisError> {
        // One caller reads for all. The timeout is for a holder whose future is not being polled.
        let _turn = tokio::time::timeout(self.link.timeout, tag.fetching.lock()).await;
        if let Some(token) = self.remembered(tag, need) {
            return Ok(token);
        }
        let key: Arc<str> = self.names.of(&tag.target).into();
        if let Some(outage) = self.link.outage_at(&key) {
            // Nothing can be invalidated on a master that is dead, so its tokens stay as they were.
            // Otherwise every read on a Cluster would need the masters that have the common ones.
            // One that is only silent may be answering other nodes.
            let is_dead = matches!(outage, RedisError::Unreachable(_)) && self.hears_any_master();
            let known = tag.token().filter(|_| need.trusts_notices && tag.is_alive() && is_dead);
            return known
                .map(|token| Token { checked: self.node.clock.now(), ..token })
                .ok_or(outage);
        }
        let token = self.token(&key, need.until).await?;
        if tag.replace_token(token).is_some_and(|old| old.sum != token.sum) {
            // The tag was invalidated unheard, or Redis lost it.
            self.node.forget(tag);
        }
        Ok(token)
    }

    fn hears_any_master(&self) -> bool {
        let lately = self.node.clock.now() - Duration::from_secs(3);
        self.link
            .shards()
            .iter()
            .any(|shard| shard.outage().is_none() && shard.heard.get() > lately)
    }

    /// Reads the token in this key, and makes it live `until` then.
    pub(crate) async fn token(&self, key: &Arc<str>, until: Instant) -> Result<Token, RedisError> {
        if self.queue.is_behind() {
            return Err(RedisError::Timeout);
        }
        let checked = self.node.clock.now();
        let life = (until - checked) + SPARE_LIFE;
        let nonce = hex(local_hash(self.node.nonce()));
        let answer = self
            .operate(
                Op::new(Action::Token, key, &Slot::default()).bytes(&nonce).millis_as_text(life),
            )
            .await?;
        let (received, [token, invalidated, doubt, ..]) = (self.node.clock.now(), &answer.fields);
        let (made, sum) = token
            .as_deref()
            .and_then(parse_token)
            .ok_or_else(|| RedisError::Refused("a tag's token is damaged".into()))?;
        let invalidated_micros = parse_time(invalidated.as_deref());
        Ok(Token {
            made,
            sum,
            checked,
            invalidated: received.shifted(answer.micros, invalidated_micros),
            invalidated_micros,
            doubt_until: received.shifted(answer.micros, parse_time(doubt.as_deref())),
            expires: checked + life,
        })
    }

    /// Whether a lease's time of issue and a token's time of invalidation are on one clock.
    pub(crate) fn has_one_clock(&self) -> bool {
        !self.link.server.is_cluster()
    }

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
            Proof::Token(sum) => first.and_then(parse_token).is_some_and(|(_, its)| its == *sum),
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
