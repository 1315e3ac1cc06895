//! The layers on tonic servers and channels.

use cache_tower::{ConcurrencyLimitLayer, NegativeCacheLayer, QuotaCacheLayer, Routes};
use catalog::catalog_client::CatalogClient;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{Order, Product, ProductId, Stock};
use tonic::codec::CompressionEncoding::Gzip;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Status};
use tower::Layer;

use super::*;
use crate::config::File;

const PRODUCT: [&str; 1] = ["shop.Catalog/GetProduct"];
const STOCK: [&str; 1] = ["shop.Catalog/GetStock"];
const ORDER: [&str; 1] = ["shop.Catalog/CreateOrder"];

type Answer<T> = Result<tonic::Response<T>, Status>;

/// Product 0 does not exist. A product's stock is its id. An order waits if the origin is held.
#[derive(Clone, Default)]
struct Shop(Origin);

#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(&self, request: tonic::Request<ProductId>) -> Answer<Product> {
        self.0.clone().load().await.map_err(|_| Status::unavailable("down"))?;
        match request.get_ref().id {
            0 => Err(Status::not_found("no such product")),
            id => Ok(Product { id, name: self.0.loads().to_string() }.into()),
        }
    }

    async fn get_stock(&self, request: tonic::Request<ProductId>) -> Answer<Stock> {
        self.0.clone().load().await.unwrap();
        Ok(Stock { remaining: request.get_ref().id }.into())
    }

    async fn create_order(&self, _: tonic::Request<ProductId>) -> Answer<Order> {
        self.0.clone().load().await.unwrap();
        Ok(Order { number: self.0.loads() as u64 }.into())
    }
}

impl Shop {
    fn service(&self) -> CatalogServer<Self> {
        CatalogServer::new(self.clone()).send_compressed(Gzip).accept_compressed(Gzip)
    }
}

/// Runs a tonic router, and gives a channel to it.
macro_rules! serve {
    ($router:expr) => {{
        let listener = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn($router.serve_with_incoming(listener));
        Channel::from_shared(url)
            .unwrap()
            .origin("http://shop.test".parse().unwrap())
            .connect_lazy()
    }};
}

macro_rules! client {
    ($shop:expr, $layer:expr) => {
        CatalogClient::new(serve!(Server::builder().layer($layer).add_service($shop.service())))
    };
}

fn id(id: u64) -> ProductId {
    ProductId { id }
}

fn outcome<T>(answer: &Answer<T>) -> &str {
    let metadata = answer.as_ref().map_or_else(Status::metadata, tonic::Response::metadata);
    metadata
        .get("cache-status")
        .map_or("", |value| value.to_str().unwrap().rsplit('=').next().unwrap())
}

fn products(backend: Backend) -> CacheLayer<cache_tower::Grpc> {
    CacheLayer::grpc(PRODUCT, Audience::Public, Policy::ttl(MINUTE)).backend(backend)
}

on_redis! {
    async fn a_client_is_served_on_a_miss_and_from_both_tiers_and_a_fault_is_not_kept(fleet) {
        let shop = Shop::default();
        let mut clients = [client!(shop, products(fleet.node().await)), client!(shop, products(fleet.node().await))];
        shop.0.fail(true);
        assert_eq!(clients[0].get_product(id(7)).await.unwrap_err().code(), Code::Unavailable);
        shop.0.fail(false);
        for (node, expected) in [(0, "miss"), (0, "local_hit"), (1, "shared_hit"), (1, "local_hit")] {
            let answer = clients[node].get_product(id(7)).await;
            assert_eq!(outcome(&answer), expected);
            assert_eq!(answer.unwrap().into_inner(), Product { id: 7, name: "2".into() });
        }
        assert_eq!(clients[0].get_product(id(8)).await.unwrap().get_ref().id, 8);
    }

    async fn an_unreachable_limiter_gives_unavailable(fleet) {
        let mut client = client!(Shop::default(), ConcurrencyLimitLayer::grpc(ORDER, "orders", 1).backend(fleet.node().await));
        fleet.redis_mut().stop();
        assert_eq!(client.create_order(id(1)).await.unwrap_err().code(), Code::Unavailable);
    }
}

#[tokio::test]
async fn the_same_order_twice_is_two_orders() {
    let mut client = client!(Shop::default(), products(Backend::memory()));
    for number in [1, 2] {
        assert_eq!(client.create_order(id(7)).await.unwrap().get_ref().number, number);
    }
}

