//! The one bound, in bytes, on all of a backend's caches.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::Trash;

pub(crate) const DEFAULT_MAX_MEMORY: u64 = 256 << 20;

/// A cache, as the budget sees it.
pub(crate) trait Tenant: Send + Sync {
    /// How many bytes it holds, and how many calls it has had since it was made.
    fn usage(&self) -> (u64, u64);

    /// Evicts entries of about this many bytes.
    fn evict(&self, bytes: u64);

    /// Frees what has expired or was invalidated, and says whether anything is left.
    fn sweep(self: Arc<Self>) -> BoxFuture<'static, bool>;
}

struct Account {
    tenant: Weak<dyn Tenant>,
    /// Its calls as of the last eviction, and a count of them in which the older ones fade.
    calls: u64,
    recent_calls: f64,
}

pub(crate) struct Budget {
    max: AtomicU64,
    used: AtomicU64,
    accounts: Mutex<Vec<Account>>,
    /// It does not count against the bound.
    pub(crate) trash: Arc<Trash>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self {
            max: DEFAULT_MAX_MEMORY.into(),
            used: 0.into(),
            accounts: Mutex::default(),
            trash: Arc::default(),
        }
    }

    pub(crate) fn admit(&self, tenant: Weak<dyn Tenant>) {
        let mut accounts = self.accounts.lock();
        if accounts.len() == accounts.capacity() {
            accounts.retain(|account| account.tenant.strong_count() > 0);
        }
        accounts.push(Account { tenant, calls: 0, recent_calls: 0.0 });
    }

    /// Frees what is left of the caches that are gone.
    pub(crate) fn sweep(&self) {
        self.accounts.lock().retain(|account| account.tenant.strong_count() > 0);
    }

    pub(crate) fn tenants(&self) -> Vec<Arc<dyn Tenant>> {
        self.accounts.lock().iter().filter_map(|account| account.tenant.upgrade()).collect()
    }

    pub(crate) fn max(&self) -> u64 {
        self.max.load(Relaxed)
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(crate) fn set_max(&self, bytes: u64) {
        self.max.store(bytes, Relaxed);
        self.enforce();
    }

    /// A cache that held `before` now holds `after`.
    #[inline]
    pub(crate) fn charge(&self, before: u64, after: u64) {
        if before != after {
            self.used.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    /// Evicts until the caches fit. The caller must not hold any cache's lock.
    #[inline]
    pub(crate) fn enforce(&self) {
        if self.used() > self.max() {
            self.make_room();
        }
    }

    /// Takes from the cache that holds the most bytes for each of its recent calls, so a busy cache
    /// grows at the cost of an idle one.
    #[cold]
    fn make_room(&self) {
        while let Some(excess) = self.used().checked_sub(self.max()).filter(|excess| *excess > 0) {
            let mut candidates = Vec::new();
            for account in self.accounts.lock().iter_mut() {
                let Some(tenant) = account.tenant.upgrade() else { continue };
                let (bytes, calls) = tenant.usage();
                account.recent_calls =
                    0.99 * account.recent_calls + calls.saturating_sub(account.calls) as f64;
                account.calls = calls;
                candidates.push((bytes as f64 / (account.recent_calls + 1.0), tenant));
            }
            candidates.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
            // A little more than is needed, so that not every insertion has to choose.
            let (before, goal) =
                (self.used(), self.used().saturating_sub(excess + self.max() / 256));
            for (_, tenant) in &candidates {
                match self.used().saturating_sub(goal) {
                    0 => break,
                    bytes => tenant.evict(bytes),
                }
            }
            if self.used() >= before {
                return;
            }
        }
    }
}
