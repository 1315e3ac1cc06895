//! What `NAME_cache()` returns.

mod preload;
pub(crate) mod store;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;

pub use self::preload::PreloadHandle;
use self::store::{HasEngine, Parts, Store};
use crate::engine::{Call, Engine};
use crate::key::{Hashed, Identify, Identity};
use crate::{Error, Inspection, Invalidation, Stats, Value};

/// Marks one part of a [`Handle`]'s key as being of type `A`.
#[derive(Debug)]
pub struct Part<A: ?Sized>(PhantomData<fn(&A)>);

/// The type of a key part that is generic in the function. Any value that is `Serialize` and `Hash` stands for it.
#[derive(Debug)]
pub struct AnyKey;

/// A value that a [`Handle`] takes for a key part of type `A`: an `A`, or a reference to one.
#[diagnostic::on_unimplemented(
    message = "this part of the key is a `{A}`, not a `{Self}`",
    label = "expected `{A}`"
)]
pub trait AsKey<A: ?Sized>: Serialize {
    /// The part, for making tags.
    fn as_key(&self) -> &A;

    #[doc(hidden)]
    fn identify_generic(&self, _: &mut Identity) {}
}

macro_rules! as_key {
    ($([$($generics:tt)*] $from:ty => $part:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> AsKey<$part> for $from {
            fn as_key(&self) -> &$part {
                self
            }
        }
    )*};
}

as_key! {
    [A: Serialize + ?Sized] A => A;
    [A: Serialize + ?Sized] &A => A;
    [] String => str;
    [] &String => str;
    [T: Serialize] Vec<T> => [T];
    [T: Serialize] &Vec<T> => [T];
}

#[diagnostic::do_not_recommend]
impl<T, const N: usize> AsKey<[T]> for &[T; N]
where
    [T; N]: Serialize,
{
    fn as_key(&self) -> &[T] {
        *self
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + std::hash::Hash + ?Sized> AsKey<AnyKey> for T {
    fn as_key(&self) -> &AnyKey {
        &AnyKey
    }

    fn identify_generic(&self, identity: &mut Identity) {
        identity.add_generic::<T, Hashed>(self);
    }
}

/// The parts of a key, as a tuple of [`Part`]s.
pub trait KeyParts: crate::sealed::Sealed {
    /// Adds the key's tags to a call.
    #[doc(hidden)]
    type Tagger: Copy + Send + Sync;
    /// Writes the identity of the parts that are not generic.
    #[doc(hidden)]
    type Identifier: Copy + Send + Sync;
}

/// The cache of a `#[cached]` function.
///
/// `invalidate`, `invalidate_on_drop`, `put` and `inspect` take the parts of the key, in order, and
/// behave as on [`Cache`](crate::Cache).
pub struct Handle<K: KeyParts, V> {
    engine: Arc<Engine>,
    tagger: u32,
    tag: K::Tagger,
    identify: K::Identifier,
    value: PhantomData<fn(V) -> V>,
}

impl<K: KeyParts, V> Handle<K, V> {
    #[doc(hidden)]
    pub fn new(engine: Arc<Engine>, tagger: u32, tag: K::Tagger, identify: K::Identifier) -> Self {
        Self { engine, tagger, tag, identify, value: PhantomData }
    }

    #[doc(hidden)]
    pub fn __store(&self) -> &Self {
        self
    }
}

impl<K: KeyParts, V: Value> Handle<K, V> {
    /// Invalidates every key, on every node.
    pub async fn clear(&self) -> Result<(), Error> {
        self.engine.clearing().finish().await
    }

    /// What the cache has done on this node.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        self.engine.name()
    }
}

impl<K: KeyParts, V: Value> HasEngine for Handle<K, V> {
    type Value = V;

    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn tagger(&self) -> u32 {
        self.tagger
    }
}

macro_rules! handle {
    ($(#[$attr:meta])* $($arg:ident: $given:ident as $part:ident),*) => {
        impl<$($part: ?Sized),*> crate::sealed::Sealed for ($(Part<$part>,)*) {}

        impl<$($part: ?Sized),*> KeyParts for ($(Part<$part>,)*) {
            type Tagger = fn(Call $(, &$part)*) -> Call;
            type Identifier = fn(&mut Identity $(, &$part)*);
        }

        impl<$($part: ?Sized, $given: AsKey<$part> + ?Sized,)* V: Value> Store<($(&$given,)*)> for Handle<($(Part<$part>,)*), V> {
            fn call(&self, ($($arg,)*): ($(&$given,)*), identify: Identify<'_>) -> Call {
                (self.tag)(self.engine.call(&Parts(($($arg,)*)), identify) $(, $arg.as_key())*)
            }
        }

        $(#[$attr])*
        #[allow(clippy::too_many_arguments)]
        impl<$($part: ?Sized,)* V: Value> Handle<($(Part<$part>,)*), V> {
            fn call_for(&self $(, $arg: &impl AsKey<$part>)*) -> Call {
                self.call(($($arg,)*), &|identity| {
                    (self.identify)(identity $(, $arg.as_key())*);
                    $($arg.identify_generic(identity);)*
                })
            }

            /// Drops the key's entry on every node.
            pub async fn invalidate(&self $(, $arg: impl AsKey<$part>)*) -> Result<(), Error> {
                self.invalidate_on_drop($($arg),*).finish().await
            }

            /// Invalidates the key when the guard is finished or dropped.
            pub fn invalidate_on_drop(&self $(, $arg: impl AsKey<$part>)*) -> Invalidation {
                self.engine.invalidation(Call::new(&Parts(($(&$arg,)*))))
            }

            /// Invalidates the key, and keeps `value` for it unless the policy declines that.
            ///
            /// The body does not run, so the value has `tags` and `tags_from`, but no dependencies.
            pub async fn put(&self, $($arg: impl AsKey<$part>,)* value: V) -> Result<(), Error> {
                let put = self.engine.put(self.call_for($(&$arg),*), &value);
                put.await
            }

            /// Where the key's value is, how old it is, and who is loading it.
            pub async fn inspect(&self $(, $arg: impl AsKey<$part>)*) -> Result<Inspection, Error> {
                let call = self.call_for($(&$arg),*);
                self.engine.inspect(call).await
            }
        }
    };
}

/// Calls a macro for each number of parts, and hides all but one and two from the docs.
macro_rules! for_each_arity {
    ($apply:ident) => {
        $apply!(#[doc(hidden)]);
        $apply!(a: GA as A);
        $apply!(a: GA as A, b: GB as B);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E, f: GF as F);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E, f: GF as F, g: GG as G);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E, f: GF as F, g: GG as G, h: GH as H);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E, f: GF as F, g: GG as G, h: GH as H, i: GI as I);
        $apply!(#[doc(hidden)] a: GA as A, b: GB as B, c: GC as C, d: GD as D, e: GE as E, f: GF as F, g: GG as G, h: GH as H, i: GI as I, j: GJ as J);
    };
}

pub(crate) use for_each_arity;

for_each_arity!(handle);

impl<K: KeyParts, V> Clone for Handle<K, V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), ..*self }
    }
}

impl<K: KeyParts, V> fmt::Debug for Handle<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.engine).finish()
    }
}
