//! Header values that many responses have are kept once, for good. A hit then copies them without
//! touching a reference count, which the cores would otherwise pass back and forth.

use std::sync::LazyLock;

use http::header::{self, HeaderName, HeaderValue};

/// With these bounds, the values take at most 64 KiB.
const MAX_VALUES: usize = 512;
const MAX_LENGTH: usize = 128;

const COMMON: [HeaderName; 6] = [
    header::CONTENT_TYPE,
    header::CACHE_CONTROL,
    header::CONTENT_ENCODING,
    header::VARY,
    header::SERVER,
    HeaderName::from_static("grpc-status"),
];

/// A copy of a header's value. `None` if it is not a valid one.
pub(super) fn stored_value(name: &HeaderName, value: &[u8]) -> Option<HeaderValue> {
    static VALUES: LazyLock<papaya::HashSet<&'static str, foldhash::fast::RandomState>> =
        LazyLock::new(Default::default);

    let copy = HeaderValue::from_bytes(value).ok()?;
    let Some(text) =
        copy.to_str().ok().filter(|text| text.len() <= MAX_LENGTH && COMMON.contains(name))
    else {
        return Some(copy);
    };
    let values = VALUES.pin();
    if !values.contains(text) && values.len() < MAX_VALUES {
        values.insert(text.to_owned().leak());
    }
    let interned = values.get(text).map(|text| HeaderValue::from_static(text));
    Some(interned.unwrap_or(copy))
}
