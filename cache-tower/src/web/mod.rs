//! What HTTP and gRPC have in common.

mod body;
mod control;
mod extensions;
pub(crate) mod forwarded;
mod intern;
mod refusal;
mod response;
mod rules;
mod sharing;
mod status;

use serde::{Serialize, Serializer};

pub(crate) use self::body::{Buffered, End};
pub use self::body::{CacheBody, ReplayBody};
pub(crate) use self::control::{CacheControl, list};
pub(crate) use self::refusal::Refusal;
pub use self::response::CachedResponse;
pub(crate) use self::response::{Freshness, Variant};
pub use self::rules::Web;
pub(crate) use self::rules::{Rules, note_tags};
pub(crate) use self::sharing::{Caller, Reason, Who};
pub(crate) use self::status::{answer, replay};

/// Serializes as bytes rather than as a list of numbers.
#[derive(Clone, Copy)]
pub(crate) struct RawBytes<'a>(pub(crate) &'a [u8]);

impl Serialize for RawBytes<'_> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// What the layers need of a body.
pub trait Payload: http_body::Body<Data = bytes::Bytes, Error: Send> + Send + 'static {}

impl<B: http_body::Body<Data = bytes::Bytes, Error: Send> + Send + 'static> Payload for B {}

/// What the layers need of an HTTP service whose responses have the body `B`.
pub trait Origin<R, B>:
    tower::Service<http::Request<R>, Response = http::Response<B>, Error: Send, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<S, R, B> Origin<R, B> for S where
    S: tower::Service<http::Request<R>, Response = http::Response<B>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// `shop.Catalog/GetProduct` as the path of its requests.
pub(crate) fn method_path(method: &str) -> String {
    format!("/{}", method.trim_start_matches('/'))
}

/// The gRPC methods that a layer applies to, if not to every request.
#[derive(Clone)]
pub(crate) struct Methods(Option<std::sync::Arc<[String]>>);

impl Methods {
    pub(crate) const ALL: Self = Self(None);

    #[cfg(feature = "grpc")]
    pub(crate) fn only(methods: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(Some(methods.into_iter().map(|method| method_path(method.as_ref())).collect()))
    }

    pub(crate) fn include(&self, request: &http::request::Parts) -> bool {
        self.0.as_ref().is_none_or(|paths| paths.iter().any(|path| path == request.uri.path()))
    }
}

/// Whether a request is gRPC proper. gRPC-Web has its trailers in its body.
pub(crate) fn is_grpc(request: &http::request::Parts) -> bool {
    let subtype = request
        .headers
        .get(http::header::CONTENT_TYPE)
        .and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    request.method == http::Method::POST
        && subtype.is_some_and(|rest| matches!(rest.first(), None | Some(b'+' | b';')))
}

/// Whether a status says that the origin is in trouble, rather than anything about the request.
pub(crate) fn is_fault(status: http::StatusCode) -> bool {
    status.is_server_error() || matches!(status.as_u16(), 408 | 429)
}
