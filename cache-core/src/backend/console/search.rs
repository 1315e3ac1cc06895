//! Finds the entries that have a tag or a key, on every node and in Redis.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::Console;
use crate::fleet::{Entry, Findings, Matches, Question, Searches, Subject};
use crate::key::Key;
use crate::node::{TagId, Target};
use crate::redis::Remote;
use crate::redis::script::Request;
use crate::{Error, RedisError};

const LOOKS_AT_ONCE: usize = 32;

impl Console {
    /// The entries that have one of these tags or keys, and all that were made from those. The keys
    /// are sought in `cache`, or else in every cache. A text that is no key matches nothing.
    ///
    /// Each node looks through its local tier, and has two seconds to answer.
    pub async fn search(&self, tags: &[String], keys: &[String], cache: Option<&str>) -> Findings {
        let mut question = Question { cache: cache.map(Into::into), ..Question::default() };
        question.tags = tags.iter().map(|tag| (tag.clone(), Key::of_text(tag))).collect();
        for key in keys.iter().filter_map(|key| key.parse().ok()) {
            if !question.keys.contains(&key) {
                question.keys.push(key);
            }
        }
        let others = async {
            let Some(remote) = self.remote() else { return Ok((Vec::new(), 0)) };
            Searches::ask(remote, &question).await
        };
        let (own, others) = tokio::join!(
            self.0.member().fleet.searches.scan(self.0.member().scanner(question.clone())),
            others
        );

        let mut matches = Matches::default();
        let mut findings = Findings { unanswered: own.is_none().into(), ..Findings::default() };
        matches.merge(&self.node(), own.unwrap_or_default());
        match others {
            Ok((answers, unanswered)) => {
                findings.unanswered += unanswered;
                for (node, answer) in answers {
                    matches.merge(&node, answer);
                }
                if let Some(remote) = self.remote() {
                    findings.error = self.search_redis(remote, &question, &mut matches).await.err();
                }
            }
            Err(error) => findings.error = Some(error),
        }
        Findings { matches: matches.by_subject, ..findings }
    }

    /// Adds what Redis has, and no node.
    async fn search_redis(
        &self,
        remote: &Remote,
        question: &Question,
        matches: &mut Matches,
    ) -> Result<(), RedisError> {
        for (text, tag) in &question.tags {
            // An entry counts only while the tokens of its tags are there.
            let key = remote.names.of(&Target::Tag(TagId::Named(tag.clone())));
            let token: Option<Vec<u8>> =
                remote.link.run(&Request::command("HGET").arg(key).arg("t")).await?;
            if token.is_some() {
                let found = matches.by_subject.entry(Subject::Tag(text.clone())).or_default();
                found.may_have_more = true;
            }
        }
        let caches: BTreeSet<String> = match &question.cache {
            _ if question.keys.is_empty() => return Ok(()),
            Some(cache) => [cache.clone()].into(),
            None => {
                let fleet = self.fleet().await;
                let caches = fleet.nodes.iter().flat_map(|node| &node.caches);
                caches.map(|cache| cache.name.clone()).collect()
            }
        };
        let mut looks = Vec::new();
        for cache in &caches {
            for key in &question.keys {
                let is_itself = |entry: &Entry| {
                    entry.cache == *cache && entry.key.parse().is_ok_and(|its| key.stands_for(&its))
                };
                if !matches.by_subject.values().any(|known| known.entries.iter().any(is_itself)) {
                    looks.push(self.look_in_redis(remote, cache, key));
                }
            }
        }
        let found: Vec<_> = stream::iter(looks).buffered(LOOKS_AT_ONCE).try_collect().await?;
        for entry in found.into_iter().flatten() {
            matches
                .add(Subject::Key { cache: entry.cache.clone(), key: entry.key.clone() }, || entry);
        }
        Ok(())
    }

    async fn look_in_redis(
        &self,
        remote: &Remote,
        cache: &str,
        key: &Key,
    ) -> Result<Option<Entry>, RedisError> {
        // See `entry.lua`: each value has a field of `m` and its slot.
        let request = Request::command("HKEYS").arg(remote.names.entry(cache, key));
        let fields: Vec<String> = remote.link.run(&request).await?;
        let slots: Vec<_> = fields.iter().filter_map(|field| field.strip_prefix('m')).collect();
        if slots.is_empty() {
            return Ok(None);
        }
        let entry = Entry {
            cache: cache.into(),
            key: key.full_text(),
            unverified: true,
            ..Entry::default()
        };
        let Some(cache) = self.cache(cache) else { return Ok(Some(entry)) };
        match cache.inspect_key(key.clone()).await {
            Ok(mut found) if found.tier.is_some() => {
                found.depends_on.truncate(Entry::MAX_DEPENDENCIES);
                Ok(Some(Entry {
                    age: found.age,
                    fresh_for: found.fresh_for,
                    ttl: found.ttl,
                    depends_on: found.depends_on,
                    unverified: found.unverified,
                    ..entry
                }))
            }
            Err(Error::Redis(error)) => Err(error),
            // The slot of an identity or of a layer cannot be looked into from a key's text alone.
            _ => Ok(slots.iter().any(|slot| slot.contains('.')).then_some(entry)),
        }
    }
}
