//! What the macros expand to. None of it is public API.

#![allow(missing_docs)]

mod origin;
mod types;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;

pub use inventory;

pub use self::origin::{Origin, Registration, nanos};
pub use self::types::*;
pub use crate::backend::{AnyCache, Site};
pub use crate::engine::{Call, Engine, Refresh, Ticket};
use crate::front::Many;
pub use crate::front::{Begun, Miss, Reload, Returns, StaleIf, Turns, by_policy};
pub use crate::handle::store::{Fit, HasEngine, Parts, Store, Whole, element_of, fit};
pub use crate::key::{Identify, Identity};
pub use crate::policy::owned_tags;
pub use crate::preload::Preload;
use crate::{Backend, Invalidation, Value};

#[inline(always)]
pub fn ok<V, R: Returns<V>>(value: V) -> R {
    R::from_result(Ok(value))
}

/// The hit that found nothing tells the value's type.
pub fn miss<V>(_: Option<V>, engine: &Arc<Engine>, call: Call) -> Miss<V> {
    Miss::new(engine, call)
}

pub fn type_of<V>(_: &V) -> PhantomData<fn() -> V> {
    PhantomData
}

pub async fn batch<'a, K, V, S, R, F>(
    engine: &Arc<Engine>,
    ids: &'a [K],
    hit: impl Fn(&'a K) -> Option<Option<V>>,
    call: impl Fn(&'a K) -> Call,
    mut load: impl FnMut(Vec<K>) -> F,
    stale_if: StaleIf<R::Error>,
    refreshes_later: bool,
) -> (R, Option<Reload<K, V, S>>)
where
    K: Clone + Eq + Hash,
    V: Value,
    S: BuildHasher + Default,
    R: Returns<HashMap<K, V, S>>,
    F: Future<Output = R>,
{
    let load = |missing| futures::FutureExt::map(load(missing), R::into_result);
    let (many, calls) = Many::look_up(ids, hit, call);
    match many.complete((engine, calls), load, stale_if, refreshes_later).await {
        Ok((found, reload)) => (R::from_result(Ok(found)), reload),
        Err(error) => (R::from_result(Err(error)), None),
    }
}

/// Makes a closure take any lifetime, as a bare one with an inferred argument would not.
#[inline(always)]
pub fn identifier<F: Fn(&mut Identity)>(identify: F) -> F {
    identify
}

/// Likewise for the closures that are given a value or an error.
#[inline(always)]
pub fn apply<T, R>(argument: T, rule: impl FnOnce(T) -> R) -> R {
    rule(argument)
}

/// Runs `load` in the background. It is given the turn, to check that its key is still the same there.
pub fn refresh<F: Future<Output = ()> + Send + 'static>(
    refresh: Box<Refresh>,
    load: impl FnOnce(Ticket) -> F + Send + 'static,
) {
    refresh.spawn(Box::new(|ticket| Box::pin(load(ticket))));
}

impl<V: Value> Preload<V> {
    /// The snapshot, unless the caller has more to do than return it.
    #[inline]
    pub fn hit(&self) -> Option<V> {
        if self.is_due() || self.must_ask_redis() { None } else { self.read(V::clone) }
    }

    /// The snapshot, and whether this caller is to load it anew.
    pub fn held(&self) -> Option<(V, bool)> {
        if self.must_ask_redis() { None } else { Some((self.read(V::clone)?, self.take_due())) }
    }

    pub fn load<R: Returns<V>>(
        self: Arc<Self>,
        load: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        Box::pin(async move { self.get(load).await })
    }

    pub fn spawn_rebuild<R: Returns<V> + 'static>(
        self: Arc<Self>,
        load: impl Future<Output = R> + Send + 'static,
    ) {
        self.hub().carried.spawn(Box::pin(self.clone().rebuild(load)));
    }
}

pub fn key_invalidation<P, S: Store<P>>(store: &S, parts: P) -> Invalidation {
    store.engine().invalidation(store.call(parts, &|_| {}))
}

pub fn tag_invalidation(tag: &str) -> Invalidation {
    Backend::current().invalidate_tag_on_drop(tag)
}

/// A function returns its own result, so a failure here can only be logged.
pub async fn finish<const N: usize>(invalidations: [Invalidation; N], has_failed: bool) {
    let finish = async |invalidation: Invalidation| {
        if has_failed { invalidation.in_doubt().await } else { invalidation.committed().await }
    };
    futures::future::join_all(invalidations.map(finish)).await;
}

/// The compiler's own error names this macro, which is the only way to tell the user the fix.
#[doc(hidden)]
#[macro_export]
macro_rules! in_a_trait_or_a_generic_impl_cached_needs_the_option_cache {
    () => {
        let _: [(); 0 * ::core::mem::size_of::<*const Self>()] = [];
    };
    ($(#[$attr:meta])* $vis:vis fn $name:ident [$($signature:tt)*] { $($body:tt)* }) => {
        $(#[$attr])* $vis fn $name $($signature)* { $($body)* }
    };
}
