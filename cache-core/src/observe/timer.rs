//! Times loads and requests to Redis.

use std::sync::Arc;

use tracing::Instrument;

use crate::clock::Clock;

/// Gives what records the time since.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn time_redis_request(clock: &Clock) -> impl FnOnce() {
    let started = clock.now();
    move || {
        #[cfg(feature = "metrics")]
        metrics::histogram!(super::export::REDIS_SECONDS).record(clock.now() - started);
    }
}

/// Runs a loader in a span of its own, and times it.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) async fn observe_load<F: Future>(
    cache: &Arc<str>,
    clock: &Clock,
    keys: usize,
    refresh: bool,
    load: F,
) -> F::Output {
    let started = clock.now();
    let output =
        load.instrument(tracing::info_span!("cache_load", cache = &**cache, keys, refresh)).await;
    #[cfg(feature = "metrics")]
    metrics::histogram!(super::export::LOAD_SECONDS, "cache" => cache.clone())
        .record(clock.now() - started);
    output
}
