//! The same repository with a cache in front: one strategy for each kind of query.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cache_core::{Backend, Cache, Policy, PreloadedSet, Schedule, cached, invalidates};

use crate::repository::{Product, Repo, Report, Repository, Result};

/// A sum that is slow, and may be a little old. Nobody waits for it after the first time.
#[cached(strategy = "refresh", skip(db))]
pub async fn revenue(db: &Repo, category: u32) -> Result<i64> {
    db.revenue(category).await
}

/// Plenty of stock can be cached for a while. The last hundred are always read live.
/// `min_ttl` saves reads just above that, and shows stock for up to 5 s that may be gone.
#[cached(strategy = "quota", min_ttl = "5s", skip(db))]
pub async fn stock(db: &Repo, product: u32) -> Result<i64> {
    db.stock(product).await
}

/// One caller in the fleet makes the report. The others wait half a second, and then get a 503.
#[cached(strategy = "lock", skip(db))]
pub async fn report(db: &Repo, day: u32) -> Result<Report> {
    db.report(day).await
}

/// Most users have none. Those who do always see the database's answer.
#[cached(strategy = "negative", skip(db))]
pub async fn coupons(db: &Repo, user: u32) -> Result<Vec<i64>> {
    db.coupons(user).await
}

#[cached(strategy = "preload", skip(db))]
pub async fn categories(db: &Repo) -> Result<Arc<HashMap<u32, String>>> {
    db.categories().await
}

pub struct Cached {
    db: Repo,
    // A trait's methods cannot have caches of their own, so the instance has them.
    pub products: Cache<u32, Option<Product>>,
    pub prices: Cache<u32, Option<i64>>,
    pub testers: PreloadedSet<u32>,
}

impl Cached {
    pub fn new(db: Repo, backend: &Backend) -> Self {
        let ttl = Duration::from_secs(300);
        Self {
            db,
            products: backend.cache("shop::products", Policy::ttl(ttl)),
            prices: backend.cache("shop::prices", Policy::ttl(ttl)),
            testers: backend.preloaded_set("shop::testers"),
        }
    }

    /// One node in the fleet does it, which catches the changes that did not go through the shop.
    pub fn reload_testers_every(&self, period: Duration) -> Schedule {
        let db = self.db.clone();
        self.testers.reload_every(period, move || {
            let db = db.clone();
            async move { db.testers(0..=u64::MAX).await }
        })
    }
}

#[async_trait]
impl Repository for Cached {
    #[cached(cache = self.products, tags = ["product:{id}"])]
    async fn product(&self, id: u32) -> Result<Option<Product>> {
        self.db.product(id).await
    }

    #[cached(cache = self.prices, batch = ids)]
    async fn prices(&self, ids: &[u32]) -> Result<HashMap<u32, i64>> {
        self.db.prices(ids).await
    }

    async fn revenue(&self, category: u32) -> Result<i64> {
        revenue(&self.db, category).await
    }

    async fn stock(&self, product: u32) -> Result<i64> {
        stock(&self.db, product).await
    }

    async fn report(&self, day: u32) -> Result<Report> {
        report(&self.db, day).await
    }

    async fn coupons(&self, user: u32) -> Result<Vec<i64>> {
        coupons(&self.db, user).await
    }

    async fn categories(&self) -> Result<Arc<HashMap<u32, String>>> {
        categories(&self.db).await
    }

    async fn is_tester(&self, user: u32) -> Result<bool> {
        Ok(self.testers.contains(&user).await?)
    }

    async fn testers(&self, ids: RangeInclusive<u64>) -> Result<Vec<u32>> {
        self.db.testers(ids).await
    }

    /// Only the one id travels to the other nodes.
    async fn set_tester(&self, user: u32, is_tester: bool) -> Result<()> {
        self.db.set_tester(user, is_tester).await?;
        match is_tester {
            true => Ok(self.testers.insert([user]).await?),
            false => Ok(self.testers.remove([user]).await?),
        }
    }

    /// Each cached page that showed the price goes with it.
    #[invalidates(self.prices, key = id, tags = ["product:{id}"])]
    async fn set_price(&self, id: u32, price: i64) -> Result<()> {
        self.db.set_price(id, price).await
    }

    #[invalidates(coupons_cache(), key = user)]
    async fn grant_coupon(&self, user: u32, amount: i64) -> Result<()> {
        self.db.grant_coupon(user, amount).await
    }

    async fn order(&self, user: u32, product: u32) -> Result<()> {
        // Held across the commit, so that the cache hears of it even if this call is cancelled.
        let stock = stock_cache().invalidate_on_drop(product);
        self.db.order(user, product).await?;
        stock.committed().await;
        Ok(())
    }
}
