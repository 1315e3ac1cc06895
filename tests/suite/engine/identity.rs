//! Promise 12, for keys: unequal calls never share an entry.

use std::collections::{BTreeMap, HashMap, HashSet};

use cache_core::{Backend, Cache, Policy, cached};
use serde::Serialize;

use crate::harness::*;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
struct Page {
    #[serde(skip)]
    tenant: u64,
    number: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
enum Owner {
    User(u64),
    Org(u64),
}

/// Like an `IndexMap`: serde sees its order, and `Hash` does not.
struct SortOrder([&'static str; 2]);

impl Serialize for SortOrder {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|column| (column, "ascending")))
    }
}

impl std::hash::Hash for SortOrder {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.iter().min().hash(state);
    }
}

#[cached(tags = ["page:{page.number}"])]
async fn rows(page: &Page) -> u64 {
    page.tenant
}

#[cached]
async fn name_of(owner: Owner) -> String {
    format!("{owner:?}")
}

#[cached]
async fn first_column(order: SortOrder) -> String {
    order.0[0].into()
}

#[cached(name = "identity::twice")]
async fn user(id: u64) -> String {
    format!("user {id}")
}

#[cached(name = "identity::twice")]
async fn order(id: u64) -> String {
    format!("order {id}")
}

async fn from_block(is_user: bool) -> &'static str {
    let found = if is_user {
        #[cached]
        async fn find(id: u64) -> u64 {
            id
        }
        find(1).await
    } else {
        #[cached]
        async fn find(id: u64) -> u64 {
            id + 1
        }
        find(1).await
    };
    if found == 1 { "user" } else { "order" }
}

on_both! {
    async fn a_field_that_serde_skips_still_counts(fleet) {
        let pages = [1, 2].map(|tenant| Page { tenant, number: 1 });
        let nodes = [fleet.node().await, fleet.node().await];
        let loads = async |node: &Backend| {
            node.scope(async {
                let before = rows_cache().stats().loads;
                for page in pages.iter().chain(&pages) {
                    assert_eq!(rows(page).await, page.tenant);
                }
                rows_cache().stats().loads - before
            }).await
        };
        assert_eq!([loads(&nodes[0]).await, loads(&nodes[1]).await], [2, 0]);

        // An invalidation goes by what serde sees, so it reaches both.
        nodes[0].scope(async { rows_cache().invalidate(&pages[0]).await }).await.unwrap();
        assert_eq!(loads(&nodes[0]).await, 2);
        nodes[0].scope(async {
            rows_cache().put(&pages[1], 9).await.unwrap();
            assert_eq!([rows(&pages[0]).await, rows(&pages[1]).await], [1, 9]);
        }).await;
    }

    async fn concurrent_calls_that_differ_unseen_do_not_share_a_load(fleet) {
        let cache: Cache<Page, u64> = fleet.node().await.cache("pages", Policy::ttl(MINUTE));
        let read = async |tenant| {
            let load = async || {
                tokio::time::sleep(ms(20)).await;
                Ok::<_, ()>(tenant)
            };
            cache.get_or_load(&Page { tenant, number: 1 }, load).await.unwrap()
        };
        assert_eq!(futures::future::join_all([1, 2, 1, 2].map(&read)).await, [1, 2, 1, 2]);
        assert_eq!(cache.stats().loads, 2);
    }

    async fn untagged_variants_and_the_order_of_a_map_count(fleet) {
        fleet.node().await.scope(async {
            assert_eq!([name_of(Owner::User(7)).await, name_of(Owner::Org(7)).await], ["User(7)", "Org(7)"]);
            assert_eq!(first_column(SortOrder(["price", "name"])).await, "price");
            assert_eq!(first_column(SortOrder(["name", "price"])).await, "name");
        }).await;
    }

    async fn maps_sets_and_floats_are_still_keys(fleet) {
        #[cached]
        async fn size(owners: &HashMap<Owner, f64>, ids: &HashSet<u8>, near: Option<(f32, u8)>) -> String {
            format!("{:?} {} {near:?}", owners.keys().collect::<Vec<_>>(), ids.len())
        }

        let ids = || (0..50).collect();
        fleet.node().await.scope(async {
            for owner in [Owner::User(7), Owner::Org(7), Owner::User(7)] {
                let expected = format!("[{owner:?}] 50 Some((0.5, 1))");
                assert_eq!(size(&[(owner, 1.5)].into(), &ids(), Some((0.5, 1))).await, expected);
            }
            assert_eq!(size_cache().stats().loads, 2);
        }).await;
        let points: Cache<(String, f64), u8> = fleet.node().await.cache("points", Policy::ttl(MINUTE));
        points.put(&("a".into(), 0.5), 1).await.unwrap();
        assert_eq!(points.get_or_load(&("a".into(), 0.5), async || Err(())).await, Ok(1));
    }
}

