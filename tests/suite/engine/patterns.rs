//! One invalidation of every tag that matches a pattern, as a feed sends for a bulk change.

use cache_core::adapter::invalidate_pattern;
use cache_core::{Backend, Cache, Error, Policy, fresh, tag};
use cache_tests::{Fate, Lane};

use crate::harness::*;

/// The ways in which a value comes to depend on a tag.
#[derive(Clone, Copy, Debug)]
enum Way {
    Key,
    Local,
    Late,
    Nested,
}

const WAYS: [Way; 4] = [Way::Key, Way::Local, Way::Late, Way::Nested];

/// What a node of release 0.1 writes after a pattern's invalidation.
const TOKEN_OF_AN_OLD_NODE: [&str; 4] =
    ["HSET", "test:all/", "t", "1700000000000000 00000000000000aa"];

/// Caches whose keys are their tags.
#[derive(Clone)]
struct Reader {
    node: Backend,
    origin: Origin,
    policy: Policy<u64>,
}

impl Reader {
    fn new(node: Backend, origin: &Origin) -> Self {
        Self { node, origin: origin.clone(), policy: Policy::ttl(MINUTE) }
    }

    async fn read(&self, way: Way, key: &str) -> u64 {
        let (name, policy) = (format!("{way:?}"), self.policy.clone());
        let tagged = |cache: Cache<String, u64>| cache.tags(|key: &String| [key.clone()]);
        let load = || self.origin.clone().load();
        let inner = || tagged(self.node.cache("inner", policy.clone()));
        let plain = || self.node.cache::<String, u64>(&name, policy.clone());
        match way {
            Way::Key => tagged(plain()).get_or_load(key, load).await,
            Way::Local => {
                tagged(self.node.local_cache(&name, policy.clone())).get_or_load(key, load).await
            }
            Way::Late => plain().get_or_load(key, async || (load().await, tag(key)).0).await,
            Way::Nested => {
                plain().get_or_load(key, async || inner().get_or_load(key, load).await).await
            }
        }
        .unwrap()
    }

    async fn read_all(&self, key: &str) -> Vec<u64> {
        futures::future::join_all(WAYS.map(|way| self.read(way, key))).await
    }

    async fn change_items(&self, value: u64) -> Result<(), Error> {
        self.origin.set(value);
        invalidate_pattern(&self.node, "item:{id}").await
    }
}

on_both! {
    async fn a_pattern_ends_the_entries_with_its_tags_and_no_others(fleet) {
        let origin = Origin::new(0);
        let [a, b] = [fleet.node().await, fleet.node().await].map(|node| Reader::new(node, &origin));
        let long = format!("item:{}", "7".repeat(2000));
        for round in 0..3 {
            for reader in [&a, &b] {
                for key in ["item:1", &long] {
                    eventually(async || reader.read_all(key).await == [round; 4]).await;
                }
                assert_eq!(reader.read_all("order:1").await, [0; 4]);
            }
            a.change_items(round + 1).await.unwrap();
            assert_eq!(a.read_all("item:1").await, [round + 1; 4]);
        }
        let newcomer = Reader::new(fleet.node().await, &origin);
        invalidate_pattern(&a.node, "shelf\n{shelf}%0A").await.unwrap();
        origin.set(9);
        for way in [Way::Key, Way::Late, Way::Nested] {
            assert_eq!((newcomer.read(way, "item:1").await, newcomer.read(way, "order:1").await), (3, 0), "{way:?}");
        }
    }

    async fn a_pattern_wins_the_race_with_a_load(fleet) {
        for way in WAYS {
            let origin = Origin::new(1);
            let [a, b] = [fleet.node().await, fleet.node().await].map(|node| Reader::new(node, &origin));
            origin.hold(1);
            let reader = a.clone();
            let slow = tokio::spawn(async move { reader.read(way, "item:1").await });
            origin.reaches(1).await;
            b.change_items(2).await.unwrap();
            origin.release();
            assert_eq!(slow.await.unwrap(), 1);
            assert_eq!(b.read(way, "item:1").await, 2, "{way:?}");
            eventually(async || a.read(way, "item:1").await == 2).await;
        }
    }

    async fn hold_off_counts_from_a_pattern(fleet) {
        let origin = Origin::new(1);
        let policy = Policy::ttl(MINUTE).hold_off(MINUTE);
        let reader = Reader { policy, ..Reader::new(fleet.node().await, &origin) };
        Reader::new(fleet.node().await, &origin).change_items(1).await.unwrap();
        reader.read_all("item:1").await;
        reader.read_all("order:1").await;
        origin.set(2);
        assert_eq!((reader.read_all("item:1").await, reader.read_all("order:1").await), (vec![2; 4], vec![1; 4]));
    }
}

