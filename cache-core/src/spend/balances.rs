//! What a budget needs from the user's database, and how a spend can fail.

use std::fmt;
use std::sync::Arc;

/// The balances that a [`Budget`](super::Budget) spends from. They stay the truth.
///
/// In PostgreSQL, `take` is:
///
/// ```sql
/// WITH old AS (SELECT LEAST(credits, $2) AS amount FROM tenants WHERE id = $1 FOR UPDATE)
/// UPDATE tenants SET credits = credits - amount FROM old WHERE id = $1 RETURNING amount, credits
/// ```
pub trait Balances<K>: Send + Sync + 'static {
    /// Why a statement failed.
    type Error: fmt::Debug + Send + Sync + 'static;

    /// Takes up to `want` in one atomic statement, and never goes below zero. A key that has no
    /// balance gives zero. `want` may be zero, to read the balance, or as large as a caller's spend.
    ///
    /// Do not retry it inside: a statement that failed may have committed.
    fn take(&self, key: &K, want: u64) -> impl Future<Output = Result<Taken, Self::Error>> + Send;

    /// Adds `amount` to the balance. Do not retry this either.
    fn give_back(
        &self,
        key: &K,
        amount: u64,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

impl<K, B: Balances<K>> Balances<K> for Arc<B> {
    type Error = B::Error;

    fn take(&self, key: &K, want: u64) -> impl Future<Output = Result<Taken, B::Error>> + Send {
        B::take(self, key, want)
    }

    fn give_back(&self, key: &K, amount: u64) -> impl Future<Output = Result<(), B::Error>> + Send {
        B::give_back(self, key, amount)
    }
}

/// What [`Balances::take`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    /// How much it took.
    pub amount: u64,
    /// The balance afterwards.
    pub left: u64,
}

/// Why nothing was spent.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpendError<E> {
    /// The balance is less than the amount.
    #[error("the budget is exhausted")]
    Exhausted,
    /// The store failed. All who waited for that statement share its error.
    #[error("the balance cannot be reached: {0}")]
    Store(Arc<E>),
    /// The store did not answer within the budget's [`timeout`](super::Budget::timeout), or panicked.
    #[error("the balance's store did not answer")]
    NoAnswer,
}

impl<E> Clone for SpendError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Exhausted => Self::Exhausted,
            Self::Store(error) => Self::Store(error.clone()),
            Self::NoAnswer => Self::NoAnswer,
        }
    }
}
