//! Over which stretches of time this node is known to have heard every notice.
//!
//! What Redis confirmed during such a stretch stays true until the stretch ends, since any change
//! would have been heard. So one heartbeat vouches for every copy and token at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;

use crate::clock::{AtomicInstant, Instant};

#[derive(Clone, Copy)]
struct Stretch {
    since: Instant,
    until: Instant,
}

pub(crate) struct Hearing {
    /// The current stretch, and the one before the last gap.
    stretches: RwLock<[Stretch; 2]>,
    /// The end of the current stretch, for hits, which take no lock.
    heard_until: AtomicInstant,
    /// In milliseconds.
    shortest_trust: AtomicU64,
}

impl Hearing {
    pub(super) fn new() -> Self {
        let none = Stretch { since: Instant::LONG_AGO, until: Instant::LONG_AGO };
        Self {
            stretches: RwLock::new([none; 2]),
            heard_until: AtomicInstant::new(none.until),
            shortest_trust: u64::MAX.into(),
        }
    }

    /// A heartbeat that was sent at this time has come back from every master.
    pub(crate) fn advance(&self, until: Instant) {
        let current = &mut self.stretches.write()[0];
        current.until = current.until.max(until);
        self.heard_until.set(current.until);
    }

    /// What [`vouch`](Self::vouch) gives at least, for anything that has seen no gap.
    #[inline(always)]
    pub(crate) fn heard_until(&self) -> Instant {
        self.heard_until.get()
    }

    pub(super) fn start_anew(&self, now: Instant) {
        let mut stretches = self.stretches.write();
        // Gaps come in bunches, and the stretches between them are of no use.
        if stretches[0].until > stretches[0].since {
            stretches[1] = stretches[0];
        }
        stretches[0] = Stretch { since: now, until: Instant::LONG_AGO };
        self.heard_until.set(Instant::LONG_AGO);
    }

    /// Until when something that was true at `checked` is known to have stayed true, and whether
    /// there has been no gap since.
    pub(crate) fn vouch(&self, checked: Instant) -> (Instant, bool) {
        let [current, earlier] = *self.stretches.read();
        if checked >= current.since {
            (checked.max(current.until), true)
        } else if checked >= earlier.since {
            (checked.max(earlier.until), false)
        } else {
            (checked, false)
        }
    }

    /// Like [`vouch`](Self::vouch), but gives nothing after a gap.
    pub(crate) fn proven(&self, checked: Instant) -> Option<Instant> {
        let (until, is_unbroken) = self.vouch(checked);
        is_unbroken.then_some(until)
    }

    /// Heartbeats must come often enough for this `local_ttl`. One of zero asks for a check each time.
    pub(crate) fn serve(&self, local_ttl: Duration) {
        if !local_ttl.is_zero() {
            self.shortest_trust.fetch_min(local_ttl.as_millis() as u64, Relaxed);
        }
    }

    pub(crate) fn shortest_trust(&self) -> Duration {
        Duration::from_millis(self.shortest_trust.load(Relaxed))
    }
}
