//! The tokens of tags. An entry or a lease counts only while its tags' tokens are current.
//!
//! A named tag's token is the sum of its own, that of everything, and those of the invalidated
//! patterns that it matches. See `pattern.lua`.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;

use super::Remote;
use super::script::hex;
use super::wire::{Action, Op, Slot, parse_patterns, parse_time, parse_token};
use crate::RedisError;
use crate::clock::Instant;
use crate::key::local_hash;
use crate::node::{Pattern, Tag, TagId, Target, Token};

/// A token is given this much more life than is needed, so that not every miss has to extend it.
const SPARE_LIFE: Duration = Duration::from_secs(5);

/// How often the tokens of a stamp are read, if everything is invalidated each time.
const MAX_TRIES: usize = 4;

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

impl Need {
    /// Any that this node has no cause to doubt.
    pub(super) const ANY: Self =
        Self { since: Instant::LONG_AGO, trusts_notices: true, until: Instant::LONG_AGO };
}

/// What the key of a token holds. Only that of everything has patterns.
pub(super) struct Reading {
    token: Token,
    patterns: Vec<(Pattern, Token)>,
}

impl Remote {
    fn remembered(&self, tag: &Tag, need: Need) -> Option<Token> {
        let mut token = self.last_read(tag).filter(|token| token.expires >= need.until)?;
        if need.trusts_notices && tag.is_alive() {
            token.checked = self.node.hearing.proven(token.checked)?;
        } else if need.trusts_notices {
            return None;
        }
        (token.checked >= need.since).then_some(token)
    }

    /// A pattern's invalidation leaves the tag of everything alive, but its key must be read again.
    fn last_read(&self, tag: &Tag) -> Option<Token> {
        tag.token().filter(|token| {
            !matches!(tag.target, Target::Tag(TagId::All))
                || token.checked > self.node.last_invalidation_of_any_pattern()
        })
    }

    /// The sum of the tokens of everything, of a cache and of named tags, which are `rare`.
    pub(crate) async fn stamp(
        &self,
        cache: &Tag,
        named: &[Arc<Tag>],
        common: Need,
        rare: Need,
    ) -> Result<Token, RedisError> {
        // Each named tag's token has that of everything in it, which a stamp counts once.
        let add = |sum: Token, named: Token, all: Token| {
            sum.and(Token { sum: named.sum.wrapping_sub(all.sum), ..named })
        };
        for _ in 0..MAX_TRIES {
            let all = self.all.get(&self.node.tags);
            let known = || {
                let all = self.remembered(&all, common)?;
                let sum = all.and(self.remembered(cache, common)?);
                named
                    .iter()
                    .try_fold(sum, |sum, tag| Some(add(sum, self.remembered(tag, rare)?, all)))
            };
            if let Some(stamp) = known() {
                return Ok(stamp);
            }
            let mut reads = vec![self.token_of(&all, common), self.token_of(cache, common)];
            for tag in named {
                reads.push(self.token_of(tag, rare));
            }
            let tokens = try_join_all(reads).await?;
            // If it has died meanwhile, the named tags' tokens may have another in them.
            if all.is_alive() || named.is_empty() {
                let (all, cache) = (tokens[0], tokens[1]);
                return Ok(tokens[2..]
                    .iter()
                    .fold(all.and(cache), |sum, named| add(sum, *named, all)));
            }
        }
        Err(RedisError::Refused("everything is invalidated again and again".into()))
    }

    pub(crate) async fn token_of(&self, tag: &Tag, need: Need) -> Result<Token, RedisError> {
        self.token_with(tag, need, self.inherited(&tag.target, need)).await
    }

