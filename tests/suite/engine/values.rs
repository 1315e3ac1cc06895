//! Promise 8: a value comes back from Redis equal, or not at all.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;

use cache_core::{Backend, Policy, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::harness::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Number(u32),
    Text(String),
    /// Decodes as `Number`.
    Small(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    id: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(flatten)]
    rest: BTreeMap<String, i8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Old {
    id: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct New {
    id: u32,
    email: Option<String>,
}

/// What another node reads after `value` is put, or `None` for a miss.
async fn through_redis<A, B>(fleet: &Fleet, value: A) -> Option<B>
where
    A: Value + Serialize + DeserializeOwned,
    B: Value + Serialize + DeserializeOwned,
{
    let [writer] = fleet.caches::<1, A>(Policy::ttl(MINUTE)).await;
    writer.put(&1, value).await.unwrap();
    let [reader] = fleet.caches::<1, B>(Policy::ttl(MINUTE)).await;
    let found = reader.get_or_load(&1, async || Err(())).await.ok();
    assert_eq!(writer.stats().unencodable + reader.stats().unreadable, u64::from(found.is_none()));
    found
}

async fn assert_survives<V: Value + Serialize + DeserializeOwned + PartialEq + Debug>(
    fleet: &Fleet,
    value: V,
) {
    assert_eq!(through_redis(fleet, value.clone()).await, Some(value));
}

on_redis! {
    async fn awkward_values_come_back_equal(fleet) {
        assert_survives(fleet, vec![Loose::Number(1), Loose::Text("1".into())]).await;
        assert_survives(fleet, Flat { id: 1, note: None, rest: [("a".into(), -1)].into() }).await;
        assert_survives(fleet, serde_json::json!({"a": [1, -2, 0.5, null, "x", {"b": u64::MAX}]})).await;
        assert_survives(fleet, (u128::MAX, i128::MIN, -0.0_f32, (), 'é')).await;
        assert_survives(fleet, (0..100).collect::<HashSet<u32>>()).await;
        assert_survives(fleet, Some(Some(0_u8))).await;
        assert!(through_redis::<_, f64>(fleet, f64::NAN).await.unwrap().is_nan());
    }

    async fn what_would_come_back_different_is_a_miss(fleet) {
        assert_eq!(through_redis::<_, Option<Option<u8>>>(fleet, Some(None::<u8>)).await, None);
        assert_eq!(through_redis::<_, New>(fleet, Old { id: 1 }).await, None);
        assert_eq!(through_redis::<_, Old>(fleet, New { id: 1, email: None }).await, None);
        assert_eq!(through_redis::<_, String>(fleet, 7_u32).await, None);
        assert_eq!(through_redis::<_, Loose>(fleet, Loose::Small(1)).await, None);
    }

    async fn a_damaged_entry_is_a_counted_miss_and_gets_replaced(fleet) {
        let key = "test:cache/rows#1";
        for damage in [&["HSET", key, "v0", "junk"][..], &["HDEL", key, "v0"], &["HSET", key, "m0", "1 2 junk"], &["SET", key, "junk"]] {
            let [writer, reader, later] = fleet.caches(Policy::ttl(MINUTE)).await;
            let origin = Origin::new(2);
            writer.put(&1, 1).await.unwrap();
            fleet.redis().run::<()>(damage);
            assert_eq!((origin.read(&reader).await, reader.stats().unreadable), (Ok(2), 1), "{damage:?}");
            assert_eq!((origin.read(&later).await, origin.loads()), (Ok(2), 1), "{damage:?}");
        }
    }
}

#[tokio::test]
async fn a_test_backend_does_not_keep_what_could_not_travel() {
    let cache = Backend::for_tests().cache::<u64, Option<Option<u8>>>("rows", Policy::ttl(MINUTE));
    assert_eq!(cache.get_or_load(&1, async || Ok::<_, ()>(Some(None))).await, Ok(Some(None)));
    assert_eq!((cache.stats().entries, cache.stats().unencodable), (0, 1));
}
