//! One limit's use, and its holders.

use std::time::UNIX_EPOCH;

use axum::Json;
use axum::extract::{Query, State};
use cache_core::adapter::Console;
use cache_core::{Limiter, RateLimiter};
use http::StatusCode;
use serde_json::{Value, json};

use super::action::{Effect, act};
use super::{Answer, OneLimit, OnePermit, Problem};

pub(super) async fn limiter(
    console: &Console,
    name: &str,
    key: Option<&str>,
) -> Result<Limiter, Problem> {
    Problem::check_length(key.unwrap_or_default())?;
    console.limiter(name, key).await.ok_or_else(|| Problem::not_in_fleet(name))
}

/// How a message names a limit, or the one for a key of it.
pub(super) fn title(name: &str, key: Option<&str>) -> String {
    key.map_or(name.into(), |key| format!("{name} for the key {}", key.trim()))
}

pub(super) async fn limit(
    State(console): State<Console>,
    Query(OneLimit { limit, key }): Query<OneLimit>,
) -> Answer {
    let limiter = limiter(&console, &limit, key.as_deref()).await?;
    let (usage, holders) = futures::future::try_join(limiter.usage(), limiter.holders()).await?;
    let holders = holders.iter().map(|holder| {
        json!({
            "id": holder.id,
            "node": holder.node,
            "label": holder.label,
            "requested_at": holder.requested_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            "expires_in_seconds": holder.expires_in.as_secs_f64(),
        })
    });
    Ok(Json(json!({ "fleet": { "usage": usage, "holders": holders.collect::<Value>() } })))
}

pub(super) async fn revoke(
    State(console): State<Console>,
    Json(request): Json<OnePermit>,
) -> Answer {
    act("revoke", request, async move |OnePermit { limit, key, id }| {
        let id = id.parse().map_err(|_| {
            Problem::new(StatusCode::BAD_REQUEST, "A permit's id is 16 hexadecimal digits.")
        })?;
        let limiter = limiter(&console, &limit, key.as_deref()).await?;
        if !limiter.revoke(id).await.map_err(Problem::of_change)? {
            let message = "That permit is not held any more, so nothing was revoked.";
            return Err(Problem::new(StatusCode::NOT_FOUND, message));
        }
        Ok(Effect::done(format!("Revoked the permit {id} of {}.", title(&limit, key.as_deref()))))
    })
    .await
}

/// A rate, and the limit that it has in the code.
pub(super) async fn rate_limiter(
    console: &Console,
    name: &str,
    key: Option<&str>,
) -> Result<(RateLimiter, u32), Problem> {
    Problem::check_length(key.unwrap_or_default())?;
    console.rate_limiter(name, key).await.ok_or_else(|| Problem::not_in_fleet(name))
}

pub(super) async fn rate_usage(
    console: &Console,
    name: &str,
    key: Option<&str>,
) -> Result<Value, Problem> {
    let (rate, limit_in_code) = rate_limiter(console, name, key).await?;
    let usage = rate.usage().await?;
    Ok(json!({
        "limit": usage.limit,
        "limit_in_code": limit_in_code,
        "is_overridden": usage.is_overridden,
        "period_seconds": usage.period.as_secs_f64(),
        "used": usage.used,
    }))
}

pub(super) async fn rate(
    State(console): State<Console>,
    Query(OneLimit { limit, key }): Query<OneLimit>,
) -> Answer {
    Ok(Json(json!({ "fleet": { "usage": rate_usage(&console, &limit, key.as_deref()).await? } })))
}
