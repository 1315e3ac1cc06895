//! The settings and the rules on sharing that hold for both HTTP and gRPC.

use std::time::Duration;

use cache_core::adapter::Ticket;
use http::header::{CONTENT_LENGTH, HOST, SET_COOKIE};
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderValue, Response};
use serde::{Serialize, Serializer};

use super::{Buffered, CacheBody, CacheControl, CachedResponse, End, Payload, RawBytes};
use crate::audience::Digest;
use crate::cache::{Bound, Loaded, Protocol};
use crate::{Audience, StrategyLayer};

#[derive(Clone)]
pub struct Rules {
    pub(crate) audience: Audience,
    pub(crate) allow_authorization: bool,
    pub(crate) max_body: usize,
    pub(crate) max_body_time: Option<Duration>,
    /// Whether the policy looks into bodies, which the origin must then not compress.
    pub(crate) reads_body: bool,
}

/// A protocol that has [`Rules`].
pub trait Web: Protocol<Value = CachedResponse> {
    /// Its rules.
    fn rules(&mut self) -> &mut Rules;
}

impl<P: Web, K> StrategyLayer<P, K> {
    /// On a public route, shares responses among requests that have `Authorization` too.
    pub fn allow_authorization(self) -> Self {
        self.change(|spec| spec.protocol.rules().allow_authorization = true)
    }

    /// The largest body that is kept, in bytes. A larger one streams through. Default: 1 MiB.
    pub fn max_body(self, bytes: usize) -> Self {
        self.change(|spec| spec.protocol.rules().max_body = bytes)
    }

    /// How long a body is held back to be kept. A slower one streams through. Default: 200 ms, or
    /// 2 seconds for a body whose length is known.
    pub fn max_body_time(self, longest: Duration) -> Self {
        self.change(|spec| spec.protocol.rules().max_body_time = Some(longest))
    }
}

/// In a request's extensions, the caches that are loading its response.
#[derive(Clone, Default)]
struct Loading(Vec<String>);

impl<P: Web> Bound<P> {
    pub(crate) fn note_loading(&self, request: &mut Extensions) {
        request.get_or_insert_default::<Loading>().0.push(self.engine.name().into());
    }

    /// Whether the request may take the lease. It must not wait for a layer outside this one that
    /// has the same name and holds it. And under `lock`, users whose responses are private must
    /// not wait for each other.
    pub(crate) fn may_lead(&self, request: &Parts, who: Who) -> bool {
        let is_inside = request
            .extensions
            .get::<Loading>()
            .is_some_and(|outer| outer.0.iter().any(|name| name == self.engine.name()));
        !(is_inside || self.is_lock && who == Who::Authorized)
    }
}

/// Whose entries a request uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Who {
    Anyone,
    /// Has credentials on a public route. Its entries are those that the origin lets it share.
    Authorized,
    /// Anyone, on a route that ignores credentials.
    AnyoneAuthorizedOrNot,
    One(Digest),
}

impl Serialize for Who {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Anyone => serializer.serialize_u8(0),
            Self::Authorized => serializer.serialize_u8(1),
            Self::AnyoneAuthorizedOrNot => serializer.serialize_u8(2),
            Self::One(identity) => RawBytes(identity).serialize(serializer),
        }
    }
}

impl Rules {
    pub(crate) fn new(audience: Audience) -> Self {
        Self {
            audience,
            allow_authorization: false,
            max_body: 1 << 20,
            max_body_time: None,
            reads_body: false,
        }
    }

    #[inline]
    pub(crate) fn who(&self, request: &Parts, is_authorized: bool) -> Option<Who> {
        match &self.audience {
            Audience::Each(identity) => identity.of(request).map(Who::One),
            Audience::Public if self.allow_authorization => Some(Who::AnyoneAuthorizedOrNot),
            Audience::Public if is_authorized => Some(Who::Authorized),
            Audience::Public => Some(Who::Anyone),
        }
    }

    /// The `Host`, and the URI's authority where that is another. A handler may go by either.
    #[inline]
    pub(crate) fn hosts(request: &Parts) -> Option<(&str, &str)> {
        Self::hosts_with(request, request.headers.get(HOST))
    }

    #[inline]
    pub(crate) fn hosts_with<'a>(
        request: &'a Parts,
        host: Option<&'a HeaderValue>,
    ) -> Option<(&'a str, &'a str)> {
        let authority = request.uri.authority().map_or("", |authority| authority.as_str());
        let host = host.map_or(Some(authority), |host| host.to_str().ok())?;
        Some((host, if authority == host { "" } else { authority }))
    }

    /// Whether a response with these headers may go to the rest of its audience.
    pub(crate) fn is_shareable(
        who: Who,
        headers: &HeaderMap,
        control: &CacheControl,
        is_rfc: bool,
    ) -> bool {
        !headers.contains_key(SET_COOKIE)
            && match who {
                Who::One(_) => true,
                Who::Authorized => !control.private && control.allows_sharing(is_rfc),
                Who::Anyone | Who::AnyoneAuthorizedOrNot => !control.private,
            }
    }

    /// Reads a response's body, and has `judge` say what it is worth if it comes whole.
    pub(crate) async fn buffer<B: Payload>(
        &self,
        ticket: &Ticket<CachedResponse>,
        response: Response<B>,
        judge: impl FnOnce(
            &http::response::Parts,
            bytes::Bytes,
            Option<HeaderMap>,
        ) -> Loaded<CachedResponse>,
    ) -> (Response<CacheBody<B>>, Loaded<CachedResponse>) {
        let (head, body) = response.into_parts();
        let length = head
            .headers
            .get(CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if length.is_some_and(|length| length > self.max_body) {
            return (Response::from_parts(head, CacheBody::untouched(body)), Loaded::Declined);
        }
        // A pass is never kept, so it is looked at only if that costs no time.
        let max_time = if ticket.is_pass() {
            Duration::ZERO
        } else {
            self.time_for(length.is_some() || body.size_hint().exact().is_some())
        };
        let Buffered { body, end } = Buffered::read(body, self.max_body, max_time).await;
        let loaded = match end {
            End::Whole(data, _) if length.is_some_and(|length| length != data.len()) => {
                Loaded::Failed
            }
            End::Whole(_, Some(trailers)) if trailers.contains_key(SET_COOKIE) => Loaded::Declined,
            End::Whole(data, trailers) => judge(&head, data, trailers),
            End::TooSlow if ticket.is_pass() => Loaded::Ignored,
            End::TooSlow | End::TooLarge => Loaded::Declined,
            End::Broken => Loaded::Failed,
        };
        (Response::from_parts(head, body), loaded)
    }

    pub(crate) fn time_for(&self, known_length: bool) -> Duration {
        self.max_body_time.unwrap_or(Duration::from_millis(if known_length { 2000 } else { 200 }))
    }
}
