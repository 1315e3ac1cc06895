//! Caching strategies for tokio services, in the process or across a fleet on Redis.
//!
//! ```
//! use cache_core::cached;
//!
//! #[cached(ttl = "30s")]
//! async fn greeting(id: u64) -> std::io::Result<String> {
//!     Ok(format!("Hello, user {id}"))
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! greeting(7).await?;
//! greeting(7).await?;
//! assert_eq!(greeting_cache().stats().hits, 1);
//! greeting_cache().invalidate(7).await?;
//! # Ok(()) }
//! ```
//!
//! That needs no set-up. For a fleet, [connect](Backend::connect) and [install](Backend::install)
//! a [`Backend`] first. The [`manual`] has a page for each topic.
//!
//! | To | Use |
//! |---|---|
//! | cache a function | `#[cached]`, and `#[invalidates]` on the function that writes |
//! | cache without macros | [`Cache`] and [`Policy`] |
//! | hold a large set on every node | [`PreloadedSet`] |
//! | limit concurrency in the fleet | [`Limiter`], or `#[limited]` |
//! | invalidate when PostgreSQL changes | [a feed](manual::postgres) |
//! | cache routes of axum or tonic | [the layers](manual::layers) of `cache-tower` |
//! | limit a rate in the fleet | [`RateLimiter`], or `#[limited]` |
//! | spend credits without a write for each | [`Budget`] |
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod adapter;
mod backend;
mod cache;
mod clock;
mod codec;
#[cfg(feature = "config")]
mod config;
mod context;
mod engine;
mod error;
#[doc(hidden)]
pub mod expansion;
mod fleet;
mod front;
mod handle;
mod hub;
mod invalidation;
mod key;
mod limit;
mod local;
pub mod manual;
mod node;
mod observe;
mod policy;
#[cfg(feature = "postgres")]
mod postgres;
mod preload;
mod rate;
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod redis;
mod registry;
mod simple;
mod spend;
mod sync;
mod value;

/// Keeps other crates from implementing a trait. A `Marker` lets two traits have overlapping types.
mod sealed {
    pub trait Sealed<Marker = ()> {}
}

/// Caches the results of an async function, and adds `NAME_cache()` beside it.
///
#[cfg(feature = "macros")]
#[cfg_attr(all(doc, not(doctest)), doc = cache_macros::manual!("macros", "`#[cached]`"))]
pub use cache_macros::cached;
/// Invalidates keys or tags when an async function ends, however it ends.
///
#[cfg(feature = "macros")]
#[cfg_attr(all(doc, not(doctest)), doc = cache_macros::manual!("macros", "`#[invalidates]`"))]
pub use cache_macros::invalidates;
/// Lets only so many calls of an async function run at a time or in a period, in the whole fleet.
///
#[cfg(feature = "macros")]
#[cfg_attr(all(doc, not(doctest)), doc = cache_macros::manual!("macros", "`#[limited]`"))]
pub use cache_macros::limited;

#[cfg(feature = "redis")]
pub use self::backend::Builder;
#[cfg(feature = "metrics")]
pub use self::backend::flush_metrics;
pub use self::backend::{Backend, Health};
pub use self::cache::Cache;
#[cfg(feature = "config")]
pub use self::config::FileError;
pub use self::context::{fresh, tag, tracked, untracked};
pub use self::error::{
    ConfigError, ConnectError, Error, InstallError, LoadError, NotLoaded, RedisError, WaitTimeout,
};
pub use self::handle::{AnyKey, AsKey, Handle, KeyParts, Part, PreloadHandle};
pub use self::invalidation::Invalidation;
pub use self::key::{BySerde, KeyPart, Lookup, Secret};
pub use self::limit::{Holder, LimitError, Limiter, Permit, PermitId, Usage};
pub use self::observe::{FeedHealth, Inspection, Loader, Stats, Tier};
pub use self::policy::{Amount, Empty, Options, Policy, Strategy};
#[cfg(feature = "postgres")]
pub use self::postgres::{FeedError, PostgresFeed, RunningFeed};
pub use self::preload::{Member, PreloadedSet, Progress, Schedule, Snapshot};
pub use self::rate::{RateLimiter, RateReport, RateUsage};
#[cfg(feature = "redis")]
pub use self::redis::Credentials;
pub use self::spend::{Balances, Budget, BudgetKey, BudgetReport, Hold, SpendError, Taken};
pub use self::value::Value;
