//! Times loads and requests to Redis.

use std::sync::Arc;
use std::time::Instant;

use tracing::Instrument;

#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(crate) struct Timer(Instant);

impl Timer {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn redis_request(self) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(super::export::REDIS_SECONDS).record(self.0.elapsed());
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    fn load(self, cache: &Arc<str>) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(super::export::LOAD_SECONDS, "cache" => cache.clone())
            .record(self.0.elapsed());
    }
}

/// Runs a loader in a span of its own, and times it.
pub(crate) async fn observe_load<F: Future>(
    cache: &Arc<str>,
    keys: usize,
    refresh: bool,
    load: F,
) -> F::Output {
    let timer = Timer::start();
    let output =
        load.instrument(tracing::info_span!("cache_load", cache = &**cache, keys, refresh)).await;
    timer.load(cache);
    output
}
