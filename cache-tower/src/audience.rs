//! Who may share a response.

use std::any::type_name;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use cache_core::KeyPart;
use cache_core::adapter::{digest, is_plain};
use http::header::{COOKIE, HeaderName, HeaderValue};
use http::request::Parts;
use serde::Serialize;
use smallvec::SmallVec;

use crate::web::RawBytes;

pub(crate) type Digest = [u8; 32];

type Reader = Arc<dyn Fn(&Parts) -> Option<Digest> + Send + Sync>;

/// Who may share a route's responses. A request that lacks the identity is not cached.
///
/// An identity reaches Redis only as a digest. The manual has the [rules on credentials](cache_core::manual::layers#audiences).
///
/// ```
/// # use cache_tower::Audience;
/// #[derive(Clone, Hash, serde::Serialize)]
/// struct TenantId(u64);
///
/// let audience = Audience::extension::<TenantId>().and(Audience::header("accept-language"));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Audience {
    /// Everyone gets the same response. A request with a cookie or a key may read an entry but not make
    /// one, and one with `Authorization` may do neither, unless the route or the response allows it.
    Public,
    /// Each identity has its own responses.
    Each(Identity),
}

/// What tells the callers of an [`Audience`] apart.
#[derive(Clone)]
pub struct Identity {
    readers: Vec<Reader>,
    headers: Vec<HeaderName>,
    cookies: Vec<String>,
    /// Whether the user's own code makes it, which is taken to go by the request's credentials.
    is_computed: bool,
    /// Whether it only divides [`Audience::Public`], as a language does.
    pub(crate) is_public: bool,
}

impl Audience {
    /// Each value of this request extension, which an auth middleware outside the cache has set.
    /// This is the safest choice: credentials are checked on every request, hits too.
    pub fn extension<T: Serialize + Hash + Send + Sync + 'static>() -> Self {
        let is_plain = is_plain(type_name::<T>());
        Self::Each(Identity::computed(move |request| {
            let value = request.extensions.get::<T>()?;
            digest(
                &("extension", type_name::<T>(), value),
                (!is_plain).then_some(&|identity| value.hash(identity)),
            )
        }))
    }

    /// Each value of this header. A revoked credential gets its old responses until they expire,
    /// unless it is checked outside the cache.
    pub fn header(name: impl AsRef<str>) -> Self {
        let name = HeaderName::try_from(name.as_ref()).inspect_err(|_| {
            tracing::error!(
                name = name.as_ref(),
                "this is not a header's name, so nothing is cached for the audience"
            );
        });
        let headers = name.iter().cloned().collect();
        let identity = Identity::reading(move |request| {
            let name = name.as_ref().ok()?;
            identify(
                "header",
                name.as_str(),
                request.headers.get_all(name).iter().map(|value| value.as_bytes()),
            )
        });
        Self::Each(Identity { headers, ..identity })
    }

    /// Each value of this cookie, with the same caveat as [`header`](Self::header).
    pub fn cookie(name: impl Into<String>) -> Self {
        let name = name.into();
        let cookies = vec![name.clone()];
        let identity = Identity::reading(move |request| {
            let mut values = SmallVec::<&[u8], 2>::new();
            for header in request.headers.get_all(COOKIE) {
                let cookies =
                    cookie::Cookie::split_parse(str::from_utf8(header.as_bytes()).ok()?).flatten();
                values.extend(
                    cookies
                        .filter(|cookie| cookie.name() == name)
                        .filter_map(|cookie| cookie.value_raw())
                        .map(str::as_bytes),
                );
            }
            identify("cookie", &name, values.into_iter())
        });
        Self::Each(Identity { cookies, ..identity })
    }

    /// Each value that `identify` gives.
    pub fn from_fn<T: Serialize + KeyPart<M>, M>(
        identify: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let is_plain = is_plain(type_name::<T>());
        Self::Each(Identity::computed(move |request| {
            let value = identify(request)?;
            digest(
                &("closure", &value),
                (!is_plain).then_some(&|identity| value.identify(identity)),
            )
        }))
    }

    /// Each combination of both identities.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Public, Self::Public) => Self::Public,
            (Self::Public, Self::Each(identity)) | (Self::Each(identity), Self::Public) => {
                Self::Each(Identity { is_public: true, is_computed: false, ..identity })
            }
            (Self::Each(one), Self::Each(other)) => Self::Each(Identity {
                readers: [one.readers, other.readers].concat(),
                headers: [one.headers, other.headers].concat(),
                cookies: [one.cookies, other.cookies].concat(),
                is_computed: (one.is_computed || other.is_computed)
                    && !(one.is_public || other.is_public),
                is_public: one.is_public || other.is_public,
            }),
        }
    }

    /// Keeps the identities apart from those of any audience with another name.
    #[cfg(feature = "config")]
    pub(crate) fn named(self, name: String) -> Self {
        match self {
            Self::Public => self,
            Self::Each(identity) => {
                let inner = identity.clone();
                let reader = move |request: &Parts| {
                    digest(&("named", &name, RawBytes(&inner.of(request)?)), None)
                };
                Self::Each(Identity { readers: vec![Arc::new(reader)], ..identity })
            }
        }
    }
}

