//! Which tags each kind of write invalidates.

use futures::SinkExt;

use super::*;

#[tokio::test]
async fn each_kind_of_write_invalidates_the_tags_of_its_old_and_new_rows() {
    let solo = Solo::new(ITEMS).await;
    for (sql, tags) in [
        ("update items set name = 'x' where id = 1", &["item:1", "shelf:10"][..]),
        ("update items set shelf = 30 where id = 1", &["item:1", "shelf:10", "shelf:30"]),
        ("update items set id = 4 where id = 3", &["item:3", "item:4", "shelf:30"]),
        ("update items set name = 'x' where false", &[]),
        ("delete from items where id = 4", &["item:4", "shelf:30"]),
        ("insert into items values (3, null, 'no shelf')", &["item:3"]),
        (
            "insert into items values (3, 10), (4, 10) on conflict (id) do update set name = 'y'",
            &["item:3", "item:4", "shelf:10"],
        ),
        ("begin; delete from items; rollback", &[]),
        (
            "begin; savepoint s; delete from items; rollback to s; delete from items where id = 3; commit",
            &["item:3"],
        ),
        ("truncate items", &["item:1", "item:2", "item:4", "shelf:10", "shelf:30"]),
    ] {
        assert_eq!(solo.after(sql).await, tags, "{sql}");
    }

    let mut copy = Box::pin(solo.db.client.copy_in("copy items from stdin").await.unwrap());
    copy.send(&b"2\t30\tcopied\n"[..]).await.unwrap();
    copy.as_mut().finish().await.unwrap();
    assert_eq!(solo.dropped().await, ["item:2", "shelf:30"]);

    solo.db.run_as_superuser("set session_replication_role = replica; delete from items").await;
    assert_eq!(solo.dropped().await, ["item:2", "shelf:30"]);
    assert_eq!(solo.db.count("cache_feed_local.outbox").await, 0);
}

#[tokio::test]
async fn cascades_invalidate_the_rows_that_they_reach() {
    let solo = Solo::new(&format!(
        "{ITEMS} create table shelves (id int primary key); insert into shelves values (10), (30);
         alter table items add foreign key (shelf) references shelves on delete cascade on update set null"
    ))
    .await;
    assert_eq!(solo.after("delete from shelves where id = 30").await, ["item:3", "shelf:30"]);
    assert_eq!(solo.after("update shelves set id = 11").await, ["item:1", "item:2", "shelf:10"]);
    assert_eq!(solo.after("truncate shelves cascade").await, ["item:1", "item:2"]);
}

#[tokio::test]
async fn a_truncate_that_cannot_see_every_row_invalidates_the_patterns() {
    let solo = Solo::new(ITEMS).await;
    let other = solo.db.database.connect().await;
    run(&other, "begin isolation level repeatable read; select 1").await;
    assert_eq!(solo.after("insert into items values (4)").await, ["item:4"]);
    run(&other, "truncate items; commit").await;
    assert_eq!(solo.dropped().await, ALL_ITEMS);

    let hide = "insert into items values (4); alter table items enable row level security, force row level security";
    assert_eq!(solo.after(hide).await, ["item:4"]);
    assert_eq!(solo.after("truncate items").await, ALL_ITEMS);
}

#[tokio::test]
async fn a_statement_past_ten_thousand_rows_is_one_invalidation() {
    let solo = Solo::new(ITEMS).await;
    assert_eq!(solo.after("insert into items select generate_series(4, 10003)").await, ["item:4"]);
    let at_the_limit = "update items set name = 'x' where id > 3";
    assert_eq!(solo.after(at_the_limit).await, ["item:4"]);

    solo.db.run("begin; update items set name = 'y' where id > 2").await;
    assert_eq!(solo.db.count("cache_feed_local.outbox where tags is null").await, 1);
    assert_eq!(solo.db.count("cache_feed_local.outbox").await, 1);
    assert_eq!(solo.after("commit").await, ALL_ITEMS);

    // Tags without columns are the same for any number of rows.
    let node = Backend::memory();
    let running =
        follow(node.postgres_feed(&solo.db.url()).name("list").table("items", ["list"])).await;
    let probe = Probe::new(&node, &["list"]).await;
    assert_eq!(solo.after("truncate items").await, ALL_ITEMS);
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, ["list"]);
}

on_both! {
    async fn a_bulk_change_spares_the_tags_of_other_tables(fleet) {
        let db = Db::new(&format!("{ITEMS} create table orders (shop int, id int)")).await;
        let (node, other) = (fleet.node().await, fleet.node().await);
        let running = follow(db.items(&node).table("orders", ["shop:{shop}:order:{id}", "orders"])).await;
        let tags = ["item:1", "shop:1:order:0", "shop:1:user:0", "orders"];
        let probes = [Probe::new(&node, &tags).await, Probe::new(&other, &tags).await];
        let many_statements = (0..11).map(|n| format!("insert into orders select {n} + 2, generate_series(1, 10000);"));
        let many_statements: String = many_statements.collect();
        for sql in [
            "insert into orders select 1, generate_series(1, 10001)",
            &many_statements,
            "alter table orders disable trigger user; alter table orders enable trigger user",
        ] {
            db.run(sql).await;
            running.catch_up().await.unwrap();
            assert_eq!(probes[0].dropped().await, ["shop:1:order:0", "orders"], "{sql}");
        }
        if !matches!(fleet, Fleet::InProcess(_)) {
            assert_eq!(cache_core::fresh(probes[1].dropped()).await, ["shop:1:order:0", "orders"]);
        }
    }
}

