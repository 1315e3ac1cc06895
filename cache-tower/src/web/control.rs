//! `Cache-Control`, and other headers that are lists.

use std::time::Duration;

use http::HeaderMap;
use http::header::{AsHeaderName, CACHE_CONTROL};
use sfv::{Dictionary, ListEntry, Parser};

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
        let mut control = Self::default();
        for directive in list(headers, CACHE_CONTROL) {
            let mut halves = directive.splitn(2, |byte| *byte == b'=');
            let (name, argument) =
                (halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
            let unquoted = argument
                .strip_prefix(b"\"")
                .and_then(|rest| rest.strip_suffix(b"\""))
                .unwrap_or(argument);
            control.add(&name.trim_ascii().to_ascii_lowercase(), Self::seconds(unquoted));
        }
        control
    }

    /// What `CDN-Cache-Control` says, which replaces `Cache-Control` and `Expires` unless it is empty
    /// or malformed (RFC 9213).
    pub(crate) fn targeted(headers: &HeaderMap) -> Option<Self> {
        let lines: Vec<_> =
            headers.get_all("cdn-cache-control").iter().map(|line| line.as_bytes()).collect();
        let directives: Dictionary =
            Parser::new(&lines.join(&b',').to_ascii_lowercase()).parse().ok()?;
        let mut control = Self { ignores_expires: true, ..Self::default() };
        for (name, argument) in &directives {
            let seconds = match argument {
                ListEntry::Item(item) if item.bare_item.as_boolean() == Some(false) => continue,
                ListEntry::Item(item) => {
                    item.bare_item.as_integer().and_then(|n| u64::try_from(n).ok())
                }
                ListEntry::InnerList(_) => None,
            };
            control.add(name.as_str().as_bytes(), seconds.map(capped));
        }
        (!directives.is_empty()).then_some(control)
    }

    /// Whether the origin says that it is the same for callers with any cookie or key.
    pub(crate) fn is_for_all(&self) -> bool {
        !self.private && self.allows_sharing(false)
    }

    /// `private` and `no-cache` cover the whole response, even where they name fields. Of two times
    /// the first counts, and one that is not valid is zero.
    fn add(&mut self, directive: &[u8], seconds: Option<Duration>) {
        let set = |slot: &mut Option<Duration>| *slot = slot.or(Some(seconds.unwrap_or_default()));
        match directive {
            b"no-store" => self.no_store = true,
            b"no-cache" => self.no_cache = true,
            b"private" => self.private = true,
            b"public" => self.public = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"max-age" => set(&mut self.max_age),
            b"s-maxage" => set(&mut self.s_maxage),
            b"stale-while-revalidate" => set(&mut self.stale_while_revalidate),
            b"stale-if-error" => set(&mut self.stale_if_error),
            _ => {}
        }
    }

    /// A `delta-seconds`.
    pub(crate) fn seconds(digits: &[u8]) -> Option<Duration> {
        let digits = str::from_utf8(digits)
            .ok()
            .filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))?;
        Some(capped(digits.parse().unwrap_or(u64::MAX)))
    }

    /// Whether a response to a request with `Authorization` may be shared (RFC 9111, section 3.5).
    /// Two of the directives allow that only to a cache that obeys them.
    pub(crate) fn allows_sharing(&self, obeys: bool) -> bool {
        self.public
            || self.s_maxage.is_some_and(|age| obeys || !age.is_zero())
            || (obeys && self.must_revalidate)
    }
}

/// A time that is too large counts as 2^31 seconds (RFC 9111, section 1.2.2).
fn capped(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(1 << 31))
}
