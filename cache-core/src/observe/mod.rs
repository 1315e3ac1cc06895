//! What operators see: stats, metrics, tracing, and the console behind the admin router.

mod console;
#[cfg(feature = "metrics")]
mod export;
mod stats;
mod timer;

pub use self::console::{CacheReport, Console, LimitReport, SnapshotReport};
#[cfg(feature = "metrics")]
pub use self::export::flush_metrics;
#[cfg(feature = "metrics")]
pub(crate) use self::export::watch;
pub(crate) use self::stats::{Count, Counters};
pub use self::stats::{Outcome, Stats};
pub(crate) use self::timer::{observe_load, time_redis_request};
