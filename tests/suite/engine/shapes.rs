//! Promise 12, for values: one is the same on every node, or stays in its process.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cache_core::{Backend, Cache, Policy, cached};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::harness::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    id: u64,
    #[serde(skip)]
    banned: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Login {
    #[serde(alias = "login")]
    name: String,
    #[serde(skip_serializing)]
    secret: Option<String>,
}

mod old {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    pub struct Price {
        pub net: u64,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Price {
    net: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vat: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Peer {
    address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Event {
    Seen { address: IpAddr },
    Counted { total: u128 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Visit {
    #[serde(flatten)]
    peer: Peer,
    event: Event,
    #[serde(skip)]
    banned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<serde_json::Value>,
    ratio: f64,
}

fn visit() -> Visit {
    let address = [10, 0, 0, 1].into();
    Visit {
        peer: Peer { address },
        event: Event::Seen { address },
        banned: false,
        note: None,
        ratio: 0.1,
    }
}

#[cached]
async fn account(id: u64) -> Account {
    Account { id, banned: id == 1 }
}

#[cached(skip(value))]
async fn visit_by(id: u64, value: &Visit) -> Visit {
    let _ = id;
    value.clone()
}

/// How many loads the two nodes need between them to read `value` twice each.
async fn loads_on_two_nodes<V>(fleet: &Fleet, name: &str, value: V, same: fn(&V, &V) -> bool) -> u64
where
    V: cache_core::Value + Serialize + serde::de::DeserializeOwned,
{
    let mut loads = 0;
    for node in [fleet.node().await, fleet.node().await] {
        let cache: Cache<u64, V> = node.cache(name, Policy::ttl(MINUTE));
        for _ in 0..2 {
            let found = cache.get_or_load(&1, async || Ok::<_, ()>(value.clone())).await.unwrap();
            assert!(same(&found, &value), "{name}");
        }
        loads += cache.stats().loads;
    }
    loads
}

#[tokio::test]
async fn a_value_that_loses_a_field_stays_in_its_process_with_one_error() {
    let (fleet, log) = (Fleet::on_redis(), Log::start(tracing::Level::ERROR));
    let nodes = [fleet.node().await, fleet.node().await];
    let loads = async |node: &Backend| {
        let reads = async {
            assert!(account(1).await.banned && !account(2).await.banned);
            account_cache().stats().loads
        };
        node.scope(reads).await
    };
    for _ in 0..2 {
        assert_eq!([loads(&nodes[0]).await, loads(&nodes[1]).await], [2, 1]);
        tokio::time::sleep(ms(40)).await;
    }
    nodes[0].scope(async { account_cache().invalidate(1).await }).await.unwrap();
    eventually(async || loads(&nodes[1]).await == 2).await;
    assert_eq!(log.text().matches("stays in this process").count(), 2, "one for each node");
}

on_redis! {
    async fn a_field_that_is_read_but_never_written_keeps_a_value_in_its_process(fleet) {
        let login = Login { name: "ada".into(), secret: Some("s".into()) };
        assert_eq!(loads_on_two_nodes(fleet, "logins", vec![(1, login)], |a, b| a[0].1.secret == b[0].1.secret).await, 2);

        #[derive(Clone, PartialEq, Serialize, Deserialize)]
        struct Aliased {
            #[serde(alias = "login")]
            name: String,
            #[serde(alias = "mail", default, skip_serializing_if = "Option::is_none")]
            email: Option<String>,
        }
        assert_eq!(loads_on_two_nodes(fleet, "aliases", Aliased { name: "ada".into(), email: None }, PartialEq::eq).await, 1);
    }

    async fn a_function_compares_the_values_of_a_cache_that_it_is_given(fleet) {
        #[cached(cache = accounts, skip(accounts))]
        async fn banned(accounts: &Cache<u64, Account>, id: u64) -> Account {
            Account { id, banned: true }
        }

        for node in [fleet.node().await, fleet.node().await] {
            assert!(banned(&node.cache("accounts", Policy::ttl(MINUTE)), 7).await.banned);
        }
    }

    async fn a_value_that_stays_in_its_process_outlasts_a_failed_refresh(fleet) {
        let policy = Policy::refresh(ms(100), MINUTE).check_equality();
        let accounts = fleet.node().await.cache::<u64, Account>("accounts", policy);
        // The first value goes to Redis, and the second cannot.
        for banned in [false, true] {
            let load = async || Ok::<_, ()>(Account { id: 7, banned });
            eventually(async || accounts.get_or_load(&7, load).await.unwrap().banned == banned).await;
        }
        for _ in 0..3 {
            tokio::time::sleep(ms(150)).await;
            assert_eq!(accounts.get_or_load(&7, async || Err(())).await, Ok(Account { id: 7, banned: true }));
        }
    }

    async fn what_json_can_carry_is_shared_and_the_rest_is_kept_in_the_process(fleet) {
        assert_eq!(loads_on_two_nodes(fleet, "visit", visit(), PartialEq::eq).await, 1);
        let raw = RawValue::from_string("{\"a\": 1}".into()).unwrap();
        assert_eq!(loads_on_two_nodes(fleet, "raw", raw, |a, b| a.get() == b.get()).await, 1);
        assert_eq!(loads_on_two_nodes(fleet, "null", Some(serde_json::Value::Null), PartialEq::eq).await, 2);
        let wide = Event::Counted { total: u128::MAX };
        assert!(serde_json::from_str::<Event>(&serde_json::to_string(&wide).unwrap()).is_err());
        assert_eq!(loads_on_two_nodes(fleet, "wide", wide, PartialEq::eq).await, 2);
    }

    async fn old_and_new_shapes_neither_misread_nor_overwrite_each_other(fleet) {
        let old: Cache<u64, old::Price> = fleet.node().await.cache("prices", Policy::ttl(MINUTE).local_ttl(ms(0)));
        let new: Cache<u64, Price> = fleet.node().await.cache("prices", Policy::ttl(MINUTE).local_ttl(ms(0)));
        let (before, after) = (old::Price { net: 5 }, Price { net: 5, vat: Some(1) });
        for id in (0..20).cycle().take(100) {
            assert_eq!(old.get_or_load(&id, async || Ok::<_, ()>(before.clone())).await, Ok(before.clone()));
            assert_eq!(new.get_or_load(&id, async || Ok::<_, ()>(after.clone())).await, Ok(after.clone()));
        }
        assert_eq!(old.stats().loads + new.stats().loads, 40);
        old.invalidate(&0).await.unwrap();
        eventually(async || new.get_or_load(&0, async || Err(())).await.is_err()).await;
    }

    async fn two_shapes_of_preloaded_data_live_side_by_side(fleet) {
        #[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename = "Code")]
        struct Old { id: u8 }
        #[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename = "Code")]
        struct New {
            id: u8,
            #[serde(default, skip_serializing_if = "Option::is_none")]
            vat: Option<u8>,
        }

        let new = |vat| New { id: 1, vat };
        fleet.node().await.preloaded_set("codes").replace([Old { id: 1 }]).await.unwrap();
        let early = fleet.node().await.preloaded_set::<New>("codes");
        assert!(early.contains(&new(None)).await.is_err());
        for vat in [Some(1), Some(2)] {
            fleet.node().await.preloaded_set("codes").replace([new(vat)]).await.unwrap();
            eventually(async || early.contains(&new(vat)).await == Ok(true)).await;
            assert_eq!(fleet.node().await.preloaded_set::<Old>("codes").contains(&Old { id: 1 }).await, Ok(true));
        }
    }

    async fn a_preloaded_value_that_cannot_travel_is_built_once_on_each_node(fleet) {
        static BUILDS: AtomicUsize = AtomicUsize::new(0);

        #[cached(strategy = "preload", local_ttl = "10ms")]
        async fn banned() -> Vec<Account> {
            BUILDS.fetch_add(1, SeqCst);
            vec![Account { id: 1, banned: true }]
        }

        let nodes = [fleet.node().await, fleet.node().await];
        for node in nodes.iter().cycle().take(20) {
            assert!(node.scope(banned()).await[0].banned);
            tokio::time::sleep(ms(10)).await;
        }
        assert_eq!(BUILDS.load(SeqCst), 2);
    }

    async fn random_values_come_back_equal_or_are_not_shared(fleet) {
        let mut rng = fastrand::Rng::with_seed(13);
        let nodes = [fleet.node().await, fleet.node().await];
        let mut unshareable = 0;
        for id in 0..300 {
            let notes = [None, Some(serde_json::Value::Null), Some(serde_json::json!([rng.f64(), "a"]))];
            let mut value = Visit { banned: rng.u8(..4) == 0, note: notes[rng.usize(..3)].clone(), ratio: rng.f64(), ..visit() };
            if rng.u8(..4) == 0 {
                value.event = Event::Counted { total: rng.u128(1 << 64..) };
            }
            let is_lossy = value.banned || value.note == notes[1] || matches!(value.event, Event::Counted { .. });
            unshareable += u64::from(is_lossy);
            for node in &nodes {
                assert_eq!(node.scope(visit_by(id, &value)).await, value);
            }
        }
        assert_eq!(nodes[1].scope(async { visit_by_cache().stats().loads }).await, unshareable);
    }
}
