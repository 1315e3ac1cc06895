//! Finds entries by a URL, a tag or a key, and drops them.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::{Query, State};
use cache_core::adapter::{Console, Entry, Findings, Subject};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use super::action::{Effect, act};
use super::{Answer, OneKey, OneTag, Problem, Text, counted, seconds};
use crate::http::url_tags;

/// The tags that a text may stand for: itself, without spaces around it, and a URL's.
fn tags_for(text: &str) -> Vec<String> {
    let trimmed = text.trim();
    let mut tags = BTreeSet::from([text.to_owned(), trimmed.to_owned()]);
    tags.extend(url_tags(trimmed.strip_prefix("path:").unwrap_or(trimmed)).unwrap_or_default());
    // That is how an entry's dependencies name a tag.
    if let Some(tag) = trimmed.strip_prefix("tag ").and_then(unquoted) {
        tags.insert(percent_decode_str(tag).decode_utf8_lossy().into());
    }
    tags.into_iter().collect()
}

/// The keys that a text may stand for. Whoever types `18` or `'18'` may mean either.
fn keys_for(text: &str) -> Vec<String> {
    let text = text.trim();
    let as_string = format!("'{}'", utf8_percent_encode(text, NON_ALPHANUMERIC));
    vec![text.into(), unquoted(text).map_or(as_string, Into::into)]
}

fn unquoted(text: &str) -> Option<&str> {
    ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

pub(super) async fn search(
    State(console): State<Console>,
    Query(Text { q }): Query<Text>,
) -> Answer {
    Problem::check_length(&q)?;
    let mut in_cache = q.trim().rsplit_once('#');
    if let Some((name, _)) = in_cache {
        let fleet = console.fleet().await;
        let mut caches = fleet.nodes.iter().flat_map(|node| &node.caches);
        in_cache = in_cache.filter(|_| caches.any(|cache| cache.name == name));
    }
    let findings = match in_cache {
        Some((cache, key)) => console.search(&[], &keys_for(key), Some(cache)).await,
        None => console.search(&tags_for(&q), &keys_for(&q), None).await,
    };
    let matches = findings.matches.iter().map(|(subject, found)| {
        let mut item = match subject {
            Subject::Tag(tag) => json!({ "tag": tag }),
            Subject::Key { cache, key } => json!({ "cache": cache, "key": key }),
        };
        item["count"] = found.count.into();
        item["may_have_more"] = found.may_have_more.into();
        item["entries"] = found.entries.iter().map(describe).collect();
        item
    });
    Ok(Json(json!({ "fleet": {
        "matches": matches.collect::<Value>(),
        "unanswered": findings.unanswered,
        "error": findings.error.as_ref().map(ToString::to_string),
    }})))
}

fn describe(entry: &Entry) -> Value {
    json!({
        "cache": entry.cache,
        "key": entry.key,
        "nodes": entry.nodes,
        "age_seconds": seconds(entry.age),
        "fresh_seconds": seconds(entry.fresh_for),
        "ttl_seconds": seconds(entry.ttl),
        "depends_on": entry.depends_on,
        "unverified": entry.unverified,
    })
}

pub(super) async fn invalidate(
    State(console): State<Console>,
    Json(request): Json<OneKey>,
) -> Answer {
    act("invalidate", request, async move |OneKey { cache, key }| {
        Problem::check_length(&key)?;
        let findings = console.search(&[], std::slice::from_ref(&key), Some(&cache)).await;
        // Nodes know a long key by its whole text, and Redis by its digest.
        let found = findings.matches.keys().filter_map(|subject| match subject {
            Subject::Key { key, .. } => Some(key.clone()),
            Subject::Tag(_) => None,
        });
        for text in found.chain([Console::usual_spelling(&key)]).collect::<BTreeSet<_>>() {
            let outcome = console.invalidate(&cache, Some(&text)).await;
            outcome.ok_or_else(|| Problem::not_in_fleet(&cache))??;
        }
        Ok(effect(&findings, &format!("the key {} of {cache}", key.trim())))
    })
    .await
}

pub(super) async fn invalidate_tag(
    State(console): State<Console>,
    Json(request): Json<OneTag>,
) -> Answer {
    act("invalidate-tag", request, async move |OneTag { tag }| {
        Problem::check_length(&tag)?;
        let tags = tags_for(&tag);
        let findings = console.search(&tags, &[], None).await;
        // Each is sent whatever becomes of the others.
        let invalidations = tags.iter().map(|tag| console.0.invalidate_tag(tag));
        futures::future::join_all(invalidations).await.into_iter().collect::<Result<(), _>>()?;
        Ok(effect(&findings, &format!("the tag {}", tag.trim())))
    })
    .await
}

/// What an invalidation has done, going by the search just before it. It is sent even if that found
/// nothing, since a load may be under way.
fn effect(findings: &Findings, target: &str) -> Effect {
    let matches = || findings.matches.values();
    let entries = matches().flat_map(|found| &found.entries);
    let listed: BTreeSet<_> = entries.map(|entry| (&entry.cache, &entry.key)).collect();
    let count = matches().map(|found| found.count).fold(listed.len(), usize::max);
    let is_cut = matches().any(|found| found.count > found.entries.len());
    let asked_all = findings.unanswered == 0 && findings.error.is_none();

    let effect = if count > 0 {
        let bound = if is_cut || !asked_all { "at least " } else { "" };
        let entries = counted(count, "entry", "entries");
        Effect::done(format!("Dropped {bound}{entries} by {target}, on every node."))
    } else if !asked_all {
        Effect::done(format!(
            "Invalidated {target}. Not every node could be asked what it had; those that answered had nothing."
        ))
    } else if matches().any(|found| found.may_have_more) {
        Effect::done(format!(
            "Invalidated {target}. No node had an entry with it, but Redis may have."
        ))
    } else {
        Effect::nothing(format!("Nothing matched {target}, on any node or in Redis."))
    };
    Effect { matched: Some(count), ..effect }
}
