//! The responses that a layer gives in place of the origin's.

use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use http::{Response, StatusCode};

/// Why a request does not reach the origin. It also marks the response, so that no cache learns
/// from it and no budget charges for it.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    Full,
    /// With the time until the rate has room.
    TooOften(Duration),
    Exhausted,
    /// A budget cannot tell whom to charge.
    Unidentified,
    #[cfg(feature = "grpc")]
    DeadlinePassed,
    Unavailable,
}

impl Refusal {
    pub(crate) fn response<B: Default>(self, is_grpc: bool) -> Response<B> {
        const TOO_MANY: StatusCode = StatusCode::TOO_MANY_REQUESTS;
        let (status, code, message) = match self {
            Self::Full => (TOO_MANY, "8", "the concurrency limit is reached"),
            Self::TooOften(_) => (TOO_MANY, "8", "the rate limit is reached"),
            Self::Exhausted => (TOO_MANY, "8", "the budget is exhausted"),
            Self::Unidentified => (StatusCode::UNAUTHORIZED, "16", "the call names no account"),
            #[cfg(feature = "grpc")]
            Self::DeadlinePassed => (
                StatusCode::GATEWAY_TIMEOUT,
                "4",
                "the deadline passed while waiting for another call",
            ),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "14", "try again shortly"),
        };
        let mut response = Response::new(B::default());
        response.extensions_mut().insert(self);
        if !is_grpc {
            *response.status_mut() = status;
        }
        let headers = response.headers_mut();
        if is_grpc {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", HeaderValue::from_static(code));
            headers.insert("grpc-message", HeaderValue::from_static(message));
        }
        let round_up = |wait: Duration, unit: u128| wait.as_nanos().div_ceil(unit).max(1) as u64;
        match (self, is_grpc) {
            (Self::TooOften(wait), true) => {
                headers.insert("grpc-retry-pushback-ms", round_up(wait, 1_000_000).into())
            }
            (Self::TooOften(wait), false) => {
                headers.insert(RETRY_AFTER, round_up(wait, 1_000_000_000).into())
            }
            (Self::Unidentified, _) | (_, true) => None,
            (_, false) => headers.insert(RETRY_AFTER, HeaderValue::from_static("1")),
        };
        response
    }
}
