//! `Vary`.
//!
//! The first response for a key takes slot zero. A request that it does not suit tries the other
//! slots in turn, from one that its own headers pick, until one suits it or is free.

use cache_core::adapter::digest;
use http::HeaderMap;
use http::header::{
    ACCEPT_ENCODING, ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_ENCODING, HeaderName, ORIGIN, VARY,
};
use smallvec::SmallVec;

use crate::CachedResponse;
use crate::web::{RawBytes, Variant, list};

/// The request headers that a response depends on, or `None` if it may depend on anything.
pub(super) fn names(response: &HeaderMap, further: Vec<HeaderName>) -> Option<Vec<HeaderName>> {
    let named = list(response, VARY)
        .map(|name| HeaderName::from_bytes(name).ok().filter(|name| name != "*"));
    let mut names = named.collect::<Option<Vec<_>>>()?;
    // These are often forgotten, and no client can use another's encoding or origin.
    names.extend(response.contains_key(CONTENT_ENCODING).then_some(ACCEPT_ENCODING));
    names.extend(
        response
            .get(ACCESS_CONTROL_ALLOW_ORIGIN)
            .is_some_and(|origin| origin != "*")
            .then_some(ORIGIN),
    );
    names.extend(further);
    names.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    Some(names)
}

pub(crate) fn variant(names: Vec<HeaderName>, request: &HeaderMap) -> Option<Variant> {
    (!names.is_empty()).then(|| Variant { digest: digest_of(&names, request), names })
}

fn digest_of(names: &[HeaderName], request: &HeaderMap) -> [u8; 32] {
    let mut values = SmallVec::<Option<RawBytes<'_>>, 8>::new();
    for name in names {
        values.extend(request.get_all(name).iter().map(|value| Some(RawBytes(value.as_bytes()))));
        values.push(None);
    }
    digest(&values[..], None).unwrap_or_default()
}

/// Whether a kept response may go to this request.
pub(super) fn suits(kept: &CachedResponse, request: &HeaderMap) -> bool {
    Search::default().suits(kept, request)
}

/// One request's way through a key's slots.
#[derive(Default)]
pub(super) struct Search {
    pub(super) slot: u32,
    tried: u32,
    /// The request's digest, as the last response that did not suit it would have it.
    digest: Option<[u8; 32]>,
}

impl Search {
    #[inline]
    pub(super) fn suits(&mut self, kept: &CachedResponse, request: &HeaderMap) -> bool {
        let Some(variant) = &kept.0.variant else { return true };
        self.digest =
            Some(digest_of(&variant.names, request)).filter(|digest| *digest != variant.digest);
        self.digest.is_none()
    }

    /// Moves to the next slot after a mismatch, if there is one.
    #[inline]
    pub(super) fn advance(&mut self, slots: u32) -> bool {
        self.tried += 1;
        let Some(digest) = self.digest.take().filter(|_| self.tried < slots) else { return false };
        let previous = if self.tried == 1 {
            u16::from_le_bytes([digest[0], digest[1]]).into()
        } else {
            self.slot
        };
        self.slot = previous % (slots - 1) + 1;
        true
    }
}
