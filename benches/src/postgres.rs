//! The feed from PostgreSQL: its delay, its rate, and what it costs a writer.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use cache_core::{Backend, Cache, Policy, RunningFeed};
use cache_tests::{PostgresServer, RedisServer};
use tokio::runtime::{Builder, Runtime};
use tokio_postgres::Client;

use crate::connect;
use crate::measure::{HOUR, block_on, elapsed, in_tasks, leak};
use crate::row::{Row, Table, Target, median};

const ROWS: u64 = 20_000;

/// The nodes have a thread of their own, so that no writer waits for its turn behind them.
static NODES: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// One node follows the table `watched`, and another caches its rows. `plain` has no triggers.
struct Fleet {
    writers: Vec<Client>,
    cache: Cache<u64, ()>,
    running: RunningFeed,
}

impl Fleet {
    async fn start(postgres: &PostgresServer, feeder: &Backend, other: &Backend) -> Self {
        let database = postgres.database().await;
        let writers = futures::future::join_all((0..8).map(|_| database.connect())).await;
        for table in ["watched", "plain"] {
            let create = format!(
                "create table {table} (id bigint primary key, stock int) with (fillfactor = 50);
                 insert into {table} select generate_series(1, {ROWS}), 0; analyze {table}"
            );
            writers[0].batch_execute(&create).await.unwrap();
        }
        let feed = feeder.postgres_feed(&database.url()).table("watched", ["item:{id}"]);
        feed.install().await.unwrap();
        let running = NODES.spawn(async move { feed.start().await }).await.unwrap().unwrap();
        let cache = other.cache("items", Policy::ttl(HOUR));
        Self { writers, cache: cache.tags(|id| [format!("item:{id}")]), running }
    }

    async fn misses(&self, id: u64) -> bool {
        self.cache.get_or_load(&id, async || Err(())).await.is_err()
    }

    async fn fill(&self, id: u64) {
        while self.misses(id).await {
            self.cache.get_or_load(&id, async || Ok::<_, Infallible>(())).await.unwrap();
        }
    }

    /// From the reply to a commit until the other node misses, with the feed asleep at first.
    async fn delay(&self, id: u64) -> f64 {
        self.fill(id).await;
        tokio::time::sleep(Duration::from_millis(20)).await;
        let update = format!("update watched set stock = stock + 1 where id = {id}");
        self.writers[0].batch_execute(&update).await.unwrap();
        let committed = Instant::now();
        while !self.misses(id).await {
            // The runtime's timers are too coarse, and spinning would take a core from the servers.
            std::thread::sleep(Duration::from_micros(50));
        }
        committed.elapsed().as_nanos() as f64
    }

    /// From the first of 200 commits of 100 rows until every row's tag has been invalidated.
    async fn time_for_each_row(&self) -> f64 {
        // No row has this id, so its entry goes only if the feed gives up on single tags.
        self.fill(0).await;
        self.fill(ROWS).await;
        let time = elapsed(async {
            for first in (1..=ROWS).step_by(100) {
                let update = format!(
                    "update watched set stock = stock + 1 where id between {first} and {first} + 99"
                );
                self.writers[0].batch_execute(&update).await.unwrap();
            }
            while !self.misses(ROWS).await || self.backlog().await > 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
        let time = time.await / ROWS as f64;
        self.running.catch_up().await.unwrap();
        assert!(!self.misses(0).await);
        time
    }

    async fn backlog(&self) -> i64 {
        let count = "select count(*) from cache_feed_bench.outbox";
        self.writers[0].query_one(count, &[]).await.unwrap().get(0)
    }

    /// Each measurement ends with the outbox empty, so that the next does not pay for it.
    fn updates(&'static self, table: &str, writers: usize) -> impl FnMut() -> f64 + use<> {
        let sql = format!("update {table} set stock = stock + 1 where id = $1");
        let prepare = |client: &'static Client| (client, block_on(client.prepare(&sql)).unwrap());
        let idle: Vec<_> = self.writers[..writers].iter().map(prepare).collect();
        let idle = leak(std::sync::Mutex::new(idle));
        let mut measure = in_tasks(writers, move |n| async move {
            let (client, update) = idle.lock().unwrap().pop().unwrap();
            assert_eq!(client.execute(&update, &[&((1 + n % ROWS) as i64)]).await.unwrap(), 1);
            idle.lock().unwrap().push((client, update));
        });
        move || {
            let time = measure();
            block_on(self.running.catch_up()).unwrap();
            time
        }
    }
}

/// PostgreSQL has its default settings but for these, so by default a commit waits for the disk.
fn on_postgres(settings: &[&str], make: impl FnOnce(&'static Fleet) -> Row) -> Row {
    struct Servers([Backend; 2], #[expect(dead_code)] (PostgresServer, RedisServer));

    impl Drop for Servers {
        fn drop(&mut self) {
            block_on(futures::future::join_all(self.0.iter().map(Backend::shutdown)));
        }
    }

    let (postgres, redis) = (PostgresServer::start(settings, &[]), RedisServer::start());
    let [feeder, other] = [(); 2].map(|()| NODES.block_on(connect(&redis)));
    let fleet = leak(block_on(Fleet::start(&postgres, &feeder, &other)));
    make(fleet).holding(Servers([feeder, other], (postgres, redis)))
}

fn one_row_updates(fleet: &'static Fleet, writers: usize) -> Row {
    Row::ours(fleet.updates("watched", writers)).limit("unwatched", fleet.updates("plain", writers))
}

pub fn rows(table: &mut Table) {
    table.add("PostgreSQL commit, until another node misses", || {
        on_postgres(&[], |fleet| {
            Row::ours(|| median((1..=9).map(|id| block_on(fleet.delay(id))).collect()))
                .limit("target", || 5e6)
                .must(Target::Against("target", 1.0))
        })
    });
    table.add("PostgreSQL row, written and invalidated", || {
        on_postgres(&[], |fleet| {
            Row::ours(|| block_on(fleet.time_for_each_row()))
                .limit("target", || 1e9 / 20_000.0)
                .must(Target::Against("target", 1.0))
                .rounds(7)
        })
    });
    let at_most_half_slower = Target::Against("unwatched", 1.0 / 1.5);
    table.add("PostgreSQL one-row UPDATE, 1 writer", || {
        on_postgres(&[], |fleet| one_row_updates(fleet, 1).must(at_most_half_slower))
    });
    table.add("PostgreSQL one-row UPDATE, 8 writers", || {
        on_postgres(&[], |fleet| one_row_updates(fleet, 8))
    });
    table.add("PostgreSQL one-row UPDATE, 1 writer, no fsync", || {
        on_postgres(&["fsync=off"], |fleet| one_row_updates(fleet, 1))
    });
}
