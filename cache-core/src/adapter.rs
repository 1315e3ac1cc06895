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
#[cfg(feature = "config")]
pub use crate::config::{Document, Table, Word};
pub use crate::engine::{Age, Call, Engine, Hit, Refresh, Returns, Source, Step, Ticket};
pub use crate::observe::{CacheReport, Console, LimitReport, Outcome, SnapshotReport};
pub use crate::policy::{Lifetime, Options, Tuning};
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

/// A cryptographic digest of a value's canonical form, which is the same in every process.
pub fn digest<T: Serialize + ?Sized>(value: &T) -> Option<[u8; 32]> {
    crate::key::KeyRef::encode(value, |key| key.digest()).ok()
}

/// Makes `rule` alone decide each value's lifetime, within `ttl` and `stale_if_error`.
pub fn exact_lifetimes<V>(
    policy: Policy<V>,
    rule: impl Fn(&V) -> Option<Lifetime> + Send + Sync + 'static,
) -> Policy<V> {
    policy.exact(rule)
}

/// Gives the policy a weigher, unless the user did.
pub fn default_weigher<V: 'static>(policy: Policy<V>, weigher: fn(&V) -> usize) -> Policy<V> {
    if policy.has_weigher() { policy } else { policy.weigher(weigher) }
}

/// Makes the policy keep nothing, for a layer that is misconfigured.
pub fn disable<V>(policy: Policy<V>) -> Policy<V> {
    policy.set(|settings| settings.enabled = false)
}
