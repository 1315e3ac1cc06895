//! A concurrency limit for the whole fleet, as a layer.

mod body;
mod layer;
mod service;

pub use self::body::LimitedBody;
pub(crate) use self::layer::Gate;
pub use self::layer::Subject;
pub use self::layer::{ConcurrencyLimitLayer, LimitByKey, LimitWeb};
pub use self::service::ConcurrencyLimit;
