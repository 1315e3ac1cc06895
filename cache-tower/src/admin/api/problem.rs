//! Why a request was not carried out, or may not have been.

use axum::Json;
use axum::response::{IntoResponse, Response};
use cache_core::{Error, LimitError, RedisError};
use http::StatusCode;
use serde_json::json;

use super::action::Outcome;

/// The longest text that is sought or invalidated, in bytes.
const MAX_TEXT: usize = 8192;

pub(in crate::admin) struct Problem {
    status: StatusCode,
    pub(super) outcome: Outcome,
    pub(super) message: String,
}

impl Problem {
    pub(in crate::admin) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let is_missing = status == StatusCode::NOT_FOUND;
        let outcome = if is_missing { Outcome::NothingMatched } else { Outcome::Failed };
        Self { status, outcome, message: message.into() }
    }

    fn unconfirmed(message: String) -> Self {
        Self { status: StatusCode::SERVICE_UNAVAILABLE, outcome: Outcome::Unknown, message }
    }

    /// `place` is where the name was sought.
    pub(super) fn unknown_name(name: &str, place: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            format!("Nothing called `{name}` has been used on {place}."),
        )
    }

    pub(super) fn not_in_fleet(name: &str) -> Self {
        Self::unknown_name(name, "any node that this one hears from")
    }

    pub(super) fn check_length(text: &str) -> Result<(), Self> {
        if text.len() > MAX_TEXT {
            let message = format!("A URL, tag or key may have at most {MAX_TEXT} bytes.");
            return Err(Self::new(StatusCode::BAD_REQUEST, message));
        }
        Ok(())
    }

    /// For a change to a limit. Redis may carry out a request that it does not answer in time.
    pub(super) fn of_change(error: LimitError) -> Self {
        match error {
            LimitError::Unavailable(error @ (RedisError::Timeout | RedisError::Unreachable(_))) => {
                Self::unconfirmed(format!(
                    "The change may or may not take effect, and is not retried. Look at the limit \
                     once Redis answers. ({error})"
                ))
            }
            error => error.into(),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::Key(_) | Error::Config(_) => {
                Self::new(StatusCode::BAD_REQUEST, error.to_string())
            }
            Error::Unconfirmed(error) => Self::unconfirmed(format!(
                "It applies on this node, but Redis has not confirmed it, so other nodes may not \
                 know. It is retried for as long as this node lives. ({error})"
            )),
            error => Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        }
    }
}

impl From<LimitError> for Problem {
    fn from(error: LimitError) -> Self {
        match error {
            LimitError::Invalid(error) => error.into(),
            error => Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = json!({ "error": self.message, "outcome": self.outcome.as_str() });
        (self.status, Json(body)).into_response()
    }
}
