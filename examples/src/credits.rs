//! Each user's credits, which pay for the messages that the shop sends for them.

use cache_core::{Balances, Taken};

use crate::db::Db;
use crate::repository::{Error, Result};

/// SQLite's integers are signed.
fn signed(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}

impl Balances<u32> for Db {
    type Error = Error;

    async fn take(&self, user: &u32, want: u64) -> Result<Taken> {
        // `RETURNING` sees only the new row, so the row notes what was taken.
        let sql = "UPDATE credits SET last_taken = min(amount, ?2), amount = amount - min(amount, ?2) WHERE user = ?1 RETURNING last_taken, amount";
        let (amount, left): (i64, i64) =
            self.row("credits", sql, (*user, signed(want))).await?.unwrap_or_default();
        Ok(Taken { amount: amount as u64, left: left as u64 })
    }

    async fn give_back(&self, user: &u32, amount: u64) -> Result<()> {
        let sql = "UPDATE credits SET amount = amount + ?2 WHERE user = ?1 RETURNING amount";
        self.value::<i64>("credits", sql, (*user, signed(amount))).await.map(drop)
    }
}
