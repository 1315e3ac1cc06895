//! What `cache = EXPR` and `#[invalidates]` accept: a `Cache`, or a function's handle.
#![allow(missing_docs, reason = "only the macros use it")]

use std::borrow::Borrow;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::for_each_arity;
use crate::codec::Comparison;
use crate::engine::{Call, Engine};
use crate::expansion::Compare;
use crate::key::Identify;
use crate::{Cache, Invalidation, Lookup, Value};

/// The parts of a key. One part encodes as itself, and several as a tuple, as a `Cache`'s key does.
pub struct Parts<T>(pub T);

#[diagnostic::on_unimplemented(
    message = "the key does not fit `{Self}`",
    label = "the key's parts are `{P}`",
    note = "the parts must match the cache's key in number, order and type"
)]
pub trait Store<P>: HasEngine {
    fn call(&self, parts: P, identify: Identify<'_>) -> Call;
}

pub trait HasEngine {
    type Value: Value;

    fn engine(&self) -> &Arc<Engine>;
    fn tagger(&self) -> u32;
}

/// A store that fits the key `P`. The check is made once, in [`fit`], so a misfit is one error.
pub struct Fit<'a, P, V>(&'a (dyn Store<P, Value = V> + Sync), &'a Arc<Engine>, u32);

#[inline(always)]
pub fn fit<P, V, S: Store<P, Value = V> + Sync>(
    store: &S,
    _parts: impl FnOnce() -> Option<P>,
) -> Fit<'_, P, V> {
    Fit(store, store.engine(), store.tagger())
}

pub fn element_of<T>(ids: &[T]) -> Option<&T> {
    ids.first()
}

impl<P, V: Value> Fit<'_, P, V> {
    #[inline(always)]
    pub fn hit(&self, parts: P, identify: Identify<'_>, tagger: u32) -> Option<V>
    where
        Parts<P>: Serialize,
    {
        self.1.hit(&Parts(parts), identify, self.2 ^ tagger)
    }

    pub fn compare(&self) -> Compare<V> {
        Compare::NEW
    }

    /// Only the expansion sees whether the values are `PartialEq` or `Debug`, so it tells the engine.
    pub fn engine(&self, comparison: Option<Comparison>) -> Arc<Engine> {
        comparison.into_iter().for_each(|comparison| self.1.compare_by(comparison));
        self.1.clone()
    }

    pub fn call(&self, parts: P, identify: Identify<'_>) -> Call {
        self.0.call(parts, identify)
    }
}

pub trait Whole {
    fn clearing(&self) -> Invalidation;

    fn tag_invalidation(&self, tag: &str) -> Invalidation;
}

impl<K, V> Cache<K, V> {
    /// Lets an expansion reach the cache through any `Deref`.
    #[doc(hidden)]
    pub fn __store(&self) -> &Self {
        self
    }
}

impl<K, V: Value> HasEngine for Cache<K, V> {
    type Value = V;

    #[inline(always)]
    fn engine(&self) -> &Arc<Engine> {
        Cache::engine(self)
    }

    #[inline(always)]
    fn tagger(&self) -> u32 {
        Cache::tagger(self)
    }
}

impl<S: HasEngine> Whole for S {
    fn clearing(&self) -> Invalidation {
        self.engine().clearing()
    }

    fn tag_invalidation(&self, tag: &str) -> Invalidation {
        self.engine().tag_invalidation(tag)
    }
}

macro_rules! parts {
    ($arg:ident: $given:ident as $part:ident) => {
        parts!(@impl [$arg: $given as $part] $part, $arg, $arg.to_key(), Sized);
    };
    ($(#[$attr:meta])* $($arg:ident: $given:ident as $part:ident),*) => {
        parts!(@impl [$($arg: $given as $part),*] ($($part,)*), ($($arg,)*), ($($arg.to_key().borrow().clone(),)*), Clone);
    };
    (@impl [$($arg:ident: $given:ident as $part:ident),*] $key:ty, $encoded:expr, $owned:expr, $bound:ident) => {
        impl<$($given: Serialize + ?Sized),*> Serialize for Parts<($(&$given,)*)> {
            #[inline(always)]
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let ($($arg,)*) = self.0;
                $encoded.serialize(serializer)
            }
        }

        impl<$($part: $bound, $given: Lookup<$part> + ?Sized,)* V: Value> Store<($(&$given,)*)> for Cache<$key, V> {
            #[allow(clippy::unused_unit)]
            fn call(&self, ($($arg,)*): ($(&$given,)*), identify: Identify<'_>) -> Call {
                self.tag(self.engine().call(&Parts(($($arg,)*)), identify), || $owned)
            }
        }
    };
}

for_each_arity!(parts);