#[tokio::test]
async fn audiences_and_encodings_are_apart() {
    let layer = CacheLayer::grpc(PRODUCT, Audience::header("authorization"), Policy::ttl(MINUTE));
    let plain = client!(Shop::default(), layer.backend(Backend::memory()));
    let gzip = plain.clone().accept_compressed(Gzip).send_compressed(Gzip);
    for (client, token, expected) in [
        (&gzip, "a", "1"),
        (&plain, "a", "2"),
        (&plain, "b", "3"),
        (&gzip, "a", "1"),
        (&plain, "a", "2"),
    ] {
        let mut request = tonic::Request::new(id(7));
        request.metadata_mut().insert("authorization", token.parse().unwrap());
        assert_eq!(client.clone().get_product(request).await.unwrap().get_ref().name, expected);
    }
}

#[tokio::test]
async fn a_closure_over_the_message_gives_the_amount_and_the_tags() {
    let backend = Backend::memory();
    let layer = QuotaCacheLayer::grpc(STOCK, Audience::Public, |stock: &Stock| stock.remaining)
        .tags(|product: &ProductId| [format!("stock:{}", product.id)])
        .backend(backend.clone());
    let mut client = client!(Shop::default(), layer.clone()).accept_compressed(Gzip);
    for (stock, expected) in [(99, "miss"), (99, "pass"), (100, "miss"), (100, "local_hit")] {
        assert_eq!(outcome(&client.get_stock(id(stock)).await), expected);
    }
    backend.invalidate_tag("stock:100").await.unwrap();
    assert_eq!(outcome(&client.get_stock(id(100)).await), "miss");
    layer.handle().invalidate(STOCK[0]).await.unwrap();
    assert_eq!(outcome(&client.get_stock(id(100)).await), "miss");
}

#[tokio::test]
async fn negative_keeps_not_found_and_what_a_closure_calls_empty() {
    let layer = NegativeCacheLayer::grpc(PRODUCT, Audience::Public)
        .empty(|product: &Product| product.id == 1);
    let mut client = client!(Shop::default(), layer.backend(Backend::memory()));
    for (product, expected) in [(0, "local_hit"), (1, "local_hit"), (2, "pass")] {
        let _ = client.get_product(id(product)).await;
        let answer = client.get_product(id(product)).await;
        assert_eq!(outcome(&answer), expected);
        let error = answer.err().map(|status| (status.code(), status.message().to_owned()));
        assert_eq!(error, (product == 0).then(|| (Code::NotFound, "no such product".into())));
    }
}

#[tokio::test]
async fn the_layers_work_on_a_channel_and_on_one_named_service() {
    let (shop, backend) = (Shop::default(), Backend::memory());
    let limit = ConcurrencyLimitLayer::grpc(ORDER, "orders", 1).backend(backend.clone());
    let stock = QuotaCacheLayer::grpc(STOCK, Audience::Public, |stock: &Stock| stock.remaining);
    let channel =
        serve!(Server::builder().add_service(stock.backend(backend.clone()).layer(shop.service())));
    let mut client = CatalogClient::new((products(backend), limit).layer(channel));
    for _ in 0..2 {
        assert_eq!(client.get_product(id(7)).await.unwrap().get_ref().name, "1");
        assert_eq!(client.get_stock(id(500)).await.unwrap().get_ref().remaining, 500);
    }
    shop.0.hold(1);
    let mut other = client.clone();
    let (first, second) = tokio::join!(other.create_order(id(1)), async {
        shop.0.reaches(3).await;
        let second = client.create_order(id(1)).await;
        shop.0.release();
        second
    });
    assert_eq!(
        (first.unwrap().get_ref().number, second.unwrap_err().code()),
        (3, Code::ResourceExhausted)
    );
}

#[tokio::test]
async fn a_file_gives_methods_their_strategies_and_limits() {
    let file = File::new(
        "[[routes]]\ngrpc = \"shop.Catalog/GetProduct\"\nstrategy = \"ttl\"\naudience = \"public\"\n\
         [[routes]]\ngrpc = \"shop.Catalog/CreateOrder\"\nlimit = { name = \"orders\", max = 0 }",
    );
    let mut client = client!(
        Shop::default(),
        Routes::from_file(file.path()).unwrap().backend(Backend::memory())
    );
    for expected in ["miss", "local_hit"] {
        assert_eq!(outcome(&client.get_product(id(7)).await), expected);
        assert_eq!(outcome(&client.get_stock(id(7)).await), "");
    }
    assert_eq!(client.create_order(id(7)).await.unwrap_err().code(), Code::ResourceExhausted);
}

