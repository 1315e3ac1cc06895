//! A concurrency limit or a rate for the whole fleet, as a layer.

mod body;
mod gate;
mod layer;
mod service;

pub use self::body::LimitedBody;
pub use self::layer::{
    ConcurrencyLimitLayer, LimitByKey, LimitLayer, LimitWeb, RateLimitLayer, Subject,
};
pub use self::service::ConcurrencyLimit;
