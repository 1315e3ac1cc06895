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
    static VALUES: LazyLock<
        papaya::HashMap<&'static [u8], HeaderValue, foldhash::fast::RandomState>,
    > = LazyLock::new(Default::default);

    let values = (value.len() <= MAX_LENGTH && COMMON.contains(name)).then(|| VALUES.pin());
    if let Some(interned) = values.as_ref().and_then(|values| values.get(value)) {
        return Some(interned.clone());
    }
    let copy = HeaderValue::from_bytes(value).ok()?;
    match (values, copy.to_str()) {
        (Some(values), Ok(text)) if values.len() < MAX_VALUES => {
            let text: &'static str = text.to_owned().leak();
            Some(values.get_or_insert(text.as_bytes(), HeaderValue::from_static(text)).clone())
        }
        _ => Some(copy),
    }
}
