//! The calls to the user's store.
//!
//! Each runs in a task of its own, and is never repeated. So no caller's cancellation or timeout
//! interrupts it, and the credit from one that ends late still arrives.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;

use super::account::Account;
use super::{Balances, BudgetKey, SpendError, Taken};

/// After this long, or the budget's `timeout` if that is longer, a statement is given up.
const LONGEST: Duration = Duration::from_secs(60);

type Statement<T, E> = JoinHandle<Result<T, SpendError<E>>>;

/// Credit that is on its way. If this is dropped, nobody knows where the credit is.
pub(super) struct InFlight<K: BudgetKey, B: Balances<K>> {
    pub(super) account: Arc<Account<K, B>>,
    pub(super) amount: u64,
    pub(super) what: &'static str,
}

impl<K: BudgetKey, B: Balances<K>> InFlight<K, B> {
    async fn run<T>(
        &mut self,
        statement: impl Future<Output = Result<T, B::Error>>,
    ) -> Result<T, SpendError<B::Error>> {
        let bank = &self.account.bank;
        bank.holders.counts.statements.add(1);
        match tokio::time::timeout(LONGEST.max(bank.timeout()), statement).await {
            Ok(Ok(output)) => {
                self.amount = 0;
                Ok(output)
            }
            Ok(Err(error)) => {
                tracing::warn!(budget = &*bank.holders.name, ?error, "a budget's store failed");
                Err(SpendError::Store(error.into()))
            }
            Err(_) => Err(SpendError::NoAnswer),
        }
    }
}

impl<K: BudgetKey, B: Balances<K>> Drop for InFlight<K, B> {
    fn drop(&mut self) {
        if self.amount > 0 {
            let holders = &self.account.bank.holders;
            holders.counts.in_doubt.add(self.amount);
            tracing::error!(
                budget = &*holders.name,
                key = %self.account.address(),
                amount = self.amount,
                "credit may be lost, since {}",
                self.what
            );
        }
    }
}

impl<K: BudgetKey, B: Balances<K>> Account<K, B> {
    /// Takes up to `want` from the store, and adds it to the node's credit.
    pub(super) fn take(self: &Arc<Self>, want: u64) -> Statement<Taken, B::Error> {
        let what = "the outcome of a `take` is unknown";
        let (account, mut credit) =
            (self.clone(), InFlight { account: self.clone(), amount: want, what });
        self.spawn(async move {
            let bank = &account.bank;
            let taken = credit.run(bank.store.take(&account.key, want)).await?;
            bank.holders.counts.taken.add(taken.amount);
            account.deposit(taken.amount.min(want));
            if taken.amount > want {
                let (budget, key) = (&*bank.holders.name, account.address());
                tracing::error!(budget, %key, want, taken.amount, "`take` gave more than was asked, so the rest goes back");
                let _ = account.give_back(taken.amount - want).await;
            }
            let left = taken.left.saturating_add(taken.amount.saturating_sub(want));
            Ok(Taken { amount: taken.amount.min(want), left })
        })
    }

    /// Returns credit that has left the purse to the store.
    pub(super) fn give_back(self: &Arc<Self>, amount: u64) -> Statement<(), B::Error> {
        let what = "the outcome of a `give_back` is unknown";
        let (account, mut credit) =
            (self.clone(), InFlight { account: self.clone(), amount, what });
        self.spawn(async move {
            credit.run(account.bank.store.give_back(&account.key, amount)).await?;
            account.bank.holders.counts.given_back.add(amount);
            Ok(())
        })
    }
}
