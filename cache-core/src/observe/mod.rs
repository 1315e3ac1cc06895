//! What operators see: counters, timers and reports.

mod feeds;
mod reports;
mod stats;
pub(crate) mod timer;

pub use self::feeds::FeedHealth;
pub(crate) use self::feeds::Feeds;
pub use self::reports::{CacheReport, Inspection, LimitReport, Loader, SnapshotReport, Tier};
pub(crate) use self::stats::{Count, Counters, Size};
pub use self::stats::{Outcome, Stats};
pub(crate) use self::timer::{LoadTimer, time_redis_request};
