//! Several nodes: who works, hand-over, outages, and `catch_up`.

use cache_tests::{Fate, Lane, PostgresProxy};

use super::*;

const WRITE: &str = "update items set name = name || 'x' where id = 1";
const WRITTEN: [&str; 2] = ["item:1", "shelf:10"];

on_redis! {
    async fn one_node_works_and_hands_over_when_it_stops(fleet) {
        let (db, a, b) = (Db::new(ITEMS).await, fleet.node().await, fleet.node().await);
        let (_first, second) = (follow(db.items(&a)).await, follow(db.items(&b)).await);
        assert_eq!((health(&a).working, health(&b).working), (true, false));
        second.catch_up().await.unwrap();
        let probe = Probe::of_items(&b).await;
        db.run(WRITE).await;
        probe.sees("item:1").await;

        a.shutdown().await;
        assert_eq!(a.health().feeds, []);
        db.run("delete from items where id = 3").await;
        probe.sees("item:3").await;
        eventually(async || health(&b).working).await;
        drop(second);
        eventually(async || b.health().feeds.is_empty()).await;
    }

    async fn another_node_takes_over_from_one_whose_connection_hangs(fleet) {
        let (db, a, b) = (Db::new(ITEMS).await, fleet.node().await, fleet.node().await);
        let proxy = PostgresProxy::start(&db.database, false).await;
        let first = follow(a.postgres_feed(proxy.url()).table("items", TAGS)).await;
        let second = follow(db.items(&b)).await;
        second.catch_up().await.unwrap();
        let probe = Probe::of_items(&b).await;
        proxy.set_hung(true);
        db.run(WRITE).await;
        tokio::time::sleep(secs(2)).await;
        probe.sees("item:1").await;

        proxy.set_hung(false);
        first.catch_up().await.unwrap();
        assert_eq!((health(&a).working, health(&b).working), (false, true));
    }

    async fn a_change_stays_in_the_outbox_until_redis_has_confirmed_it(fleet) {
        let (db, (a, proxy), b) = (Db::new(ITEMS).await, fleet.proxied().await, fleet.node().await);
        let _first = follow(db.items(&a)).await;
        let probe = Probe::of_items(&b).await;
        proxy.rule(|command| if command.is_invalidation() { Fate::Refuse } else { Fate::Pass });
        db.run(WRITE).await;
        eventually(async || health(&a).backlog == Some(1) && health(&a).lag > Some(ms(500))).await;
        assert!(health(&a).error.unwrap().contains("Redis refused"));
        assert_eq!(db.count("cache_feed_test.outbox").await, 1);

        // The node that cannot reach Redis lets one work that can.
        let _second = db.items(&b).start().await.unwrap();
        probe.sees("item:1").await;
        eventually(async || health(&b).working && health(&b).backlog == Some(0)).await;
    }

    async fn catch_up_outlasts_an_outage_of_redis(fleet) {
        let (db, (a, proxy), b) = (Db::new(ITEMS).await, fleet.proxied().await, fleet.node().await);
        let running = follow(db.items(&a)).await;
        let probe = Probe::of_items(&b).await;
        proxy.isolate();
        db.run(WRITE).await;
        let mut catch_up = Box::pin(running.catch_up());
        assert!(tokio::time::timeout(ms(500), &mut catch_up).await.is_err());
        proxy.heal();
        catch_up.await.unwrap();
        probe.sees("item:1").await;
        assert_eq!(db.count("cache_feed_test.outbox").await, 0);
    }

    async fn catch_up_waits_for_the_notices_of_the_node_that_works(fleet) {
        let (db, a, (b, proxy)) = (Db::new(ITEMS).await, fleet.node().await, fleet.proxied().await);
        let (_first, second) = (follow(db.items(&a)).await, follow(db.items(&b)).await);
        second.catch_up().await.unwrap();
        let probe = Probe::of_items(&b).await;
        proxy.pause(Lane::Notices);
        db.run(WRITE).await;
        eventually(async || db.count("cache_feed_test.outbox").await == 0).await;
        let mut catch_up = Box::pin(second.catch_up());
        assert!(tokio::time::timeout(ms(500), &mut catch_up).await.is_err());
        proxy.heal();
        catch_up.await.unwrap();
        assert_eq!(probe.dropped().await, WRITTEN);
    }

    async fn a_commit_during_a_round_is_left_for_the_next(fleet) {
        let (db, (node, proxy)) = (Db::new(ITEMS).await, fleet.proxied().await);
        let running = follow(db.items(&node)).await;
        let probe = Probe::of_items(&node).await;
        // It has the lower id and the earlier time, and commits after the round has read the outbox.
        let slow = db.database.connect().await;
        run(&slow, "begin; delete from items where id = 3").await;
        proxy.pause(Lane::Replies);
        db.run(WRITE).await;
        eventually(async || node.health().pending_invalidations > 0).await;
        run(&slow, "commit").await;
        proxy.heal();
        running.catch_up().await.unwrap();
        assert_eq!(probe.dropped().await, ["item:1", "item:3", "shelf:10", "shelf:30"]);
    }

    async fn hold_off_keeps_a_lagging_replicas_row_out(fleet) {
        let (db, a, b) = (Db::new(ITEMS).await, fleet.node().await, fleet.node().await);
        let running = follow(db.items(&a)).await;
        let cache = b.cache("rows", Policy::ttl(MINUTE).hold_off(secs(1)));
        let (cache, replica) = (cache.tags(|id: &u64| [format!("item:{id}")]), Origin::new(1));
        let is_kept = async || {
            let loads = replica.loads();
            replica.read(&cache).await.unwrap();
            replica.loads() == loads
        };
        eventually(is_kept).await;
        db.run(WRITE).await;
        running.catch_up().await.unwrap();
        eventually(async || !is_kept().await).await;
        replica.set(2);
        assert_eq!(replica.read(&cache).await, Ok(2));
    }

    async fn two_namespaces_on_one_database_each_get_every_change(fleet) {
        let (db, shop) = (Db::new(ITEMS).await, fleet.node().await);
        let other = patient().connect(&fleet.redis().url(), "Back Office").await.unwrap();
        let first = follow(db.items(&shop)).await;
        let second = follow(other.postgres_feed(&db.url()).table("items", ["item:{id}"])).await;
        let probes = (Probe::of_items(&shop).await, Probe::of_items(&other).await);
        db.run(WRITE).await;
        tokio::try_join!(first.catch_up(), second.catch_up()).unwrap();
        assert_eq!(probes.0.dropped().await, WRITTEN);
        assert_eq!(probes.1.dropped().await, ["item:1"]);

        let error = db.items(&other).name("test").start().await.unwrap_err();
        assert_eq!(error, FeedError::InUse { name: "test".into() });
    }
}

