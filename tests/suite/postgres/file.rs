//! `[[tables]]` in the config file.

use super::*;
use crate::config::File;

const TABLES: &str = "[[tables]]\nname = \"items\"\ntags = [\"item:{id}\", \"shelf:{shelf}\"]\n";

#[tokio::test]
async fn a_file_with_a_url_installs_and_starts_its_feed() {
    let db = Db::new(ITEMS).await;
    let text = format!("\u{feff}postgres = \" {} \"\nfeed_name = \"shop\"\n{TABLES}", db.url());
    let node = Backend::from_file(File::new(text.replace('\n', "\r\n")).path()).await.unwrap();
    let probe = Probe::of_items(&node).await;
    db.run("delete from items where id = 3").await;
    node.configured_feed().unwrap().catch_up().await.unwrap();
    assert_eq!(probe.dropped().await, ["item:3", "shelf:30"]);
    assert_eq!(health(&node).name, "shop");

    drop((node, probe));
    eventually(async || db.count("cache_feed_shop.state where holder is null").await == 1).await;
}

#[tokio::test]
async fn a_file_without_a_url_gives_its_tables_to_the_code() {
    let db = Db::new(ITEMS).await;
    let node = Backend::from_file(File::new(TABLES).path()).await.unwrap();
    assert!(node.configured_feed().is_none());
    assert_eq!(node.postgres_feed(&db.url()).sql(), db.items(&Backend::memory()).sql());
}

#[tokio::test]
async fn a_mistake_in_the_file_has_its_line() {
    let db = Db::new(ITEMS).await;
    let good = format!("postgres = \"{}\"\n{TABLES}", db.database.url_for("postgres:hunter2"));
    for (from, to, line, cause) in [
        ("\"items\"", "\"itmes\"", 3, "no table `itmes`"),
        ("{shelf}", "{rack}", 4, "no column `rack`"),
        ("{shelf}", "{shelf", 4, "columns in braces"),
        ("name", "Name", 3, "did you mean `name`?"),
        ("tags =", "# tags =", 3, "needs both"),
        ("[[tables]]", "[tables]", 2, "`[[tables]]`"),
        (TABLES, "", 1, "add the `[[tables]]`"),
        ("postgres://", "pg://", 1, "bad PostgreSQL URL"),
    ] {
        let error = Backend::from_file(File::new(good.replace(from, to)).path()).await.unwrap_err();
        let error = error.to_string();
        assert!(error.contains(&format!(":{line}: ")) && error.contains(cause), "{error}");
        assert!(!error.contains("hunter2"));
    }
}
