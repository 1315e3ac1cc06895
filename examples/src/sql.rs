//! The repository on SQLite. It knows nothing of caching.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::TransactionBehavior::Immediate;

use crate::db::Db;
use crate::repository::{Error, Product, Report, Repository, Result};

#[async_trait]
impl Repository for Db {
    async fn product(&self, id: u32) -> Result<Option<Product>> {
        let row =
            self.row("product", "SELECT name, price FROM products WHERE id = ?", [id]).await?;
        Ok(row.map(|(name, price)| Product { name, price }))
    }

    async fn prices(&self, ids: &[u32]) -> Result<HashMap<u32, i64>> {
        let sql = "SELECT id, price FROM products WHERE id IN (SELECT value FROM json_each(?))";
        Ok(self.rows("prices", sql, [format!("{ids:?}")]).await?.into_iter().collect())
    }

    async fn revenue(&self, category: u32) -> Result<i64> {
        let sql = "SELECT coalesce(sum(price), 0) FROM products JOIN orders ON product = products.id WHERE category = ?";
        Ok(self.value("revenue", sql, [category]).await?.unwrap_or(0))
    }

    async fn stock(&self, product: u32) -> Result<i64> {
        Ok(self
            .value("stock", "SELECT stock FROM products WHERE id = ?", [product])
            .await?
            .unwrap_or(0))
    }

    async fn report(&self, day: u32) -> Result<Report> {
        let sql = "SELECT count(*), count(DISTINCT user) FROM orders WHERE day = ?";
        let (orders, customers) = self.row("report", sql, [day]).await?.unwrap_or_default();
        Ok(Report { orders, customers })
    }

    async fn coupons(&self, user: u32) -> Result<Vec<i64>> {
        self.values("coupons", "SELECT amount FROM coupons WHERE user = ?", [user]).await
    }

    async fn categories(&self) -> Result<Arc<HashMap<u32, String>>> {
        let rows = self.rows("categories", "SELECT id, name FROM categories", ()).await?;
        Ok(Arc::new(rows.into_iter().collect()))
    }

    async fn is_tester(&self, user: u32) -> Result<bool> {
        Ok(self
            .value("testers", "SELECT tester FROM users WHERE id = ?", [user])
            .await?
            .unwrap_or(false))
    }

    async fn testers(&self, ids: RangeInclusive<u64>) -> Result<Vec<u32>> {
        let bounds = [ids.start(), ids.end()].map(|id| i64::try_from(*id).unwrap_or(i64::MAX));
        self.values("testers", "SELECT id FROM users WHERE tester AND id BETWEEN ? AND ?", bounds)
            .await
    }

    async fn set_tester(&self, user: u32, is_tester: bool) -> Result<()> {
        self.write("UPDATE users SET tester = ? WHERE id = ?", (is_tester, user)).await
    }

    async fn set_price(&self, id: u32, price: i64) -> Result<()> {
        self.write("UPDATE products SET price = ? WHERE id = ?", (price, id)).await
    }

    async fn grant_coupon(&self, user: u32, amount: i64) -> Result<()> {
        self.write("INSERT INTO coupons VALUES (?, ?)", (user, amount)).await
    }

    async fn order(&self, user: u32, product: u32) -> Result<()> {
        self.run("write", move |connection| {
            let tx = connection.transaction_with_behavior(Immediate)?;
            let taken = tx.execute(
                "UPDATE products SET stock = stock - 1 WHERE id = ? AND stock > 0",
                [product],
            )? + tx
                .execute("UPDATE users SET quota = quota - 1 WHERE id = ? AND quota > 0", [user])?;
            if taken != 2 {
                return Err(Error::Refused);
            }
            tx.execute("INSERT INTO orders VALUES (?, ?, 0)", [user, product])?;
            Ok(tx.commit()?)
        })
        .await
    }
}
