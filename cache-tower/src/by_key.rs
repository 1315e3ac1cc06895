//! Caching for any service whose requests have a key and whose responses can be serialized.

use std::marker::PhantomData;
use std::sync::Arc;

use cache_core::adapter::Call;
use cache_core::{Amount, Error, KeyPart, Lookup, Policy, Value, WaitTimeout};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower::{Service, ServiceExt};

use crate::cache::{Exchange, Loaded, Protocol, Serve, Served, Spec, Turn, drive};
use crate::{
    CacheHandle, CacheLayer, CacheService, NegativeCacheLayer, QuotaCacheLayer, ResponseFuture,
    StrategyLayer,
};

type KeyOf<R, K> = Arc<dyn Fn(&R) -> Option<K> + Send + Sync>;
type Tagger<K> = Arc<dyn Fn(&K, Call) -> Call + Send + Sync>;

/// The protocol of the `by_key` layers: requests `R` have keys `K`, and responses are `V`.
pub struct ByKey<R, K, V, T = WaitsItsTurn> {
    key: KeyOf<R, K>,
    identify: fn(&K, &mut cache_core::adapter::Identity),
    tagger: Option<Tagger<K>>,
    types: PhantomData<fn() -> (V, T)>,
}

/// Under `lock`, a caller waits for as long as it takes, so the service's error can be any type.
#[derive(Debug)]
pub enum WaitsItsTurn {}

/// Under `lock`, a caller gets [`WaitTimeout`] as the service's error.
#[derive(Debug)]
pub enum TimesOut {}

/// What becomes of a caller who has waited for `wait`.
pub trait OnTimeout<E>: 'static {
    /// Its error, if it gets one.
    const ERROR: Option<fn(WaitTimeout) -> E>;
}

impl<E> OnTimeout<E> for WaitsItsTurn {
    const ERROR: Option<fn(WaitTimeout) -> E> = None;
}

impl<E: From<WaitTimeout>> OnTimeout<E> for TimesOut {
    const ERROR: Option<fn(WaitTimeout) -> E> = Some(E::from);
}

/// What a response must be to be cached by key.
pub trait Keepable: Value + Serialize + DeserializeOwned {}

impl<V: Value + Serialize + DeserializeOwned> Keepable for V {}

fn layer<R: 'static, K: KeyPart<M> + 'static, V: Keepable, Kind, M>(
    name: &str,
    key: impl Fn(&R) -> Option<K> + Send + Sync + 'static,
    policy: Policy<V>,
) -> StrategyLayer<ByKey<R, K, V>, Kind> {
    StrategyLayer::new(Spec::new(
        ByKey { key: Arc::new(key), identify: K::identify, tagger: None, types: PhantomData },
        policy,
    ))
    .name(name)
}

impl<R: 'static, K: Serialize + 'static, V: Keepable> CacheLayer<ByKey<R, K, V>> {
    /// Caches any service's responses by the key of their request. A request without a key goes
    /// straight through. The service's response and error types stay as they are.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use cache_tower::CacheLayer;
    /// let policy = cache_core::Policy::ttl(Duration::from_secs(60));
    /// let resolver = tower::ServiceBuilder::new()
    ///     .layer(CacheLayer::by_key("lengths", |name: &String| Some(name.clone()), policy))
    ///     .service_fn(async |name: String| std::io::Result::Ok(name.len()));
    /// # let _ = tower::ServiceExt::oneshot(resolver, String::new());
    /// ```
    pub fn by_key<M>(
        name: &str,
        key: impl Fn(&R) -> Option<K> + Send + Sync + 'static,
        policy: Policy<V>,
    ) -> Self
    where
        K: KeyPart<M>,
    {
        layer(name, key, policy)
    }
}

impl<R: 'static, K: Serialize + 'static, V: Keepable> QuotaCacheLayer<ByKey<R, K, V>> {
    /// Like [`CacheLayer::by_key`], for responses that have an amount.
    pub fn by_key<N: Amount, M>(
        name: &str,
        key: impl Fn(&R) -> Option<K> + Send + Sync + 'static,
        amount: impl Fn(&V) -> N + Send + Sync + 'static,
    ) -> Self
    where
        K: KeyPart<M>,
    {
        layer(name, key, Policy::quota(amount))
    }
}

impl<R: 'static, K: Serialize + 'static, V: Keepable> NegativeCacheLayer<ByKey<R, K, V>> {
    /// Like [`CacheLayer::by_key`], but keeps only `None` and the responses that `empty` accepts.
    pub fn by_key<M>(
        name: &str,
        key: impl Fn(&R) -> Option<K> + Send + Sync + 'static,
        empty: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self
    where
        K: KeyPart<M>,
    {
        layer(name, key, Policy::negative(empty))
    }
}

impl<R: 'static, K: 'static, V: Keepable, T: 'static, Kind> StrategyLayer<ByKey<R, K, V, T>, Kind> {
    /// Gives each entry tags, for `Backend::invalidate_tag`.
    pub fn tags<I: IntoIterator<Item: AsRef<str>>>(
        self,
        tags: impl Fn(&K) -> I + Send + Sync + 'static,
    ) -> Self {
        self.change(|spec| {
            spec.protocol.tagger = Some(Arc::new(move |key, call| call.tagged(1, tags(key))))
        })
    }

