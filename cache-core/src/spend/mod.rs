//! Budgets: spending from balances in the user's database, without a statement for each spend.
//!
//! A node takes a block from a balance, and spends it in memory (`purse`). Only credit that has left
//! the store is ever spent, so no failure can overspend. Each key in use has an `account` with a task
//! (`teller`), which sizes blocks by `pace`, and recalls from other `holders` before it refuses.

mod account;
mod balances;
mod holders;
mod pace;
mod purse;
mod report;
mod statement;
mod teller;

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::time::Duration;

use serde::Serialize;

use self::account::{Accounts, Refund};
pub use self::balances::{Balances, SpendError, Taken};
use self::holders::Holders;
pub use self::report::BudgetReport;
pub(crate) use self::report::Budgets;
use crate::hub::Hub;

/// What a [`Budget`] can have a balance for, such as a tenant's id.
pub trait BudgetKey: Clone + Eq + Hash + Serialize + Send + Sync + 'static {}

impl<K: Clone + Eq + Hash + Serialize + Send + Sync + 'static> BudgetKey for K {}

/// Spends from balances in your database, and never more than they have.
///
/// ```
/// # use cache_core::{Backend, Balances, SpendError, Taken};
/// # struct Db(std::sync::Mutex<u64>);
/// # impl Balances<u64> for Db {
/// #     type Error = std::io::Error;
/// #     async fn take(&self, _: &u64, want: u64) -> std::io::Result<Taken> {
/// #         let mut left = self.0.lock().unwrap();
/// #         let amount = want.min(*left);
/// #         *left -= amount;
/// #         Ok(Taken { amount, left: *left })
/// #     }
/// #     async fn give_back(&self, _: &u64, amount: u64) -> std::io::Result<()> { Ok(*self.0.lock().unwrap() += amount) }
/// # }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (backend, db, tenant) = (Backend::memory(), Db(1000.into()), 7);
/// let credits = backend.budget("credits", db);
/// credits.spend(&tenant, 1).await?;
///
/// let hold = credits.reserve(&tenant, 500).await?;
/// hold.settle(320);
/// assert!(matches!(credits.spend(&tenant, 680).await, Err(SpendError::Exhausted)));
/// backend.shutdown().await;
/// # Ok(()) }
/// ```
///
/// The node takes credit in blocks of at most a second of its spending, and a sixteenth of what is
/// left. A crash can lose that much, and what holds have or have just refunded. What is idle goes back within two seconds, and at
/// [`shutdown`](crate::Backend::shutdown). Make a budget once, and clone it: that is cheap.
pub struct Budget<K: BudgetKey, B: Balances<K>> {
    accounts: Arc<Accounts<K, B>>,
    bank: Arc<Bank<B>>,
}

/// What the accounts of a budget share.
struct Bank<B> {
    store: B,
    holders: Arc<Holders>,
    timeout_millis: AtomicU64,
    max_keys: AtomicUsize,
}

impl<B> Bank<B> {
    fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis.load(Relaxed))
    }
}

impl<B> Drop for Bank<B> {
    fn drop(&mut self) {
        self.holders.budgets.fetch_sub(1, SeqCst);
    }
}

impl<K: BudgetKey, B: Balances<K>> Budget<K, B> {
    pub(crate) fn new(budgets: &Budgets, hub: &Arc<Hub>, name: &str, store: B) -> Self {
        let holders = budgets.holders(hub, name);
        holders.budgets.fetch_add(1, SeqCst);
        let bank = Bank { store, holders, timeout_millis: 5000.into(), max_keys: 100_000.into() };
        Self { accounts: Arc::default(), bank: bank.into() }
    }

    /// How long a caller waits for the store, from 1 ms to an hour. The statement itself goes on,
    /// and its credit is not lost if it ends within a minute. It is for all clones. Default: 5 seconds.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.bank.timeout_millis.store(timeout.as_millis().clamp(1, 3_600_000) as u64, Relaxed);
        self
    }

    /// How many keys stay in memory, each for two seconds after its last use. Past that, a spend
    /// costs a statement. It is for all clones. Default: 100,000.
    #[must_use]
    pub fn max_keys(self, keys: usize) -> Self {
        self.bank.max_keys.store(keys, Relaxed);
        self
    }

    /// Spends all of `amount`, or nothing. Zero always succeeds. If the call is cancelled, nothing
    /// is spent.
    ///
    /// # Errors
    ///
    /// [`SpendError::Exhausted`] if the balance is too low, even with what other nodes held. Otherwise
    /// if the store fails.
    #[inline]
    pub async fn spend<Q>(&self, key: &Q, amount: u64) -> Result<(), SpendError<B::Error>>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        let is_paid =
            self.accounts.pin().get(key).is_some_and(|account| account.purse.debit(amount));
        if !is_paid {
            Box::pin(self.wait_for_credit(key.to_owned(), amount)).await?.settle(amount);
        }
        Ok(())
    }

    /// Sets `amount` aside, for work whose cost is known only afterwards. It fails as
    /// [`spend`](Self::spend) does.
    #[inline]
    pub async fn reserve<Q>(&self, key: &Q, amount: u64) -> Result<Hold, SpendError<B::Error>>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        let hold = self.accounts.pin().get(key).and_then(|account| account.hold(amount));
        match hold {
            Some(hold) => Ok(hold),
            None => Box::pin(self.wait_for_credit(key.to_owned(), amount)).await,
        }
    }

    async fn wait_for_credit(&self, key: K, amount: u64) -> Result<Hold, SpendError<B::Error>> {
        if amount == 0 {
            return Ok(Hold { amount, account: None });
        }
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| SpendError::NoAnswer)?;
        // An account that has just closed makes way for a new one, unless the runtime is ending.
        let asked = (0..8).find_map(|_| self.account(&key, &runtime).ask(amount));
        let answer = match asked.ok_or(SpendError::NoAnswer)? {
            Ok(answer) => answer,
            Err(answered) => {
                let answer = tokio::time::timeout(self.bank.timeout(), answered).await;
                answer.ok().and_then(Result::ok).unwrap_or(Err(SpendError::NoAnswer))
            }
        };
        if matches!(answer, Err(SpendError::Exhausted)) {
            self.bank.holders.counts.refused.add(1);
        }
        answer
    }

    /// What the budgets of this name have done on this node.
    pub fn stats(&self) -> BudgetReport {
        self.bank.holders.report()
    }
}

impl<K: BudgetKey, B: Balances<K>> Clone for Budget<K, B> {
    fn clone(&self) -> Self {
        Self { accounts: self.accounts.clone(), bank: self.bank.clone() }
    }
}

impl<K: BudgetKey, B: Balances<K>> fmt::Debug for Budget<K, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").field("name", &self.bank.holders.name).finish_non_exhaustive()
    }
}

/// Credit that is set aside. Dropping it refunds everything.
#[must_use = "a hold is refunded as soon as it is dropped"]
pub struct Hold {
    amount: u64,
    account: Option<Arc<dyn Refund>>,
}

impl Hold {
    /// How much it holds.
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Spends `cost` of it, and refunds the rest. A hold cannot spend more than it has, so this gives
    /// the part of `cost` that it did not cover.
    pub fn settle(mut self, cost: u64) -> u64 {
        let covered = cost.min(self.amount);
        self.amount -= covered;
        cost - covered
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if let Some(account) = self.account.take().filter(|_| self.amount > 0) {
            account.refund(self.amount);
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("amount", &self.amount).finish_non_exhaustive()
    }
}
