//! Installing, rights, and what is wrong at the start.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::*;

#[tokio::test]
async fn install_can_be_repeated_follows_the_list_and_can_be_undone() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    db.run("create table shelves (id int)").await;
    let feed = db.items(&node);
    futures::future::try_join_all((0..4).map(|_| feed.install())).await.unwrap();
    let running = feed.start().await.unwrap();
    let mut solo = Solo { probe: Probe::of_items(&node).await, db, node, running };

    // The same list needs no lock that a writer has, and drops nothing.
    solo.db.run("begin; delete from items where id = 3").await;
    promptly(feed.install()).await.unwrap();
    assert_eq!(solo.after("commit").await, ["item:3", "shelf:30"]);

    let changed = solo.node.postgres_feed(&solo.db.url()).table("public.shelves", ["shelf:{id}"]);
    let missing = FeedError::NotInstalled { table: "public.shelves".into() };
    assert_eq!(changed.start().await.unwrap_err(), missing);
    solo.db.run(&changed.sql()).await;
    let left_out = FeedError::NotInstalled { table: "items".into() };
    assert_eq!(solo.running.catch_up().await, Err(left_out.clone()));
    assert_eq!(health(&solo.node).error, Some(left_out.to_string()));
    solo.running = changed.start().await.unwrap();
    assert_eq!(solo.dropped().await, ALL_ITEMS);
    assert_eq!(
        solo.after("delete from items; insert into shelves values (30)").await,
        ["shelf:30"]
    );

    changed.uninstall().await.unwrap();
    solo.db.run(&changed.uninstall_sql()).await;
    solo.db.run("delete from shelves").await;
    assert_eq!(solo.db.count("pg_trigger").await, 0);
    assert_eq!(solo.db.count("pg_namespace where nspname like 'cache%'").await, 0);
    assert!(solo.running.catch_up().await.is_err());
}

#[tokio::test]
async fn a_mistake_is_an_error_that_names_it() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    db.run("create view shown as select * from items").await;
    for (table, pattern, cause) in [
        ("Items", "item:{id}", "no table `Items`"),
        ("shop.items", "item:{id}", "no table `shop.items`"),
        ("shown", "item:{id}", "no table `shown`"),
        ("items", "item:{ID}", "`items` has no column `ID`"),
        ("items", "item:{ctid}", "`items` has no column `ctid`"),
        ("items", "item:{id", "\"item:{id\""),
        ("items", "item:{}", "\"item:{}\""),
        ("items", "item:{{id}}", "\"item:{{id}}\""),
        ("it\0ems", "item", "is no table's name"),
    ] {
        let feed = node.postgres_feed(&db.url()).table(table, [pattern]);
        for error in [feed.install().await.unwrap_err(), feed.start().await.unwrap_err()] {
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert!(db.client.batch_execute(&feed.sql()).await.is_err(), "{table} {pattern}");
    }
    assert!(matches!(node.postgres_feed(&db.url()).install().await, Err(FeedError::Config(_))));
    assert!(matches!(db.items(&node).start().await, Err(FeedError::NotInstalled { .. })));
    assert_eq!(db.count("pg_namespace where nspname like 'cache%'").await, 0);
}

#[tokio::test]
async fn a_generated_column_gives_its_tags_or_is_refused() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    db.run("alter table items add stored int generated always as (id + 1) stored").await;
    let feed = |pattern| node.postgres_feed(&db.url()).table("items", [pattern]);
    let (running, probe) = (follow(feed("n:{stored}")).await, Probe::new(&node, &["n:2"]).await);
    db.run("delete from items where id = 1").await;
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, ["n:2"]);

    // Before PostgreSQL 18 there are no virtual columns.
    let virtual_column = "alter table items add computed int generated always as (id + 1) virtual";
    let cause = match db.client.batch_execute(virtual_column).await {
        Ok(()) => "make it STORED",
        Err(_) => "no column `computed`",
    };
    let error = feed("n:{computed}").install().await.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[tokio::test]
