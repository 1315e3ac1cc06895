//! One cache: its figures on each node, its keys, and what can be done to all of it.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::{Extension, Json};
use cache_core::adapter::Console;
use http::StatusCode;
use serde_json::{Value, json};

use super::action::{Effect, act};
use super::{Answer, OneCache, OneKey, Problem, seconds};
use crate::admin::Reloaders;

pub(super) async fn cache(
    State(console): State<Console>,
    Query(OneCache { cache: name }): Query<OneCache>,
) -> Answer {
    let fleet = console.fleet().await;
    let nodes = fleet.nodes.iter().filter_map(|node| {
        let cache = node.caches.iter().find(|cache| cache.name == name)?;
        let recent = node.recent.caches().find(|(cache, _)| *cache == name);
        Some(json!({
            "id": node.id,
            "policy": cache.policy,
            "stats": cache.stats,
            "snapshot": cache.snapshot,
            "recent": recent.unwrap_or_default().1,
        }))
    });
    let nodes: Vec<Value> = nodes.collect();
    if nodes.is_empty() {
        return Err(Problem::not_in_fleet(&name));
    }
    Ok(Json(json!({ "fleet": { "nodes": nodes } })))
}

pub(super) async fn keys(
    State(console): State<Console>,
    Query(OneCache { cache }): Query<OneCache>,
) -> Answer {
    let keys = console.keys(&cache).ok_or_else(|| Problem::unknown_name(&cache, "this node"))?;
    Ok(Json(json!({ "node": { "keys": keys } })))
}

pub(super) async fn inspect(
    State(console): State<Console>,
    Query(OneKey { cache, key }): Query<OneKey>,
) -> Answer {
    let found = console.inspect(&cache, &key).await;
    let found = found.ok_or_else(|| Problem::unknown_name(&cache, "this node"))??;
    Ok(Json(json!({ "node": {
        "tier": found.tier,
        "age_seconds": seconds(found.age),
        "fresh_seconds": seconds(found.fresh_for),
        "ttl_seconds": seconds(found.ttl),
        "depends_on": found.depends_on,
        "loading": found.loading,
        "passing": found.passing,
        "unverified": found.unverified,
    }})))
}

/// Whether no node would load it again after a clear.
async fn stays_empty(console: &Console, name: &str) -> bool {
    let fleet = console.fleet().await;
    let mut caches = fleet.nodes.iter().flat_map(|node| &node.caches);
    !caches.any(|cache| cache.name == name && cache.reloads_itself)
}

pub(super) async fn clear(State(console): State<Console>, Json(request): Json<OneCache>) -> Answer {
    act("clear", request, async move |OneCache { cache }| {
        console.invalidate(&cache, None).await.ok_or_else(|| Problem::not_in_fleet(&cache))??;
        let warning = match stays_empty(&console, &cache).await {
            true => " Reads of it fail until it is loaded again, which no node does by itself.",
            false => "",
        };
        Ok(Effect::done(format!("Cleared {cache} on every node.{warning}")))
    })
    .await
}

pub(super) async fn reload(
    State(console): State<Console>,
    Extension(reloaders): Extension<Arc<Reloaders>>,
    Json(request): Json<OneCache>,
) -> Answer {
    act("reload", request, async move |OneCache { cache }| {
        if let Some(reload) = reloaders.get(&cache) {
            reload().await.map_err(|error| {
                Problem::new(
                    StatusCode::BAD_GATEWAY,
                    format!("The reload of {cache} failed: {error}"),
                )
            })?;
            return Ok(Effect::done(format!("Reloaded {cache}.")));
        }
        let fleet = console.fleet().await;
        if !fleet.nodes.iter().flat_map(|node| &node.caches).any(|known| known.name == cache) {
            return Err(Problem::not_in_fleet(&cache));
        } else if stays_empty(&console, &cache).await {
            let message = format!(
                "No node knows how to load {cache}. Give it `reload_every`, or `Admin::reloader`."
            );
            return Err(Problem::new(StatusCode::CONFLICT, message));
        }
        console.invalidate(&cache, None).await.ok_or_else(|| Problem::not_in_fleet(&cache))??;
        Ok(Effect::done(format!("Cleared {cache}. Its schedule or its next call loads it again.")))
    })
    .await
}

pub(super) async fn turn_off(
    State(console): State<Console>,
    Json(request): Json<OneCache>,
) -> Answer {
    act("turn-off", request, |request| turn(console, request, false)).await
}

pub(super) async fn turn_on(
    State(console): State<Console>,
    Json(request): Json<OneCache>,
) -> Answer {
    act("turn-on", request, |request| turn(console, request, true)).await
}

async fn turn(console: Console, OneCache { cache }: OneCache, on: bool) -> Result<Effect, Problem> {
    let is_change =
        console.turn(&cache, on).await.ok_or_else(|| Problem::not_in_fleet(&cache))??;
    Ok(match (is_change, on) {
        (true, true) => Effect::done(format!("Turned {cache} on, on every node. It starts empty.")),
        (true, false) => {
            Effect::done(format!("Turned {cache} off, on every node. Its calls go to the origin."))
        }
        (false, true) => Effect::nothing(format!("No operator had turned {cache} off.")),
        (false, false) => Effect::nothing(format!("{cache} was off already.")),
    })
}
