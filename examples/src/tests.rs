//! How a service tests its caching: each test has a backend of its own, and none of them sleeps.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use cache_core::Backend;
use cache_tower::Routes;
use tokio::time::advance;
use tower::ServiceExt;

use crate::app::{Layers, Shop, router};
use crate::cached::Cached;
use crate::db::Db;
use crate::repository::{Error, Repository};

async fn with_shop(test: impl AsyncFnOnce(Cached, Db)) {
    let (directory, backend) = (tempfile::tempdir().unwrap(), Backend::for_tests());
    let db = Db::open(&directory.path().join("shop"), 6000).unwrap();
    backend.scope(test(Cached::new(Arc::new(db.clone()), &backend), db)).await;
}

#[tokio::test(start_paused = true)]
async fn a_product_is_read_once_in_five_minutes() {
    with_shop(async |repo, db| {
        for (seconds, queries) in [(0, 1), (299, 1), (1, 2)] {
            advance(Duration::from_secs(seconds)).await;
            repo.product(7).await.unwrap();
            assert_eq!(db.queries("product"), queries);
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_new_price_shows_at_once_and_costs_one_id_of_a_batch() {
    with_shop(async |repo, _| {
        repo.product(7).await.unwrap();
        repo.prices(&[7, 8]).await.unwrap();
        repo.set_price(7, 1).await.unwrap();
        assert_eq!(repo.product(7).await.unwrap().unwrap().price, 1);
        assert_eq!(repo.prices(&[7, 8]).await.unwrap()[&7], 1);
        assert_eq!(repo.prices.stats().loads, 3);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_order_changes_the_stock_unless_it_is_rolled_back() {
    with_shop(async |repo, _| {
        assert_eq!(repo.stock(7).await.unwrap(), 6000);
        repo.order(1, 7).await.unwrap();
        assert_eq!(repo.stock(7).await.unwrap(), 5999);
        assert!(matches!(repo.order(u32::MAX, 7).await, Err(Error::Refused)));
        assert_eq!(repo.stock(7).await.unwrap(), 5999);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn having_no_coupons_is_cached_until_one_is_granted() {
    with_shop(async |repo, db| {
        assert!(
            repo.coupons(1).await.unwrap().is_empty() && repo.coupons(1).await.unwrap().is_empty()
        );
        assert_eq!(db.queries("coupons"), 1);
        repo.grant_coupon(1, 500).await.unwrap();
        assert_eq!(repo.coupons(1).await.unwrap(), [500]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_write_reaches_the_routes_that_layers_cache() {
    with_shop(async |repo, db| {
        let layers = Layers::new(Routes::from_file(crate::CONFIG).unwrap(), &db);
        let shop = Shop { repo: Arc::new(repo), db: db.clone(), partner: Arc::default() };
        let app = router(shop.clone(), Some(&layers));
        let send = async |method, path| {
            let request = Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", "application/json");
            let body = if method == "POST" { Body::from("7") } else { Body::empty() };
            app.clone().oneshot(request.body(body).unwrap()).await.unwrap().status()
        };
        for status in [404, 200] {
            for _ in 0..2 {
                assert_eq!(send("GET", "/users/1/wishlist").await, status);
                assert_eq!(send("GET", "/products/7/reviews").await, 200);
            }
            assert_eq!(send("POST", "/users/1/wishlist").await, 200);
            shop.repo.set_price(7, 1).await.unwrap();
        }
        assert_eq!((db.queries("wishlist"), db.queries("reviews")), (3, 2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_new_price_reloads_only_the_page_that_showed_it() {
    with_shop(async |repo, db| {
        let layers = Layers::new(Routes::from_file(crate::CONFIG).unwrap(), &db);
        let app = router(Shop { repo: Arc::new(repo), db, partner: Arc::default() }, Some(&layers));
        assert_eq!(
            crate::demo::pages_that_a_price_reloads(app, 42).await.unwrap(),
            ["/products?page=4"]
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_new_test_user_shows_at_once_and_reloads_nothing() {
    with_shop(async |repo, db| {
        repo.testers.replace([1]).await.unwrap();
        repo.set_tester(2, true).await.unwrap();
        repo.set_tester(1, false).await.unwrap();
        assert!(repo.is_tester(2).await.unwrap() && !repo.is_tester(1).await.unwrap());
        assert_eq!(db.queries("testers"), 0);
    })
    .await;
}