async fn a_writer_needs_no_right_and_a_reader_only_those_in_the_docs() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    db.run_as_superuser("create role writer login; create role feed login").await;
    db.run(
        "grant select, insert, update on items to writer; grant create on schema public to writer",
    )
    .await;
    let as_reader =
        node.postgres_feed(&db.database.url_for("feed")).name("shop").table("items", TAGS);
    let denial = |error| match error {
        FeedError::Denied(message) => message.to_string(),
        other => panic!("{other}"),
    };
    assert!(denial(as_reader.install().await.unwrap_err()).contains("for database"));
    db.items(&node).name("shop").install().await.unwrap();

    let docs = include_str!("../../../docs/postgres.md");
    let grants: Vec<_> = docs.lines().filter(|line| line.starts_with("grant ")).collect();
    assert_eq!(grants.len(), 4);
    for grant in grants {
        assert!(denial(as_reader.start().await.unwrap_err()).starts_with("permission denied for"));
        db.run(grant).await;
    }
    let running = as_reader.start().await.unwrap();
    let probe = Probe::of_items(&node).await;

    // The trigger uses none of the writer's own operators, and leaves its `lastval` alone.
    let writer = connect_to_postgres(&db.database.url_for("writer")).await;
    run(
        &writer,
        "create function wrong(text, text) returns text language sql return 'wrong';
         create operator || (function = wrong, leftarg = text, rightarg = text);
         set search_path = public, pg_catalog;
         create sequence ids start 4;
         insert into items values (nextval('ids'))",
    )
    .await;
    assert_eq!(writer.query_one("select lastval()", &[]).await.unwrap().get::<_, i64>(0), 4);
    assert!(writer.batch_execute("delete from cache_feed_shop.outbox").await.is_err());
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, ["item:4"]);
}

#[tokio::test]
async fn the_right_to_make_triggers_is_enough_to_install() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    db.run_as_superuser("create role installer login").await;
    db.run(&format!("grant create on database {} to installer", db.database.name)).await;
    let feed = node.postgres_feed(&db.database.url_for("installer")).table("items", TAGS);
    let denied = FeedError::Denied("permission denied for table items".into());
    assert_eq!(feed.install().await, Err(denied));
    db.run("grant trigger on items to installer").await;
    let running = follow(feed.clone()).await;
    let solo = Solo { probe: Probe::of_items(&node).await, db, node, running };
    assert_eq!(solo.after("delete from items where id = 3").await, ["item:3", "shelf:30"]);
    feed.uninstall().await.unwrap();
    assert_eq!(solo.db.count("pg_trigger").await, 0);
}

