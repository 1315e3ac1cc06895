//! The layer, and its options.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use cache_core::{Backend, Limiter, RateLimiter};
use http::request::Parts;
use serde::Serialize;
use tower::Layer;

use super::ConcurrencyLimit;
use super::gate::{Gate, Limits};
use crate::binding::Binding;
use crate::kind;
use crate::sealed::Sealed;
#[cfg(feature = "grpc")]
use crate::web::Methods;

/// What a limit's closures see of a request.
pub trait Subject: Sealed {
    /// The request, or its head.
    type Request;
}

/// The protocol of a limit on HTTP or gRPC requests.
#[derive(Debug)]
pub enum LimitWeb {}

impl Sealed for LimitWeb {}

impl Subject for LimitWeb {
    type Request = Parts;
}

/// The protocol of a limit on requests of any type `R`.
#[derive(Debug)]
pub struct LimitByKey<R>(PhantomData<fn(R)>);

impl<R> Sealed for LimitByKey<R> {}

impl<R> Subject for LimitByKey<R> {
    type Request = R;
}

/// Lets only so many requests in the whole fleet be in progress at a time. Its methods are on [`LimitLayer`].
///
/// Unlike tower's layer of this name, it counts across processes, and it refuses or queues a
/// request in `call` instead of holding back `poll_ready`. Layers and `Limiter`s with one name
/// share one limit.
///
/// ```
/// # use std::time::Duration;
/// let partner = cache_tower::ConcurrencyLimitLayer::http("partner", 3)
///     .rate(50, Duration::from_secs(1))
///     .queue(Duration::from_secs(2));
/// ```
pub type ConcurrencyLimitLayer<P = LimitWeb> = LimitLayer<P, kind::Concurrency>;

/// Admits only so many requests in the whole fleet in any window of a period. Its methods are on
/// [`LimitLayer`]. Layers and `RateLimiter`s with one name share one rate.
///
/// ```
/// # use std::time::Duration;
/// let logins = cache_tower::RateLimitLayer::http("logins", 5, Duration::from_secs(60))
///     .key(|request| request.headers.get("x-account").map(|account| account.as_bytes().to_vec()));
/// ```
pub type RateLimitLayer<P = LimitWeb> = LimitLayer<P, kind::Rate>;

/// What [`ConcurrencyLimitLayer`] and [`RateLimitLayer`] are.
///
/// A request over the limit gets 429 with `Retry-After`, or `RESOURCE_EXHAUSTED` for gRPC. If Redis
/// cannot be asked, it gets 503 or `UNAVAILABLE`.
#[must_use]
pub struct LimitLayer<P: Subject, K>(pub(crate) Arc<Gate<P::Request>>, PhantomData<fn() -> K>);

impl ConcurrencyLimitLayer<LimitWeb> {
    /// Limits HTTP requests. A permit lasts until the response's body ends or is dropped, and for
    /// the limiter's `max_hold` at most.
    pub fn http(name: impl Into<String>, max: u32) -> Self {
        Self::new(name.into(), Some(max))
    }

    /// Limits these gRPC methods together, on a tonic server or channel.
    #[cfg(feature = "grpc")]
    pub fn grpc(
        methods: impl IntoIterator<Item: AsRef<str>>,
        name: impl Into<String>,
        max: u32,
    ) -> Self {
        Self::http(name, max).change(|gate| gate.methods = Methods::only(methods))
    }
}

impl RateLimitLayer<LimitWeb> {
    /// Limits HTTP requests.
    pub fn http(name: impl Into<String>, limit: u32, period: Duration) -> Self {
        Self::new(name.into(), None).rate(limit, period)
    }

    /// Limits these gRPC methods together, on a tonic server or channel.
    #[cfg(feature = "grpc")]
    pub fn grpc(
        methods: impl IntoIterator<Item: AsRef<str>>,
        name: impl Into<String>,
        limit: u32,
        period: Duration,
    ) -> Self {
        Self::http(name, limit, period).change(|gate| gate.methods = Methods::only(methods))
    }
}

impl<R> ConcurrencyLimitLayer<LimitByKey<R>> {
    /// Limits any service whose error is `From<LimitError>`, as `BoxError` is. Add
    /// [`key`](Self::key) for a limit for each key.
    pub fn by_key(name: impl Into<String>, max: u32) -> Self {
        Self::new(name.into(), Some(max))
    }
}

