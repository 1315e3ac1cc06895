//! The tokens of tags. An entry or a lease counts only while its tags' tokens are current.

use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;

use super::Remote;
use super::script::TOKEN;
use crate::RedisError;
use crate::clock::Instant;
use crate::key::local_hash;
use crate::node::{Tag, TagSet};

/// One token, or the sum of several.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// When the newest token was made, in microseconds on Redis's clock.
    newest: u64,
    pub(crate) sum: u64,
    /// All the tokens were current at this time or later.
    pub(crate) checked: Instant,
    /// The last invalidation of any of the tags.
    pub(crate) invalidated: Instant,
    expires: Instant,
}

impl Stamp {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            newest: self.newest.max(other.newest),
            sum: self.sum.wrapping_add(other.sum),
            checked: self.checked.min(other.checked),
            invalidated: self.invalidated.max(other.invalidated),
            expires: self.expires.min(other.expires),
        }
    }

    pub(super) fn packed(self) -> [[u8; 8]; 2] {
        [(self.newest as f64).to_be_bytes(), self.sum.to_be_bytes()]
    }
}

/// A tag's token as this node last read it.
#[derive(Default)]
pub(crate) struct Remembered {
    token: Mutex<Option<Stamp>>,
    fetching: tokio::sync::Mutex<()>,
}

/// What a caller asks of a token.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub(crate) now: Instant,
    /// A token that was read longer ago than this is read again.
    pub(crate) within: Duration,
    /// It must outlive the entry, or the entry would become a miss early.
    pub(crate) life: Duration,
}

impl Remembered {
    fn get(&self, need: Need, trusted: bool) -> Option<Stamp> {
        let oldest = if trusted { need.now - need.within } else { need.now };
        self.token
            .lock()
            .filter(|token| token.checked >= oldest && token.expires >= need.now + need.life)
    }
}

impl Remote {
    pub(crate) async fn stamp(&self, tags: &TagSet, need: Need) -> Result<Stamp, RedisError> {
        let all = self.all.get(&self.node.tags);
        let known = |tag: &Tag| tag.token.get(need, tag.is_alive());
        if let Some(stamp) = known(&all)
            .and_then(|first| tags.iter().try_fold(first, |sum, tag| Some(sum.and(known(tag)?))))
        {
            return Ok(stamp);
        }
        let others = try_join_all(tags.iter().map(|tag| self.token_of(tag, need)));
        let (first, others) =
            Box::pin(futures::future::try_join(self.token_of(&all, need), others)).await?;
        Ok(others.into_iter().fold(first, Stamp::and))
    }

    async fn token_of(&self, tag: &Tag, need: Need) -> Result<Stamp, RedisError> {
        // One caller reads for all. The timeout is for a holder whose future is not being polled.
        let _turn = tokio::time::timeout(self.link.timeout, tag.token.fetching.lock()).await;
        if let Some(token) = tag.token.get(need, tag.is_alive()) {
            return Ok(token);
        }
        let token = self.token(&self.names.tag(&tag.id), need).await?;
        if tag.token.token.lock().replace(token).is_some_and(|old| old.sum != token.sum) {
            // The tag was invalidated unheard, or Redis lost it.
            self.node.tags.kill_one(tag);
        }
        Ok(token)
    }

    pub(crate) async fn token(&self, key: &str, need: Need) -> Result<Stamp, RedisError> {
        let life = need.life + need.within + Duration::from_secs(1);
        let request = TOKEN.on(key).hex(local_hash(self.node.nonce())).millis(life);
        let checked = self.node.clock.now();
        let (token, quiet_for): (String, u64) = self.link.run(&request).await?;
        let parsed = token
            .split_once(' ')
            .and_then(|(made, nonce)| made.parse().ok().zip(u64::from_str_radix(nonce, 16).ok()));
        let (newest, nonce): (u64, u64) =
            parsed.ok_or_else(|| RedisError::Refused("a tag's token is damaged".into()))?;
        // A late copy of a request can make a token again with the same nonce, but not the same time.
        let sum = nonce.wrapping_add(newest);
        let invalidated = self.node.clock.now() - Duration::from_millis(quiet_for);
        Ok(Stamp { newest, sum, checked, invalidated, expires: checked + life })
    }
}
