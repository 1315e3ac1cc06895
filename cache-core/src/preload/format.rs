//! How a snapshot becomes bytes.

use std::sync::Arc;

use crate::Value;
use crate::codec::{Codec, Unreadable, Unshareable};

type Encode<V> = dyn Fn(&V) -> Result<Vec<u8>, Unshareable> + Send + Sync;
type Decode<V> = dyn Fn(&[u8]) -> Result<V, Unreadable> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Format<V> {
    pub(super) encode: Arc<Encode<V>>,
    pub(super) decode: Arc<Decode<V>>,
    /// How many items a value has.
    pub(super) len: fn(&V) -> usize,
}

impl<V: Value> Format<V> {
    /// As any cached value.
    pub(crate) fn whole(codec: Option<Codec>) -> Self {
        Self {
            encode: Arc::new(move |value| {
                codec
                    .ok_or(Unshareable::Unserializable("it is not `Serialize`".into()))?
                    .encode(value)
            }),
            decode: Arc::new(move |bytes| codec.ok_or(Unreadable::OtherShape)?.decode_as(bytes)),
            len: |_| 1,
        }
    }
}
