//! The one caching layer and service. A [`Protocol`] adapts them to a kind of request.

mod drive;
mod layer;
mod service;
mod state;

pub(crate) use self::drive::{Exchange, Loaded, Served, drive};
pub use self::layer::{
    CacheHandle, CacheLayer, NegativeCacheLayer, QuotaCacheLayer, StrategyLayer, kind,
};
pub use self::service::CacheService;
pub(crate) use self::service::Serve;
pub(crate) use self::state::{Bound, Protocol, Shared, Spec};