on_redis! {
    async fn a_clash_of_names_is_found_on_a_node_that_calls_only_one(fleet) {
        let [a, b] = [fleet.node().await, fleet.node().await];
        assert_eq!([a.scope(user(1)).await, b.scope(order(1)).await], ["user 1", "order 1"]);
        assert_eq!([a.scope(from_block(true)).await, b.scope(from_block(false)).await], ["user", "order"]);
        let error = a.scope(async { user_cache().invalidate(1).await }).await.unwrap_err();
        assert!(error.to_string().contains("two different caches"), "{error}");
    }

    async fn the_slots_of_expired_identities_are_swept(fleet) {
        let node = fleet.node().await;
        let policy = Policy::ttl(MINUTE).lifetime(|tenant: &u64| if *tenant == 0 { MINUTE } else { ms(1) });
        let cache: Cache<Page, u64> = node.cache("pages", policy);
        for tenant in 0..900 {
            if tenant == 500 {
                tokio::time::sleep(ms(1100)).await;
            }
            cache.get_or_load(&Page { tenant, number: 1 }, async || Ok::<_, ()>(tenant)).await.unwrap();
        }
        let fields: usize = fleet.redis().run(&["HLEN", &fleet.redis().keys("*pages#*")[0]]);
        assert!(fields < 1000, "{fields}");
    }

    async fn random_keys_with_serde_attributes_never_share(fleet) {
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
        struct Query {
            #[serde(skip)]
            hidden: bool,
            #[serde(skip_serializing_if = "Option::is_some")]
            unless_set: Option<u8>,
            #[serde(serialize_with = "parity")]
            number: u8,
            owner: Owner,
            #[serde(flatten)]
            rest: BTreeMap<String, Owner>,
        }

        fn parity<S: serde::Serializer>(number: &u8, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_u8(number % 2)
        }

        let mut rng = fastrand::Rng::with_seed(12);
        let owner = |rng: &mut fastrand::Rng| [Owner::User, Owner::Org][rng.usize(..2)](1);
        let caches: [Cache<Query, String>; 2] = [fleet.node().await, fleet.node().await]
            .map(|node| node.cache("queries", Policy::ttl(MINUTE)));
        let mut distinct = HashSet::new();
        for _ in 0..1000 {
            let query = Query {
                hidden: rng.bool(),
                unless_set: rng.bool().then(|| rng.u8(..2)),
                number: rng.u8(..4),
                owner: owner(&mut rng),
                rest: rng.bool().then(|| ("by".into(), owner(&mut rng))).into_iter().collect(),
            };
            let text = format!("{query:?}");
            let found = caches[rng.usize(..2)].get_or_load(&query, async || Ok::<_, ()>(text.clone())).await;
            assert_eq!(found, Ok(text));
            distinct.insert(query);
        }
        assert_eq!(caches[0].stats().loads + caches[1].stats().loads, distinct.len() as u64);
    }
}
