//! The HTTP service. `cache.toml` gives two more of its routes their strategies.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post, put};
use axum::{Extension, Json, Router};
use cache_core::{Backend, Policy};
use cache_tower::{
    Audience, BudgetLayer, CacheLayer, ConcurrencyLimitLayer, NegativeCacheLayer, QuotaCacheLayer,
    Routes,
};
use serde_json::{Value, json};

use crate::db::Db;
use crate::repository::{Error, Product, Repo, Result};

#[derive(Clone)]
pub struct Shop {
    pub repo: Repo,
    /// For the queries that only one cached route makes.
    pub db: Db,
    pub partner: Arc<Partner>,
}

/// Stands for another company's API, which allows three calls at a time and fifty a second.
#[derive(Default)]
pub struct Partner {
    calls: AtomicUsize,
    pub peak: AtomicUsize,
}

#[derive(Clone, Copy, Hash, serde::Serialize)]
struct UserId(u32);

pub struct Layers {
    pub related: CacheLayer,
    pub list: CacheLayer,
    pub quota: QuotaCacheLayer,
    pub wishlist: NegativeCacheLayer,
    pub partner: ConcurrencyLimitLayer,
    pub credits: BudgetLayer<u32, Db>,
    pub routes: Routes,
}

impl Layers {
    pub fn new(routes: Routes, db: &Db) -> Self {
        Self {
            related: CacheLayer::http(Audience::Public, Policy::ttl(Duration::from_secs(60)))
                .tags(["product:{id}"]),
            // It needs no tags: a page follows the products that it has read.
            list: CacheLayer::http(Audience::Public, Policy::ttl(Duration::from_secs(60)))
                .query(["page"]),
            quota: QuotaCacheLayer::http(Audience::extension::<UserId>(), "/remaining")
                .policy(|policy| policy.min_ttl(Duration::from_secs(5))),
            wishlist: NegativeCacheLayer::http(Audience::Public),
            partner: ConcurrencyLimitLayer::http("partner", 3)
                .rate(50, Duration::from_secs(1))
                .queue(Duration::from_secs(2))
                .label(|request| {
                    let purpose =
                        request.headers.get("x-purpose").and_then(|purpose| purpose.to_str().ok());
                    purpose.unwrap_or(request.uri.path()).to_owned()
                }),
            credits: BudgetLayer::http(
                Backend::current().budget("credits", db.clone()),
                |request| request.extensions.get::<UserId>().map(|user| user.0),
            ),
            routes,
        }
    }
}

/// Without `layers`, the service as it would be without them.
pub fn router(shop: Shop, layers: Option<&Layers>) -> Router {
    macro_rules! layered {
        ($route:expr, $layer:ident) => {
            layers.iter().fold($route, |route, layers| route.layer(layers.$layer.clone()))
        };
    }
    let me = Router::new()
        .route("/quota", layered!(get(quota), quota))
        .route(
            "/coupons",
            get(async |State(shop): State<Shop>, Extension(UserId(user))| {
                shop.repo.coupons(user).await.map(Json)
            }),
        )
        .route("/orders/{product}", post(order))
        .route("/messages", layered!(post(async || "sent"), credits))
        // Outside the caches, so that it runs for hits too.
        .layer(axum::middleware::map_request(authenticate));
    let app = Router::new()
        .nest("/me", me)
        .route("/products", layered!(get(list), list))
        .route("/products/{id}", by_id(async |repo, id| repo.product(id).await))
        .route("/products/{id}/stock", by_id(async |repo, id| repo.stock(id).await.map(Some)))
        .route("/products/{id}/price", put(set_price))
        .route("/products/{id}/related", layered!(get(related), related))
        .route("/products/{id}/reviews", get(reviews))
        .route("/prices/{ids}", get(prices))
        .route("/search", get(search))
        .route(
            "/categories/{id}",
            by_id(async |repo, id| Ok(repo.categories().await?.get(&id).cloned())),
        )
        .route("/categories/{id}/revenue", by_id(async |repo, id| repo.revenue(id).await.map(Some)))
        .route("/reports/{day}", by_id(async |repo, day| repo.report(day).await.map(Some)))
        .route(
            "/users/{id}/tester",
            by_id(async |repo, id| repo.is_tester(id).await.map(Some)).put(set_tester),
        )
        .route("/users/{id}/coupons", post(grant_coupon))
        .route("/users/{id}/wishlist", layered!(get(wishlist).post(wish), wishlist))
        .route("/partner/{millis}", layered!(post(partner), partner))
        .with_state(shop);
    layered!(app, routes)
}

/// A real service would check a credential here.
async fn authenticate(mut request: Request) -> std::result::Result<Request, StatusCode> {
    let user = request.headers().get("x-user").and_then(|id| id.to_str().ok()?.parse().ok());
    request.extensions_mut().insert(UserId(user.ok_or(StatusCode::UNAUTHORIZED)?));
    Ok(request)
}

