//! One request for a permit, from the asking to the end of the permit.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{LimitError, PermitId};
use crate::clock::{Clock, Instant};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub(super) struct Terms {
    pub(super) max: u32,
    pub(super) max_queue: u32,
    pub(super) lease: Duration,
    pub(super) max_hold: Duration,
}

#[derive(Clone, Debug)]
pub(super) enum Status {
    Asked,
    Queued,
    /// `until` moves with each renewal, up to `last`.
    Held {
        until: Instant,
        last: Instant,
    },
    Refused(LimitError),
    Lost,
}

pub(super) struct Claim {
    pub(super) id: PermitId,
    /// The limit's key in its ledger.
    pub(super) limit: Arc<str>,
    pub(super) label: Arc<str>,
    pub(super) requested_at: SystemTime,
    pub(super) terms: Terms,
    pub(super) may_queue: bool,
    status: Mutex<Status>,
    pub(super) changed: Notify,
}

impl Claim {
    pub(super) fn new(
        id: PermitId,
        limit: Arc<str>,
        label: Arc<str>,
        terms: Terms,
        may_queue: bool,
    ) -> Arc<Self> {
        let (status, changed) = (Mutex::new(Status::Asked), Notify::new());
        Arc::new(Self {
            id,
            limit,
            label,
            requested_at: SystemTime::now(),
            terms,
            may_queue,
            status,
            changed,
        })
    }

    /// A permit that has run out is lost for good, whatever a late reply says.
    pub(super) fn status(&self, now: Instant) -> Status {
        let mut status = self.status.lock();
        if matches!(*status, Status::Held { until, .. } if until <= now) {
            *status = Status::Lost;
        }
        status.clone()
    }

    /// Grants or renews the permit.
    pub(super) fn hold(&self, now: Instant, until: Instant) {
        self.change(|status| match *status {
            Status::Held { until: old, .. } if old <= now => Status::Lost,
            Status::Held { last, .. } => Status::Held { until: until.min(last), last },
            _ => Status::Held {
                until: until.min(now + self.terms.max_hold),
                last: now + self.terms.max_hold,
            },
        });
    }

    pub(super) fn queue(&self) {
        self.change(|status| {
            if matches!(status, Status::Held { .. }) { Status::Lost } else { Status::Queued }
        });
    }

    /// Ends the claim: its permit is lost, or its request gets this error.
    pub(super) fn end(&self, error: LimitError) {
        self.change(|status| {
            if matches!(status, Status::Held { .. }) {
                Status::Lost
            } else {
                Status::Refused(error)
            }
        });
    }

    fn change(&self, next: impl FnOnce(&Status) -> Status) {
        let mut status = self.status.lock();
        if !matches!(*status, Status::Refused(_) | Status::Lost) {
            *status = next(&status);
            drop(status);
            self.changed.notify_waiters();
        }
    }

    pub(super) async fn lost(&self, clock: &Clock) {
        loop {
            let changed = self.changed.notified();
            let Status::Held { until, .. } = self.status(clock.now()) else { return };
            clock.before(until, changed).await;
        }
    }
}
