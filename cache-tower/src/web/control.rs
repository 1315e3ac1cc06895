//! `Cache-Control`, and other headers that are lists.

use std::time::Duration;

use http::HeaderMap;
use http::header::{AsHeaderName, CACHE_CONTROL};

/// The members of a header's lines. A comma inside quotes does not end one.
pub(crate) fn list(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let members = |line: &'_ http::HeaderValue| -> smallvec::SmallVec<std::ops::Range<usize>, 8> {
        let (mut quoted, mut escaped, mut start, mut ranges) =
            (false, false, 0, smallvec::SmallVec::new());
        for (at, byte) in line.as_bytes().iter().enumerate() {
            match byte {
                _ if std::mem::take(&mut escaped) => {}
                b'\\' => escaped = quoted,
                b'"' => quoted = !quoted,
                b',' if !quoted => ranges.push(std::mem::replace(&mut start, at + 1)..at),
                _ => {}
            }
        }
        ranges.push(start..line.len());
        ranges
    };
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(move |line| {
            members(line).into_iter().map(|range| line.as_bytes()[range].trim_ascii())
        })
        .filter(|member| !member.is_empty())
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CacheControl {
    pub(crate) no_store: bool,
    pub(crate) no_cache: bool,
    pub(crate) private: bool,
    pub(crate) public: bool,
    pub(crate) must_revalidate: bool,
    pub(crate) proxy_revalidate: bool,
    pub(crate) must_understand: bool,
    pub(crate) ignores_expires: bool,
    pub(crate) max_age: Option<Duration>,
    pub(crate) s_maxage: Option<Duration>,
    pub(crate) stale_while_revalidate: Option<Duration>,
    pub(crate) stale_if_error: Option<Duration>,
}

impl CacheControl {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        Self::read(headers, CACHE_CONTROL)
    }

    /// What `CDN-Cache-Control` says, which replaces `Cache-Control` and `Expires` (RFC 9213).
    pub(crate) fn targeted(headers: &HeaderMap) -> Option<Self> {
        const NAME: &str = "cdn-cache-control";
        list(headers, NAME)
            .next()
            .map(|_| Self { ignores_expires: true, ..Self::read(headers, NAME) })
    }

    /// Whether the origin says that it is the same for callers with any cookie or key.
    pub(crate) fn is_for_all(&self) -> bool {
        !self.private && (self.public || self.s_maxage.is_some())
    }

    /// `private` and `no-cache` cover the whole response, even where they name fields.
    fn read(headers: &HeaderMap, name: impl AsHeaderName) -> Self {
        let mut control = Self::default();
        for directive in list(headers, name) {
            let mut halves = directive.splitn(2, |byte| *byte == b'=');
            let (name, argument) =
                (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
            // An invalid number makes a response stale (RFC 9111, section 4.2.1).
            let seconds = |slot: &mut Option<Duration>| {
                let unquoted = argument
                    .strip_prefix(b"\"")
                    .and_then(|rest| rest.strip_suffix(b"\""))
                    .unwrap_or(argument);
                slot.get_or_insert(Self::seconds(unquoted).unwrap_or_default());
            };
            match &name.trim_ascii().to_ascii_lowercase()[..] {
                b"no-store" => control.no_store = true,
                b"no-cache" => control.no_cache = true,
                b"private" => control.private = true,
                b"public" => control.public = true,
                b"must-revalidate" => control.must_revalidate = true,
                b"proxy-revalidate" => control.proxy_revalidate = true,
                b"must-understand" => control.must_understand = true,
                b"max-age" => seconds(&mut control.max_age),
                b"s-maxage" => seconds(&mut control.s_maxage),
                b"stale-while-revalidate" => seconds(&mut control.stale_while_revalidate),
                b"stale-if-error" => seconds(&mut control.stale_if_error),
                _ => {}
            }
        }
        control
    }

    /// A `delta-seconds`. One that is too large counts as 2^31 (RFC 9111, section 1.2.2).
    pub(crate) fn seconds(digits: &[u8]) -> Option<Duration> {
        let digits = str::from_utf8(digits)
            .ok()
            .filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))?;
        Some(Duration::from_secs(digits.parse().unwrap_or(u64::MAX).min(1 << 31)))
    }

    /// Whether a response to a request with `Authorization` may be shared (RFC 9111, section 3.5).
    /// Two of the directives allow that only to a cache that obeys them.
    pub(crate) fn allows_sharing(&self, obeys: bool) -> bool {
        self.public
            || self.s_maxage.is_some_and(|age| obeys || !age.is_zero())
            || (obeys && self.must_revalidate)
    }
}
