//! Runs an operator's change, logs it, and says what came of it.

use std::fmt::Debug;

use axum::Json;
use http::StatusCode;
use serde_json::json;
use tracing::Instrument;

use super::{Answer, Problem};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// There was nothing for it to change.
    NothingMatched,
    /// Redis has not confirmed it.
    Unknown,
    Failed,
}

impl Outcome {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::NothingMatched => "nothing_matched",
            Self::Unknown => "unknown",
            Self::Failed => "failed",
        }
    }
}

/// What an action that was carried out has done.
pub(super) struct Effect {
    pub(super) outcome: Outcome,
    pub(super) message: String,
    /// For an invalidation, how many entries are known to have gone.
    pub(super) matched: Option<usize>,
}

impl Effect {
    pub(super) fn done(message: String) -> Self {
        Self { outcome: Outcome::Done, message, matched: None }
    }

    pub(super) fn nothing(message: String) -> Self {
        Self { outcome: Outcome::NothingMatched, message, matched: None }
    }
}

/// The work has a task of its own, so that it ends and is logged even if the operator hangs up.
pub(super) async fn act<R, F>(action: &'static str, request: R, work: impl FnOnce(R) -> F) -> Answer
where
    R: Clone + Debug + Send + 'static,
    F: Future<Output = Result<Effect, Problem>> + Send + 'static,
{
    let work = work(request.clone());
    let logged = async move {
        let result = work.await;
        let (outcome, effect) = match &result {
            Ok(effect) => (effect.outcome, &effect.message),
            Err(problem) => (problem.outcome, &problem.message),
        };
        let (is_sure, outcome) = (outcome != Outcome::Unknown, outcome.as_str());
        if is_sure {
            tracing::info!(action, ?request, outcome, effect, "an operator asked for a change");
        } else {
            tracing::warn!(action, ?request, outcome, effect, "an operator asked for a change");
        }
        result
    };
    let ended = tokio::spawn(logged.in_current_span()).await;
    let Effect { outcome, message, matched } = ended
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))??;
    Ok(Json(json!({ "fleet": {
        "done": action,
        "outcome": outcome.as_str(),
        "message": message,
        "matched": matched,
    }})))
}
