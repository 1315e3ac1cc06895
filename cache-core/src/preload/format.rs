//! How a snapshot becomes bytes, and how it is changed.

use std::any::Any;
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
    /// Only a set has changes.
    pub(super) changes: Option<ChangeFormat<V>>,
}

#[derive(Clone)]
pub(super) struct ChangeFormat<V> {
    pub(super) encode: fn(&Change) -> Result<Vec<u8>, Unshareable>,
    pub(super) decode: fn(&[u8]) -> Result<Change, Unreadable>,
    pub(super) apply: fn(&V, &[Change]) -> V,
}

/// One `insert` or `remove`, whatever its type.
#[derive(Clone)]
pub(super) struct Change {
    pub(super) body: Arc<dyn Any + Send + Sync>,
    pub(super) items: usize,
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
            changes: None,
        }
    }
}