#[tokio::test]
async fn without_redis_a_second_process_is_told_so() {
    let solo = Solo::new(ITEMS).await;
    let second = Backend::memory();
    let error = solo.db.items(&second).start().await.unwrap_err();
    assert_eq!(error, FeedError::InUse { name: "local".into() });
    assert_eq!(solo.after(WRITE).await, WRITTEN);

    // What the first takes from the outbox, the second never hears of.
    let probe = Probe::of_items(&second).await;
    assert_eq!(solo.after(WRITE).await, WRITTEN);
    drop(solo.running);
    let _running = solo.db.items(&second).start().await.unwrap();
    assert_eq!(probe.dropped().await, EVERYTHING);
}

#[tokio::test]
async fn a_process_that_was_replaced_while_it_hung_trusts_nothing_and_takes_nothing() {
    let (db, first, second) = (Db::new(ITEMS).await, Backend::memory(), Backend::memory());
    let proxy = PostgresProxy::start(&db.database, false).await;
    let hung = follow(first.postgres_feed(proxy.url()).table("items", TAGS)).await;
    let old_probe = Probe::of_items(&first).await;
    proxy.set_hung(true);
    // The request that was on its way may renew the lease once more.
    tokio::time::sleep(secs(1)).await;
    let running = db.items(&second).start().await.unwrap();
    let probe = Probe::of_items(&second).await;
    db.run(WRITE).await;
    proxy.set_hung(false);
    assert!(matches!(hung.catch_up().await, Err(FeedError::InUse { .. })));
    assert_eq!(old_probe.dropped().await, EVERYTHING);
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, WRITTEN);
}

const SLEEPERS: &str = "pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock'
    and database = (select oid from pg_database where datname = current_database())";

#[tokio::test]
async fn a_writer_notifies_only_a_feed_that_sleeps() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    let proxy = PostgresProxy::start(&db.database, false).await;
    let feed = node.postgres_feed(proxy.url()).table("items", TAGS);
    feed.install().await.unwrap();
    // A writer that found no sleeper keeps the feed awake, and no other has to notify it.
    let slow = db.database.connect().await;
    run(&slow, "begin; delete from items where id = 3").await;
    let _running = feed.start().await.unwrap();
    let probe = Probe::of_items(&node).await;
    eventually(async || proxy.notifications() == 1).await;
    db.run(WRITE).await;
    probe.sees("item:1").await;
    assert_eq!(db.count(SLEEPERS).await, 0);
    run(&slow, "commit").await;
    probe.sees("item:3").await;
    assert_eq!(proxy.notifications(), 1, "only the feed's own test");

    eventually(async || db.count(SLEEPERS).await == 1).await;
    db.run(WRITE).await;
    probe.sees("item:1").await;
    eventually(async || proxy.notifications() == 2).await;
}

#[tokio::test]
async fn it_polls_if_notifications_do_not_arrive() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    let proxy = PostgresProxy::start(&db.database, true).await;
    let _running = follow(node.postgres_feed(proxy.url()).table("items", TAGS)).await;
    let probe = Probe::of_items(&node).await;
    eventually(async || proxy.notifications() == 1).await;
    for _ in 0..3 {
        tokio::time::sleep(ms(50)).await;
        db.run(WRITE).await;
        probe.sees("item:1").await;
    }
    assert_eq!((proxy.notifications(), db.count(SLEEPERS).await), (1, 0));
}
