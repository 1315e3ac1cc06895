//! A budget as a layer: each request is paid for before it runs.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use cache_core::{Balances, Budget, BudgetKey, Hold, SpendError};
use http::request::Parts;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt};

use crate::web::{Methods, Origin, Refusal, is_grpc};
use crate::{LimitedBody, ResponseFuture};

type Read<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;

/// Spends from a [`Budget`] for each request, and refuses those that it does not cover.
///
/// ```
/// # use cache_core::{Balances, Budget};
/// # fn app(credits: Budget<u64, impl Balances<u64>>) -> axum::Router {
/// /// What the auth middleware puts into a request's extensions.
/// #[derive(Clone)]
/// struct Tenant(u64);
///
/// let metered = cache_tower::BudgetLayer::http(credits, |request| {
///     request.extensions.get::<Tenant>().map(|tenant| tenant.0)
/// });
/// axum::Router::new().route("/send", axum::routing::post(async || "sent").layer(metered.cost(|_| 5)))
/// # }
/// ```
///
/// | When | HTTP | gRPC |
/// |---|---|---|
/// | The balance is too low | 429 | `RESOURCE_EXHAUSTED` |
/// | The store fails | 503 | `UNAVAILABLE` |
/// | The request has no key | 401 | `UNAUTHENTICATED` |
///
/// The cost is refunded if the service fails or panics, if it answers 5xx or gRPC's like, or if a
/// limit inside this layer refuses the request. A client that hangs up has paid.
#[must_use]
pub struct BudgetLayer<K: BudgetKey, B: Balances<K>> {
    budget: Budget<K, B>,
    key: Read<Option<K>>,
    cost: Read<u64>,
    methods: Methods,
}

impl<K: BudgetKey, B: Balances<K>> BudgetLayer<K, B> {
    /// Charges each request to the balance of its key, which is a `K` or an `Option` of one.
    pub fn http<T: Into<Option<K>>>(
        budget: Budget<K, B>,
        key: impl Fn(&Parts) -> T + Send + Sync + 'static,
    ) -> Self {
        let key = Arc::new(move |request: &Parts| key(request).into());
        Self { budget, key, cost: Arc::new(|_| 1), methods: Methods::ALL }
    }

    /// Charges the calls of these gRPC methods. The others are free.
    #[cfg(feature = "grpc")]
    pub fn grpc<T: Into<Option<K>>>(
        methods: impl IntoIterator<Item: AsRef<str>>,
        budget: Budget<K, B>,
        key: impl Fn(&Parts) -> T + Send + Sync + 'static,
    ) -> Self {
        Self { methods: Methods::only(methods), ..Self::http(budget, key) }
    }

    /// What a request costs. Default: 1.
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost: Arc::new(cost), ..self }
    }

    async fn charge(&self, request: &Parts) -> Result<Charge, Refusal> {
        if !self.methods.include(request) {
            return Ok(Charge(None));
        }
        let key = (self.key)(request).ok_or(Refusal::Unidentified)?;
        match self.budget.reserve(&key, (self.cost)(request)).await {
            Ok(hold) => Ok(Charge(Some(hold))),
            Err(SpendError::Exhausted) => Err(Refusal::Exhausted),
            Err(_) => Err(Refusal::Unavailable),
        }
    }
}

/// A hold that is spent when it is dropped, or a client could hang up and have the work for nothing.
struct Charge(Option<Hold>);

impl Charge {
    fn refund(mut self) {
        self.0 = None;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(hold) = self.0.take().filter(|_| !std::thread::panicking()) {
            hold.settle(u64::MAX);
        }
    }
}

/// Whether the client had no service, through no fault of its own.
fn is_server_fault<B>(response: &Response<B>) -> bool {
    // UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE and DATA_LOSS, which map to 5xx.
    const CODES: [&str; 6] = ["2", "4", "12", "13", "14", "15"];
    response.status().is_server_error()
        || response.extensions().get::<Refusal>().is_some()
        || response
            .headers()
            .get("grpc-status")
            .is_some_and(|code| CODES.iter().any(|fault| code == fault))
}

impl<S, K: BudgetKey, B: Balances<K>> Layer<S> for BudgetLayer<K, B> {
    type Service = BudgetService<S, K, B>;

    fn layer(&self, inner: S) -> Self::Service {
        BudgetService { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service that a [`BudgetLayer`] makes. It is always ready, and readies the inner service once
/// the request is paid for.
pub struct BudgetService<S, K: BudgetKey, B: Balances<K>> {
    pub(crate) inner: S,
    layer: Arc<BudgetLayer<K, B>>,
}

impl<S, K, B, R, Body> Service<Request<R>> for BudgetService<S, K, B>
where
    S: Origin<R, Body> + Service<Request<R>, Response = Response<Body>>,
    K: BudgetKey,
    B: Balances<K>,
    R: Send + 'static,
    Body: http_body::Body,
{
    type Response = Response<LimitedBody<Body>>;
    type Error = S::Error;
    type Future = ResponseFuture<Self::Response, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<R>) -> Self::Future {
        let (layer, inner) = (self.layer.clone(), self.inner.clone());
        ResponseFuture::boxed(async move {
            let (head, body) = request.into_parts();
            let charge = match layer.charge(&head).await {
                Ok(charge) => charge,
                Err(refusal) => return Ok(refusal.response(is_grpc(&head))),
            };
            let response = inner.oneshot(Request::from_parts(head, body)).await;
            if response.as_ref().ok().is_none_or(is_server_fault) {
                charge.refund();
            }
            Ok(response?.map(|body| LimitedBody::new(body, None)))
        })
    }
}

impl<K: BudgetKey, B: Balances<K>> Clone for BudgetLayer<K, B> {
    fn clone(&self) -> Self {
        Self {
            budget: self.budget.clone(),
            key: self.key.clone(),
            cost: self.cost.clone(),
            methods: self.methods.clone(),
        }
    }
}

impl<S: Clone, K: BudgetKey, B: Balances<K>> Clone for BudgetService<S, K, B> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<K: BudgetKey, B: Balances<K>> fmt::Debug for BudgetLayer<K, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetLayer").field("budget", &self.budget).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, K: BudgetKey, B: Balances<K>> fmt::Debug for BudgetService<S, K, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetService").field("inner", &self.inner).finish_non_exhaustive()
    }
}