    /// Under `lock`, makes a caller give up after `wait`, for a service whose error is
    /// `From<WaitTimeout>`. Otherwise it waits its turn.
    pub fn time_out(self) -> StrategyLayer<ByKey<R, K, V, TimesOut>, Kind> {
        let Spec { protocol: ByKey { key, identify, tagger, .. }, policy, name, binding, place } =
            self.shared.spec.clone();
        StrategyLayer::new(Spec {
            protocol: ByKey { key, identify, tagger, types: PhantomData },
            policy,
            name,
            binding,
            place,
        })
    }
}

impl<R: 'static, K: 'static, V: Keepable, T: 'static> CacheHandle<ByKey<R, K, V, T>> {
    /// Drops the key's entry on every node.
    pub async fn invalidate<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Result<(), Error> {
        self.0.on("").engine.invalidation(Call::new(key)).finish().await
    }

    /// Drops every entry on every node.
    pub async fn clear(&self) -> Result<(), Error> {
        self.0.on("").engine.clearing().finish().await
    }
}

impl<R, K, V, T> Clone for ByKey<R, K, V, T> {
    fn clone(&self) -> Self {
        Self {
            key: self.key.clone(),
            identify: self.identify,
            tagger: self.tagger.clone(),
            types: PhantomData,
        }
    }
}

impl<R, K, V, T> crate::sealed::Sealed for ByKey<R, K, V, T> {}

impl<R: 'static, K: 'static, V: Keepable, T: 'static> Protocol for ByKey<R, K, V, T> {
    type Value = V;
    type Key = K;

    fn adopts() -> bool {
        cache_core::adapter::is_plain(std::any::type_name::<K>())
    }

    fn prefix(&self, policy: &Policy<V>) -> String {
        format!("key:{}", policy.strategy().as_str())
    }
}

impl<S, R, K, V, T> Serve<S, R> for ByKey<R, K, V, T>
where
    S: Service<R, Response = V, Error: Send, Future: Send> + Clone + Send + 'static,
    R: Send + 'static,
    K: Serialize + 'static,
    V: Keepable,
    T: OnTimeout<S::Error>,
{
    type Response = V;
    type Error = S::Error;

    fn serve(
        CacheService { shared, inner, .. }: &CacheService<S, Self>,
        request: R,
    ) -> ResponseFuture<V, S::Error> {
        let bound = shared.on("");
        let (protocol, engine) = (&bound.protocol, &bound.engine);
        let key = (protocol.key)(&request);
        if let Some(value) = key.as_ref().and_then(|key| {
            engine.hit(
                key,
                &|identity| (protocol.identify)(key, identity),
                protocol.tagger.is_some().into(),
            )
        }) {
            return ResponseFuture::ready(value);
        }
        let call = key.map(|key| {
            protocol
                .tagger
                .iter()
                .fold(
                    engine.call(&key, &|identity| (protocol.identify)(&key, identity)),
                    |call, tag| tag(&key, call),
                )
                .may_time_out(T::ERROR.is_some())
        });
        let (engine, exchange) = (engine.clone(), Plain(inner.clone(), request));
        ResponseFuture::within(&bound.backend, async move {
            let step = match call {
                Some(call) => engine.begin(call).await,
                None => engine.pass(),
            };
            match drive(step, exchange, |_| true).await {
                Served::Cached(hit) => Ok(hit.value),
                Served::Origin { output, .. } => output,
                Served::TimedOut(Plain(inner, request)) => match T::ERROR {
                    Some(error) => Err(error(WaitTimeout)),
                    None => inner.oneshot(request).await,
                },
            }
        })
    }
}

struct Plain<S, R>(S, R);

impl<S, R> Exchange for Plain<S, R>
where
    S: Service<R, Response: Value, Error: Send, Future: Send> + Send + 'static,
    R: Send + 'static,
{
    type Value = S::Response;
    type Response = S::Response;
    type Error = S::Error;

    async fn load(
        self,
        turn: Turn<S::Response>,
    ) -> (Result<S::Response, S::Error>, Loaded<S::Response>) {
        let output = self.0.oneshot(self.1).await;
        let loaded = match &output {
            Ok(_) if turn.is_uncached => Loaded::Withheld,
            Ok(response) => Loaded::Value(response.clone()),
            Err(_) => Loaded::Failed,
        };
        (output, loaded)
    }
}
