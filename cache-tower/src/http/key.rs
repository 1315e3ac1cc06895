//! What identifies a request's response.

use std::borrow::Cow;
use std::hash::Hash;
use std::sync::Once;

use cache_core::adapter::Identity;
use http::header::{self, HeaderName};
use http::request::Parts;
use http::{Method, Uri, Version};
use percent_encoding::percent_decode_str;
use serde::{Serialize, Serializer};

use super::Http;
use crate::web::{Rules, Who, forwarded};

/// The URI as a router got it, if there is one.
#[inline]
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
fn original_uri(request: &Parts) -> Option<&Uri> {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions.get::<axum::extract::OriginalUri>() {
        return Some(original);
    }
    None
}

/// The path before any `nest` stripped it.
#[inline]
pub(crate) fn original_path(request: &Parts) -> &str {
    original_uri(request).unwrap_or(&request.uri).path()
}

/// The router's pattern for the request, if there is a router and it matched.
#[inline]
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn matched_route(request: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions.get::<axum::extract::MatchedPath>() {
        return Some(route.as_str());
    }
    None
}

/// Which service of an unnamed layer a client's request goes through.
#[derive(Clone, Copy, Hash)]
pub struct Client(u64);

/// Whether a request has come to a server, or is leaving a client.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Server,
    Client,
    /// Outside a router, a request of HTTP/2 or later looks the same on both.
    Either,
}

impl Side {
    #[inline]
    pub(crate) fn of(request: &Parts) -> Self {
        // A server's requests have an authority only from HTTP/2 on.
        let Some(authority) = request.uri.authority() else { return Self::Server };
        match original_uri(request) {
            Some(original) if original.authority() == Some(authority) => Self::Server,
            // A handler has sent the router's request on to another server.
            Some(_) => Self::Client,
            None if matched_route(request).is_some() => Self::Server,
            None if request.version < Version::HTTP_2 => Self::Client,
            None => Self::Either,
        }
    }

    /// A client may add its credentials inside the cache, and one line of code may make a client for
    /// each tenant. So each service that may be a client has entries of its own.
    #[inline]
    pub(crate) fn mark(self, request: &mut Parts, service: u64) {
        static LOGGED: Once = Once::new();
        match self {
            Self::Client => drop(request.extensions.insert(Client(service))),
            Self::Either => {
                LOGGED.call_once(|| tracing::info!(
                    "outside a router, each service of an unnamed layer keeps its HTTP/2 responses to itself; on a server, give the layer a `name`"
                ));
                request.extensions.insert(Client(service));
            }
            _ if request.uri.authority().is_some() => drop(request.extensions.remove::<Client>()),
            _ => {}
        }
    }
}

pub(super) struct Key<'a> {
    hosts: (&'a str, Cow<'a, str>),
    pub(super) path: &'a str,
    /// What the handler sees, if a router or a middleware has made that another.
    inner_path: &'a str,
    query: Cow<'a, str>,
    is_https: bool,
    pub(super) who: Who,
    client: Option<Client>,
    lenience: u8,
    /// Zero for the first variant.
    pub(super) slot: u32,
    /// Whether the request has anything that makes a hit differ from the kept response.
    pub(super) is_special: bool,
}

impl<'a> Key<'a> {
    /// `None` for a request that the cache must stay out of.
    #[inline(always)]
    pub(super) fn new(request: &'a Parts, http: &Http) -> Option<Self> {
        let mut is_special = request.method == Method::HEAD;
        if !is_special && request.method != Method::GET {
            return None;
        }
        let (mut host, mut is_authorized, mut is_forwarded) = (None, false, false);
        // One pass over the headers is faster than looking each of these up.
        for (name, value) in &request.headers {
            match role(name) {
                Role::Host => host = host.or(Some(value)),
                Role::Credentials => is_authorized = true,
                Role::None => is_forwarded |= forwarded::may_name_a_site(name),
                Role::Special => is_special = true,
                Role::Length if value == "0" => {}
                Role::Length | Role::Bypass => return None,
            }
        }
        let (path, inner_path, query) =
            (original_path(request), request.uri.path(), request.uri.query().unwrap_or_default());
        let (host, authority) = Rules::hosts_with(request, host)?;
        let mut authority = Cow::Borrowed(authority);
        if is_forwarded {
            authority += Cow::from(forwarded::site(&request.headers));
        }
        Some(Self {
            hosts: (host, authority),
            path,
            inner_path: if inner_path == path { "" } else { inner_path },
            query: http
                .query
                .as_deref()
                .map_or(Cow::Borrowed(query), |names| select(query, names).into()),
            is_https: request.uri.scheme() == Some(&http::uri::Scheme::HTTPS),
            who: http.rules.who(request, is_authorized)?,
            client: request.uri.authority().and_then(|_| request.extensions.get().copied()),
            lenience: http.rules.lenience(),
            slot: 0,
            is_special,
        })
    }
}

impl Key<'_> {
    /// What counts besides its address, by which it is invalidated and found.
    #[inline]
    pub(super) fn identify(&self, identity: &mut Identity) {
        if let Some(client) = self.client {
            client.hash(identity);
        }
        if self.lenience != 0 {
            self.lenience.hash(identity);
        }
    }
}

impl Serialize for Key<'_> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { hosts: (host, authority), path, inner_path, query, is_https, who, slot, .. } =
            self;
        let flags = 2 * slot + u32::from(*is_https);
        // Most keys are short, which makes them fast, and easy for an operator to read.
        if *who != Who::Anyone || flags != 0 || !inner_path.is_empty() || !authority.is_empty() {
            (host, path, query, who, flags, inner_path, authority).serialize(serializer)
        } else if query.is_empty() {
            (host, path).serialize(serializer)
        } else {
            (host, path, query).serialize(serializer)
        }
    }
}

enum Role {
    Host,
    Credentials,
    None,
    Special,
    Length,
    Bypass,
}

#[inline]
fn role(name: &HeaderName) -> Role {
    if name == header::HOST {
        Role::Host
    } else if name == header::AUTHORIZATION {
        Role::Credentials
    } else if name == header::IF_NONE_MATCH
        || name == header::IF_MODIFIED_SINCE
        || name == header::RANGE
    {
        Role::Special
    } else if name == header::CONTENT_LENGTH {
        Role::Length
    } else if name == header::UPGRADE
        || name == header::TRANSFER_ENCODING
        || name == header::IF_MATCH
        || name == header::IF_UNMODIFIED_SINCE
    {
        Role::Bypass
    } else {
        Role::None
    }
}

/// The parameters that count. Each name is there even without a value, and the `#` is in no real
/// query, so a route whose list has changed never reads the entries of the old one.
fn select(query: &str, names: &[String]) -> String {
    let mut selected = String::with_capacity(query.len() + 16);
    for name in names {
        selected.push('#');
        selected.push_str(name);
        // Query parsers decode a name, and many read `ids[]` and `ids[0]` as `ids`.
        let counts = |pair: &&str| {
            let given = pair.split('=').next().unwrap_or_default();
            let given = if given.contains('+') {
                Cow::Owned(given.replace('+', " "))
            } else {
                Cow::Borrowed(given)
            };
            percent_decode_str(&given)
                .decode_utf8_lossy()
                .strip_prefix(name.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
        };
        for pair in query.split('&').filter(counts) {
            selected.push('&');
            selected.push_str(pair);
        }
    }
    selected + "#"
}
