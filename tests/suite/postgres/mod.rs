//! The feed of changes from PostgreSQL. The tests share a server, and each has a database.

mod changes;
mod file;
mod fleet;
mod partitions;
mod processes;
mod setup;

use std::convert::Infallible;

use cache_core::{Backend, Cache, FeedError, FeedHealth, Policy, PostgresFeed, RunningFeed};
use cache_tests::{PostgresDatabase, PostgresServer, connect_to_postgres};
use tokio_postgres::Client;

use crate::harness::*;

const ITEMS: &str = "
    create table items (id bigint primary key, shelf int, name text);
    insert into items values (1, 10, 'a'), (2, 10, 'b'), (3, 30, 'c');";

const TAGS: [&str; 2] = ["item:{id}", "shelf:{shelf}"];

/// A database, and its owner's connection to it.
struct Db {
    database: PostgresDatabase,
    client: Client,
}

impl Db {
    async fn new(schema: &str) -> Self {
        Self::on(PostgresServer::shared(), schema).await
    }

    async fn on(server: &PostgresServer, schema: &str) -> Self {
        let database = server.database().await;
        let db = Self { client: database.connect().await, database };
        db.run(schema).await;
        db
    }

    fn url(&self) -> String {
        self.database.url()
    }

    async fn run(&self, sql: &str) {
        run(&self.client, sql).await;
    }

    async fn run_as_superuser(&self, sql: &str) {
        run(&connect_to_postgres(&self.database.url_for("postgres")).await, sql).await;
    }

    async fn count(&self, from: &str) -> i64 {
        self.client.query_one(&format!("select count(*) from {from}"), &[]).await.unwrap().get(0)
    }

    fn items(&self, node: &Backend) -> PostgresFeed {
        node.postgres_feed(&self.url()).table("items", TAGS)
    }
}

async fn run(client: &Client, sql: &str) {
    client.batch_execute(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
}

async fn follow(feed: PostgresFeed) -> RunningFeed {
    feed.install().await.unwrap();
    feed.start().await.unwrap()
}

fn health(node: &Backend) -> FeedHealth {
    node.health().feeds.remove(0)
}

/// Has one entry for each of some tags, and one for a tag that no row has.
struct Probe {
    cache: Cache<String, ()>,
    tags: Vec<String>,
}

/// What [`Probe::dropped`] gives if the entry that no row has anything to do with is gone too.
const EVERYTHING: [&str; 1] = ["everything"];
/// What a [`Probe::of_items`] gives after a bulk change.
const ALL_ITEMS: [&str; 7] =
    ["item:1", "item:2", "item:3", "item:4", "shelf:10", "shelf:30", "shelf:"];
const NOTHING: [&str; 0] = [];

impl Probe {
    async fn new(node: &Backend, tags: &[&str]) -> Self {
        // With a name of its own, no other node's probe refills its entries.
        let name = format!("probe{}", fastrand::u64(..));
        let cache = node.cache(&name, Policy::ttl(10 * MINUTE)).tags(|tag: &String| [tag.clone()]);
        let tags = tags.iter().chain(&EVERYTHING).map(|tag| tag.to_string()).collect();
        let probe = Self { cache, tags };
        eventually(async || probe.dropped().await.is_empty()).await;
        probe
    }

    async fn of_items(node: &Backend) -> Self {
        Self::new(node, &ALL_ITEMS).await
    }

    /// The tags whose entries have gone since the last call. It loads them again.
    async fn dropped(&self) -> Vec<&str> {
        let mut dropped = Vec::new();
        for tag in &self.tags {
            let load = async || {
                dropped.push(tag.as_str());
                Ok::<_, Infallible>(())
            };
            self.cache.get_or_load(tag, load).await.unwrap();
        }
        if dropped.len() == self.tags.len() { EVERYTHING.into() } else { dropped }
    }

    /// Waits, without `catch_up`, until this tag's entry has gone.
    async fn sees(&self, tag: &str) {
        eventually(async || self.dropped().await.contains(&tag)).await;
    }
}

/// One process without Redis that follows a database.
struct Solo {
    db: Db,
    node: Backend,
    running: RunningFeed,
    probe: Probe,
}

impl Solo {
    /// The schema has a table `items`.
    async fn new(schema: &str) -> Self {
        let (db, node) = (Db::new(schema).await, Backend::memory());
        let running = follow(db.items(&node)).await;
        Self { probe: Probe::of_items(&node).await, db, node, running }
    }

    async fn dropped(&self) -> Vec<&str> {
        self.running.catch_up().await.unwrap();
        self.probe.dropped().await
    }

    /// The tags that these statements invalidate.
    async fn after(&self, sql: &str) -> Vec<&str> {
        self.db.run(sql).await;
        self.dropped().await
    }
}
