//! What caches, limiters and preloaded data need from their backend.

use std::sync::Arc;
use std::time::Duration;

use crate::Invalidation;
use crate::key::Key;
use crate::limit::Ledgers;
use crate::node::{Node, TagId, Target};
use crate::redis::{Remote, Unsent};

/// The backend owns its caches and they own this, so there is no cycle.
pub(crate) struct Hub {
    pub(crate) node: Arc<Node>,
    pub(crate) remote: Option<Arc<Remote>>,
    pub(crate) ledgers: Ledgers,
    pub(crate) max_value_size: usize,
    pub(crate) for_tests: bool,
}

impl Hub {
    pub(crate) fn tag_invalidation(self: &Arc<Self>, tag: &str) -> Invalidation {
        let target = Target::Tag(TagId::Named(Key::of_text(tag)));
        Invalidation::new(self.clone(), Ok(target), Duration::ZERO, None)
    }

    /// Invalidates on this node. With Redis, the rest is up to what it returns.
    pub(crate) fn invalidate(&self, target: Target, hold_off: Duration) -> Option<Unsent> {
        let Some(remote) = &self.remote else {
            self.node.invalidate(&target);
            return None;
        };
        let memory =
            if matches!(target, Target::Tag(_)) { self.node.tag_memory() } else { hold_off };
        Some(remote.invalidate(target, memory))
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if let Some(remote) = &self.remote {
            remote.mark_unused();
        }
    }
}
