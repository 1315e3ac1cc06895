//! Whether a response may go to anyone but the caller who asked for it, and why not.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::{
    AUTHORIZATION, CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY_REPORT_ONLY, COOKIE,
    HeaderName, SET_COOKIE,
};
use http::request::Parts;
use http::{Extensions, HeaderMap};
use serde::{Serialize, Serializer};

use super::{CacheControl, RawBytes, Rules, Web};
use crate::Audience;
use crate::audience::{Digest, Identity};
use crate::cache::Bound;

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// Whose entries a request uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Who {
    Anyone,
    /// Has `Authorization` on a public route. Its entries are those that the origin lets it share.
    Authorized,
    /// Anyone, on a route that ignores `Authorization`.
    AnyoneAuthorizedOrNot,
    One(Digest),
    /// Like `Authorized`, in an audience that `Authorization` is no part of.
    OneAuthorized(Digest),
}

impl Serialize for Who {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Anyone => serializer.serialize_u8(0),
            Self::Authorized => serializer.serialize_u8(1),
            Self::AnyoneAuthorizedOrNot => serializer.serialize_u8(2),
            Self::One(identity) => RawBytes(identity).serialize(serializer),
            Self::OneAuthorized(identity) => (1, RawBytes(identity)).serialize(serializer),
        }
    }
}

/// A request that is on its way to the origin.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) who: Who,
    /// Whether it has a credential that is no part of the audience.
    pub(crate) is_stranger: bool,
}

impl Caller {
    /// One whose response is never kept.
    pub(crate) const PASSING: Self = Self { who: Who::Anyone, is_stranger: false };
}

/// Why a response was not kept. It travels in the response's extensions, to `Cache-Status`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    Credential,
    Authorization,
    NoIdentity,
    SetCookie,
    Private,
    Forbidden,
    Nonce,
}

impl Reason {
    /// Its word, and what the log says.
    pub(crate) fn texts(self) -> (&'static str, &'static str) {
        match self {
            Self::Credential => (
                "credential",
                "the request has a cookie or a key that is no part of the audience; make it one, answer with `Cache-Control: public`, or use `ignore_cookies`",
            ),
            Self::Authorization => (
                "authorization",
                "the request has `Authorization`; make it a part of the audience, answer with `Cache-Control: public`, or use `allow_authorization`",
            ),
            Self::NoIdentity => (
                "no_identity",
                "the request lacks the audience's identity; put authentication outside the cache",
            ),
            Self::SetCookie => ("set_cookie", "it sets a cookie; set that outside the cache"),
            Self::Private => {
                ("private", "it is `private`; give the route an audience of one person")
            }
            Self::Forbidden => (
                "cache_control",
                "its `Cache-Control` forbids that; set the header outside the cache if it is only meant for browsers",
            ),
            Self::Nonce => {
                ("nonce", "its `Content-Security-Policy` has a nonce; use hashes instead")
            }
        }
    }
}

impl Rules {
    fn identity(&self) -> Option<&Identity> {
        if let Audience::Each(identity) = &self.audience { Some(identity) } else { None }
    }

    #[inline]
    pub(crate) fn who(&self, request: &Parts, is_authorized: bool) -> Option<Who> {
        match &self.audience {
            Audience::Each(identity)
                if is_authorized
                    && !self.allow_authorization
                    && !identity.covers(&AUTHORIZATION) =>
            {
                identity.of(request).map(Who::OneAuthorized)
            }
            Audience::Each(identity) => identity.of(request).map(Who::One),
            Audience::Public if self.allow_authorization => Some(Who::AnyoneAuthorizedOrNot),
            Audience::Public if is_authorized => Some(Who::Authorized),
            Audience::Public => Some(Who::Anyone),
        }
    }

    pub(crate) fn is_from(&self, request: &Parts, caller: Caller) -> bool {
        self.who(request, request.headers.contains_key(AUTHORIZATION)) == Some(caller.who)
    }

