//! Makes a backend's limits, rates and budgets.

use super::Backend;
use crate::Limiter;

impl Backend {
    /// The limit of this name, which lets `max` callers in the fleet work at a time.
    pub fn limiter(&self, name: &str, max: u32) -> Limiter {
        self.registry().note_use(name);
        Limiter::named(self.ledgers(), name, max)
    }
}
