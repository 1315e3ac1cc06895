use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use cache_core::cached;

#[derive(Clone)]
struct User(u64);

#[cached]
async fn orders(State(shop): State<String>, Extension(user): Extension<User>, Path(id): Path<u64>) -> String {
    format!("{shop} {} {id}", user.0)
}

#[cached(skip(user))]
async fn profile(Extension(user): Extension<User>) -> Json<u64> {
    Json(user.0)
}

#[cached]
async fn index() -> impl IntoResponse {
    "hello"
}

fn main() {}
