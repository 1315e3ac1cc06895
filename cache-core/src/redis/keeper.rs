//! Renews every lease that this node holds, on entries and on preloaded data.
//!
//! One task does it for all, so a loader that computes without yielding keeps its lease, and a load
//! that ends quickly costs no timer.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::lease::LeaseRef;
use super::queue::MAX_BATCH;
use super::script::Request;
use super::{Lane, Remote};
use crate::clock::Instant;

/// How a lease is renewed.
#[derive(Clone)]
pub(crate) enum Renewal {
    Entry(LeaseRef),
    Request(Arc<Request>),
}

struct Held {
    renewal: Renewal,
    period: Duration,
    next: Instant,
    /// When renewals stop, so that a load that hangs lets its lease run out.
    until: Instant,
}

#[derive(Default)]
pub(super) struct Keeper {
    state: Mutex<State>,
    earlier: Notify,
}

#[derive(Default)]
struct State {
    held: HashMap<u64, Held, foldhash::fast::RandomState>,
    schedule: BTreeSet<(Instant, u64)>,
    /// When the task looks next, unless it is waiting for a first lease.
    wakes_at: Option<Instant>,
}

impl State {
    fn take_due(&mut self, now: Instant) -> Vec<Renewal> {
        let mut due = Vec::new();
        while let Some(&(next, id)) = self.schedule.first().filter(|(next, _)| *next <= now) {
            self.schedule.remove(&(next, id));
            if let Some(held) = self.held.get_mut(&id).filter(|held| now < held.until) {
                held.next = now + held.period;
                self.schedule.insert((held.next, id));
                due.push(held.renewal.clone());
            }
        }
        self.wakes_at = self.schedule.first().map(|(next, _)| *next);
        due
    }
}

impl Keeper {
    /// The leases on entries that are held.
    pub(super) fn entry_leases(&self) -> Vec<LeaseRef> {
        let reference = |held: &Held| match &held.renewal {
            Renewal::Entry(reference) => Some(reference.clone()),
            Renewal::Request(_) => None,
        };
        self.state.lock().held.values().filter_map(reference).collect()
    }
}

impl Remote {
    /// Renews a lease of this `length` for at most `longest`, or until it is [dropped](Self::drop_lease).
    pub(crate) fn keep_lease(
        &self,
        id: u64,
        renewal: Renewal,
        length: Duration,
        longest: Duration,
    ) {
        let (now, period) = (self.node.clock.now(), (length / 3).max(Duration::from_millis(1)));
        let (next, mut state) = (now + period, self.keeper.state.lock());
        state.held.insert(id, Held { renewal, period, next, until: now + longest });
        state.schedule.insert((next, id));
        if state.wakes_at.is_none_or(|wakes_at| next < wakes_at) {
            state.wakes_at = Some(next);
            self.keeper.earlier.notify_one();
        }
    }

    pub(crate) fn drop_lease(&self, id: u64) {
        let mut state = self.keeper.state.lock();
        if let Some(held) = state.held.remove(&id) {
            state.schedule.remove(&(held.next, id));
        }
    }

    pub(super) async fn renew_leases(self: &Arc<Self>) {
        loop {
            let (due, wakes_at) = {
                let mut state = self.keeper.state.lock();
                (state.take_due(self.node.clock.now()), state.wakes_at)
            };
            let (mut ops, mut requests) = (Vec::new(), Vec::new());
            for renewal in due {
                match renewal {
                    Renewal::Entry(reference) => ops.push(reference.renewal()),
                    Renewal::Request(request) => requests.push(request),
                }
            }
            // A lease that is lost shows when its holder writes, so no answer matters here.
            for batch in ops.chunks(MAX_BATCH) {
                let (remote, batch) = (self.clone(), batch.to_vec());
                self.spawn_daemon(async move {
                    let batch = Vec::from_iter(&batch);
                    remote.call_all(&batch, Lane::Control).await;
                });
            }
            for request in requests {
                let remote = self.clone();
                self.spawn_daemon(async move { drop(remote.link.run::<()>(&request).await) });
            }
            self.node
                .clock
                .before(wakes_at.unwrap_or(Instant::NEVER), self.keeper.earlier.notified())
                .await;
        }
    }
}
