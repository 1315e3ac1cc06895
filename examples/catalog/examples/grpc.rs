//! A tonic server with a cached method, a quota and a limit: `cargo run --example grpc`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use cache_core::{Backend, Policy};
use cache_tower::{Audience, CacheLayer, ConcurrencyLimitLayer, QuotaCacheLayer};
use catalog::catalog_client::CatalogClient;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{Order, Product, ProductId, Stock};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

#[derive(Default)]
struct Shop {
    orders: AtomicU64,
}

#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(&self, request: Request<ProductId>) -> Result<Response<Product>, Status> {
        let id = request.get_ref().id;
        Ok(Response::new(Product { id, name: format!("Product {id}") }))
    }

    async fn get_stock(&self, _: Request<ProductId>) -> Result<Response<Stock>, Status> {
        Ok(Response::new(Stock { remaining: 6000_u64.saturating_sub(self.orders.load(Relaxed)) }))
    }

    async fn create_order(&self, request: Request<ProductId>) -> Result<Response<Order>, Status> {
        let number = self.orders.fetch_add(1, Relaxed) + 1;
        // An invalidation that fails is retried, so the order stands either way.
        let _ = Backend::current().invalidate_tag(&format!("stock:{}", request.get_ref().id)).await;
        Ok(Response::new(Order { number }))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let products = CacheLayer::grpc(
        ["shop.Catalog/GetProduct"],
        Audience::Public,
        Policy::ttl(Duration::from_secs(60)),
    );
    let stock =
        QuotaCacheLayer::grpc(["shop.Catalog/GetStock"], Audience::Public, |stock: &Stock| {
            stock.remaining
        })
        .tags(|product: &ProductId| [format!("stock:{}", product.id)]);
    let orders = ConcurrencyLimitLayer::grpc(["shop.Catalog/CreateOrder"], "orders", 3);

    let listener = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let address = listener.local_addr()?;
    let server = Server::builder()
        .layer(products)
        .layer(stock)
        .layer(orders)
        .add_service(CatalogServer::new(Shop::default()));
    tokio::spawn(server.serve_with_incoming(listener));

    let mut client = CatalogClient::connect(format!("http://{address}")).await?;
    let id = ProductId { id: 7 };
    for _ in 0..2 {
        show(client.get_product(id).await?);
        show(client.get_stock(id).await?);
    }
    show(client.create_order(id).await?);
    show(client.get_stock(id).await?);
    Ok(())
}

fn show(response: Response<impl std::fmt::Debug>) {
    let status = response.metadata().get("cache-status").and_then(|status| status.to_str().ok());
    println!("{:<42} {}", format!("{:?}", response.get_ref()), status.unwrap_or("not cached"));
}
