//! The one caching layer and service. A [`Protocol`] adapts them to a kind of request.

mod drive;
mod layer;
mod place;
mod service;
mod state;

pub(crate) use self::drive::{Exchange, Loaded, Served, Turn, drive};
pub use self::layer::{
    CacheHandle, CacheLayer, NegativeCacheLayer, QuotaCacheLayer, StrategyLayer, kind,
};
pub(crate) use self::place::{Place, random_id};
pub use self::service::{CacheService, Serve};
pub use self::state::Protocol;
pub(crate) use self::state::{Bound, Shared, Spec, invalidate_on, sum_stats};
