//! Credentials as parts of a key.

use std::fmt;

use serde::{Serialize, Serializer};

/// A key part that must not be readable in Redis, such as a token. Only its BLAKE3 digest is kept.
///
/// ```
/// use cache_core::{Secret, cached};
///
/// #[cached(key = (Secret(token) as Secret<&str>))]
/// async fn account_of(token: &str) -> Option<u64> {
///     // Asks the identity provider.
/// #   None
/// }
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Secret<T>(pub T);

impl<T: AsRef<[u8]>> Serialize for Secret<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(blake3::hash(self.0.as_ref()).as_bytes())
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
