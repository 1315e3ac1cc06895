//! Caching, fleet-wide limits and budgets as tower layers, for axum, tonic and any other service.
//!
//! ```
//! use std::time::Duration;
//! use axum::{Router, routing::{get, post}};
//! use cache_core::Policy;
//! use cache_tower::{Audience, CacheLayer, ConcurrencyLimitLayer, NegativeCacheLayer, QuotaCacheLayer};
//!
//! # async fn handler() {}
//! # let (product, quota, credits, partner) = (handler, handler, handler, handler);
//! /// What the auth middleware puts into a request's extensions.
//! #[derive(Clone, Hash, serde::Serialize)]
//! struct UserId(u64);
//!
//! let me = Audience::extension::<UserId>();
//! let app: Router = Router::new()
//!     .route("/me/quota", get(quota).layer(QuotaCacheLayer::http(me.clone(), "/remaining")))
//!     .route("/me/credits", get(credits).layer(NegativeCacheLayer::http(me)))
//!     .route("/products/{id}", get(product).layer(CacheLayer::http(Audience::Public, Policy::ttl(Duration::from_secs(60)))))
//!     .route("/partner", post(partner).layer(ConcurrencyLimitLayer::http("partner", 3)));
//! ```
//!
//! A hit skips the handler and its extractors, so every cached route states its [`Audience`], and
//! authentication goes outside the cache. [`Routes`] applies all of this from one table.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod accessors;
#[cfg(feature = "admin")]
mod admin;
mod audience;
mod binding;
mod budget;
mod by_key;
mod cache;
mod future;
#[cfg(feature = "grpc")]
mod grpc;
mod http;
mod limit;
mod routes;
mod scope;
mod web;

/// Keeps other crates from implementing a trait.
mod sealed {
    pub trait Sealed {}
}

#[cfg(feature = "admin")]
pub use self::admin::{Admin, WeakToken};
pub use self::audience::{Audience, Identity};
pub use self::budget::{BudgetLayer, BudgetService};
pub use self::by_key::{ByKey, Keepable, OnTimeout, TimesOut, WaitsItsTurn};
pub use self::cache::{
    CacheHandle, CacheLayer, CacheService, NegativeCacheLayer, Protocol, QuotaCacheLayer, Serve,
    StrategyLayer, kind,
};
pub use self::future::ResponseFuture;
#[cfg(feature = "grpc")]
pub use self::grpc::Grpc;
pub use self::http::{FindAmount, Http};
pub use self::limit::{
    ConcurrencyLimit, ConcurrencyLimitLayer, LimitByKey, LimitLayer, LimitWeb, LimitedBody,
    RateLimitLayer, Subject,
};
pub use self::routes::{Route, RouteError, Routes, RoutesBuilder, RoutesService};
pub use self::scope::{BackendLayer, BackendService};
pub use self::web::{CacheBody, CachedResponse, Origin, Payload, ReplayBody, Web};
