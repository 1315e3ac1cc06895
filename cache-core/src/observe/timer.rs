//! Times loads and requests to Redis.
#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

use std::sync::Arc;

use crate::clock::{Clock, Instant};

#[cfg(feature = "metrics")]
pub(crate) const LOAD_SECONDS: &str = "cache_load_duration_seconds";
#[cfg(feature = "metrics")]
pub(crate) const REDIS_SECONDS: &str = "cache_redis_duration_seconds";

/// Gives what records the time since.
pub(crate) fn time_redis_request(clock: &Clock) -> impl FnOnce() {
    let started = clock.now();
    move || {
        #[cfg(feature = "metrics")]
        metrics::histogram!(REDIS_SECONDS).record(clock.now() - started);
    }
}

/// One cache's histogram of load times. Looking it up would cost as much as a whole miss.
pub(crate) struct LoadTimer(#[cfg(feature = "metrics")] arc_swap::ArcSwap<metrics::Histogram>);

impl LoadTimer {
    pub(crate) fn new(cache: &Arc<str>) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            Arc::new(metrics::histogram!(LOAD_SECONDS, "cache" => cache.clone())).into(),
        )
    }

    /// Looks it up again, since a recorder may have been installed meanwhile.
    #[cfg(feature = "metrics")]
    pub(crate) fn renew(&self, cache: &Arc<str>) {
        self.0.store(Self::new(cache).0.into_inner());
    }

    #[inline]
    pub(crate) fn record(&self, ended: Instant, started: Instant) {
        #[cfg(feature = "metrics")]
        self.0.load().record(ended - started);
    }
}
