//! Each strategy and option, on free functions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cache_core::{Backend, Error, WaitTimeout, cached};
use futures::FutureExt;
use tokio::time::{advance, sleep};

use super::scoped;
use crate::harness::*;

#[cached(ttl = "30s", skip(db), tags = ["user:{id}"])]
async fn user(db: &Origin, id: u64) -> anyhow::Result<Option<u64>> {
    let row = db.clone().load().await.map_err(|failure| anyhow::anyhow!("{failure:?}"))?;
    Ok((id != 0).then_some(row))
}

#[cached(strategy = "refresh", refresh_after = "5m", ttl = "20m", skip(db))]
async fn total(
    db: &Origin,
    company: &str,
    region: Option<&str>,
    years: &[u16],
    scale: u64,
) -> Loaded {
    assert_eq!((company, region, years), ("acme", Some("eu"), &[2026][..]));
    Ok(scale * db.clone().load().await?)
}

#[cached(strategy = "quota", skip(db))]
async fn surplus(db: &Origin, company: &str) -> Loaded {
    db.clone().load().await
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Quota {
    remaining: u64,
}

#[cached(strategy = "quota", amount = |q| q.remaining, live_below = 10, per_second = 2, min_ttl = "1s", skip(db))]
async fn allowance(db: &Origin) -> Result<Quota, Failure> {
    Ok(Quota { remaining: db.clone().load().await? })
}

#[cached(strategy = "lock", wait = "500ms", skip(db))]
async fn report(db: &Origin, day: u32) -> Loaded {
    db.clone().load().await
}

#[cached(strategy = "lock", map_err = |timeout: WaitTimeout| timeout.to_string(), skip(db))]
async fn mapped(db: &Origin) -> Result<u64, String> {
    db.clone().load().await.map_err(|_| String::new())
}

#[cached(strategy = "negative", key = (user, kind), skip(db, cities), store_if = cities.is_empty(),
         empty = |counts| counts.values().all(|n| *n == 0))]
async fn usable(
    db: &Origin,
    user: u64,
    kind: u8,
    cities: &[u32],
) -> Result<HashMap<String, u64>, Failure> {
    Ok([("coupons".into(), db.clone().load().await?)].into())
}

#[cached(strategy = "negative", skip(db))]
async fn orders(db: &Origin) -> Vec<u64> {
    (0..db.clone().load().await.unwrap()).collect()
}

struct Connection(u64);

const SHORT: Duration = Duration::from_secs(10);

#[cached(local, ttl = 12 * SHORT, skip(db))]
async fn connection(db: &Origin, open: bool) -> Option<Arc<Connection>> {
    let number = db.clone().load().await.ok()?;
    open.then(|| Arc::new(Connection(number)))
}

#[cached(ttl = "1h", lifetime = |seconds| Duration::from_secs(*seconds), skip(db))]
async fn token(db: &Origin) -> Loaded {
    db.clone().load().await
}

mod a {
    #[cache_core::cached]
    pub async fn get(id: u8) -> String {
        format!("a{id}")
    }
}

mod b {
    #[cache_core::cached]
    pub async fn get(id: u8) -> String {
        format!("b{id}")
    }
}

#[cached(name = "twin")]
async fn twin() -> u8 {
    1
}

#[cached(name = "twin")]
async fn evil_twin() -> u8 {
    2
}

#[cached]
async fn fibonacci(n: u64) -> u64 {
    if n < 2 { n } else { fibonacci(n - 1).await + fibonacci(n - 2).await }
}