#[tokio::test]
async fn values_read_as_in_rust_and_names_and_values_stay_data() {
    let db = Db::new(
        r#"create schema "My Shop";
           create table "My Shop"."Odd ""Items""; $install$ %s" (
               "Big" bigint, small smallint, "it's \ $template$ %1$s" text, key uuid, day date, tags bool
           )"#,
    )
    .await;
    let patterns = [
        "n:{Big}/{small}",
        r"'$install$ \ %s é:{it's \ $template$ %1$s}",
        "key:{key}",
        "{day}{tags}",
    ];
    let node = Backend::memory();
    let table = r#"My Shop.Odd "Items"; $install$ %s"#;
    let running = follow(node.postgres_feed(&db.url()).table(table, patterns)).await;

    let text = "'); drop table x; -- \"{a,b}\" \\ NULL \n 日本 ";
    let tags = [
        &format!("n:{}/{}", i64::MIN, 7),
        &format!(r"'$install$ \ %s é:{text}"),
        "key:a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        "2024-02-01true",
    ];
    let probe = Probe::new(&node, &tags).await;
    db.run("set datestyle = german").await;
    let insert = r#"insert into "My Shop"."Odd ""Items""; $install$ %s"
        values ($1, 007, $2, '{A0EEBC999C0B4EF8BB6D6BB9BD380A11}', '2024-02-01', 'yes')"#;
    db.client.execute(insert, &[&i64::MIN, &text]).await.unwrap();
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, tags);
}

#[tokio::test]
async fn a_transaction_that_commits_after_a_later_one_is_not_missed() {
    let solo = Solo::new(ITEMS).await;
    let slow = solo.db.database.connect().await;
    run(&slow, "begin; update items set name = 'first' where id = 1").await;
    let later = "update items set name = 'second' where id = 3";
    assert_eq!(solo.after(later).await, ["item:3", "shelf:30"]);
    run(&slow, "commit").await;
    solo.probe.sees("item:1").await;
}

#[tokio::test]
async fn a_dropped_or_renamed_column_breaks_no_write_and_loses_none() {
    for change in ["drop column shelf", "rename column shelf to rack"] {
        let mut solo = Solo::new(ITEMS).await;
        let write = "update items set name = 'x' where id = 1";
        assert_eq!(solo.after(write).await, ["item:1", "shelf:10"]);
        assert_eq!(solo.after(&format!("alter table items {change}")).await, ALL_ITEMS);
        assert_eq!(solo.after(write).await, ALL_ITEMS);
        assert_eq!(health(&solo.node).error.unwrap(), "the table `items` has no column `shelf`");
        assert!(!solo.node.health().is_healthy());
        let error = solo.db.items(&solo.node).start().await.unwrap_err();
        assert!(matches!(error, FeedError::UnknownColumn { column, .. } if column == "shelf"));

        let mended = solo.node.postgres_feed(&solo.db.url()).table("items", ["item:{id}"]);
        solo.running = follow(mended).await;
        solo.dropped().await;
        assert_eq!(solo.after(write).await, ["item:1"]);
        eventually(async || solo.node.health().is_healthy()).await;
    }
}

#[tokio::test]
async fn writes_that_go_round_the_triggers_are_noticed() {
    let solo = Solo::new(ITEMS).await;
    let harmless = "alter table items add column price int; create index on items (shelf); cluster items using items_pkey";
    assert_eq!(solo.after(harmless).await, NOTHING);
    solo.db
        .run("alter table items disable trigger user; update items set name = 'x'; alter table items enable trigger user")
        .await;
    solo.probe.sees("item:4").await;

    solo.db.run("create table fresh (like items); drop table items").await;
    solo.running.catch_up().await.unwrap();
    assert_eq!(solo.probe.dropped().await, ALL_ITEMS);
    assert!(health(&solo.node).error.unwrap().contains("there is no table `items`"));

    solo.db.run("alter table fresh rename to items").await;
    let missing = FeedError::NotInstalled { table: "items".into() };
    assert_eq!(solo.running.catch_up().await, Err(missing));
    solo.probe.dropped().await;
    solo.db.run("insert into items values (1)").await;
    solo.db.items(&solo.node).install().await.unwrap();
    assert_eq!(solo.dropped().await, ALL_ITEMS);
    assert_eq!(solo.after("delete from items").await, ["item:1"]);
}

#[tokio::test]
async fn a_tag_that_is_not_utf8_blocks_nothing() {
    let (owner, node) = (Db::new("").await, Backend::memory());
    let name = &owner.database.name;
    let create =
        format!("create database ascii owner {name} encoding sql_ascii template template0");
    owner.run_as_superuser(&create).await;
    let url = format!("postgres://{name}@{}/ascii", owner.database.address);
    let client = connect_to_postgres(&url).await;
    run(&client, ITEMS).await;
    let running = follow(node.postgres_feed(&url).table("items", ["name:{name}"])).await;
    let probe = Probe::new(&node, &["name:a", "name:b"]).await;
    for (sql, tags) in [
        (r"update items set name = E'\xff' where id = 1", &["name:a", "name:b"][..]),
        ("delete from items where id = 2", &["name:b"]),
    ] {
        run(&client, sql).await;
        running.catch_up().await.unwrap();
        assert_eq!(probe.dropped().await, tags);
    }
}
