//! Which borrowed values may stand for a key.

use std::borrow::Borrow;

use serde::Serialize;

/// A value that finds the key `K`, without being turned into one on a hit: `K` itself, `str` for
/// `String`, or `[T]` for `Vec<T>`. It must serialize exactly as the `K` does.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not match this cache's key, `{K}`",
    label = "expected `{K}`, or a borrowed form of it that is `Serialize`"
)]
pub trait Lookup<K>: Serialize {
    /// The key itself. Only a cache with tags asks for it, on a miss.
    fn to_key(&self) -> impl Borrow<K>;
}

impl<K: Serialize> Lookup<K> for K {
    fn to_key(&self) -> impl Borrow<K> {
        self
    }
}

impl Lookup<String> for str {
    fn to_key(&self) -> impl Borrow<String> {
        self.to_owned()
    }
}

impl Lookup<String> for &str {
    fn to_key(&self) -> impl Borrow<String> {
        (*self).to_owned()
    }
}

impl<T: Serialize + Clone> Lookup<Vec<T>> for [T] {
    fn to_key(&self) -> impl Borrow<Vec<T>> {
        self.to_vec()
    }
}
