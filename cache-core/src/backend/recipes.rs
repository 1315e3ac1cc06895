//! Makes a backend's limits, rates and budgets.

use std::time::Duration;

use super::Backend;
use crate::{Balances, Budget, BudgetKey, Limiter, RateLimiter};

impl Backend {
    /// The limit of this name, which lets `max` callers in the fleet work at a time.
    pub fn limiter(&self, name: &str, max: u32) -> Limiter {
        self.registry().note_use(name);
        Limiter::named(self.ledgers(), name, max)
    }

    /// The rate of this name, which admits `limit` callers in the fleet in any window of `period`.
    /// It is apart from a concurrency limit of the same name, and from a rate with another period.
    pub fn rate_limiter(&self, name: &str, limit: u32, period: Duration) -> RateLimiter {
        self.registry().note_use(name);
        RateLimiter::new(&self.0.rates, name, limit, period)
    }

    /// A budget that spends from `balances`. Give it the same name on every node, so that one that
    /// finds a balance empty can recall what the others hold.
    pub fn budget<K: BudgetKey, B: Balances<K>>(&self, name: &str, balances: B) -> Budget<K, B> {
        self.registry().note_use(name);
        self.hub().keep_house();
        Budget::new(&self.0.budgets, self.hub(), name, balances)
    }
}
