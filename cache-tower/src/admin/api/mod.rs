//! The JSON API. Figures under `node` are this process's, and those under `fleet` every node's.

mod action;
mod caches;
mod history;
mod limits;
mod overview;
mod problem;
mod resize;
mod search;

use std::sync::Arc;

use axum::extract::FromRef;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use cache_core::adapter::Console;
use serde_json::Value;

pub(super) use self::problem::Problem;
use super::Reloaders;
use crate::binding::Binding;

type Answer = Result<Json<Value>, Problem>;

pub(super) fn router<S>(binding: Binding, reloaders: Reloaders) -> Router<S> {
    Router::new()
        .route("/overview", get(overview::overview))
        .route("/history", get(history::history))
        .route("/search", get(search::search))
        .route("/cache", get(caches::cache))
        .route("/keys", get(caches::keys))
        .route("/inspect", get(caches::inspect))
        .route("/limit", get(limits::limit))
        .route("/rate", get(limits::rate))
        .route("/invalidate", post(search::invalidate))
        .route("/invalidate-tag", post(search::invalidate_tag))
        .route("/clear", post(caches::clear))
        .route("/reload", post(caches::reload))
        .route("/turn-off", post(caches::turn_off))
        .route("/turn-on", post(caches::turn_on))
        .route("/revoke", post(limits::revoke))
        .route("/set-limit", post(resize::set_limit))
        .route("/reset-limit", post(resize::reset_limit))
        .route("/set-rate", post(resize::set_rate))
        .route("/reset-rate", post(resize::reset_rate))
        .layer(Extension(Arc::new(reloaders)))
        .with_state(binding)
}

impl FromRef<Binding> for Console {
    fn from_ref(binding: &Binding) -> Self {
        let console = Self(binding.get().clone());
        // The router may have been made before its backend was known.
        console.start_reports();
        console
    }
}

/// Declares a request's fields. An unknown one is refused, so that a typo cannot widen an action.
macro_rules! requests {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Debug, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $name { $($field: $type),* }
    )*};
}

requests! {
    Text { q: String }
    OneCache { cache: String }
    OneKey { cache: String, key: String }
    OneTag { tag: String }
    OneLimit { limit: String, key: Option<String> }
    OnePermit { limit: String, key: Option<String>, id: String }
    NewLimit { limit: String, key: Option<String>, max: u32 }
}

fn seconds(time: Option<std::time::Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64())
}

/// `1 entry`, `2 entries`.
fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