impl Identity {
    fn reading(reader: impl Fn(&Parts) -> Option<Digest> + Send + Sync + 'static) -> Self {
        Self {
            readers: vec![Arc::new(reader)],
            headers: Vec::new(),
            cookies: Vec::new(),
            is_computed: false,
            is_public: false,
        }
    }

    fn computed(reader: impl Fn(&Parts) -> Option<Digest> + Send + Sync + 'static) -> Self {
        Self { is_computed: true, ..Self::reading(reader) }
    }

    /// Whether it is read from this header.
    pub(crate) fn names(&self, header: &HeaderName) -> bool {
        self.headers.contains(header)
    }

    /// Whether the credential in this header is a part of it.
    #[inline]
    pub(crate) fn covers(&self, header: &HeaderName) -> bool {
        self.is_computed || self.headers.contains(header)
    }

    /// Whether no cookie in this header could name a caller that the audience does not tell apart.
    /// Browsers send many that name nobody, so this goes by what they are called.
    pub(crate) fn covers_cookies(&self, header: &HeaderValue) -> bool {
        const SESSIONS: [&str; 5] = ["sess", "auth", "token", "jwt", "login"];
        const SUSPECTS: [&str; 5] = ["id", "user", "key", "remember", "cookie"];
        let has = |words: [&str; 5], name: &str| {
            words.iter().any(|word| name.to_ascii_lowercase().contains(word))
        };
        let is_a_session =
            !self.is_public && self.cookies.iter().any(|own| has(SESSIONS, own) || own == "sid");
        let is_harmless = |name: &str| {
            self.cookies.iter().any(|own| own == name)
                || !(self.is_public || has(SESSIONS, name) || has(SUSPECTS, name))
        };
        let text = String::from_utf8_lossy(header.as_bytes());
        is_a_session
            || !self.cookies.is_empty()
                && cookie::Cookie::split_parse(&*text)
                    .flatten()
                    .all(|cookie| is_harmless(cookie.name()))
    }

    pub(crate) fn of(&self, request: &Parts) -> Option<Digest> {
        let (first, rest) = self.readers.split_first()?;
        rest.iter().try_fold(first(request)?, |so_far, reader| {
            digest(&(RawBytes(&so_far), RawBytes(&reader(request)?)), None)
        })
    }
}

/// An empty value is no identity. Nor are several, since a handler may read any of them.
fn identify<'a>(
    kind: &str,
    name: &str,
    mut values: impl Iterator<Item = &'a [u8]>,
) -> Option<Digest> {
    let only = values.next().filter(|value| !value.is_empty() && values.next().is_none())?;
    digest(&(kind, name, RawBytes(only)), None)
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}