scoped! {
    async fn ttl_keeps_values_and_none_but_no_error() {
        let db = Origin::new(1);
        db.fail(true);
        user(&db, 7).await.unwrap_err();
        db.fail(false);
        for _ in 0..2 {
            assert_eq!((user(&db, 7).await.unwrap(), user(&db, 0).await.unwrap()), (Some(1), None));
        }
        assert_eq!((db.loads(), user_cache().stats().hits), (3, 2));
        advance(secs(30)).await;
        user(&db, 7).await.unwrap();
        assert_eq!((db.loads(), user_cache().name()), (4, "suite::macros::functions::user"));
    }

    async fn the_handle_invalidates_puts_clears_and_inspects() {
        let db = Origin::new(1);
        let read = async || user(&db, 7).await.unwrap().unwrap();
        read().await;
        db.set(2);
        user_cache().invalidate(7).await.unwrap();
        assert_eq!(read().await, 2);
        user_cache().put(7, Some(9)).await.unwrap();
        assert_eq!((read().await, user_cache().inspect(7).await.unwrap().ttl), (9, Some(secs(30))));
        Backend::current().invalidate_tag("user:7").await.unwrap();
        assert_eq!(read().await, 2, "what is put has the key's tags");
        db.set(3);
        user_cache().clear().await.unwrap();
        assert_eq!(read().await, 3);
    }

    async fn refresh_returns_at_once_and_loads_with_copies_of_the_arguments() {
        let db = Origin::new(1);
        let read = async || total(&db, &String::from("acme"), Some("eu"), &[2026], 10).await;
        read().await.unwrap();
        db.set(2);
        advance(5 * MINUTE).await;
        assert_eq!((read().await, db.loads()), (Ok(10), 1));
        sleep(ms(1)).await;
        assert_eq!((read().await, db.loads()), (Ok(20), 2));
        total_cache().invalidate(String::from("acme"), Some("eu"), &[2026], 10).await.unwrap();
        assert_eq!((read().await, db.loads()), (Ok(20), 3));
    }

    async fn quota_finds_the_amount_in_an_integer_or_by_closure() {
        let db = Origin::new(99);
        for _ in 0..2 {
            surplus(&db, "acme").await.unwrap();
            allowance(&db).await.unwrap();
        }
        assert_eq!(db.loads(), 3);
        assert_eq!(allowance_cache().inspect().await.unwrap().ttl, Some(ms(49_500)));
    }

    async fn lock_gives_losers_the_functions_own_error() {
        let db = Origin::new(1);
        db.hold(2);
        let losers = async {
            let errors = (report(&db, 1).await, mapped(&db).await);
            db.release();
            errors
        };
        let (won, also_won, lost) = tokio::join!(biased; report(&db, 1), mapped(&db), losers);
        assert_eq!((won, also_won, lost), (Ok(1), Ok(1), (Err(Failure::Timeout), Err(WaitTimeout.to_string()))));
    }

    async fn an_unfiltered_zero_answers_filtered_queries_but_a_filtered_zero_is_not_kept() {
        let db = Origin::new(0);
        for (cities, loads) in [(&[5][..], 1), (&[5], 2), (&[], 3), (&[], 3), (&[5], 3)] {
            usable(&db, 7, 1, cities).await.unwrap();
            assert_eq!(db.loads(), loads);
        }
        db.set(4);
        usable_cache().invalidate(7, 1).await.unwrap();
        assert_eq!(usable(&db, 7, 1, &[]).await.unwrap()["coupons"], 4);
    }

    async fn negative_knows_an_empty_collection() {
        let db = Origin::new(0);
        assert_eq!((orders(&db).await, orders(&db).await, db.loads()), (vec![], vec![], 1));
    }

    async fn local_values_need_no_serde_and_none_still_expires_sooner() {
        let db = Origin::new(5);
        let first = connection(&db, true).await.unwrap();
        connection(&db, false).await;
        advance(MINUTE).await;
        assert!(Arc::ptr_eq(&first, &connection(&db, true).await.unwrap()) && first.0 == 5);
        connection(&db, false).await;
        assert_eq!(db.loads(), 3);
    }

    async fn a_value_can_carry_its_own_lifetime() {
        token(&Origin::new(90)).await.unwrap();
        assert_eq!(token_cache().inspect().await.unwrap().ttl, Some(secs(90)));
    }

    async fn functions_of_one_name_in_two_modules_are_apart() {
        assert_eq!([a::get(1).await, b::get(1).await, a::get(1).await], ["a1", "b1", "a1"]);
    }

    async fn a_second_cache_with_a_taken_name_keeps_nothing_and_says_so() {
        assert_eq!([twin().await, evil_twin().await, twin().await, evil_twin().await], [1, 2, 1, 2]);
        assert!(matches!(evil_twin_cache().invalidate().await, Err(Error::Config(_))));
    }

    async fn a_function_can_call_itself() {
        assert_eq!((fibonacci(30).await, fibonacci_cache().stats().loads), (832_040, 31));
    }

    async fn a_refresh_clones_only_when_it_starts_and_stays_in_the_callers_scope() {
        struct Counted(Arc<AtomicUsize>);

        impl Clone for Counted {
            fn clone(&self) -> Self {
                self.0.fetch_add(1, SeqCst);
                Self(self.0.clone())
            }
        }

        #[cached(strategy = "refresh", skip(_argument))]
        async fn context(_argument: &Counted) -> bool {
            Backend::scoped().is_some()
        }

        let argument = Counted(Arc::default());
        context(&argument).await;
        context(&argument).await;
        advance(5 * MINUTE).await;
        assert_eq!(argument.0.load(SeqCst), 0);
        tokio::join!(context(&argument), context(&argument));
        sleep(ms(1)).await;
        assert_eq!((context(&argument).await, argument.0.load(SeqCst)), (true, 1));
    }
}

