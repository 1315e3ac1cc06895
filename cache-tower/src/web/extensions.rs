//! The extensions of a response that a layer has been told to keep.

use std::any::type_name;

use bytes::Bytes;
use http::Extensions;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// One type. It is kept as the JSON of a pair of its name and its value.
#[derive(Clone, Copy)]
pub(crate) struct KeptExtension {
    pub(crate) pack: fn(&Extensions) -> Option<Bytes>,
    pub(crate) unpack: fn(&[u8], &mut Extensions),
}

impl KeptExtension {
    pub(crate) fn of<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            pack: |extensions| {
                Some(serde_json::to_vec(&(type_name::<T>(), extensions.get::<T>()?)).ok()?.into())
            },
            unpack: |json, extensions| {
                if let Ok((name, value)) = serde_json::from_slice::<(String, T)>(json)
                    && name == type_name::<T>()
                {
                    extensions.insert(value);
                }
            },
        }
    }
}