    pub(crate) fn caller(&self, request: &Parts, who: Who) -> Caller {
        let is_outside = |(name, value): (&HeaderName, &http::HeaderValue)| {
            let is_credential = name != AUTHORIZATION
                && (name == COOKIE || name == API_KEY || value.is_sensitive());
            is_credential
                && self.identity().is_none_or(|identity| {
                    !(identity.covers(name) || name == COOKIE && identity.covers_cookies(value))
                })
        };
        Caller { who, is_stranger: !self.ignore_cookies && request.headers.iter().any(is_outside) }
    }

    /// The request headers that a `private` response is bound to, since an audience need not be one person.
    pub(crate) fn personal_headers(&self, request: &HeaderMap) -> Vec<HeaderName> {
        let sensitive =
            request.iter().filter(|(_, value)| value.is_sensitive()).map(|(name, _)| name.clone());
        let names = [AUTHORIZATION, COOKIE, API_KEY].into_iter().chain(sensitive);
        names.filter(|name| self.identity().is_none_or(|identity| !identity.names(name))).collect()
    }

    /// Whether a response with these headers may go to the rest of its audience. A cache that `obeys`
    /// its lifetimes may keep more.
    pub(crate) fn check_sharing(
        &self,
        caller: Caller,
        headers: &HeaderMap,
        control: &CacheControl,
        obeys: bool,
    ) -> Result<(), Reason> {
        let is_zero = |age: Option<Duration>| age == Some(Duration::ZERO);
        let is_forbidden = control.no_store
            || control.no_cache
            || is_zero(control.s_maxage)
            || control.s_maxage.is_none()
                && is_zero(control.max_age)
                && (control.must_revalidate || control.proxy_revalidate);
        Err(match caller.who {
            _ if headers.contains_key(SET_COOKIE) => Reason::SetCookie,
            _ if has_nonce(headers) => Reason::Nonce,
            _ if is_forbidden && !obeys => Reason::Forbidden,
            _ if control.private && self.identity().is_none_or(|identity| identity.is_public) => {
                Reason::Private
            }
            Who::Authorized | Who::OneAuthorized(_)
                if control.private || !control.allows_sharing(obeys) =>
            {
                Reason::Authorization
            }
            _ if caller.is_stranger && !control.is_for_all() => Reason::Credential,
            _ => return Ok(()),
        })
    }
}

fn has_nonce(headers: &HeaderMap) -> bool {
    let mut policies = [CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY_REPORT_ONLY]
        .into_iter()
        .flat_map(|name| headers.get_all(name));
    policies.any(|policy| {
        policy.as_bytes().windows(7).any(|word| word.eq_ignore_ascii_case(b"'nonce-"))
    })
}

/// In a request's extensions, the caches that are loading its response.
#[derive(Clone, Default)]
struct Loading(Vec<usize>);

impl<P: Web> Bound<P> {
    pub(crate) fn note_loading(&self, request: &mut Extensions) {
        request.get_or_insert_default::<Loading>().0.push(Arc::as_ptr(&self.engine).addr());
    }

    /// Whether a layer outside this one has the same cache, and holds the lease that it would wait for.
    pub(crate) fn is_inside_itself(&self, request: &Parts) -> bool {
        request
            .extensions
            .get::<Loading>()
            .is_some_and(|outer| outer.0.contains(&Arc::as_ptr(&self.engine).addr()))
    }

    /// Whether the request may take the lease. Users whose responses are their own must not wait for each other.
    pub(crate) fn may_lead(&self, caller: Caller) -> bool {
        let is_authorized = matches!(caller.who, Who::Authorized | Who::OneAuthorized(_));
        !(self.is_lock && is_authorized || caller.is_stranger && self.withholds.load(Relaxed))
    }

    /// Learns from a response whether it is worth waiting for a stranger's, and logs each reason once.
    pub(crate) fn note_sharing(
        &self,
        caller: Caller,
        sharing: Result<(), Reason>,
        response: &mut Extensions,
    ) {
        if caller.is_stranger {
            self.withholds.store(sharing.is_err(), Relaxed);
        }
        let Err(reason) = sharing else { return };
        response.insert(reason);
        if self.logged.fetch_or(1 << reason as u8, Relaxed) & 1 << reason as u8 == 0 {
            let (cache, (word, why)) = (self.engine.name(), reason.texts());
            tracing::info!(cache, reason = word, "a response is not cached, as {why}");
        }
    }
}
