//! When things were last invalidated, for `hold_off` without Redis.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Instant;
use crate::key::Prehashed;

const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(crate) struct Recent(Mutex<Log>);

#[derive(Default)]
struct Log {
    times: HashMap<u64, Instant, Prehashed>,
    order: VecDeque<(u64, Instant)>,
    /// The time of the last record that was pushed out early. Anything may have been invalidated
    /// then, so an overflow keeps too little in the cache and never too much.
    overflow: Option<Instant>,
}

impl Recent {
    pub(crate) fn record(&self, hash: u64, now: Instant, keep_for: Duration) {
        let mut log = self.0.lock();
        log.times.insert(hash, now);
        log.order.push_back((hash, now));
        while let Some(&(oldest, at)) = log.order.front() {
            let expired = at + keep_for <= now;
            if !expired && log.order.len() <= CAPACITY {
                break;
            }
            log.order.pop_front();
            if log.times.get(&oldest) == Some(&at) {
                log.times.remove(&oldest);
                log.overflow = if expired { log.overflow } else { Some(at) };
            }
        }
    }

    pub(crate) fn last(&self, hash: u64) -> Instant {
        let log = self.0.lock();
        log.times.get(&hash).copied().or(log.overflow).unwrap_or(Instant::LONG_AGO)
    }
}