on_redis! {
    async fn a_node_that_hears_of_a_pattern_late_spreads_nothing_old(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let (deaf, writer) = (Reader::new(node, &origin), Reader::new(fleet.node().await, &origin));
        deaf.read_all("item:1").await;
        proxy.pause(Lane::Notices);
        writer.change_items(2).await.unwrap();
        deaf.node.cache::<String, u64>("Nested", deaf.policy.clone()).invalidate("item:1").await.unwrap();
        assert_eq!(deaf.read(Way::Nested, "item:1").await, 1, "it is made from the old copy");
        assert_eq!(writer.read_all("item:1").await, [2; 4]);
        assert_eq!(fresh(deaf.read_all("item:1")).await, [2; 4]);
    }

    async fn a_pattern_that_a_node_missed_costs_it_only_those_entries(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let reader = Reader::new(node, &origin);
        reader.read_all("item:1").await;
        reader.read_all("order:1").await;
        proxy.isolate();
        eventually(async || !reader.node.health().subscribed).await;
        Reader::new(fleet.node().await, &origin).change_items(2).await.unwrap();
        proxy.heal();
        eventually(async || reader.node.health().is_healthy()).await;
        assert_eq!((reader.read_all("item:1").await, reader.read_all("order:1").await), (vec![2; 4], vec![1; 4]));
    }

    async fn no_read_overtakes_a_pattern_on_its_way(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let [a, b] = [node, fleet.node().await].map(|node| Reader::new(node, &origin));
        b.read_all("item:1").await;
        proxy.rule(|command| if command.has("item:{id}") { Fate::Refuse } else { Fate::Pass });
        assert!(matches!(a.change_items(2).await, Err(Error::Unconfirmed(_))));
        assert_eq!(a.read_all("item:1").await, [2; 4]);
        proxy.heal();
        eventually(async || b.read_all("item:1").await == [2; 4]).await;
    }

    async fn hold_off_counts_for_everything_once_an_old_node_has_made_a_token(fleet) {
        let (origin, policy) = (Origin::new(1), Policy::ttl(MINUTE).hold_off(MINUTE));
        Reader::new(fleet.node().await, &origin).change_items(1).await.unwrap();
        fleet.redis().run::<()>(&TOKEN_OF_AN_OLD_NODE);
        let reader = Reader { policy, ..Reader::new(fleet.node().await, &origin) };
        reader.read_all("item:1").await;
        origin.set(2);
        assert_eq!(reader.read_all("item:1").await, [2; 4]);
    }

    async fn losing_or_damaging_the_patterns_brings_no_entry_back(fleet) {
        let origin = Origin::new(1);
        for harm in [&["DEL", "test:all/"][..], &["HSET", "test:all/", "p", "?"], &TOKEN_OF_AN_OLD_NODE] {
            fleet.redis().run::<()>(&["FLUSHALL"]);
            origin.set(1);
            Reader::new(fleet.node().await, &origin).read_all("item:1").await;
            // It remembers the token of everything from before the harm, and reads the patterns after it.
            let reader = Reader::new(fleet.node().await, &origin);
            reader.read_all("order:1").await;
            reader.change_items(2).await.unwrap();
            fleet.redis().run::<()>(harm);
            for way in WAYS.into_iter().rev() {
                assert_eq!(reader.read(way, "item:1").await, 2, "{harm:?} {way:?}");
            }
            origin.set(3);
            assert_eq!(Reader::new(fleet.node().await, &origin).read(Way::Key, "item:1").await, 2, "Redis is used again");
        }
    }
}
