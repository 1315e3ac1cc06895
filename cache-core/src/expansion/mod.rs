//! What the macros expand to. None of it is public API.

#![allow(missing_docs)]

mod origin;
mod store;
mod types;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use serde::Serialize;

pub use self::origin::{Origin, nanos};
pub use self::store::{Fit, HasEngine, Parts, Store, Whole, element_of, fit};
pub use self::types::*;
pub use crate::backend::{Erased, Site};
pub use crate::engine::{Call, Engine, OnTimeout, Returns};
use crate::engine::{Refresh, Step, Value};
pub use crate::preload::Preload;
use crate::{Backend, Invalidation};

#[inline(always)]
pub fn hit<V: Value>(engine: &Engine<V>, key: &impl Serialize, tagger: u32) -> Option<V> {
    engine.hit(key, tagger, |value, _| Some(value.clone()))
}

#[inline(always)]
pub fn ok<V, R: Returns<V>>(value: V) -> R {
    R::from_result(Ok(value))
}

/// A call that found no fresh local copy.
pub struct Miss<V>(pub Arc<Engine<V>>, pub Call);

/// Boxed, so that the future of a hit stays small.
pub fn load<V: Value, R: Returns<V>>(
    Miss(engine, call): Miss<V>,
    load: impl Future<Output = R>,
    on_timeout: OnTimeout<R, V>,
) -> impl Future<Output = R> {
    Box::pin(async move { engine.get(call, load, on_timeout).await })
}

/// For a caller that refreshes in the background.
pub fn begin<V: Value>(Miss(engine, call): Miss<V>) -> impl Future<Output = Begun<V>> {
    Box::pin(async move {
        match engine.begin(&call).await {
            Step::Stale(hit, refresh) => Begun::Stale(hit.value, Box::new(refresh)),
            step => Begun::Other(Box::new(Rest(engine, step))),
        }
    })
}

pub enum Begun<V: Value> {
    Stale(V, Box<Refresh<V>>),
    Other(Box<Rest<V>>),
}

pub struct Rest<V: Value>(Arc<Engine<V>>, Step<V>);

impl<V: Value> Rest<V> {
    pub fn load<R: Returns<V>>(
        self: Box<Self>,
        load: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        Box::pin(async move {
            let Self(engine, step) = *self;
            engine.follow(step, load, None).await
        })
    }
}

pub async fn batch<'a, K, V, S, R, F>(
    engine: &Arc<Engine<Option<V>>>,
    ids: &'a [K],
    hit: impl Fn(&'a K) -> Option<Option<V>>,
    call: impl Fn(&'a K) -> Call,
    mut load: impl FnMut(Vec<K>) -> F,
) -> R
where
    K: Clone + Eq + Hash,
    V: Value,
    S: BuildHasher + Default,
    R: Returns<HashMap<K, V, S>>,
    F: Future<Output = R>,
{
    let load = |missing| futures::FutureExt::map(load(missing), R::into_result);
    R::from_result(engine.get_map(ids, hit, call, load).await)
}

impl<V: Value> Preload<V> {
    /// The snapshot, unless the caller has more to do than return it.
    #[inline]
    pub fn hit(&self) -> Option<V> {
        if self.is_missing() { None } else { self.read(V::clone) }
    }

    /// The snapshot, and whether this caller is to rebuild it for Redis.
    pub fn held(&self) -> Option<(V, bool)> {
        Some((self.read(V::clone)?, self.take_missing()))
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
        tokio::spawn(crate::backend::carry_scope(self.rebuild(load)));
    }
}

pub fn key_invalidation<P, S: Store<P>>(store: &S, parts: P) -> Invalidation {
    store.engine().invalidation(store.call(parts))
}

pub fn tag_invalidation(tag: &str) -> Invalidation {
    Backend::current().invalidate_tag_on_drop(tag)
}

/// A function returns its own result, so a failure here can only be logged.
pub async fn finish<const N: usize>(invalidations: [Invalidation; N]) {
    for outcome in futures::future::join_all(invalidations.map(Invalidation::finish)).await {
        match outcome {
            Ok(()) => {}
            // The outage has been logged once already.
            Err(error @ crate::Error::Unconfirmed(_)) => tracing::debug!(%error),
            Err(error) => tracing::error!(%error, "#[invalidates] failed"),
        }
    }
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
