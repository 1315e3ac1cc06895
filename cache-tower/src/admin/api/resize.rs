//! Sets and resets an operator's override of a concurrency limit or a rate.

use axum::Json;
use axum::extract::State;
use cache_core::adapter::{Console, LimitKind};
use cache_core::{LimitError, Limiter, RateLimiter};

use super::action::{Effect, act};
use super::limits::{limiter, rate_limiter, title};
use super::{Answer, NewLimit, OneLimit, Problem};

pub(super) async fn set_limit(
    State(console): State<Console>,
    Json(request): Json<NewLimit>,
) -> Answer {
    act("set-limit", request, |request| set(console, LimitKind::Concurrency, request)).await
}

pub(super) async fn set_rate(
    State(console): State<Console>,
    Json(request): Json<NewLimit>,
) -> Answer {
    act("set-rate", request, |request| set(console, LimitKind::Rate, request)).await
}

pub(super) async fn reset_limit(
    State(console): State<Console>,
    Json(request): Json<OneLimit>,
) -> Answer {
    act("reset-limit", request, |request| reset(console, LimitKind::Concurrency, request)).await
}

pub(super) async fn reset_rate(
    State(console): State<Console>,
    Json(request): Json<OneLimit>,
) -> Answer {
    act("reset-rate", request, |request| reset(console, LimitKind::Rate, request)).await
}

enum Handle {
    Concurrency(Limiter),
    Rate(RateLimiter),
}

/// A limit as it was found before a change. If Redis cannot say that, no change is sent.
struct Found {
    handle: Handle,
    is_idle: bool,
    is_overridden: bool,
}

impl Found {
    async fn find(
        console: &Console,
        kind: LimitKind,
        name: &str,
        key: Option<&str>,
    ) -> Result<Self, Problem> {
        let (handle, is_idle, is_overridden) = match kind {
            LimitKind::Concurrency => {
                let limiter = limiter(console, name, key).await?;
                let usage = limiter.usage().await?;
                (
                    Handle::Concurrency(limiter),
                    usage.in_use + usage.queued == 0,
                    usage.is_overridden,
                )
            }
            LimitKind::Rate => {
                let (rate, _) = rate_limiter(console, name, key).await?;
                let usage = rate.usage().await?;
                (Handle::Rate(rate), usage.used == 0, usage.is_overridden)
            }
        };
        Ok(Self { handle, is_idle, is_overridden })
    }

    async fn change(&self, max: Option<u32>) -> Result<(), LimitError> {
        match (&self.handle, max) {
            (Handle::Concurrency(limiter), Some(max)) => limiter.set_limit(max).await,
            (Handle::Concurrency(limiter), None) => limiter.reset_limit().await,
            (Handle::Rate(rate), Some(max)) => rate.set_limit(max).await,
            (Handle::Rate(rate), None) => rate.reset_limit().await,
        }
    }
}

async fn set(
    console: Console,
    kind: LimitKind,
    NewLimit { limit, key, max }: NewLimit,
) -> Result<Effect, Problem> {
    let (key, title) = (key.as_deref(), title(&limit, key.as_deref()));
    let found = Found::find(&console, kind, &limit, key).await?;
    if let Some(key) = key {
        // This comes first, so that the key is listed even if the change is not confirmed.
        console.note_override(kind, &limit, key, true).await.map_err(LimitError::from)?;
    }
    found.change(Some(max)).await.map_err(Problem::of_change)?;
    Ok(match key {
        Some(_) if found.is_idle => Effect::nothing(format!(
            "Nobody is using {title} now. Its limit is set to {max} for when somebody does."
        )),
        // A rate's keys are not reported, so any rate may have some.
        None if found.is_idle && (kind == LimitKind::Rate || has_keys(&console, &limit).await) => {
            Effect::nothing(format!(
                "Nobody is using {title} without a key. That limit is set to {max}, but any key \
                 has a limit of its own, which has not changed."
            ))
        }
        _ => Effect::done(format!("Set the limit of {title} to {max} on every node.")),
    })
}

async fn has_keys(console: &Console, name: &str) -> bool {
    let fleet = console.fleet().await;
    let mut limits = fleet.nodes.iter().flat_map(|node| &node.limits);
    limits.any(|limit| limit.name == name && !limit.keys.is_empty())
}

async fn reset(
    console: Console,
    kind: LimitKind,
    OneLimit { limit, key }: OneLimit,
) -> Result<Effect, Problem> {
    let (key, title) = (key.as_deref(), title(&limit, key.as_deref()));
    let found = Found::find(&console, kind, &limit, key).await?;
    found.change(None).await.map_err(Problem::of_change)?;
    if let Some(key) = key {
        // If this fails the reset stands, and the key is only listed until it is reset again.
        let _ = console.note_override(kind, &limit, key, false).await;
    }
    Ok(match found.is_overridden {
        true => Effect::done(format!("{title} has the limit in the code again.")),
        false => Effect::nothing(format!("No operator had set the limit of {title}.")),
    })
}
