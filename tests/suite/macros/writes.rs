//! `#[invalidates]` and `#[limited]`.

use cache_core::{Backend, LimitError, cached, invalidates, limited};
use tokio::time::{sleep, timeout};

use super::scoped;
use crate::harness::*;

#[cached(skip(db), tags = ["user:{id}"])]
async fn name(db: &Origin, id: u64) -> Loaded {
    db.clone().load().await
}

#[cached(skip(db))]
async fn email(db: &Origin, id: u64) -> Loaded {
    db.clone().load().await
}

#[cached(skip(db))]
async fn page(db: &Origin, list: &str, number: u8) -> Loaded {
    db.clone().load().await
}

async fn read_all(db: &Origin) -> [u64; 3] {
    [name(db, 7).await, email(db, 7).await, page(db, "users", 1).await].map(Result::unwrap)
}

struct User {
    id: u64,
}

/// A type of this name, without a lifetime, is not a database's.
struct Transaction;

#[invalidates(name_cache(), email_cache(), key = user.id)]
async fn update(db: &Origin, user: User, _: Transaction) -> Loaded {
    db.set(2);
    db.clone().load().await
}

#[invalidates(tags = ["user:{user.id}"], page_cache(), key = (list, 1))]
async fn rename(db: &Origin, user: &User, list: &str) {
    db.set(2);
}

#[invalidates(page_cache(), clear)]
#[invalidates(email_cache(), key = id)]
async fn remove(db: &Origin, id: u64) -> impl std::fmt::Display {
    db.set(2);
    id
}

#[limited(name = "partner", max = 2, label = format!("order {order}"))]
async fn call_partner(order: u32) -> anyhow::Result<u32> {
    sleep(secs(1)).await;
    Ok(order)
}

#[limited(max = 1, wait = "1500ms", key = tenant, map_err = |error| error.to_string())]
async fn export(tenant: &str) -> Result<(), String> {
    sleep(secs(1)).await;
    Ok(())
}

#[cached]
#[limited(name = "closed", max = 1)]
async fn cached_first(id: u8) -> Result<u8, LimitError> {
    Ok(id)
}

#[limited(name = "closed", max = 1)]
#[cached]
async fn limited_first(id: u8) -> Result<u8, LimitError> {
    Ok(id)
}

#[limited(rate = "1/h")]
#[invalidates(email_cache(), key = id)]
async fn rarely(id: u64) -> Result<(), LimitError> {
    Ok(())
}

scoped! {
    async fn a_call_that_a_limit_refuses_invalidates_nothing() {
        let db = Origin::new(1);
        rarely(7).await.unwrap();
        read_all(&db).await;
        db.set(2);
        assert_eq!((rarely(7).await.is_err(), read_all(&db).await), (true, [1, 1, 1]));
    }

    async fn it_invalidates_several_caches_on_ok_and_on_err() {
        for fails in [false, true] {
            let db = Origin::new(1);
            update(&db, User { id: 7 }, Transaction).await.unwrap();
            db.set(1);
            assert_eq!(read_all(&db).await, [1, 1, 1]);
            db.fail(fails);
            assert_eq!(update(&db, User { id: 7 }, Transaction).await, if fails { Err(Failure::Origin) } else { Ok(2) });
            db.fail(false);
            assert_eq!(read_all(&db).await, [2, 2, 1]);
        }
    }

    async fn it_invalidates_when_the_body_ends_or_is_cancelled_and_not_before() {
        let db = Origin::new(1);
        read_all(&db).await;
        db.hold(1);
        let meanwhile = async {
            sleep(ms(500)).await;
            read_all(&db).await
        };
        let (cancelled, seen) = tokio::join!(timeout(secs(1), update(&db, User { id: 7 }, Transaction)), meanwhile);
        assert_eq!((cancelled.is_err(), seen, read_all(&db).await), (true, [1, 1, 1], [2, 2, 1]));
    }

    async fn it_invalidates_by_tags_and_by_key_together() {
        let db = Origin::new(1);
        read_all(&db).await;
        rename(&db, &User { id: 7 }, "users").await;
        assert_eq!(read_all(&db).await, [2, 1, 2]);
    }

    async fn it_clears_and_stacks() {
        let db = Origin::new(1);
        read_all(&db).await;
        assert_eq!((remove(&db, 7).await.to_string(), read_all(&db).await), ("7".into(), [1, 2, 2]));
    }

    async fn limited_refuses_calls_over_the_limit_and_labels_the_others() {
        let labels = async {
            let holders = Backend::current().limiter("partner", 2).holders().await.unwrap();
            holders.into_iter().map(|holder| holder.label).collect::<Vec<_>>()
        };
        let (first, second, third, labels) = tokio::join!(biased; call_partner(1), call_partner(2), call_partner(3), labels);
        assert_eq!((first.unwrap(), second.unwrap(), labels), (1, 2, vec!["order 1".into(), "order 2".into()]));
        assert!(matches!(third.unwrap_err().downcast(), Ok(LimitError::Full)) && call_partner(4).await.is_ok());
    }

    async fn limited_queues_for_each_key() {
        let outcomes = futures::future::join_all(["a", "a", "a", "b"].map(export)).await;
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(LimitError::Timeout.to_string()), Ok(())]);
    }

    async fn in_either_order_a_hit_takes_no_permit() {
        assert!(cached_first(1).await.is_ok() && limited_first(1).await.is_ok());
        let _only = Backend::current().limiter("closed", 1).try_acquire().await.unwrap();
        assert!(cached_first(1).await.is_ok() && limited_first(1).await.is_ok());
        assert!(cached_first(2).await.is_err() && limited_first(2).await.is_err());
    }
}