impl<R> RateLimitLayer<LimitByKey<R>> {
    /// Limits any service whose error is `From<LimitError>`, as `BoxError` is.
    pub fn by_key(name: impl Into<String>, limit: u32, period: Duration) -> Self {
        Self::new(name.into(), None).rate(limit, period)
    }
}

impl<P: Subject> ConcurrencyLimitLayer<P> {
    /// What an operator sees of each permit.
    pub fn label<L: AsRef<str>>(
        self,
        label: impl Fn(&P::Request) -> L + Send + Sync + 'static,
    ) -> Self {
        let refine = move |limits: &mut Limits, request: &P::Request| {
            limits.permits = limits.permits.as_ref().map(|permits| permits.label(label(request)))
        };
        self.change(|gate| gate.label = Some(Arc::new(refine)))
    }

    /// Sets the limiter's other options: `.options(|limiter| limiter.fallback(1).max_queue(50))`.
    pub fn options(self, set: impl Fn(&Limiter) -> Limiter + Send + Sync + 'static) -> Self {
        let set =
            move |limits: &mut Limits, _: &()| limits.permits = limits.permits.as_ref().map(&set);
        self.change(|gate| gate.options.push(Arc::new(set)))
    }

    /// The limit, for an operator's use.
    pub fn limiter(&self) -> Limiter {
        let Gate { name, binding, .. } = &*self.0;
        self.0.base().permits.clone().unwrap_or_else(|| binding.get().limiter(name, u32::MAX))
    }
}

impl<P: Subject, K> LimitLayer<P, K> {
    pub(crate) fn new(name: String, max: Option<u32>) -> Self {
        Self(Arc::new(Gate::new(name, max)), PhantomData)
    }

    pub(crate) fn change<To>(
        self,
        change: impl FnOnce(&mut Gate<P::Request>),
    ) -> LimitLayer<P, To> {
        let mut gate = self.0.copy();
        change(&mut gate);
        LimitLayer(Arc::new(gate), PhantomData)
    }

    /// Admits at most `limit` requests in the fleet in any window of `period`. A request takes its
    /// permit first, if it needs one.
    pub fn rate(self, limit: u32, period: Duration) -> Self {
        self.change(|gate| gate.rate = Some((limit, period)))
    }

    /// While Redis fails, lets each node give out this many permits, and admit as many in each
    /// period, instead of none.
    pub fn fallback(self, per_node: u32) -> Self {
        let set = move |limits: &mut Limits, _: &()| {
            limits.permits = limits.permits.as_ref().map(|permits| permits.fallback(per_node));
            limits.rate = limits.rate.as_ref().map(|rate| rate.fallback(per_node));
        };
        self.change(|gate| gate.options.push(Arc::new(set)))
    }

    /// Lets a request wait its turn for up to this long.
    pub fn queue(self, timeout: Duration) -> Self {
        self.change(|gate| gate.wait = timeout)
    }

    /// Gives each key, such as a tenant, a limit of its own. If the key is an `Option`, the
    /// requests without one share a limit.
    pub fn key<Key: Serialize>(
        self,
        key: impl Fn(&P::Request) -> Key + Send + Sync + 'static,
    ) -> Self {
        let refine = move |limits: &mut Limits, request: &P::Request| {
            let key = key(request);
            limits.permits = limits.permits.as_ref().map(|permits| permits.for_key(&key));
            limits.rate = limits.rate.as_ref().map(|rate| rate.for_key(&key));
        };
        self.change(|gate| gate.key = Some(Arc::new(refine)))
    }

    /// Uses this backend instead of the default, for the layer and for the service inside it.
    pub fn backend(self, backend: Backend) -> Self {
        self.change(|gate| gate.binding = Binding::to(backend))
    }

    /// The rate, if there is one, for an operator's use.
    pub fn rate_limiter(&self) -> Option<RateLimiter> {
        self.0.base().rate.clone()
    }
}

impl<S, P: Subject, K> Layer<S> for LimitLayer<P, K> {
    type Service = ConcurrencyLimit<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        ConcurrencyLimit { inner, gate: Some(self.0.clone()) }
    }
}

impl<P: Subject, K> Clone for LimitLayer<P, K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<P: Subject, K> fmt::Debug for LimitLayer<P, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitLayer")
            .field("name", &self.0.name)
            .field("max", &self.0.max)
            .field("rate", &self.0.rate)
            .finish_non_exhaustive()
    }
}
