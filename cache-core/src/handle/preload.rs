//! What `NAME_cache()` returns under the `preload` strategy.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::for_each_arity;
use super::store::Whole;
use crate::front::Returns;
use crate::preload::Preload;
use crate::{Error, Invalidation, LoadError, Stats, Value};

/// The value of a `#[cached(strategy = "preload")]` function, which takes `Args` and returns `R`.
pub struct PreloadHandle<'a, Args, R, V> {
    preload: Arc<Preload<V>>,
    body: fn(Args) -> BoxFuture<'a, R>,
}

impl<'a, Args, R, V: Value> PreloadHandle<'a, Args, R, V> {
    #[doc(hidden)]
    pub fn new(preload: Arc<Preload<V>>, body: fn(Args) -> BoxFuture<'a, R>) -> Self {
        Self { preload, body }
    }

    #[doc(hidden)]
    pub fn __store(&self) -> &Self {
        self
    }

    /// Drops the value on every node, so that the next call loads it.
    pub async fn clear(&self) -> Result<(), Error> {
        self.preload.clear().await
    }

    /// What the function has done on this node.
    pub fn stats(&self) -> Stats {
        self.preload.stats()
    }
}

impl<Args, R, V: Value> Whole for PreloadHandle<'_, Args, R, V> {
    fn clearing(&self) -> Invalidation {
        self.preload.clearing()
    }

    fn tag_invalidation(&self, tag: &str) -> Invalidation {
        Invalidation::of_tag(self.preload.hub(), tag)
    }
}

macro_rules! reload {
    ($(#[$attr:meta])* $($arg:ident: $given:ident as $part:ident),*) => {
        $(#[$attr])*
        #[allow(clippy::too_many_arguments)]
        impl<$($part,)* R: Returns<V>, V: Value> PreloadHandle<'_, ($($part,)*), R, V> {
            /// Runs the function's body with these arguments, and replaces the value on every node.
            /// Readers get the old value meanwhile, and keep it if this fails.
            pub async fn reload(&self $(, $arg: $part)*) -> Result<(), LoadError<R::Error>> {
                let load = (self.body)(($($arg,)*));
                self.preload.reload(async { load.await.into_result() }).await
            }
        }
    };
}

for_each_arity!(reload);

impl<Args, R, V> fmt::Debug for PreloadHandle<'_, Args, R, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreloadHandle").finish_non_exhaustive()
    }
}
