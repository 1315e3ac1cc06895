//! What the shop asks of its database.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;
pub type Repo = Arc<dyn Repository>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the quota is used up, or there is no such product")]
    Refused,
    #[error(transparent)]
    Busy(#[from] cache_core::WaitTimeout),
    #[error(transparent)]
    NotLoaded(#[from] cache_core::NotLoaded),
    #[error(transparent)]
    Cache(#[from] cache_core::Error),
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub name: String,
    pub price: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub orders: i64,
    pub customers: i64,
}

#[async_trait]
pub trait Repository: Send + Sync {
    async fn product(&self, id: u32) -> Result<Option<Product>>;
    async fn prices(&self, ids: &[u32]) -> Result<HashMap<u32, i64>>;
    async fn revenue(&self, category: u32) -> Result<i64>;
    async fn stock(&self, product: u32) -> Result<i64>;
    async fn report(&self, day: u32) -> Result<Report>;
    async fn coupons(&self, user: u32) -> Result<Vec<i64>>;
    async fn categories(&self) -> Result<Arc<HashMap<u32, String>>>;
    async fn is_tester(&self, user: u32) -> Result<bool>;
    async fn testers(&self, ids: RangeInclusive<u64>) -> Result<Vec<u32>>;

    async fn set_tester(&self, user: u32, is_tester: bool) -> Result<()>;
    async fn set_price(&self, id: u32, price: i64) -> Result<()>;
    async fn grant_coupon(&self, user: u32, amount: i64) -> Result<()>;
    /// Takes one from the stock and from the user's quota, and records the order, as one transaction.
    async fn order(&self, user: u32, product: u32) -> Result<()>;
}
