//! The caching layer, under its three names.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use cache_core::{Backend, Policy, Stats};
use tower::Layer;

use super::{CacheService, Protocol, Shared, Spec};
use crate::Http;
use crate::binding::Binding;

/// Tells apart the layers that are one type, and differ in their constructors.
pub mod kind {
    /// Marks [`CacheLayer`](crate::CacheLayer).
    #[derive(Debug)]
    pub enum Any {}

    /// Marks [`QuotaCacheLayer`](crate::QuotaCacheLayer).
    #[derive(Debug)]
    pub enum Quota {}

    /// Marks [`NegativeCacheLayer`](crate::NegativeCacheLayer).
    #[derive(Debug)]
    pub enum Negative {}

    /// Marks [`ConcurrencyLimitLayer`](crate::ConcurrencyLimitLayer).
    #[derive(Debug)]
    pub enum Concurrency {}

    /// Marks [`RateLimitLayer`](crate::RateLimitLayer).
    #[derive(Debug)]
    pub enum Rate {}
}

/// Caches responses by any [`Policy`]. Its methods are on [`StrategyLayer`].
///
/// ```
/// # use std::time::Duration;
/// # use cache_tower::{Audience, CacheLayer};
/// let policy = cache_core::Policy::refresh(Duration::from_secs(60), Duration::from_secs(600));
/// let products = CacheLayer::http(Audience::Public, policy).tags(["product:{id}"]);
/// let app: axum::Router = axum::Router::new().route("/products/{id}", axum::routing::get(async || "tea").layer(products));
/// ```
///
/// The manual says [what is kept and what invalidates it](cache_core::manual::layers), and the same
/// [for gRPC](cache_core::manual::grpc).
pub type CacheLayer<P = Http> = StrategyLayer<P, kind::Any>;

/// Keeps a response for as long as the amount in it should last. Its methods are on [`StrategyLayer`].
///
/// ```
/// # use cache_tower::{Audience, QuotaCacheLayer};
/// let quota = QuotaCacheLayer::http(Audience::header("x-api-key"), "/remaining")
///     .policy(|policy| policy.live_below(10).per_second(50));
/// ```
pub type QuotaCacheLayer<P = Http> = StrategyLayer<P, kind::Quota>;

/// Keeps only the responses that say there is nothing. Its methods are on [`StrategyLayer`].
///
/// ```
/// # use cache_tower::{Audience, NegativeCacheLayer};
/// let coupons = NegativeCacheLayer::http(Audience::cookie("session")).empty(|response| response.body() == "[]");
/// ```
pub type NegativeCacheLayer<P = Http> = StrategyLayer<P, kind::Negative>;

/// What [`CacheLayer`], [`QuotaCacheLayer`] and [`NegativeCacheLayer`] are.
///
/// Its service is always ready, and readies the inner one only for a miss. So hits are served
/// while the inner service is saturated, and backpressure or load shedding goes inside it.
#[must_use]
pub struct StrategyLayer<P: Protocol, K> {
    pub(crate) shared: Arc<Shared<P>>,
    kind: PhantomData<fn() -> K>,
}

impl<P: Protocol, K> StrategyLayer<P, K> {
    pub(crate) fn new(spec: Spec<P>) -> Self {
        Self { shared: Shared::new(spec), kind: PhantomData }
    }

    pub(crate) fn change(self, change: impl FnOnce(&mut Spec<P>)) -> Self {
        let mut spec = self.shared.spec.clone();
        change(&mut spec);
        spec.place = spec.place.again(&spec.binding);
        Self::new(spec)
    }

    /// Names the cache. By default each route has one, named like `http:ttl:/products/{id}`, whose
    /// entries it shares only with the same layer of the same program. Layers of one name share all.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.change(|spec| spec.name = Some(name.into()))
    }

    /// Uses this backend instead of the default, for the layer and for the service inside it.
    pub fn backend(self, backend: Backend) -> Self {
        self.change(|spec| spec.binding = Binding::to(backend))
    }

    /// Changes the policy's options: `.policy(|policy| policy.live_below(10))`.
    pub fn policy(self, change: impl FnOnce(Policy<P::Value>) -> Policy<P::Value>) -> Self {
        self.change(|spec| spec.policy = change(spec.policy.clone()))
    }

    /// The longest time that a response is kept.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.policy(|policy| policy.ttl(ttl))
    }

    /// For invalidating from code, and for stats. Take it after the last option is set.
    pub fn handle(&self) -> CacheHandle<P> {
        CacheHandle(self.shared.clone())
    }
}

impl<S, P: Protocol, K> Layer<S> for StrategyLayer<P, K> {
    type Service = CacheService<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        CacheService { inner, shared: self.shared.clone(), id: self.shared.next_service() }
    }
}

impl<P: Protocol, K> Clone for StrategyLayer<P, K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), kind: PhantomData }
    }
}

impl<P: Protocol, K> fmt::Debug for StrategyLayer<P, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StrategyLayer")
            .field("policy", &self.shared.spec.policy)
            .finish_non_exhaustive()
    }
}

/// A layer's caches, for the code that changes what they hold.
#[derive(Clone)]
pub struct CacheHandle<P: Protocol = Http>(pub(crate) Arc<Shared<P>>);

impl<P: Protocol> CacheHandle<P> {
    /// What the layer has done on this node, over all its routes.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }
}

impl<P: Protocol> fmt::Debug for CacheHandle<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheHandle").finish_non_exhaustive()
    }
}
