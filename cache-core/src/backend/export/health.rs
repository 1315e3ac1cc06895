//! The metrics of the link to Redis, and of the database feeds.

use metrics::{describe_gauge, describe_histogram, gauge};

use crate::observe::timer::REDIS_SECONDS;
use crate::{Backend, FeedHealth, Health};

pub(super) fn export(backends: &[Backend]) {
    let mut healths: Vec<_> = backends.iter().map(Backend::health).collect();
    for feed in healths.iter().flat_map(|health| &health.feeds) {
        export_feed(feed);
    }
    healths.retain(|health| health.redis);
    export_redis(&healths);
}

fn export_feed(feed: &FeedHealth) {
    let flag = |is_so| Some(f64::from(u8::from(is_so)));
    let gauges = [
        ("cache_feed_working", "1 while this process applies its changes", flag(feed.working)),
        ("cache_feed_failing", "1 while it has an error", flag(feed.error.is_some())),
        ("cache_feed_backlog", "Changes that wait to be applied", feed.backlog.map(|n| n as f64)),
        (
            "cache_feed_lag_seconds",
            "How long the oldest has waited",
            feed.lag.map(|lag| lag.as_secs_f64()),
        ),
    ];
    for (name, help, value) in gauges {
        describe_gauge!(name, help);
        // The last figure that was known must not stay.
        gauge!(name, "feed" => feed.name.clone()).set(value.unwrap_or(f64::NAN));
    }
}

fn export_redis(healths: &[Health]) {
    type Reading = fn(&Health) -> usize;
    const GAUGES: [(&str, &str, Reading); 4] = [
        ("cache_redis_breaker_open", "1 while Redis counts as down", |health| {
            health.outage.is_some().into()
        }),
        ("cache_redis_subscribed", "1 while notices are heard", |health| health.subscribed.into()),
        ("cache_invalidations_pending", "Invalidations that Redis has not confirmed", |health| {
            health.pending_invalidations
        }),
        ("cache_invalidations_retrying", "Those that have failed, and are retried", |health| {
            health.retried_invalidations
        }),
    ];
    describe_histogram!(REDIS_SECONDS, metrics::Unit::Seconds, "How long a request to Redis took");
    for (name, help, read) in GAUGES.into_iter().filter(|_| !healths.is_empty()) {
        describe_gauge!(name, help);
        gauge!(name).set(healths.iter().map(read).sum::<usize>() as f64);
    }
}
