//! Methods, traits and generic code.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use cache_core::{Backend, Cache, Policy, cached, invalidates, limited};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{advance, sleep};

use super::scoped;
use crate::harness::*;

#[derive(Clone)]
struct Repo {
    db: Origin,
    tenant: u8,
}

impl Repo {
    #[cached(key = (self.tenant as u8, id))]
    async fn get(&self, id: u64) -> Loaded {
        self.db.clone().load().await
    }

    #[cached(strategy = "refresh", skip(self))]
    async fn total(&self) -> Result<String, Failure> {
        Ok(format!("{}:{}", self.tenant, self::Origin::load(self.db.clone()).await?))
    }

    #[cached(strategy = "refresh", skip(self))]
    async fn shared(self: &Arc<Self>) -> Loaded {
        self.db.clone().load().await
    }

    #[cached(strategy = "preload", skip(self))]
    async fn everyone(&self) -> Result<Arc<HashSet<u64>>, Failure> {
        Ok(Arc::new([self.db.clone().load().await?].into()))
    }

    #[cached(skip(self))]
    async fn bump(&mut self) -> u8 {
        self.tenant += 1;
        self.tenant
    }

    #[invalidates(Self::get_cache(), key = (self.tenant, id))]
    async fn set(&self, id: u64, value: u64) {
        self.db.set(value);
    }
}

#[derive(Clone, Debug, Hash, PartialEq, Serialize, serde::Deserialize)]
struct Square(u8);

impl Square {
    #[cached]
    async fn get(side: u8) -> Self {
        Self(side)
    }

    #[cached]
    async fn area(&self) -> u8 {
        self.0 * self.0
    }
}

struct Generic<T>(PhantomData<T>);

impl<T> Generic<T> {
    /// The compiler cannot be made to refuse this, so it is refused at run time.
    #[cached]
    async fn size() -> usize {
        size_of::<T>()
    }
}

trait Native {
    fn get(&self, id: u64) -> impl Future<Output = Loaded> + Send;
}

#[async_trait::async_trait]
trait Boxed: Send + Sync {
    async fn find(&self, name: &str, page: u32) -> Loaded;

    async fn fresh(&self, name: &str) -> Loaded;

    async fn save(&self, name: String, value: u64) -> Result<(), cache_core::LimitError>;
}

#[derive(Clone)]
struct Service {
    db: Origin,
    by_id: Cache<u64, u64>,
    by_name: Arc<Cache<(String, u32), u64>>,
    fresh: Cache<String, u64>,
}

impl Service {
    fn new(name: &str, value: u64) -> Self {
        let backend = Backend::current();
        Self {
            db: Origin::new(value),
            by_id: backend.cache(name, Policy::ttl(MINUTE)),
            by_name: Arc::new(
                backend
                    .cache(&format!("{name} by name"), Policy::ttl(MINUTE))
                    .tags(|(name, _): &(String, u32)| [format!("name:{name}")]),
            ),
            fresh: backend.cache(&format!("{name} fresh"), Policy::refresh(MINUTE, 2 * MINUTE)),
        }
    }
}

impl Native for Service {
    #[cached(cache = self.by_id, tags = ["id:{id}"])]
    async fn get(&self, id: u64) -> Loaded {
        self.db.clone().load().await
    }
}

#[async_trait::async_trait]
impl Boxed for Service {
    #[cached(cache = self.by_name)]
    #[tracing::instrument(skip(self))]
    async fn find(&self, name: &str, page: u32) -> Loaded {
        tracing::trace!(name, page);
        self.db.clone().load().await
    }

    #[tracing::instrument(skip(self))]
    #[cached(cache = self.fresh, strategy = "refresh")]
    async fn fresh(&self, name: &str) -> Loaded {
        self.db.clone().load().await
    }

    #[limited(max = 1)]
    #[invalidates(self.by_name, key = (name, 1_u32))]
    async fn save(&self, name: String, value: u64) -> Result<(), cache_core::LimitError> {
        drop(name);
        self.db.set(value);
        Ok(())
    }
}

struct Table<T> {
    rows: Cache<u64, T>,
    row: T,
}

impl<T: Clone + Send + Sync + Serialize + DeserializeOwned + 'static> Table<T> {
    #[cached(cache = self.rows)]
    async fn get(&self, id: u64) -> Result<T, Failure> {
        Ok(self.row.clone())
    }
}

static TENANTS: LazyLock<Cache<(Tenant, u64), u64>> =
    LazyLock::new(|| Backend::memory().cache("tenants", Policy::ttl(MINUTE)));

#[derive(Clone, Hash, Serialize)]
struct Tenant(u64);

impl Tenant {
    #[cached(cache = TENANTS)]
    async fn row(&self, id: u64) -> u64 {
        self.0 + id
    }
}

