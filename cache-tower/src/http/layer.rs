//! The constructors and options of the `http` layers.

use cache_core::{Amount, Error, Policy, Strategy};

use super::{Http, Keeps, Tags, rfc, url_tags};
use crate::cache::Spec;
use crate::{
    Audience, CacheHandle, CacheLayer, CachedResponse, NegativeCacheLayer, QuotaCacheLayer,
    RouteError, StrategyLayer,
};

/// Where a response's amount is: a JSON pointer such as `"/remaining"`, or a closure over the
/// [`CachedResponse`]. A response without one is not kept.
pub trait FindAmount<Marker>: Send + Sync + 'static {
    /// The amount.
    fn find(&self, response: &CachedResponse) -> Option<f64>;
}

impl<F: Fn(&CachedResponse) -> N + Send + Sync + 'static, N: Amount> FindAmount<fn() -> N> for F {
    fn find(&self, response: &CachedResponse) -> Option<f64> {
        self(response).amount()
    }
}

impl<P: AsRef<str> + Send + Sync + 'static> FindAmount<String> for P {
    fn find(&self, response: &CachedResponse) -> Option<f64> {
        let json: serde_json::Value = response.json()?;
        let amount = json.pointer(self.as_ref())?;
        // APIs often quote numbers that may be too large for JavaScript.
        amount.as_f64().or_else(|| amount.as_str()?.parse().ok())
    }
}

impl CacheLayer<Http> {
    /// Caches GET responses with status 200 by this policy.
    #[track_caller]
    pub fn http(audience: Audience, policy: Policy<CachedResponse>) -> Self {
        let mut protocol = Http::new(audience, Keeps::of(&policy));
        protocol.rules.reads_body =
            matches!(policy.strategy(), Strategy::Quota | Strategy::Negative);
        Self::new(Spec::new(protocol, policy))
    }

    /// A shared cache by RFC 9111, in which each response's own headers say how long it is kept.
    /// This is `strategy = "http"`.
    ///
    /// The policy's `ttl` (a day) bounds every lifetime, and its `stale_if_error` (an hour) bounds
    /// how long an expired response is kept for revalidation or for errors.
    #[track_caller]
    pub fn by_headers(audience: Audience) -> Self {
        Self::new(Spec::new(Http::new(audience, Keeps::Rfc), rfc::policy()))
    }
}

impl QuotaCacheLayer<Http> {
    /// Keeps a GET response for as long as the amount in it should last.
    #[track_caller]
    pub fn http<M>(audience: Audience, amount: impl FindAmount<M>) -> Self {
        Self::new(
            CacheLayer::http(audience, Policy::quota(move |response| amount.find(response)))
                .shared
                .spec
                .clone(),
        )
    }
}

impl NegativeCacheLayer<Http> {
    /// Keeps only the GET responses with status 404 or 410.
    #[track_caller]
    pub fn http(audience: Audience) -> Self {
        Self::new(Spec::new(Http::new(audience, Keeps::NotFound), Policy::negative(|_| true)))
    }

    /// Keeps the responses that `empty` accepts instead, out of those with status 200, 204, 404 or 410.
    pub fn empty(self, empty: impl Fn(&CachedResponse) -> bool + Send + Sync + 'static) -> Self {
        self.policy(|policy| policy.empty(empty)).change(|spec| {
            spec.protocol.keeps = Keeps::OkOrNotFound;
            spec.protocol.rules.reads_body = true;
        })
    }
}

impl<K> StrategyLayer<Http, K> {
    /// Tags each response, as in `["product:{id}"]`, where `id` is a parameter of the route's path.
    /// A write through the layer invalidates them.
    pub fn tags(self, templates: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.change(|spec| spec.protocol.tags = Tags::new(templates))
    }

    /// Checks the policy, and the [`tags`](Self::tags) against the whole pattern of a route that the
    /// layer is for. A layer learns its route only from the first request, so without this a mistake
    /// is logged then, and the route is not cached.
    ///
    /// ```
    /// # use cache_tower::{Audience, CacheLayer};
    /// # let policy = cache_core::Policy::ttl(std::time::Duration::from_secs(60));
    /// let products = CacheLayer::http(Audience::Public, policy).tags(["product:{di}"]);
    /// assert!(products.check("/products/{id}").is_err());
    /// ```
    pub fn check(self, route: &str) -> Result<Self, RouteError> {
        self.shared.spec.check(route).map_err(RouteError::Code)?;
        Ok(self)
    }

    /// Lets only these query parameters tell responses apart, in any order. By default the whole
    /// query does. The handler still sees the others, and must not depend on them.
    pub fn query(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.change(|spec| spec.protocol.query = Some(names.into_iter().map(Into::into).collect()))
    }

    /// A write changes only its own audience's responses for its path, as a tenant's `PUT /settings`
    /// does. By default it drops those of every audience.
    pub fn writes_own_audience(self) -> Self {
        self.change(|spec| spec.protocol.writes_own_audience = true)
    }

    /// Goes by a response's `CDN-Cache-Control` (RFC 9213), if it has that, in place of its
    /// `Cache-Control` and `Expires`.
    pub fn follow_cdn_cache_control(self) -> Self {
        self.change(|spec| spec.protocol.follows_cdn_cache_control = true)
    }

    /// How many responses one URL and audience may have by `Vary`, from 1 to 1,024. Default: 16.
    pub fn max_variants(self, most: u32) -> Self {
        self.change(|spec| spec.protocol.max_variants = most.clamp(1, 1024))
    }
}

impl CacheHandle<Http> {
    /// Drops the responses for a URL or a path on every node: for every host, query, audience and
    /// variant, and in every layer on this backend.
    pub async fn invalidate(&self, url: impl AsRef<str>) -> Result<(), Error> {
        self.0.invalidate(&url_tags(url.as_ref())?).await
    }
}