on_both! {
    async fn each_channel_gets_the_replies_of_its_own_server(fleet) {
        let node = fleet.node().await;
        let (one, named) = (products(node.clone()), products(node.clone()).name("products"));
        let separate = [products(node.clone()), products(node)];
        let one_origin = one.clone().ttl(MINUTE);
        let all = [[one.clone(), one], [named.clone(), named], separate, [one_origin.clone(), one_origin]];
        for (layers, origin) in all.into_iter().zip(["/", "/", "/", "http://shop.test"]) {
            let shops = [Shop::default(), Shop::default()];
            let mut clients = [0, 1].map(|at| {
                let channel = serve!(Server::builder().add_service(shops[at].service()));
                CatalogClient::with_origin(layers[at].layer(channel), origin.parse().unwrap())
            });
            for at in [0, 1, 0, 1] {
                clients[at].get_product(id(7)).await.unwrap();
            }
            assert_eq!(shops.each_ref().map(|shop| shop.0.loads()), [1, 1]);
        }
    }
}

#[tokio::test]
async fn a_call_whose_key_an_interceptor_checks_fills_no_entry() {
    let check = |request: tonic::Request<()>| match request.metadata().contains_key("x-api-key") {
        true => Ok(request),
        false => Err(Status::unauthenticated("no key")),
    };
    let service = CatalogServer::with_interceptor(Shop::default(), check);
    let mut client = CatalogClient::new(serve!(
        Server::builder().layer(products(Backend::memory())).add_service(service)
    ));
    let mut request = tonic::Request::new(id(7));
    request.metadata_mut().insert("x-api-key", "secret".parse().unwrap());
    client.get_product(request).await.unwrap();
    assert_eq!(client.get_product(id(7)).await.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn resource_exhausted_leaves_a_stale_reply_in_place() {
    let calls = Runs::default();
    let shed = move |request: tonic::Request<()>| match calls.next() {
        1 => Ok(request),
        _ => Err(Status::resource_exhausted("slow down")),
    };
    let layer =
        products(Backend::memory()).ttl(ms(1)).policy(|policy| policy.stale_if_error(MINUTE));
    let service = CatalogServer::with_interceptor(Shop::default(), shed);
    let mut client =
        CatalogClient::new(serve!(Server::builder().layer(layer).add_service(service)));
    client.get_product(id(7)).await.unwrap();
    tokio::time::sleep(ms(5)).await;
    assert_eq!(outcome(&client.get_product(id(7)).await), "stale_hit");
}

#[tokio::test]
async fn a_call_that_waits_for_another_ends_at_its_own_deadline() {
    let shop = Shop::default();
    let channel = serve!(Server::builder().add_service(shop.service()));
    let mut client = CatalogClient::new(products(Backend::memory()).layer(channel));
    shop.0.hold(1);
    let mut patient = client.clone();
    tokio::spawn(async move { patient.get_product(id(7)).await });
    shop.0.reaches(1).await;
    let mut request = tonic::Request::new(id(7));
    request.set_timeout(ms(200));
    assert_eq!(
        promptly(client.get_product(request)).await.unwrap_err().code(),
        Code::DeadlineExceeded
    );
}

#[tokio::test]
async fn a_budget_and_a_rate_give_resource_exhausted_and_a_fault_is_refunded() {
    let (shop, backend, bank) = (Shop::default(), Backend::memory(), crate::budgets::Bank::with(1));
    let budget = cache_tower::BudgetLayer::grpc(PRODUCT, backend.budget("credits", bank), |_| 1);
    let rate = cache_tower::RateLimitLayer::grpc(STOCK, "stock", 1, MINUTE).backend(backend);
    let mut client = client!(shop, (budget, rate));
    shop.0.fail(true);
    assert_eq!(client.get_product(id(7)).await.unwrap_err().code(), Code::Unavailable);
    shop.0.fail(false);
    client.get_product(id(7)).await.unwrap();
    assert_eq!(client.get_product(id(7)).await.unwrap_err().code(), Code::ResourceExhausted);
    client.get_stock(id(7)).await.unwrap();
    let refused = client.get_stock(id(7)).await.unwrap_err();
    assert!(
        refused.code() == Code::ResourceExhausted
            && refused.metadata().contains_key("grpc-retry-pushback-ms")
    );
}

#[tokio::test]
async fn a_private_reply_to_a_caller_without_credentials_goes_to_no_caller_with_them() {
    let private =
        tower::util::MapResponseLayer::new(|mut response: Response<tonic::body::Body>| {
            response.headers_mut().insert("cache-control", "private".parse().unwrap());
            response
        });
    let cache = CacheLayer::grpc(PRODUCT, Audience::header("x-tenant"), Policy::ttl(MINUTE));
    let mut client = client!(Shop::default(), (cache.backend(Backend::memory()), private));
    for (key, run) in [(None, "1"), (Some("ann"), "2"), (Some("bob"), "3"), (None, "1")] {
        let mut request = tonic::Request::new(id(7));
        request.metadata_mut().insert("x-tenant", "acme".parse().unwrap());
        if let Some(key) = key {
            request.metadata_mut().insert("x-api-key", key.parse().unwrap());
        }
        assert_eq!(client.get_product(request).await.unwrap().get_ref().name, run);
    }
}
