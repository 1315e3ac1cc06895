//! The site that a proxy in front says a request was for.

use http::HeaderMap;
use http::header::{FORWARDED, HeaderName};

use super::list;

const HEADERS: [&str; 5] = [
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-forwarded-port",
    "x-forwarded-prefix",
];

#[inline]
pub(crate) fn may_name_a_site(name: &HeaderName) -> bool {
    name == FORWARDED || name.as_str().starts_with("x-forwarded-")
}

/// A text that is the same only for the same hosts, schemes, ports and prefixes. It is empty without any.
pub(crate) fn site(request: &HeaderMap) -> String {
    let mut text = String::new();
    // No header value holds a line break.
    let mut add =
        |kind: usize, value: &[u8]| text.push_str(&format!("\n{kind}{}", value.escape_ascii()));
    for (name, value) in request {
        HEADERS
            .iter()
            .position(|known| name.as_str() == *known)
            .into_iter()
            .for_each(|kind| add(kind, value.as_bytes()));
    }
    for hop in list(request, FORWARDED) {
        add(HEADERS.len(), b"");
        // All but the addresses of the client and the proxy counts.
        let is_address = |pair: &&[u8]| {
            [&b"for="[..], b"by="].iter().any(|name| {
                pair.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
            })
        };
        hop.split(|byte| *byte == b';')
            .map(<[u8]>::trim_ascii)
            .filter(|pair| !is_address(pair))
            .for_each(|pair| add(HEADERS.len() + 1, pair));
    }
    text
}