#[tokio::test]
async fn the_outbox_is_bounded_while_no_feed_runs_and_loses_nothing() {
    let (db, node) = (Db::new(ITEMS).await, Backend::memory());
    let feed = node.postgres_feed(&db.url()).table("items", (0..10).map(|n| format!("{n}:{{id}}")));
    drop(follow(feed.clone()).await);
    eventually(async || db.count("cache_feed_local.state where holder is null").await == 1).await;
    let probe = Probe::new(&node, &["0:1"]).await;
    db.run("delete from items where id = 1").await;

    let mut most = 0;
    for first in (100..15_000).step_by(500) {
        db.run(&format!("insert into items select generate_series({first}, {first} + 499)")).await;
        most = most.max(db.count("cache_feed_local.outbox, unnest(tags)").await);
    }
    assert!((90_000..=100_000).contains(&most), "{most}");
    assert_eq!(db.count("cache_feed_local.outbox").await, 1);

    // Small writes see to the bound too.
    eventually(async || {
        db.run(&"update items set name = 'x' where id = 2;".repeat(50)).await;
        db.count("cache_feed_local.outbox").await < 50
    })
    .await;
    let _running = feed.start().await.unwrap();
    assert_eq!(probe.dropped().await, ["0:1"]);
    assert_eq!(db.count("cache_feed_local.outbox").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_unlogged_table_that_a_crash_empties_is_a_bulk_change() {
    let mut server = PostgresServer::start(&["fsync=off"], &[]);
    let db = Db::on(&server, &ITEMS.replace("create table", "create unlogged table")).await;
    let node = Backend::memory();
    let (running, probe) = (follow(db.items(&node)).await, Probe::of_items(&node).await);
    // The feed's own commits do not wait for the log.
    db.run_as_superuser("checkpoint").await;
    server.stop();
    server.restart();
    eventually(async || running.catch_up().await.is_ok()).await;
    assert_eq!(probe.dropped().await, ALL_ITEMS);
}

#[tokio::test]
async fn rows_that_were_restored_from_another_server_do_not_stay() {
    let solo = Solo::new(ITEMS).await;
    let restore =
        "insert into cache_feed_local.outbox values ('99999999999', now(), 1, '{item:1}', '{}');
        update cache_feed_local.state set layout = jsonb_set(layout, '{members}', '{}')";
    assert_eq!(solo.after(restore).await, ALL_ITEMS);
    assert_eq!(solo.db.count("cache_feed_local.outbox").await, 0);
}

/// These need a server of their own, and share one.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tls_passwords_two_phase_commits_and_a_crash_of_the_server() {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "Test CA");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    let (certificate, key) = (certificate.signed_by(&key, &ca).unwrap().pem(), key.serialize_pem());
    let rules = "hostssl all feed all scram-sha-256
        host all feed all reject
        hostssl all certified all trust clientcert=verify-ca
        host all all all trust";
    let mut server = PostgresServer::start(
        &["fsync=off", "ssl=on", "ssl_ca_file=ca.crt", "max_prepared_transactions=2"],
        &[
            ("ca.crt", &ca.pem()),
            ("server.crt", &certificate),
            ("server.key", &key),
            ("pg_hba.conf", rules),
        ],
    );
    let (db, node) = (Db::on(&server, ITEMS).await, Backend::memory());
    db.run_as_superuser("create role feed login password 'hunter2' in role test0").await;
    db.run_as_superuser("create role certified login in role test0").await;

    let log = Log::start(tracing::Level::TRACE);
    let (url, ca_file) = (db.database.url_for("feed:hunter2"), crate::config::File::new(ca.pem()));
    let feed = |url: &str| node.postgres_feed(url).table("items", TAGS);
    for (url, cause) in [
        (format!("{url}?sslmode=require"), "invalid peer certificate"),
        (format!("{url}?sslmode=disable"), "denied access"),
        (format!("{url}?sslrootcert=/no/such/file"), "`sslrootcert`"),
        (format!("{url}?sslmode=hunter2"), "`sslmode`"),
        (format!("{url}?hunter2=1"), "an option"),
        (url.replace("hunter2", "hunter22"), "password authentication failed"),
        (url.replace("postgres://", "mysql://"), "the form is"),
        (db.database.url_for("certified"), "requires a valid client certificate"),
        ("password=my hunter2".into(), "the form is"),
    ] {
        let (feed, error) = (feed(&url), feed(&url).install().await.unwrap_err());
        assert!(error.to_string().contains(cause), "{url}: {error}");
        assert!(!format!("{feed:?} {error} {error:?}").contains("hunter2"), "{error}");
    }
    db.items(&node).install().await.unwrap();
    feed(&url).install().await.unwrap();
    let identity = crate::config::File::new(certificate + &key);
    let (certified, pem) = (db.database.url_for("certified"), identity.path().display());
    feed(&format!("{certified}?sslcert={pem}&sslkey={pem}")).install().await.unwrap();
    let ca_file = ca_file.path().display();
    let checked =
        format!("{url}?sslmode=verify-full&sslrootcert={ca_file}&channel_binding=require");
    let running = feed(&checked).start().await.unwrap();
    let probe = Probe::of_items(&node).await;

    // By now the feed would be asleep, and a writer that woke it could not be prepared.
    tokio::time::sleep(ms(200)).await;
    db.run("begin; delete from items where id = 3; prepare transaction 'one'").await;
    server.stop();
    eventually(async || health(&node).error.is_some()).await;
    assert_eq!((health(&node).working, health(&node).backlog), (false, None));
    server.restart();
    run(&db.database.connect().await, "commit prepared 'one'").await;
    running.catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, ["item:3", "shelf:30"]);
    assert!(node.health().is_healthy());
    assert!(!log.text().contains("hunter2"));
}
