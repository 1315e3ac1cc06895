//! What caches, limiters and preloaded data need from their backend.

use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crate::clock::{Clock, Instant};
use crate::context::Carried;
use crate::local::Budget;
use crate::node::{Node, Target};
use crate::observe::Feeds;
use crate::redis::{Remote, Retention, Unsent};

/// For how long a write whose outcome is unknown may still land.
const DOUBT: Duration = Duration::from_secs(60);

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_SWEEP: u32 = 3;

/// What is known of the write behind an invalidation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Done,
    /// It was cancelled or failed, and may still commit.
    Unknown,
}

/// The backend owns its caches and they own this, so there is no cycle.
pub(crate) struct Hub {
    pub(crate) node: Arc<Node>,
    pub(crate) remote: Option<Arc<Remote>>,
    pub(crate) budget: Budget,
    pub(crate) carried: Carried,
    pub(crate) feeds: Feeds,
    pub(crate) max_value_size: usize,
    pub(crate) for_tests: bool,
    /// What the backend does each second. It is told whether the caches have just been swept.
    pub(crate) chores: OnceLock<Box<dyn Fn(bool) + Send + Sync>>,
    has_housekeeper: AtomicBool,
}

impl Hub {
    pub(crate) fn new(node: Arc<Node>, remote: Option<Arc<Remote>>, max_value_size: usize) -> Self {
        Self {
            for_tests: matches!(node.clock, Clock::Tokio { .. }),
            node,
            remote,
            budget: Budget::new(),
            carried: Carried::default(),
            feeds: Feeds::default(),
            max_value_size,
            chores: OnceLock::new(),
            has_housekeeper: false.into(),
        }
    }

    /// Invalidates on this node. With Redis, the rest is up to what it returns.
    pub(crate) fn invalidate(
        self: &Arc<Self>,
        target: Target,
        hold_off: Duration,
        write: Write,
    ) -> Option<Unsent> {
        let mut doubt_until = Instant::LONG_AGO;
        if write == Write::Unknown {
            doubt_until = self.node.clock.now() + DOUBT;
            self.node.doubt(&target, DOUBT);
        }
        let Some(remote) = &self.remote else {
            self.node.invalidate(&target);
            return None;
        };
        let memory =
            if matches!(target, Target::Tag(_)) { self.node.tag_memory() } else { hold_off };
        Some(remote.invalidate(target, Retention { memory, doubt_until }))
    }

    /// Makes sure that a task frees what is dead. Its runtime may end, and then the next caller's takes over.
    #[inline]
    pub(crate) fn keep_house(self: &Arc<Self>) {
        if !self.has_housekeeper.load(Relaxed) {
            self.start_housekeeper();
        }
    }

    #[cold]
    fn start_housekeeper(self: &Arc<Self>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.has_housekeeper.swap(true, AcqRel)
        {
            runtime.spawn(Housekeeper(Arc::downgrade(self)).run());
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if let Some(remote) = &self.remote {
            remote.mark_unused();
        }
    }
}

struct Housekeeper(Weak<Hub>);

impl Housekeeper {
    async fn run(self) {
        let mut was_empty = false;
        for tick in (1..=TICKS_PER_SWEEP).cycle() {
            tokio::time::sleep(TICK).await;
            let Some(hub) = self.0.upgrade() else { return };
            let (sweeps, mut is_empty) = (tick == TICKS_PER_SWEEP, true);
            if sweeps {
                for tenant in hub.budget.tenants() {
                    is_empty &= !tenant.sweep().await;
                    tokio::task::coop::consume_budget().await;
                }
            }
            hub.chores.get().inspect(|chores| chores(sweeps));
            if sweeps {
                hub.budget.sweep();
                hub.node.sweep();
            }
            is_empty &= hub.budget.trash.is_empty();
            hub.budget.trash.empty();
            // A timer would keep a paused clock running for ever. An unused cache goes at its second sweep.
            if hub.for_tests && sweeps && std::mem::replace(&mut was_empty, is_empty) && is_empty {
                return;
            }
        }
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        if let Some(hub) = self.0.upgrade() {
            hub.has_housekeeper.store(false, Release);
        }
    }
}