    async fn token_with(
        &self,
        tag: &Tag,
        need: Need,
        inherited: impl Future<Output = Result<Option<Token>, RedisError>>,
    ) -> Result<Token, RedisError> {
        if let Some(token) = self.remembered(tag, need) {
            return Ok(token);
        }
        // One caller reads for all. The timeout is for a holder whose future is not being polled.
        let _turn = tokio::time::timeout(self.link.timeout, tag.fetching.lock()).await;
        if let Some(token) = self.remembered(tag, need) {
            return Ok(token);
        }
        let key: Arc<str> = self.names.of(&tag.target).into();
        if let Some(outage) = self.link.outage_at(&key) {
            // One that is only silent may be answering other nodes.
            let is_dead = matches!(outage, RedisError::Unreachable(_)) && self.hears_any_master();
            if !(is_dead && need.trusts_notices) {
                return Err(outage);
            }
            return self.left_on_dead_master(tag, inherited.await?).ok_or(outage);
        }
        let (reading, inherited) = tokio::try_join!(self.read_key(&key, need.until), inherited)?;
        let token = inherited.map_or(reading.token, |inherited| reading.token.and(inherited));
        if matches!(tag.target, Target::Tag(TagId::All)) {
            let mut latest = self.all_reading.lock();
            if latest.as_ref().is_none_or(|latest| latest.token.checked <= token.checked) {
                *latest = Some(Arc::new(reading));
            }
        }
        if tag.replace_token(token).is_some_and(|old| old.sum != token.sum) {
            // The tag was invalidated unheard, or Redis lost it.
            self.node.forget(tag);
        }
        Ok(token)
    }

    /// Nothing can be invalidated on a master that is dead, so its tokens stay as they were, unless
    /// what they inherit from another changes. Otherwise every read on a Cluster would need the
    /// masters that have the common ones.
    fn left_on_dead_master(&self, tag: &Tag, inherited: Option<Token>) -> Option<Token> {
        let token = self.last_read(tag).filter(|_| tag.is_alive())?;
        let checked = match inherited {
            Some(inherited) if inherited.invalidated >= token.checked => return None,
            Some(inherited) => inherited.checked,
            None => self.node.clock.now(),
        };
        Some(Token { checked, ..token })
    }

    /// What a named tag's token has besides its own. Other targets have nothing.
    pub(super) async fn inherited(
        &self,
        target: &Target,
        need: Need,
    ) -> Result<Option<Token>, RedisError> {
        if !matches!(target, Target::Tag(TagId::Named(_))) {
            return Ok(None);
        }
        let (all, need) =
            (self.all.get(&self.node.tags), Need { until: Instant::LONG_AGO, ..need });
        let checked = self.token_with(&all, need, ready(Ok(None))).await?.checked;
        // The token and the patterns are from one reading, or the loss of their key could go unseen.
        Ok(self.all_reading.lock().clone().map(|reading| {
            let matching = reading.patterns.iter().filter(|(pattern, _)| pattern.covers(target));
            let sum = matching.fold(reading.token, |sum, (_, token)| sum.and(*token));
            Token { checked, expires: Instant::NEVER, ..sum }
        }))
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
        Ok(self.read_key(key, until).await?.token)
    }

    async fn read_key(&self, key: &Arc<str>, until: Instant) -> Result<Reading, RedisError> {
        if self.queue.is_behind() {
            return Err(RedisError::Timeout);
        }
        let checked = self.node.clock.now();
        let life = (until - checked) + SPARE_LIFE;
        let op = Op::new(Action::Token, key, &Slot::default());
        let answer = self.operate(op.bytes(&self.token_nonce()).millis_as_text(life)).await?;
        let received = self.node.clock.now();
        let [token, invalidated, doubt, patterns, ..] =
            answer.fields.each_ref().map(Option::as_deref);
        let (token, patterns) = token
            .and_then(parse_token)
            .zip(parse_patterns(patterns.unwrap_or_default()))
            .ok_or_else(|| RedisError::Refused("a tag's token is damaged".into()))?;
        let token_of = |(made, sum), invalidated_micros| Token {
            made,
            sum,
            checked,
            invalidated: received.shifted(answer.micros, invalidated_micros),
            invalidated_micros,
            doubt_until: received.shifted(answer.micros, parse_time(doubt)),
            expires: checked + life,
        };
        // A pattern's token is made by its invalidation.
        let patterns = patterns
            .into_iter()
            .map(|(pattern, its)| (pattern, token_of(its, its.0.saturating_add(1))));
        Ok(Reading {
            token: token_of(token, parse_time(invalidated)),
            patterns: patterns.collect(),
        })
    }

    pub(super) fn token_nonce(&self) -> [u8; 16] {
        hex(local_hash(self.node.nonce()))
    }

    /// Whether a lease's time of issue and a token's time of invalidation are on one clock.
    pub(crate) fn has_one_clock(&self) -> bool {
        !self.link.server.is_cluster()
    }
}
