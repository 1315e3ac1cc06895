//! The engine without a key type, for building a new interface on it. `cache-tower` is built on
//! this; applications want [`Cache`](crate::Cache) instead.
//!
//! An adapter tries [`Engine::hit`]. Failing that, it makes a [`Call`] and does what the [`Step`]
//! from [`Engine::begin`] says.

use std::any::TypeId;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::Owner;
pub use crate::engine::{Call, Engine, Hit, Refresh, Returns, Source, Step, Ticket};
pub use crate::policy::{Lifetime, Options};
use crate::{Backend, Policy, Value};

impl<V: Value + Serialize + DeserializeOwned> Engine<V> {
    /// The engine under a name that the user chose, by the rules of [`Backend::cache`].
    pub fn named(backend: &Backend, name: &str, policy: Policy<V>) -> Arc<Self> {
        backend.shared_engine(name, Some(Owner::Key(TypeId::of::<Self>())), policy)
    }

    /// An engine under a name that was made up, and that others may have too. They share entries
    /// in Redis and invalidations, but each has its own local tier and policy.
    pub fn unclaimed(backend: &Backend, name: &str, policy: Policy<V>) -> Arc<Self> {
        backend.shared_engine(name, None, policy)
    }
}