fn by_id<T, F>(find: impl Fn(Repo, u32) -> F + Clone + Send + Sync + 'static) -> MethodRouter<Shop>
where
    T: serde::Serialize,
    F: Future<Output = Result<Option<T>>> + Send,
{
    get(
        move |State(shop): State<Shop>, Path(id)| async move { find(shop.repo, id).await.map(found) },
    )
}

fn found(value: Option<impl serde::Serialize>) -> Response {
    value.map(Json).ok_or(StatusCode::NOT_FOUND).into_response()
}

async fn prices(State(shop): State<Shop>, Path(ids): Path<String>) -> Result<Response> {
    let Ok(ids) = ids.split(',').map(str::parse).collect::<std::result::Result<Vec<u32>, _>>()
    else {
        return Ok((StatusCode::BAD_REQUEST, "list the ids as 1,2,3").into_response());
    };
    Ok(Json(shop.repo.prices(&ids).await?).into_response())
}

#[derive(serde::Deserialize)]
struct Paging {
    #[serde(default)]
    page: u16,
}

/// Ten products a page.
async fn list(
    State(shop): State<Shop>,
    Query(Paging { page }): Query<Paging>,
) -> Result<Json<Vec<Product>>> {
    let first = 10 * u32::from(page) + 1;
    products(&shop, first..first + 10).await
}

async fn products(shop: &Shop, ids: impl IntoIterator<Item = u32>) -> Result<Json<Vec<Product>>> {
    let found =
        futures::future::try_join_all(ids.into_iter().map(|id| shop.repo.product(id))).await?;
    Ok(Json(found.into_iter().flatten().collect()))
}

async fn related(State(shop): State<Shop>, Path(id): Path<u32>) -> Result<Json<Vec<Product>>> {
    let sql = "SELECT others.product FROM orders JOIN orders others USING (user) WHERE orders.product = ? GROUP BY 1 ORDER BY count(*) DESC LIMIT 5";
    products(&shop, shop.db.values("related", sql, [id]).await?).await
}

async fn reviews(State(shop): State<Shop>, Path(id): Path<u32>) -> Result<Json<Vec<u32>>> {
    shop.db.values("reviews", "SELECT stars FROM reviews WHERE product = ?", [id]).await.map(Json)
}

async fn search(
    State(shop): State<Shop>,
    Query(mut query): Query<HashMap<String, String>>,
) -> Result<Json<Vec<Product>>> {
    let sql = "SELECT id FROM products WHERE instr(name, ?) ORDER BY price LIMIT 10";
    products(&shop, shop.db.values("search", sql, [query.remove("q").unwrap_or_default()]).await?)
        .await
}

async fn quota(
    State(shop): State<Shop>,
    Extension(UserId(user)): Extension<UserId>,
) -> Result<Json<Value>> {
    let remaining: Option<i64> =
        shop.db.value("quota", "SELECT quota FROM users WHERE id = ?", [user]).await?;
    Ok(Json(json!({ "remaining": remaining })))
}

async fn wishlist(State(shop): State<Shop>, Path(user): Path<u32>) -> Result<Response> {
    let products: Vec<u32> =
        shop.db.values("wishlist", "SELECT product FROM wishes WHERE user = ?", [user]).await?;
    Ok(found((!products.is_empty()).then_some(products)))
}

/// It goes through the layer that caches its path, which is all the invalidation that it needs.
async fn wish(
    State(shop): State<Shop>,
    Path(user): Path<u32>,
    Json(product): Json<u32>,
) -> Result<()> {
    shop.db.write("INSERT INTO wishes VALUES (?, ?)", [user, product]).await
}

async fn order(
    State(shop): State<Shop>,
    Extension(UserId(user)): Extension<UserId>,
    Path(product): Path<u32>,
) -> Result<()> {
    shop.repo.order(user, product).await
}

async fn set_price(
    State(shop): State<Shop>,
    Path(id): Path<u32>,
    Json(price): Json<u32>,
) -> Result<()> {
    shop.repo.set_price(id, price.into()).await
}

async fn set_tester(
    State(shop): State<Shop>,
    Path(user): Path<u32>,
    Json(is_tester): Json<bool>,
) -> Result<()> {
    shop.repo.set_tester(user, is_tester).await
}

async fn grant_coupon(
    State(shop): State<Shop>,
    Path(user): Path<u32>,
    Json(amount): Json<u32>,
) -> Result<()> {
    shop.repo.grant_coupon(user, amount.into()).await
}

async fn partner(State(Shop { partner, .. }): State<Shop>, Path(millis): Path<u16>) {
    partner.peak.fetch_max(partner.calls.fetch_add(1, Relaxed) + 1, Relaxed);
    tokio::time::sleep(Duration::from_millis(millis.into())).await;
    partner.calls.fetch_sub(1, Relaxed);
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Refused => StatusCode::CONFLICT,
            Self::Busy(_) | Self::NotLoaded(_) | Self::Cache(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Database(_) | Self::Task(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.to_string()).into_response()
    }
}
