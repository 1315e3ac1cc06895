//! A bounded log of when things last happened: invalidations, and writes whose outcome is unknown.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Instant;
use crate::key::Prehashed;

const CAPACITY: usize = 100_000;

/// A time, and a count that orders what happened at the same time.
pub(crate) type Moment = (Instant, u64);

#[derive(Default)]
pub(crate) struct Recent(Mutex<Log>);

#[derive(Default)]
struct Log {
    moments: HashMap<u64, Moment, Prehashed>,
    /// Each thing once, with its moment as of its last look.
    order: VecDeque<(u64, Moment)>,
    /// The latest record that was pushed out early. Anything may have happened then, so an overflow
    /// keeps too little in the cache and never too much.
    overflow: Option<Moment>,
}

impl Recent {
    /// Also forgets what is older than `keep_for`.
    pub(crate) fn record(&self, hash: u64, moment: Moment, now: Instant, keep_for: Duration) {
        let mut log = self.0.lock();
        match log.moments.get_mut(&hash) {
            Some(known) => *known = moment.max(*known),
            None => {
                log.moments.insert(hash, moment);
                log.order.push_back((hash, moment));
            }
        }
        while let Some(&(oldest, listed)) = log.order.front() {
            let is_over = listed.0 + keep_for <= now;
            if !is_over && log.order.len() <= CAPACITY {
                break;
            }
            log.order.pop_front();
            match log.moments.get(&oldest).copied().filter(|latest| *latest != listed) {
                Some(latest) => log.order.push_back((oldest, latest)),
                None => {
                    log.moments.remove(&oldest);
                    log.overflow = log.overflow.max((!is_over).then_some(listed));
                }
            }
        }
    }

    pub(crate) fn has_any_after(&self, time: Instant) -> bool {
        self.0.lock().moments.values().any(|(at, _)| *at > time)
    }

    pub(crate) fn last(&self, hash: u64) -> Moment {
        let log = self.0.lock();
        log.moments.get(&hash).copied().or(log.overflow).unwrap_or((Instant::LONG_AGO, 0))
    }
}
