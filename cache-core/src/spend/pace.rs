//! How much credit a node should hold for one key, from what it has lately taken and spent.

use std::time::Duration;

/// How often an account looks for idle credit.
pub(super) const TICK: Duration = Duration::from_millis(250);

/// Spending counts for this many ticks, which is a second at most.
const SPENDING_TICKS: usize = 4;

/// Credit that is still unspent after this many ticks is idle.
const CREDIT_TICKS: usize = 6;

/// A block is at most this fraction of what is left.
const SHARE: u64 = 16;

/// Each list starts with the present tick.
#[derive(Default)]
pub(super) struct Pace {
    spent: [u64; SPENDING_TICKS],
    taken: [u64; CREDIT_TICKS],
    /// What the credit would be if nothing had been spent or refunded in the present tick.
    unspent: u64,
}

fn sum(amounts: &[u64]) -> u64 {
    amounts.iter().copied().fold(0, u64::saturating_add)
}

impl Pace {
    pub(super) fn took(&mut self, amount: u64) {
        self.taken[0] = self.taken[0].saturating_add(amount);
        self.unspent = self.unspent.saturating_add(amount);
    }

    pub(super) fn gave_back(&mut self, amount: u64) {
        self.unspent = self.unspent.saturating_sub(amount);
    }

    /// How much to take beyond what callers wait for, from a balance that would have `left` then.
    pub(super) fn block(&mut self, credit: u64, left: u64) -> u64 {
        self.spent[0] = self.unspent.saturating_sub(credit);
        sum(&self.spent).min(left / SHARE)
    }

    /// Starts the next tick, and says how much of the credit is idle.
    pub(super) fn tick(&mut self, credit: u64) -> u64 {
        self.spent[0] = std::mem::replace(&mut self.unspent, credit).saturating_sub(credit);
        self.spent.rotate_right(1);
        self.taken.rotate_right(1);
        (self.spent[0], self.taken[0]) = (0, 0);
        credit.saturating_sub(sum(&self.taken))
    }

    /// Whether nothing has been taken or spent lately.
    pub(super) fn is_still(&self) -> bool {
        sum(&self.taken) == 0 && sum(&self.spent) == 0
    }
}