on_redis! {
    async fn functions_share_entries_and_invalidations_across_nodes(fleet) {
        let (a, b, db) = (fleet.node().await, fleet.node().await, Origin::new(1));
        assert_eq!((a.scope(user(&db, 7)).await.unwrap(), b.scope(user(&db, 7)).await.unwrap(), db.loads()), (Some(1), Some(1), 1));
        a.scope(async { user_cache().put(7, Some(2)).await }).await.unwrap();
        eventually(async || b.scope(user(&db, 7)).await.unwrap() == Some(2)).await;
        assert_eq!((db.loads(), fleet.redis().keys("*::user#*")), (1, vec!["test:cache/suite::macros::functions::user#7".to_owned()]));
    }

    async fn a_hit_allocates_nothing_and_never_suspends(fleet) {
        #[derive(Hash, serde::Serialize)]
        struct Query<'a> {
            text: &'a str,
            filters: cache_core::BySerde<&'a HashMap<u8, bool>>,
        }

        #[cached(tags = ["page:{page}"])]
        async fn search(query: Query<'_>, page: u32) -> Arc<str> {
            query.text.into()
        }

        let (text, filters, db) = ("x".repeat(500), (0..20).map(|n| (n, true)).collect(), Origin::new(1));
        let calls = async || (search(Query { text: &text, filters: cache_core::BySerde(&filters) }, 1).await, user(&db, 7).await.ok());
        let measure = async || {
            calls().await;
            calls().await;
            allocation_counter::measure(|| assert!(calls().now_or_never().is_some())).count_total
        };
        assert_eq!(fleet.node().await.scope(measure()).await, 0);
        assert_eq!(measure().await, 0);
    }
}

#[test]
fn runtimes_that_come_and_go_share_the_default_backend() {
    #[cached(strategy = "refresh", refresh_after = "10ms", ttl = "200ms", skip(db))]
    async fn shared(db: Origin) -> Loaded {
        db.load().await
    }

    let db = Origin::new(1);
    for pause in [0, 20, 200] {
        std::thread::sleep(ms(pause));
        // The refresh that the second runtime starts dies with it.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        assert_eq!(runtime.block_on(async { promptly(shared(db.clone())).await }), Ok(1));
    }
}

#[cached(strategy = "quota", local)]
async fn euros(cents: i64) -> rust_decimal::Decimal {
    rust_decimal::Decimal::new(cents, 2)
}

#[cached(strategy = "quota", local)]
async fn big_euros(cents: i64) -> bigdecimal::BigDecimal {
    (cents, 2).into()
}

scoped! {
    async fn a_decimal_is_a_quotas_amount() {
        for cents in [9_999, 9_999, 50_050, 50_050] {
            tokio::join!(euros(cents), big_euros(cents));
        }
        assert_eq!((euros_cache().stats().loads, big_euros_cache().stats().loads), (3, 3));
    }
}

on_both! {
    async fn values_that_need_no_box_are_hits_like_any_other_and_are_freed(fleet) {
        #[cached]
        async fn pointer(id: u64) -> Arc<Vec<u64>> {
            Arc::new(vec![id])
        }
        #[cached]
        async fn optional(id: u64) -> Option<Arc<String>> {
            (id > 0).then(|| Arc::new(id.to_string()))
        }
        #[cached]
        async fn text(id: u64) -> Option<String> {
            (id > 0).then(|| id.to_string())
        }

        for node in [fleet.node().await, fleet.node().await] {
            node.scope(async {
                for id in [0, 1, 0, 1] {
                    assert_eq!(*pointer(id).await, [id]);
                    assert_eq!(optional(id).await.as_deref(), text(id).await.as_ref());
                    assert_eq!(text(id).await.is_some(), id > 0);
                }
                assert!(Arc::ptr_eq(&pointer(1).await, &pointer(1).await));
                for stats in [pointer_cache().stats(), optional_cache().stats(), text_cache().stats()] {
                    assert!(stats.local_hits >= 2 && stats.loads <= 2, "{stats:?}");
                }
            }).await;
        }
        fleet.node().await.scope(async {
            let value = Arc::downgrade(&pointer(1).await);
            pointer_cache().clear().await.unwrap();
            eventually(async || value.strong_count() == 0).await;
        }).await;
    }
}
