//! The layer, and its options.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cache_core::{Backend, Limiter};
use http::request::Parts;
use serde::Serialize;
use tower::Layer;

use super::ConcurrencyLimit;
use crate::binding::Binding;

/// What a limit's closures see of a request.
pub trait Subject {
    /// The request, or its head.
    type Request;
}

/// The protocol of a limit on HTTP or gRPC requests.
#[derive(Debug)]
pub enum LimitWeb {}

impl Subject for LimitWeb {
    type Request = Parts;
}

/// The protocol of a limit on requests of any type `R`.
#[derive(Debug)]
pub struct LimitByKey<R>(PhantomData<fn(R)>);

impl<R> Subject for LimitByKey<R> {
    type Request = R;
}

type Refine<R> = Arc<dyn Fn(&Limiter, &R) -> Limiter + Send + Sync>;

/// What the services of one layer share.
pub(crate) struct Gate<R> {
    name: String,
    max: u32,
    pub(super) wait: Duration,
    options: Vec<Refine<()>>,
    key: Option<Refine<R>>,
    label: Option<Refine<R>>,
    /// The paths that it applies to, if not to all.
    pub(crate) methods: Option<Arc<[String]>>,
    pub(crate) binding: Binding,
    limiter: OnceLock<Limiter>,
}

impl<R> Gate<R> {
    fn base(&self) -> &Limiter {
        self.limiter.get_or_init(|| {
            self.options
                .iter()
                .fold(self.binding.get().limiter(&self.name, self.max), |limiter, set| {
                    set(&limiter, &())
                })
        })
    }

    pub(super) fn limiter(&self, request: &R) -> Limiter {
        self.key
            .iter()
            .chain(&self.label)
            .fold(self.base().clone(), |limiter, refine| refine(&limiter, request))
    }
}

/// Lets only so many requests in the whole fleet be in progress at a time.
///
/// Unlike tower's layer of this name, it counts across processes, and it refuses or queues a
/// request in `call` instead of holding back `poll_ready`. Layers and `Limiter`s with one name
/// share one limit.
#[must_use]
pub struct ConcurrencyLimitLayer<P: Subject = LimitWeb>(pub(crate) Arc<Gate<P::Request>>);

impl ConcurrencyLimitLayer<LimitWeb> {
    /// A request over the limit gets 429 with `Retry-After`, and 503 if Redis cannot be asked. A
    /// permit lasts until the response's body ends or is dropped.
    pub fn http(name: impl Into<String>, max: u32) -> Self {
        Self::new(name.into(), max)
    }

    /// Limits these gRPC methods together, on a tonic server or channel. A call over the limit gets
    /// `RESOURCE_EXHAUSTED`, and `UNAVAILABLE` if Redis cannot be asked.
    #[cfg(feature = "grpc")]
    pub fn grpc(
        methods: impl IntoIterator<Item: AsRef<str>>,
        name: impl Into<String>,
        max: u32,
    ) -> Self {
        let methods =
            methods.into_iter().map(|method| crate::web::method_path(method.as_ref())).collect();
        Self::http(name, max).change(|gate| gate.methods = Some(methods))
    }
}

impl<R> ConcurrencyLimitLayer<LimitByKey<R>> {
    /// Limits any service whose error is `From<LimitError>`, as `BoxError` is. Add
    /// [`key`](Self::key) for a limit for each key.
    pub fn by_key(name: impl Into<String>, max: u32) -> Self {
        Self::new(name.into(), max)
    }
}

impl<P: Subject> ConcurrencyLimitLayer<P> {
    fn new(name: String, max: u32) -> Self {
        let (binding, limiter) = (Binding::new(), OnceLock::new());
        Self(Arc::new(Gate {
            name,
            max,
            wait: Duration::ZERO,
            options: Vec::new(),
            key: None,
            label: None,
            methods: None,
            binding,
            limiter,
        }))
    }

    pub(crate) fn change(self, change: impl FnOnce(&mut Gate<P::Request>)) -> Self {
        let old = &*self.0;
        let mut gate = Gate {
            name: old.name.clone(),
            options: old.options.clone(),
            key: old.key.clone(),
            label: old.label.clone(),
            methods: old.methods.clone(),
            binding: old.binding.clone(),
            limiter: OnceLock::new(),
            ..*old
        };
        change(&mut gate);
        Self(Arc::new(gate))
    }

    /// Lets a request queue for up to this long, first come, first served across the fleet.
    pub fn queue(self, timeout: Duration) -> Self {
        self.change(|gate| gate.wait = timeout)
    }

    /// Gives each key, such as a tenant, a limit of its own. If the key is an `Option`, the
    /// requests without one share a limit.
    pub fn key<K: Serialize>(self, key: impl Fn(&P::Request) -> K + Send + Sync + 'static) -> Self {
        self.change(|gate| {
            gate.key = Some(Arc::new(move |limiter, request| limiter.for_key(key(request))))
        })
    }

    /// What an operator sees of each permit.
    pub fn label<L: AsRef<str>>(
        self,
        label: impl Fn(&P::Request) -> L + Send + Sync + 'static,
    ) -> Self {
        self.change(|gate| {
            gate.label = Some(Arc::new(move |limiter, request| limiter.label(label(request))))
        })
    }

    /// Sets the limiter's other options: `.options(|limiter| limiter.fallback(1).max_queue(50))`.
    pub fn options(self, set: impl Fn(&Limiter) -> Limiter + Send + Sync + 'static) -> Self {
        self.change(|gate| gate.options.push(Arc::new(move |limiter, ()| set(limiter))))
    }

    /// Uses this backend instead of the default, for the layer and for the service inside it.
    pub fn backend(self, backend: Backend) -> Self {
        self.change(|gate| gate.binding = Binding::to(backend))
    }

    /// The limit, for an operator's use.
    pub fn limiter(&self) -> Limiter {
        self.0.base().clone()
    }
}

impl<S, P: Subject> Layer<S> for ConcurrencyLimitLayer<P> {
    type Service = ConcurrencyLimit<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        ConcurrencyLimit { inner, gate: Some(self.0.clone()) }
    }
}

impl<P: Subject> Clone for ConcurrencyLimitLayer<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Subject> fmt::Debug for ConcurrencyLimitLayer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConcurrencyLimitLayer")
            .field("name", &self.0.name)
            .field("max", &self.0.max)
            .finish_non_exhaustive()
    }
}
