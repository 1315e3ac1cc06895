//! The JSON API. Figures under `node` are this process's, and those under `fleet` every node's.

use std::time::{Duration, UNIX_EPOCH};

use axum::extract::{FromRef, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use cache_core::adapter::Console;
use cache_core::{Error, LimitError, Limiter};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::binding::Binding;

type Answer = Result<Json<Value>, Problem>;

pub(super) fn router<S>(binding: Binding) -> Router<S> {
    Router::new()
        .route("/overview", get(overview))
        .route("/keys", get(keys))
        .route("/inspect", get(inspect))
        .route("/limit", get(limit))
        .route("/invalidate", post(invalidate))
        .route("/invalidate-tag", post(invalidate_tag))
        .route("/clear", post(clear))
        .route("/revoke", post(revoke))
        .route("/set-limit", post(set_limit))
        .route("/reset-limit", post(reset_limit))
        .with_state(binding)
}

impl FromRef<Binding> for Console {
    fn from_ref(binding: &Binding) -> Self {
        Self(binding.get().clone())
    }
}

/// Declares a request's fields. An unknown one is refused, so that a typo cannot widen an action.
macro_rules! requests {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $name { $($field: $type),* }
    )*};
}

requests! {
    OneCache { cache: String }
    OneKey { cache: String, key: String }
    OneTag { tag: String }
    OneLimit { limit: String, key: Option<String> }
    OnePermit { limit: String, key: Option<String>, id: String }
    NewLimit { limit: String, key: Option<String>, max: u32 }
}

async fn overview(State(console): State<Console>) -> Json<Value> {
    let (health, limits) = (console.0.health(), console.limits());
    let usages = limits.iter().map(async |limit| {
        match async { Ok::<_, Problem>(limiter(&console, &limit.name, None)?.usage().await?) }.await
        {
            Ok(usage) => json!({ "name": limit.name, "usage": usage }),
            Err(Problem(_, error)) => json!({ "name": limit.name, "error": error }),
        }
    });
    let usages = futures::future::join_all(usages).await;
    let redis = health.redis.then(|| {
        json!({
            "outage": health.outage.map(|outage| outage.to_string()),
            "subscribed": health.subscribed,
            "pending_invalidations": health.pending_invalidations,
        })
    });
    let node = json!({ "id": console.node(), "redis": redis, "caches": console.caches(), "limits": limits });
    Json(json!({ "node": node, "fleet": { "limits": usages } }))
}

async fn keys(
    State(console): State<Console>,
    Query(OneCache { cache }): Query<OneCache>,
) -> Answer {
    Ok(Json(json!({ "node": { "keys": known(console.keys(&cache), &cache)? } })))
}

async fn inspect(
    State(console): State<Console>,
    Query(OneKey { cache, key }): Query<OneKey>,
) -> Answer {
    let found = known(console.inspect(&cache, &key).await, &cache)??;
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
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

async fn limit(
    State(console): State<Console>,
    Query(OneLimit { limit, key }): Query<OneLimit>,
) -> Answer {
    let limiter = limiter(&console, &limit, key.as_deref())?;
    let (usage, holders) = futures::future::try_join(limiter.usage(), limiter.holders()).await?;
    let holders = holders.iter().map(|holder| {
        json!({
            "id": holder.id,
            "label": holder.label,
            "requested_at": holder.requested_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            "expires_in_seconds": holder.expires_in.as_secs_f64(),
        })
    });
    Ok(Json(json!({ "fleet": { "usage": usage, "holders": holders.collect::<Vec<_>>() } })))
}

async fn invalidate(State(console): State<Console>, Json(request): Json<OneKey>) -> Answer {
    known(console.invalidate(&request.cache, Some(&request.key)).await, &request.cache)??;
    done("invalidate", request)
}

async fn clear(State(console): State<Console>, Json(request): Json<OneCache>) -> Answer {
    known(console.invalidate(&request.cache, None).await, &request.cache)??;
    done("clear", request)
}

async fn invalidate_tag(State(console): State<Console>, Json(request): Json<OneTag>) -> Answer {
    console.0.invalidate_tag(&request.tag).await?;
    done("invalidate-tag", request)
}

async fn revoke(State(console): State<Console>, Json(request): Json<OnePermit>) -> Answer {
    let id = request.id.parse().map_err(|_| {
        Problem(StatusCode::BAD_REQUEST, "a permit's id is 16 hexadecimal digits".into())
    })?;
    match limiter(&console, &request.limit, request.key.as_deref())?.revoke(id).await? {
        true => done("revoke", request),
        false => Err(Problem(StatusCode::NOT_FOUND, "that permit is not held".into())),
    }
}

async fn set_limit(State(console): State<Console>, Json(request): Json<NewLimit>) -> Answer {
    limiter(&console, &request.limit, request.key.as_deref())?.set_limit(request.max).await?;
    done("set-limit", request)
}

async fn reset_limit(State(console): State<Console>, Json(request): Json<OneLimit>) -> Answer {
    limiter(&console, &request.limit, request.key.as_deref())?.reset_limit().await?;
    done("reset-limit", request)
}

fn limiter(console: &Console, name: &str, key: Option<&str>) -> Result<Limiter, Problem> {
    known(console.limiter(name, key), name)
}

fn known<T>(found: Option<T>, name: &str) -> Result<T, Problem> {
    found.ok_or_else(|| {
        Problem(
            StatusCode::NOT_FOUND,
            format!("nothing called `{name}` has been used on this node"),
        )
    })
}

fn done(action: &str, request: impl std::fmt::Debug) -> Answer {
    tracing::info!(action, ?request, "an operator made a change");
    Ok(Json(json!({ "fleet": { "done": action } })))
}

pub(super) struct Problem(pub(super) StatusCode, pub(super) String);

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = if matches!(error, Error::Key(_)) {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        Self(status, error.to_string())
    }
}

impl From<LimitError> for Problem {
    fn from(error: LimitError) -> Self {
        match error {
            LimitError::Invalid(error) => error.into(),
            error => Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
