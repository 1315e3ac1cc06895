//! Bad input gives a clear error or an uncached call.

use std::time::Duration;

use cache_core::{Backend, ConfigError, ConnectError, Error, Policy, RedisError};
use cache_tests::RedisServer;
use serde::Serialize;

use crate::harness::*;

#[derive(Hash)]
struct Unserializable;

impl Serialize for Unserializable {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("no"))
    }
}

on_both! {
    async fn a_bad_policy_names_its_option_and_keeps_nothing(fleet) {
        let node = fleet.node().await;
        let good = || Policy::<u64>::ttl(MINUTE);
        for (option, policy) in [
            ("ttl", Policy::ttl(Duration::ZERO)),
            ("ttl", Policy::ttl(Duration::from_nanos(1))),
            ("ttl", Policy::ttl(Duration::MAX)),
            ("refresh_after", Policy::refresh(2 * MINUTE, MINUTE)),
            ("refresh_after", good().refresh_after(secs(1))),
            ("min_ttl", Policy::quota(|n| *n).min_ttl(60 * MINUTE)),
            ("per_second", Policy::quota(|n| *n).per_second(0)),
            ("jitter", good().jitter(f64::NAN)),
            ("jitter", good().jitter(10.0)),
            ("lease", good().lease(Duration::ZERO)),
            ("wait", good().wait(Duration::MAX)),
            ("hold_off", good().hold_off(Duration::MAX)),
            ("stale_if_error", good().stale_if_error(Duration::MAX)),
        ] {
            let error = node.try_cache::<u64, _>("bad", policy.clone()).unwrap_err();
            assert!(error.to_string().starts_with(&format!("`{option}` ")), "{error}");
            let (cache, origin) = (node.cache("bad", policy), Origin::new(500));
            assert_eq!((origin.read(&cache).await, origin.read(&cache).await, origin.loads()), (Ok(500), Ok(500), 2));
            assert!(matches!(cache.put(&1, 1).await, Err(Error::Config(_))));
        }
    }

    async fn the_extremes_that_are_allowed_work(fleet) {
        let longest = secs(10 * 365 * 86_400);
        let node = fleet.node().await;
        let huge = Policy::ttl(longest).stale_if_error(longest).hold_off(longest).wait(longest).lease(longest).max_load(longest).local_ttl(longest);
        let tiny = Policy::ttl(ms(1)).lease(ms(1)).max_load(ms(1)).wait(ms(1)).local_ttl(Duration::ZERO).capacity(0);
        for (name, policy, most_loads) in [("huge", huge.capacity(u64::MAX), 1), ("tiny", tiny, 2)] {
            let (cache, origin) = (node.try_cache(name, policy).unwrap(), Origin::new(1));
            assert_eq!((origin.read(&cache).await, origin.read(&cache).await), (Ok(1), Ok(1)));
            assert!(origin.loads() <= most_loads);
            cache.put(&1, 2).await.unwrap();
            assert_eq!(cache.stats().redis_errors, 0);
        }
    }

    async fn a_key_that_cannot_be_encoded_goes_to_the_origin(fleet) {
        let (cache, origin) = (fleet.node().await.cache::<Unserializable, u64>("rows", Policy::ttl(MINUTE)), Origin::new(1));
        for _ in 0..2 {
            assert_eq!(cache.get_or_load(&Unserializable, || origin.clone().load()).await, Ok(1));
        }
        assert_eq!((origin.loads(), cache.stats().unencodable), (2, 2));
        assert!(matches!(cache.invalidate(&Unserializable).await, Err(Error::Key(_))));
    }
}

on_redis! {
    async fn a_value_too_large_for_redis_is_not_cached_and_the_error_states_the_limit(fleet) {
        let [cache] = fleet.caches::<1, String>(Policy::ttl(MINUTE)).await;
        let large = "x".repeat(9 << 20);
        assert!(cache.get_or_load(&1, async || Ok::<_, ()>(large.clone())).await == Ok(large.clone()));
        assert_eq!((cache.stats().entries, cache.stats().unencodable), (0, 1));

        cache.put(&2, "old".into()).await.unwrap();
        let error = cache.put(&2, large).await.unwrap_err().to_string();
        assert!(error.contains("`max_value_size` is 8388608"), "{error}");
        assert_eq!(cache.inspect(&2).await.unwrap().tier, None);
    }
}

#[test]
fn one_name_is_one_cache() {
    let node = Backend::memory();
    node.try_cache::<u64, u64>("rows", Policy::ttl(MINUTE)).unwrap();
    node.try_cache::<u64, u64>("rows", Policy::ttl(MINUTE)).unwrap();
    let taken = ConfigError::NameTaken { name: "rows".into() };
    assert_eq!(node.try_cache::<u64, String>("rows", Policy::ttl(MINUTE)).unwrap_err(), taken);
    assert_eq!(node.try_cache::<String, u64>("rows", Policy::ttl(MINUTE)).unwrap_err(), taken);
    assert_eq!(node.try_cache::<u64, u64>("rows", Policy::lock(MINUTE)).unwrap_err(), taken);
}

#[tokio::test]
async fn connect_refuses_a_bad_url_or_setting() {
    for url in [
        "",
        "localhost:6379",
        "http://127.0.0.1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://:hunter2@127.0.0.1/db",
    ] {
        let error = Backend::connect(url, "test").await.unwrap_err();
        assert!(
            matches!(error, ConnectError::Url(_))
                && !format!("{error} {error:?}").contains("hunter2"),
            "{url}: {error}"
        );
    }
    let redis = RedisServer::start();
    for builder in [
        Backend::builder().redis_timeout(Duration::ZERO),
        Backend::builder().redis_timeout(Duration::MAX),
        Backend::builder().max_value_size(0),
    ] {
        assert!(matches!(
            builder.connect(&redis.url(), "test").await,
            Err(ConnectError::Config(_))
        ));
    }
    assert!(matches!(Backend::connect(&redis.url(), " ").await, Err(ConnectError::Config(_))));
}

#[tokio::test]
async fn connect_refuses_wrong_credentials_and_missing_rights() {
    let redis = RedisServer::start();
    for rules in [
        "good ~test:* resetchannels &test:* +@all",
        "mute ~* resetchannels +@all",
        "blind ~other:* allchannels +@all",
        "plain ~* allchannels +@all -@scripting",
    ] {
        let (user, rules) = rules.split_once(' ').unwrap();
        redis.run::<()>(
            &["ACL", "SETUSER", user, "on", ">hunter2"]
                .into_iter()
                .chain(rules.split(' '))
                .collect::<Vec<_>>(),
        );
    }
    redis.run::<()>(&["CONFIG", "SET", "requirepass", "hunter2"]);
    let connect = async |login| {
        Backend::builder()
            .redis_timeout(secs(10))
            .connect(&format!("redis://{login}{}", redis.address()), "test")
            .await
    };
    for login in ["", ":hunter3@", "mute:hunter2@", "blind:hunter2@", "plain:hunter2@"] {
        let error = connect(login).await.unwrap_err();
        assert!(
            matches!(error, ConnectError::Redis(RedisError::Denied(_)))
                && !format!("{error:?}").contains("hunter"),
            "{login}: {error}"
        );
    }
    assert!(connect("good:hunter2@").await.unwrap().health().is_healthy());
}
