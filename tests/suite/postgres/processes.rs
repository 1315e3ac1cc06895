//! What needs processes of its own. Each test runs itself again as the child.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

#[path = "../../../examples/topics/postgres.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

const URLS: &str = "CACHE_TEST_URLS";

/// The URLs of PostgreSQL and Redis, if this process is a child.
fn as_child() -> Option<(String, String)> {
    let urls = std::env::var(URLS).ok()?;
    urls.split_once(' ').map(|(postgres, redis)| (postgres.into(), redis.into()))
}

/// Killed when it is dropped.
struct Process(Child);

impl Process {
    /// Runs the calling test in a new process. Gives what that prints after `sign`, once it has.
    async fn start(db: &Db, fleet: &Fleet, sign: &'static str) -> (Self, String) {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(URLS, format!("{} {}", db.url(), fleet.redis().url()))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let process = Self(child);
        let rest = tokio::task::spawn_blocking(move || {
            output.find_map(|line| Some(line.split_once(sign)?.1.to_owned()))
        });
        (process, rest.await.unwrap().expect("the child failed"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

/// Enough that a later write seldom makes up for a missed one.
const ROWS: i64 = 100;
const SHELVES: i64 = 20;

/// Caches each row, and each shelf's rows.
struct Reader {
    cache: Cache<(String, i64), String>,
    client: Client,
}

impl Reader {
    async fn new(node: &Backend, db: &Db) -> Self {
        let cache = node.cache("rows", Policy::ttl(10 * MINUTE));
        let cache = cache.tags(|(kind, id): &(String, i64)| [format!("{kind}:{id}")]);
        Self { cache, client: db.database.connect().await }
    }

    fn keys() -> impl Iterator<Item = (String, i64)> {
        let items = (0..ROWS).map(|id| ("item".into(), id));
        items.chain((0..SHELVES).map(|id| ("shelf".into(), id)))
    }

    async fn load(&self, (kind, id): &(String, i64)) -> Result<String, tokio_postgres::Error> {
        let column = if kind == "item" { "id" } else { "shelf" };
        let sql = format!(
            "select array(select items from items where {column} = {id} order by id)::text"
        );
        Ok(self.client.query_typed_one(&sql, &[]).await?.get(0))
    }

    async fn read(&self, key: &(String, i64)) -> String {
        self.cache.get_or_load(key, || self.load(key)).await.unwrap()
    }
}

/// Writes only to the ids that are `lane` modulo 4, so that no two writers deadlock.
async fn random_transactions(client: &Client, lane: i64, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..8 {
        run(client, "begin").await;
        for _ in 0..rng.u8(1..4) {
            let (id, shelf, name) =
                (4 * rng.i64(0..ROWS / 4) + lane, rng.i64(0..SHELVES), rng.u32(..));
            let sql = match rng.u8(..4) {
                0 => format!("delete from items where id = {id}"),
                1 => format!("update items set shelf = {shelf} where id in ({id}, {id} + 4)"),
                _ => format!(
                    "insert into items values ({id}, {shelf}, '{name}') on conflict (id) do update set name = '{name}'"
                ),
            };
            run(client, &sql).await;
            tokio::time::sleep(ms(rng.u64(..12))).await;
        }
        run(client, if rng.u8(..5) == 0 { "rollback" } else { "commit" }).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn random_transactions_leave_no_old_row_though_the_feeding_process_is_killed() {
    if let Some((postgres, redis)) = as_child() {
        let node = connect(&redis).await;
        let _running = follow(node.postgres_feed(&postgres).table("items", TAGS)).await;
        eventually(async || health(&node).working).await;
        println!("working");
        return tokio::time::sleep(MINUTE).await;
    }
    let seed = std::env::var("SEED").map_or(18, |seed| seed.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(seed);
    let (db, fleet) = (Db::new(ITEMS).await, Fleet::on_redis());
    db.run(&format!("insert into items select n, n % {SHELVES} from generate_series(4, {ROWS}) n"))
        .await;
    let nodes = [fleet.node().await, fleet.node().await];
    let readers = join_all(nodes.iter().map(|node| Reader::new(node, &db))).await;
    let writers = join_all((0..4).map(|_| db.database.connect())).await;

    for round in 0..5 {
        let (feeder, _) = Process::start(&db, &fleet, "working").await;
        let running = join_all(nodes.iter().map(|node| follow(db.items(node)))).await;
        let lanes = (0..).zip(&writers);
        let writes = lanes.map(|(lane, client)| random_transactions(client, lane, rng.u64(..)));
        let (writes, life) = (join_all(writes), ms(rng.u64(..150)));
        let kill = async {
            tokio::time::sleep(life).await;
            drop(feeder);
        };
        let done = std::cell::Cell::new(false);
        let reads = join_all(readers.iter().map(async |reader| {
            while !done.get() {
                for key in Reader::keys() {
                    reader.read(&key).await;
                }
                tokio::time::sleep(ms(1)).await;
            }
        }));
        tokio::join!(reads, async {
            tokio::join!(writes, kill);
            done.set(true);
        });

        if round == 0 {
            // Once, the nodes are left to find out by themselves.
            tokio::time::sleep(secs(2)).await;
            eventually(async || db.count("cache_feed_test.outbox").await == 0).await;
        }
        for (running, reader) in running.iter().zip(&readers) {
            running.catch_up().await.unwrap();
            for key in Reader::keys() {
                let (served, stored) = (reader.read(&key).await, reader.load(&key).await.unwrap());
                assert_eq!(served, stored, "{key:?} in round {round} of SEED={seed}");
            }
        }
        // The next feeder need not wait for the last one's lease to run out.
        drop(running);
        eventually(async || nodes.iter().all(|node| node.health().feeds.is_empty())).await;
        db.run("update cache_feed_test.state set until = 'epoch'").await;
    }
    assert!(readers.iter().all(|reader| reader.cache.stats().hits > 0));
}

async fn get(page: &str) -> String {
    let (address, path) = page.split_once('/').unwrap();
    let (mut socket, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
    let request = format!("GET /{path} HTTP/1.1\r\nhost: shop\r\nconnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_update_in_psql_changes_the_examples_page_on_two_processes() {
    if let Some((postgres, redis)) = as_child() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        return bounded(example::serve(listener, &postgres, &redis)).await.unwrap();
    }
    let (db, fleet) = (Db::new("").await, Fleet::on_redis());
    let first = Process::start(&db, &fleet, "http://").await;
    let second = Process::start(&db, &fleet, "http://").await;
    let is_cached = async |page: &str, name: &str| {
        let response = get(page).await;
        response.ends_with(name) && response.contains("; hit")
    };
    for (_, page) in [&first, &second] {
        eventually(async || is_cached(page, "Kettle\n").await).await;
    }
    let update = "update example_items set name = 'Teapot' where id = 1";
    let mut psql = Command::new(PostgresServer::program("psql"));
    assert!(psql.args(["-qXc", update, &db.url()]).status().unwrap().success());
    for (_, page) in [&first, &second] {
        eventually(async || is_cached(page, "Teapot\n").await).await;
    }
}
