//! Partitioned and inherited tables.

use super::*;

const PARTITIONED: &str = "
    create table items (id int, shelf int, name text) partition by range (id);
    create table low partition of items for values from (0) to (3);
    create table high (name text, shelf int, id int) partition by list (shelf);
    create table high_any partition of high default;
    alter table items attach partition high for values from (3) to (4);
    insert into items values (1, 10), (2, 10), (3, 30);";

#[tokio::test]
async fn a_write_is_seen_whichever_table_it_names() {
    let solo = Solo::new(PARTITIONED).await;
    for (sql, tags) in [
        ("update items set name = 'x' where id = 1", &["item:1", "shelf:10"][..]),
        ("update low set shelf = null where id = 1", &["item:1", "shelf:10"]),
        ("update high_any set name = 'x'", &["item:3", "shelf:30"]),
        ("update items set id = 3 where id = 1", &["item:1", "item:3"]),
        ("truncate high_any", &["item:3", "shelf:30"]),
        ("insert into high (id) values (3)", &["item:3"]),
        ("delete from high", &["item:3"]),
        ("truncate items", &["item:2", "shelf:10"]),
    ] {
        assert_eq!(solo.after(sql).await, tags, "{sql}");
    }
}

#[tokio::test]
async fn partitions_may_come_and_go_after_install() {
    let solo = Solo::new(PARTITIONED).await;
    let add = "create table later partition of items for values from (4) to (5)";
    assert_eq!(solo.after(add).await, NOTHING);
    assert_eq!(solo.after("insert into later values (4)").await, ["item:4"]);
    assert_eq!(solo.after("truncate later").await, ALL_ITEMS, "it has no trigger for that");
    solo.db.items(&solo.node).install().await.unwrap();
    assert_eq!(solo.after("insert into later values (4)").await, ["item:4"]);
    assert_eq!(solo.after("truncate later").await, ["item:4"]);

    assert_eq!(solo.after("alter table items detach partition low").await, ALL_ITEMS);
    let attach = "alter table items attach partition low for values from (0) to (3)";
    assert_eq!(solo.after(attach).await, ALL_ITEMS);
    assert_eq!(solo.after("delete from low where id = 2").await, ["item:2", "shelf:10"]);
    assert_eq!(solo.after("drop table high").await, ALL_ITEMS);
    assert!(solo.node.health().is_healthy());
}

#[tokio::test]
async fn a_bulk_write_collapses_and_a_changed_column_breaks_none() {
    let solo = Solo::new(PARTITIONED).await;
    solo.db.run("begin; insert into items select 1 from generate_series(1, 10100)").await;
    assert_eq!(solo.db.count("cache_feed_local.outbox").await, 10_001);
    assert_eq!(solo.after("commit").await, ALL_ITEMS);
    let write = "update items set name = 'x' where id = 2";
    assert_eq!(solo.after(write).await, ["item:2", "shelf:10"]);

    solo.after(
        "alter table items detach partition high; alter table items alter shelf type bigint",
    )
    .await;
    assert_eq!(solo.after(write).await, ["item:2", "shelf:10"]);
    assert_eq!(solo.after("insert into items values (1, 30)").await, ["item:1", "shelf:30"]);

    solo.after("alter table items rename shelf to rack").await;
    run(&solo.db.database.connect().await, write).await;
    assert_eq!(solo.dropped().await, ALL_ITEMS);
}

#[tokio::test]
async fn a_child_by_inheritance_needs_install_again() {
    let solo = Solo::new(ITEMS).await;
    solo.db.run("create table special () inherits (items)").await;
    assert!(matches!(solo.running.catch_up().await, Err(FeedError::NotInstalled { .. })));
    solo.db.items(&solo.node).install().await.unwrap();
    assert_eq!(solo.dropped().await, ALL_ITEMS);
    assert_eq!(solo.after("insert into special values (4)").await, ["item:4"]);
    assert_eq!(
        solo.after("delete from items where id > 2").await,
        ["item:3", "item:4", "shelf:30"]
    );
}
