//! Who may share a response.

use std::fmt;
use std::sync::Arc;

use cache_core::adapter::digest;
use http::header::{COOKIE, HeaderName};
use http::request::Parts;
use serde::Serialize;
use smallvec::SmallVec;

use crate::web::RawBytes;

pub(crate) type Digest = [u8; 32];

type Reader = Arc<dyn Fn(&Parts) -> Option<Digest> + Send + Sync>;

/// Who may share a route's responses. A request that lacks the identity is not cached.
///
/// An identity reaches Redis only as a digest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Audience {
    /// Everyone gets the same response. A request with `Authorization` is not cached, unless the
    /// route or the response allows it.
    Public,
    /// Each identity has its own responses.
    Each(Identity),
}

/// What tells the callers of an [`Audience`] apart.
#[derive(Clone)]
pub struct Identity(Vec<Reader>);

impl Audience {
    /// Each value of this request extension, which an auth middleware outside the cache has set.
    /// This is the safest choice: credentials are checked on every request, hits too.
    pub fn extension<T: Serialize + Send + Sync + 'static>() -> Self {
        Self::reading(|request| {
            digest(&("extension", std::any::type_name::<T>(), request.extensions.get::<T>()?))
        })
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
        Self::reading(move |request| {
            let name = name.as_ref().ok()?;
            identify(
                "header",
                name.as_str(),
                request.headers.get_all(name).iter().map(|value| value.as_bytes()),
            )
        })
    }

    /// Each value of this cookie, with the same caveat as [`header`](Self::header).
    pub fn cookie(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::reading(move |request| {
            let mut values = SmallVec::<[&[u8]; 2]>::new();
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
        })
    }

    /// Each value that `identify` gives.
    pub fn from_fn<T: Serialize>(
        identify: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        Self::reading(move |request| digest(&("closure", identify(request)?)))
    }

    /// Each combination of both identities.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Public, audience) | (audience, Self::Public) => audience,
            (Self::Each(one), Self::Each(other)) => Self::Each(Identity([one.0, other.0].concat())),
        }
    }

    /// Keeps the identities apart from those of any audience with another name.
    #[cfg(feature = "config")]
    pub(crate) fn named(self, name: String) -> Self {
        match self {
            Self::Public => self,
            Self::Each(identity) => Self::reading(move |request| {
                digest(&("named", &name, RawBytes(&identity.of(request)?)))
            }),
        }
    }

    fn reading(reader: impl Fn(&Parts) -> Option<Digest> + Send + Sync + 'static) -> Self {
        Self::Each(Identity(vec![Arc::new(reader)]))
    }
}

impl Identity {
    pub(crate) fn of(&self, request: &Parts) -> Option<Digest> {
        let (first, rest) = self.0.split_first()?;
        rest.iter().try_fold(first(request)?, |so_far, reader| {
            digest(&(RawBytes(&so_far), RawBytes(&reader(request)?)))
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
    digest(&(kind, name, RawBytes(only)))
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}
