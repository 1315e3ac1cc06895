//! The engine without a key type, for building a new interface on it. `cache-tower` is built on
//! this; applications want [`Cache`](crate::Cache) instead.
//!
//! An adapter tries [`Engine::hit`]. Failing that, it makes a [`Call`] and does what the [`Step`]
//! from [`Engine::begin`] says.

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::backend::Console;
#[cfg(feature = "config")]
pub use crate::config::{Document, Table, Word};
use crate::engine::Blueprint;
pub use crate::engine::{
    Age, Call, Engine, Hit, Kept, Partition, Refresh, Soon, Source, Step, Ticket,
};
pub use crate::fleet::{
    Activity, CacheActivity, Entry, Findings, FleetReport, History, LimitActivity, LimitKind,
    Match, NodeReport, Override, RateActivity, Subject,
};
pub use crate::key::{Identify, Identity, is_plain};
use crate::node::{TagId, Target};
pub use crate::observe::{CacheReport, LimitReport, Outcome, SnapshotReport};
pub use crate::policy::{Lifetime, Tuning};
use crate::registry::Owner;
pub use crate::value::Erased;
use crate::value::Functions;
use crate::{Backend, Error, Invalidation, Policy, Value};

/// Whose entries an engine shares in Redis.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// The user chose its name, and the rules of [`Backend::cache`] apply.
    Named,
    /// Its name was made up, and others may have it too. It has a local tier and a policy of its
    /// own, and shares entries within its partition.
    Unnamed(Partition),
}

/// An engine for values of type `V` under keys of type `K`.
pub fn engine<K: ?Sized, V: Value + Serialize + DeserializeOwned>(
    backend: &Backend,
    name: &str,
    policy: Policy<V>,
    sharing: Sharing,
) -> Arc<Engine> {
    let (owner, partition) = match sharing {
        Sharing::Named => (Some(Owner::Key(TypeId::of::<V>())), None),
        Sharing::Unnamed(partition) => (None, Some(partition)),
    };
    let (recipe, identifies) = (policy.into_recipe(), !is_plain(std::any::type_name::<K>()));
    backend.engine(
        Blueprint {
            name: name.into(),
            recipe,
            functions: Functions::shared::<V>(),
            identifies,
            partition,
        },
        Ok(owner),
    )
}

/// Invalidates every tag that a pattern such as `item:{id}` can give, in one step, as a database's
/// feed does for a bulk change. Redis keeps each pattern that it is given, so they must be few.
///
/// # Errors
///
/// As for [`Backend::invalidate_tag`].
pub async fn invalidate_pattern(backend: &Backend, pattern: &str) -> Result<(), Error> {
    let target = Target::Tag(TagId::of_pattern(pattern));
    Invalidation::new(backend.hub().clone(), Ok(target), Duration::ZERO, None).finish().await
}

/// A cryptographic digest of a value's canonical form and its identity, which is the same in every process.
pub fn digest<T: Serialize + ?Sized>(
    value: &T,
    identify: Option<Identify<'_>>,
) -> Option<[u8; 32]> {
    crate::key::digest_of(value, identify)
}

/// Makes `rule` alone decide each value's lifetime, within `ttl` and `stale_if_error`.
pub fn exact_lifetimes<V: 'static>(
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
