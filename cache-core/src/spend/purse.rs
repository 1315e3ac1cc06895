//! The credit that this node holds for one key.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Purse {
    credit: AtomicU64,
    /// The claim under which others know that it may have credit, or zero.
    pub(super) claim: AtomicU64,
    pub(super) is_recalled: AtomicBool,
    /// Wakes the account's task.
    pub(super) bell: Notify,
}

impl Purse {
    pub(super) fn credit(&self) -> u64 {
        self.credit.load(SeqCst)
    }

    /// Takes all of `amount`, or nothing.
    #[inline]
    pub(super) fn debit(&self, amount: u64) -> bool {
        self.credit.try_update(SeqCst, SeqCst, |credit| credit.checked_sub(amount)).is_ok()
    }

    /// Takes as much of `amount` as there is, and says how much that was.
    pub(super) fn debit_up_to(&self, amount: u64) -> u64 {
        let less = |credit: u64| Some(credit.saturating_sub(amount));
        self.credit.try_update(SeqCst, SeqCst, less).map_or(0, |before| before.min(amount))
    }

    /// Adds `amount`, unless the sum would overflow.
    pub(super) fn add(&self, amount: u64) -> bool {
        self.credit.try_update(SeqCst, SeqCst, |credit| credit.checked_add(amount)).is_ok()
    }

    pub(super) fn recall(&self) {
        self.is_recalled.store(true, SeqCst);
        self.bell.notify_one();
    }
}
