//! A cached page that follows its table, with no invalidation code. Start two of these:
//!
//! ```sh
//! cargo run --example postgres -- 127.0.0.1:3001 postgres://localhost/shop redis://127.0.0.1
//! cargo run --example postgres -- 127.0.0.1:3002 postgres://localhost/shop redis://127.0.0.1
//! curl localhost:3001/items/1 localhost:3002/items/1
//! psql shop -c "update example_items set name = 'Teapot' where id = 1"
//! curl localhost:3001/items/1 localhost:3002/items/1
//! ```

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use cache_core::{Backend, Policy};
use cache_tower::{Audience, CacheLayer};
use tokio::net::TcpListener;
use tokio_postgres::{Client, NoTls};

const TABLE: &str = "
    create table if not exists example_items (id bigint primary key, name text not null);
    insert into example_items values (1, 'Kettle'), (2, 'Toaster') on conflict do nothing";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, address, postgres, redis] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("the arguments are ADDRESS POSTGRES_URL REDIS_URL");
    };
    serve(TcpListener::bind(address).await?, postgres, redis).await
}

pub(crate) async fn serve(
    listener: TcpListener,
    postgres: &str,
    redis: &str,
) -> anyhow::Result<()> {
    let (db, connection) = tokio_postgres::connect(postgres, NoTls).await?;
    tokio::spawn(connection);
    db.batch_execute(TABLE).await?;

    let backend = Backend::connect(redis, "example").await?;
    backend.install()?;
    let feed = backend.postgres_feed(postgres).table("example_items", ["item:{id}"]);
    feed.install().await?;
    let _running = feed.start().await?;

    let for_a_day = Policy::ttl(Duration::from_secs(24 * 3600));
    let cache = CacheLayer::http(Audience::Public, for_a_day).tags(["item:{id}"]);
    let app = axum::Router::new().route("/items/{id}", get(item).layer(cache));
    println!("The page is at http://{}/items/1", listener.local_addr()?);
    Ok(axum::serve(listener, app.with_state(Arc::new(db))).await?)
}

async fn item(State(db): State<Arc<Client>>, Path(id): Path<i64>) -> Result<String, StatusCode> {
    match db.query_opt("select name from example_items where id = $1", &[&id]).await {
        Ok(Some(row)) => Ok(format!("{}\n", row.get::<_, &str>("name"))),
        Ok(None) => Err(StatusCode::NOT_FOUND),
        Err(_) => Err(StatusCode::SERVICE_UNAVAILABLE),
    }
}