#[tokio::test]
async fn self_is_in_the_key_of_a_cache_that_is_not_its_own() {
    assert_eq!([Tenant(10).row(7).await, Tenant(20).row(7).await], [17, 27]);
}

static LENGTHS: LazyLock<Cache<String, usize>> =
    LazyLock::new(|| Backend::memory().cache("lengths", Policy::lock(MINUTE)));

#[cached(cache = LENGTHS, strategy = "lock")]
async fn length(text: &str) -> Result<usize, Failure> {
    Ok(text.len())
}

scoped! {
    async fn a_method_is_keyed_by_what_it_names_of_self() {
        let (a, b) = (Repo { db: Origin::new(1), tenant: 1 }, Repo { db: Origin::new(2), tenant: 2 });
        assert_eq!([a.get(7).await, b.get(7).await, a.get(7).await], [Ok(1), Ok(2), Ok(1)]);
        a.set(7, 3).await;
        assert_eq!((a.get(7).await, b.get(7).await, a.db.loads(), b.db.loads()), (Ok(3), Ok(2), 2, 1));
        assert_eq!(Repo::get_cache().name(), "suite::macros::methods::Repo::get");
    }

    async fn methods_refresh_preload_and_take_any_receiver() {
        let mut repo = Repo { db: Origin::new(1), tenant: 1 };
        let shared = Arc::new(repo.clone());
        for expected in [1, 1, 2] {
            assert_eq!((repo.total().await, shared.shared().await), (Ok(format!("1:{expected}")), Ok(expected)));
            repo.db.set(2);
            sleep(5 * MINUTE).await;
        }
        assert!(repo.everyone().await.unwrap().contains(&2));
        repo.db.set(3);
        Repo::everyone_cache().reload(&repo).await.unwrap();
        assert!(repo.everyone().await.unwrap().contains(&3));
        assert_eq!([repo.bump().await, repo.bump().await], [2, 2]);
    }

    async fn associated_functions_and_self_as_a_key_work() {
        assert_eq!((Square::get(3).await, Square(3).area().await, Square(4).area().await), (Square(3), 9, 16));
        Square::area_cache().put(Square(3), 0).await.unwrap();
        assert_eq!((Square(3).area().await, Square::get_cache().stats().entries), (0, 1));
    }

    async fn the_types_of_a_generic_impl_never_share_a_cache() {
        assert_eq!([Generic::<u8>::size().await, Generic::<u64>::size().await], [1, 8]);
        let backend = Backend::current();
        let numbers = Table { rows: backend.cache("numbers", Policy::ttl(MINUTE)), row: 1_u8 };
        let words = Table { rows: backend.cache("words", Policy::ttl(MINUTE)), row: String::from("one") };
        assert_eq!((numbers.get(1).await, words.get(1).await, numbers.get(1).await), (Ok(1), Ok("one".into()), Ok(1)));
        assert_eq!(numbers.rows.stats().hits, 1);
    }

    async fn each_instance_has_its_own_cache_in_a_native_trait() {
        let (a, b) = (Service::new("a", 1), Service::new("b", 2));
        assert_eq!([a.get(7).await, b.get(7).await, a.get(7).await], [Ok(1), Ok(2), Ok(1)]);
        assert_eq!(a.by_id.get_or_load(&7, async || Err(())).await, Ok(1));
    }

    async fn a_function_with_tags_does_not_use_an_entry_that_lacks_them() {
        let service = Service::new("a", 2);
        service.by_id.put(&7, 1).await.unwrap();
        Backend::current().invalidate_tag("id:7").await.unwrap();
        assert_eq!(service.get(7).await, Ok(2));
    }

    async fn async_trait_methods_cache_refresh_invalidate_and_limit() {
        let service = Service::new("a", 1);
        let (db, service): (_, Box<dyn Boxed>) = (service.db.clone(), Box::new(service));
        assert_eq!((service.find("ada", 1).await, service.find("ada", 1).await, db.loads()), (Ok(1), Ok(1), 1));
        service.save("ada".into(), 2).await.unwrap();
        assert_eq!((service.find("ada", 1).await, service.fresh("ada").await), (Ok(2), Ok(2)));
        db.set(3);
        Backend::current().invalidate_tag("name:ada").await.unwrap();
        assert_eq!(service.find("ada", 1).await, Ok(3));
        advance(MINUTE).await;
        assert_eq!(service.fresh("ada").await, Ok(2));
        sleep(ms(1)).await;
        assert_eq!(service.fresh("ada").await, Ok(3));
    }

    async fn the_cache_may_be_a_static() {
        LENGTHS.put("abc", 9).await.unwrap();
        assert_eq!((length("abc").await, length("ab").await), (Ok(9), Ok(2)));
    }
}
