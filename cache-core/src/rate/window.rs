//! Rates that count only this process: without Redis, and as the fallback in an outage.
//!
//! Recent admissions are kept in buckets that each span a 64th of the period. All of a bucket counts
//! until a period after its last admission, so the error is only ever towards admitting too few.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Demand, Grant, RateUsage, Terms};
use crate::clock::{Clock, Instant};

const BUCKETS: u64 = 64;

pub(super) struct Windows {
    clock: Clock,
    windows: Mutex<HashMap<Arc<str>, Window, foldhash::fast::RandomState>>,
}

#[derive(Default)]
struct Window {
    operator_limit: Option<u32>,
    /// Oldest first.
    buckets: VecDeque<Bucket>,
    total: u32,
}

struct Bucket {
    /// When it stops counting.
    ends: Instant,
    count: u32,
}

impl Window {
    fn expire(&mut self, now: Instant) {
        while let Some(bucket) = self.buckets.pop_front_if(|bucket| bucket.ends <= now) {
            self.total -= bucket.count;
        }
    }

    fn admit(&mut self, terms: Terms, want: u32, now: Instant) -> Grant {
        self.expire(now);
        let limit = self.operator_limit.unwrap_or(terms.limit);
        let (admitted, ends) = (want.min(limit.saturating_sub(self.total)), now + terms.period);
        let span = terms.period.as_nanos() as u64 / BUCKETS;
        self.total += admitted;
        match self.buckets.back_mut() {
            _ if admitted == 0 => {}
            Some(newest) if ends.as_nanos() / span <= newest.ends.as_nanos() / span => {
                *newest = Bucket { ends: ends.max(newest.ends), count: newest.count + admitted }
            }
            _ => self.buckets.push_back(Bucket { ends, count: admitted }),
        }
        Grant { admitted, wait: Duration::ZERO, room_in: self.room_at(limit, now, ends) - now }
    }

    /// When the count is next under the limit. A limit of zero gives `never`.
    fn room_at(&self, limit: u32, now: Instant, never: Instant) -> Instant {
        let (mut time, mut total) = (now, self.total);
        for bucket in &self.buckets {
            if total < limit {
                break;
            }
            (time, total) = (bucket.ends, total - bucket.count);
        }
        if total < limit { time } else { never }
    }
}

impl Windows {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, windows: Mutex::default() }
    }

    fn with<R>(&self, key: &Arc<str>, change: impl FnOnce(&mut Window, Instant) -> R) -> R {
        let mut windows = self.windows.lock();
        let now = self.clock.now();
        match windows.get_mut(key) {
            Some(window) => change(window, now),
            None => change(windows.entry(key.clone()).or_default(), now),
        }
    }

    pub(super) fn admit(&self, key: &Arc<str>, terms: Terms, demand: Demand) -> Grant {
        self.with(key, |window, now| window.admit(terms, demand.all, now))
    }

    pub(super) fn set_limit(&self, key: &Arc<str>, limit: Option<u32>) {
        self.with(key, |window, _| window.operator_limit = limit);
    }

    pub(super) fn usage(&self, key: &Arc<str>, terms: Terms) -> RateUsage {
        self.with(key, |window, now| {
            window.expire(now);
            RateUsage {
                limit: window.operator_limit.unwrap_or(terms.limit),
                period: terms.period,
                used: window.total,
                is_overridden: window.operator_limit.is_some(),
            }
        })
    }

    /// Frees the windows in which nothing counts any more.
    pub(super) fn sweep(&self) {
        let (mut windows, now) = (self.windows.lock(), self.clock.now());
        windows.retain(|_, window| {
            window.expire(now);
            window.total > 0 || window.operator_limit.is_some()
        });
        let room = 2 * windows.len();
        windows.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_window_has_more_than_the_limit_and_little_room_is_wasted() {
        let mut rng = fastrand::Rng::with_seed(16);
        for _ in 0..200 {
            let period = Duration::from_micros(rng.u64(1000..10_000_000));
            let (terms, mut window) = (Terms { limit: rng.u32(1..300), period }, Window::default());
            let (mut now, mut times) = (Instant::from_nanos(1 << 60), Vec::new());
            for _ in 0..500 {
                now = now + period.mul_f64(rng.f64().powi(8));
                let want = rng.u32(1..20);
                let grant = window.admit(terms, want, now);
                times.extend((0..grant.admitted).map(|_| now));
                let within = |span| times.len() - times.partition_point(|at| *at + span <= now);
                assert!(within(period) <= terms.limit as usize);
                assert!(grant.admitted == want || within(period * 65 / 64) >= terms.limit as usize);
                assert_eq!(grant.room_in.is_zero(), window.total < terms.limit);
                assert!(window.buckets.len() <= 66);
            }
        }
    }
}
