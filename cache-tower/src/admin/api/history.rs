//! The fleet's last quarter of an hour.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::extract::State;
use cache_core::adapter::Console;
use serde_json::{Value, json};

/// Each figure is a list with a number for each step, in the order of `known`.
pub(super) async fn history(State(console): State<Console>) -> Json<Value> {
    type Lists<'a> = BTreeMap<&'a str, BTreeMap<&'static str, Vec<f64>>>;
    let history = console.history().await;
    let [mut caches, mut limits, mut rates]: [Lists; 3] = Default::default();
    for (at, step) in history.steps.iter().enumerate() {
        let Some(step) = step else { continue };
        let put = |lists: &mut BTreeMap<_, Vec<f64>>, figures: &[(&'static str, f64)]| {
            // A figure that is always zero is left out.
            for (figure, value) in figures.iter().filter(|(_, value)| *value > 0.0) {
                lists.entry(*figure).or_insert_with(|| vec![0.0; history.steps.len()])[at] = *value;
            }
        };
        for (name, cache) in step.caches() {
            let figures = [
                ("calls", cache.calls),
                ("hits", cache.hits),
                ("loads", cache.loads),
                ("errors", cache.errors),
                ("verified", cache.verified),
                ("diverged", cache.diverged),
            ];
            put(caches.entry(name).or_default(), &figures);
        }
        for (name, rate) in step.rates() {
            put(
                rates.entry(name).or_default(),
                &[("admitted", rate.admitted), ("refused", rate.refused)],
            );
        }
        for (name, limit) in step.limits() {
            put(
                limits.entry(name).or_default(),
                &[("held", limit.held), ("refused", limit.refused)],
            );
        }
    }
    Json(json!({ "fleet": {
        "error": history.error.as_ref().map(ToString::to_string),
        "step_seconds": history.step.as_secs(),
        "end": history.end.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "known": history.steps.iter().map(Option::is_some).collect::<Value>(),
        "caches": caches,
        "limits": limits,
        "rates": rates,
    }}))
}
