//! Preloaded data has no lifetime to shorten while a write may still land, so it is cleared again
//! within each second. Every node that has the data sees to that, since the writer may be
//! gone. Each clear restarts every node's wait, so the fleet still sends about one a second.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::CLEAR_MEMORY;
use crate::clock::{AtomicInstant, Instant};
use crate::hub::{Hub, Write};
use crate::node::Target;

pub(super) struct Doubt {
    until: AtomicInstant,
    /// A wait ends in a clear only if this is still its own.
    latest_wait: Mutex<Arc<()>>,
}

impl Doubt {
    pub(super) fn new() -> Self {
        Self { until: AtomicInstant::new(Instant::LONG_AGO), latest_wait: Mutex::default() }
    }

    pub(super) fn extend(&self, until: Instant, hub: &Arc<Hub>, name: &Arc<str>) {
        let is_new = self.until.get() <= hub.node.clock.now();
        self.until.advance(until);
        if is_new {
            self.restart_wait(hub, name);
        }
    }

    pub(super) fn restart_wait(&self, hub: &Arc<Hub>, name: &Arc<str>) {
        let wait = Arc::new(());
        let is_latest = Arc::downgrade(&wait);
        *self.latest_wait.lock() = wait;
        if hub.node.clock.now() >= self.until.get() {
            return;
        }
        let (weak_hub, target) = (Arc::downgrade(hub), Target::Preload(name.clone()));
        hub.carried.spawn(Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(800..=1000))).await;
            if let Some(hub) = weak_hub.upgrade().filter(|_| is_latest.strong_count() > 0) {
                hub.invalidate(target, CLEAR_MEMORY, Write::Done);
            }
        }));
    }
}
