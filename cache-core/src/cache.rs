//! A cache with typed keys, for use without macros.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;

use futures::FutureExt;
use serde::Serialize;

use crate::engine::{Call, Engine};
use crate::front::{Begun, Many, Miss, by_policy};
use crate::key::Hashed;
use crate::{Error, Inspection, Invalidation, KeyPart, Lookup, Stats, Value, WaitTimeout};

type Tagger<K> = Arc<dyn Fn(&K, Call) -> Call + Send + Sync>;

/// A named cache from `K` to `V`. Make one with [`Backend::cache`](crate::Backend::cache).
///
/// ```
/// use std::time::Duration;
/// use cache_core::{Backend, Cache, Policy};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # async fn read_name(id: u64) -> std::io::Result<String> { Ok("Ada".into()) }
/// let names: Cache<u64, String> = Backend::memory().cache("names", Policy::ttl(Duration::from_secs(60)));
/// let name = names.get_or_load(&7, || read_name(7)).await?;
/// names.invalidate(&7).await?;
/// # Ok(()) }
/// ```
pub struct Cache<K, V> {
    engine: Arc<Engine>,
    tagger: Option<Tagger<K>>,
    types: PhantomData<fn(&K) -> V>,
}

impl<K, V: Value> Cache<K, V> {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { engine, tagger: None, types: PhantomData }
    }

    /// Gives each entry tags, for [`Backend::invalidate_tag`](crate::Backend::invalidate_tag).
    ///
    /// Every handle to this cache that has tags must make the same ones.
    #[must_use]
    pub fn tags<T>(mut self, tags: impl Fn(&K) -> T + Send + Sync + 'static) -> Self
    where
        T: IntoIterator<Item: AsRef<str>>,
    {
        self.tagger = Some(Arc::new(move |key, call| call.tagged(1, tags(key))));
        self
    }

    /// The cached value, or else what `load` returns. Concurrent calls share one load in the
    /// fleet. An error is never kept or shared.
    ///
    /// Under `refresh`, the caller that finds the value stale reloads it, and gets the stale value
    /// if that fails. Under `lock`, a caller waits its turn for as long as it takes.
    #[inline]
    pub async fn get_or_load<Q, E, F, M>(&self, key: &Q, load: impl FnOnce() -> F) -> Result<V, E>
    where
        Q: Lookup<K> + KeyPart<M> + ?Sized,
        E: 'static,
        F: Future<Output = Result<V, E>>,
    {
        match self.hit(key) {
            Some(value) => Ok(value),
            None => {
                Miss::<V>::new(&self.engine, self.call(key))
                    .load(async { load().await }, by_policy, None)
                    .await
            }
        }
    }

    /// Like [`get_or_load`](Self::get_or_load), but under `lock` it gives up after `wait`.
    #[inline]
    pub async fn try_get_or_load<Q, E, F, M>(
        &self,
        key: &Q,
        load: impl FnOnce() -> F,
    ) -> Result<V, E>
    where
        Q: Lookup<K> + KeyPart<M> + ?Sized,
        E: From<WaitTimeout> + 'static,
        F: Future<Output = Result<V, E>>,
    {
        match self.hit(key) {
            Some(value) => Ok(value),
            None => {
                let miss = Miss::<V>::new(&self.engine, self.call(key).may_time_out(true));
                miss.load(async { load().await }, by_policy, Some(E::from)).await
            }
        }
    }

    /// Like [`get_or_load`](Self::get_or_load), but under `refresh` a stale value is returned at
    /// once, and `load` runs in the background. If the caller leaves during a load, one who waits for
    /// it takes it on.
    #[inline]
    pub async fn get_or_refresh<Q, E, F, M>(
        &self,
        key: &Q,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V, E>
    where
        Q: Lookup<K> + KeyPart<M> + ?Sized,
        E: 'static,
        F: Future<Output = Result<V, E>> + Send + 'static,
    {
        if let Some(value) = self.hit(key) {
            return Ok(value);
        }
        let load = async move { load().await };
        match Miss::<V>::new(&self.engine, self.call(key)).or_stale().await {
            Begun::Stale(value, refresh) => {
                refresh.spawn(Box::new(|ticket| {
                    Box::pin(Miss::<V>::of_ticket(ticket).load(load, by_policy, None).map(drop))
                }));
                Ok(value)
            }
            Begun::Other(miss) => Box::pin(miss.hand_on(load)).await,
        }
    }

    /// Drops the key's entry on every node. Once this returns, no call that starts on this node
    /// gets a value whose load began before it.
    ///
    /// # Errors
    ///
    /// [`Error::Unconfirmed`] if Redis has not confirmed it; it is then retried in the background.
    pub async fn invalidate<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Result<(), Error> {
        self.invalidate_on_drop(key).finish().await
    }

    /// Invalidates the key when the guard is finished or dropped.
    pub fn invalidate_on_drop<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Invalidation {
        self.engine.invalidation(Call::new(key))
    }

    /// Invalidates the key, and keeps `value` for it unless the policy declines that.
    ///
    /// No loader runs, so the value has the key's tags and those of `tags_from`, but no dependencies.
    pub async fn put<Q: Lookup<K> + KeyPart<M> + ?Sized, M>(
        &self,
        key: &Q,
        value: V,
    ) -> Result<(), Error> {
        let put = self.engine.put(self.call(key), &value);
        put.await
    }

    /// Invalidates every key, on every node.
    pub async fn clear(&self) -> Result<(), Error> {
        self.engine.clearing().finish().await
    }

    /// Where the key's value is, how old it is, and who is loading it.
    pub async fn inspect<Q: Lookup<K> + KeyPart<M> + ?Sized, M>(
        &self,
        key: &Q,
    ) -> Result<Inspection, Error> {
        self.engine.inspect(self.call(key)).await
    }

    /// What the cache has done on this node.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        self.engine.name()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    #[inline(always)]
    pub(crate) fn tagger(&self) -> u32 {
        self.tagger.is_some().into()
    }

    #[inline(always)]
    fn hit<Q: Serialize + KeyPart<M> + ?Sized, M>(&self, key: &Q) -> Option<V> {
        self.engine.hit(key, &|identity| key.identify(identity), self.tagger())
    }

    fn call<Q: Lookup<K> + KeyPart<M> + ?Sized, M>(&self, key: &Q) -> Call {
        self.tag(self.engine.call(key, &|identity| key.identify(identity)), || key.to_key())
    }

    pub(crate) fn tag<B: Borrow<K>>(&self, call: Call, key: impl FnOnce() -> B) -> Call {
        match &self.tagger {
            Some(tagger) => tagger(key().borrow(), call),
            None => call,
        }
    }
}

impl<K: Serialize + Clone + Eq + Hash, V: Value> Cache<K, Option<V>> {
    /// The values of those `keys` that have one. `load` gets only the missing keys, each once, and
    /// a key that it leaves out is kept as `None`, for `empty_ttl`.
    ///
    /// A key that another caller is loading is waited for. Only if that load gives nothing to
    /// share does `load` run again.
    pub async fn get_many_or_load<S, E, F>(
        &self,
        keys: &[K],
        load: impl FnMut(Vec<K>) -> F,
    ) -> Result<HashMap<K, V, S>, E>
    where
        S: BuildHasher + Default,
        E: 'static,
        F: Future<Output = Result<HashMap<K, V, S>, E>>,
    {
        let (many, calls) = Many::look_up(
            keys,
            |key| self.hit::<K, Hashed>(key),
            |key| self.call::<K, Hashed>(key),
        );
        Ok(many.complete((&self.engine, calls), load, by_policy, false).await?.0)
    }
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), tagger: self.tagger.clone(), types: PhantomData }
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.engine).finish()
    }
}
