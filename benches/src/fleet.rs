//! Work that goes to Redis. Each row has a server of its own.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use amalgam::provider::{
    MessagePackSerializer, RedisBackplane, RedisDistributedCache, RedisDistributedLocker,
};
use cache_core::{Backend, Cache, Policy};
use cache_tests::{Cluster, RedisServer, SlowLink};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::connect;
use crate::functions::{SIZES, amalgam, amalgam_get};
use crate::measure::{HOUR, RUNTIME, block_on, elapsed, in_tasks, leak, plural, skewed};
use crate::row::{Row, Table, Target, median};

/// Gives `make` a server that lives as long as its row.
pub fn on_redis(make: impl FnOnce(&RedisServer) -> Row) -> Row {
    let redis = RedisServer::start();
    make(&redis).holding(redis)
}

pub fn client(url: &str) -> redis::Client {
    let info = redis::IntoConnectionInfo::into_connection_info(url).unwrap();
    let settings = redis::io::tcp::TcpSettings::default().set_nodelay(true);
    redis::Client::open(info.set_tcp_settings(settings)).unwrap()
}

pub fn plain(url: &str) -> MultiplexedConnection {
    block_on(client(url).get_multiplexed_async_connection()).unwrap()
}

type Shared = Arc<amalgam::Cache<String>>;

/// With its shared tier, its notices and its lock. `bypass` leaves out its local tier.
pub fn peer(url: &str, bypass: bool) -> Shared {
    block_on(async {
        let builder = amalgam()
            .default_options(amalgam::EntryOptions::new(HOUR).with_skip_memory(bypass, bypass))
            .distributed(Arc::new(RedisDistributedCache::connect(url).await.unwrap()))
            .serializer(Arc::new(MessagePackSerializer))
            .backplane(Arc::new(RedisBackplane::connect(url).await.unwrap()))
            .distributed_locker(Arc::new(RedisDistributedLocker::connect(url).await.unwrap()));
        Arc::new(builder.try_build_ready().await.unwrap())
    })
}

fn ours(backend: &Backend, bypass: bool) -> Cache<u64, String> {
    backend.cache("rows", Policy::ttl(HOUR).capacity(if bypass { 0 } else { 100_000 }))
}

pub async fn get(cache: Cache<u64, String>, key: u64, size: usize) -> String {
    let Ok(value) = cache.get_or_load(&key, || ready(Ok::<_, Infallible>("x".repeat(size)))).await;
    value
}

pub async fn get_theirs(cache: Shared, key: u64, size: usize) -> String {
    amalgam_get(&cache, &key.to_string(), move || "x".repeat(size)).await
}

static READ: std::sync::LazyLock<redis::Script> =
    std::sync::LazyLock::new(|| redis::Script::new("return redis.call('GET', KEYS[1])"));
static WRITE: std::sync::LazyLock<redis::Script> = std::sync::LazyLock::new(|| {
    redis::Script::new("return redis.call('SET', KEYS[1], ARGV[1], 'PX', 3600000)")
});

/// The least that a script can do for a read: one call on a hit, and two on a miss.
async fn get_bare(mut connection: impl ConnectionLike, key: u64, size: usize) {
    if READ.key(key).invoke_async::<Option<String>>(&mut connection).await.unwrap().is_none() {
        WRITE.key(key).arg("x".repeat(size)).invoke_async::<()>(&mut connection).await.unwrap();
    }
}

/// Reads that go round `keys` keys. With `u64::MAX` of them, each is a miss.
#[derive(Clone, Copy)]
struct Reads {
    tasks: usize,
    keys: u64,
    size: usize,
}

impl Reads {
    fn time<C: Clone + Send + Sync + 'static, F: Future + Send + 'static>(
        self,
        cache: C,
        get: fn(C, u64, usize) -> F,
    ) -> impl FnMut() -> f64 + use<C, F> {
        in_tasks(self.tasks, move |n| get(cache.clone(), n % self.keys, self.size))
    }

    fn row(self, url: &str) -> Row {
        let is_hit = self.keys != u64::MAX;
        Row::ours(self.time(ours(&block_on(Backend::connect(url, "bench")).unwrap(), is_hit), get))
            .peer("amalgam", self.time(peer(url, is_hit), get_theirs))
            .limit(
                if is_hit { "one script" } else { "two scripts" },
                self.time(plain(url), get_bare),
            )
    }
}

/// The median time from the end of a load on one node to its value's arrival on another. `lead`
/// runs the future that it is given as its loader, and `follow` asks for the same key meanwhile.
fn lateness<L, F>(lead: impl Fn(u64, Loader) -> L, follow: impl Fn(u64) -> F) -> impl FnMut() -> f64
where
    L: Future<Output: Send> + Send + 'static,
    F: Future + Send + 'static,
{
    let mut keys = 0..;
    move || {
        let once = |key| {
            let ((started, has_started), (ended, has_ended)) =
                (oneshot::channel(), oneshot::channel());
            RUNTIME.spawn(lead(
                key,
                Box::pin(async move {
                    started.send(()).unwrap();
                    sleep(Duration::from_millis(fastrand::u64(20..40))).await;
                    ended.send(Instant::now()).unwrap();
                    "value".to_owned()
                }),
            ));
            let follower = follow(key);
            let late = RUNTIME.spawn(async move {
                has_started.await.unwrap();
                follower.await;
                has_ended.await.unwrap().elapsed().as_nanos() as f64
            });
            block_on(late).unwrap()
        };
        median(keys.by_ref().take(21).map(once).collect())
    }
}

type Loader = futures::future::BoxFuture<'static, String>;

fn waiter(redis: &RedisServer) -> Row {
    let [a, b] = [(); 2].map(|()| ours(&block_on(connect(redis)), false));
    let [peer_a, peer_b] = [(); 2].map(|()| peer(&redis.url(), false));
    let lead = move |key, load: Loader| {
        let a = a.clone();
        async move { a.get_or_load(&key, async || Ok::<_, ()>(load.await)).await }
    };
    let lead_peer = move |key: u64, load: Loader| {
        let (cache, factory) = (
            peer_a.clone(),
            amalgam::source::factory(|context| async move {
                Ok::<_, amalgam::FactoryError>(context.value(load.await))
            }),
        );
        async move { cache.get_or_set(key.to_string(), factory).await.unwrap() }
    };
    Row::ours(lateness(lead, move |key| get(b.clone(), key, 0)))
        .peer("amalgam", lateness(lead_peer, move |key| get_theirs(peer_b.clone(), key, 0)))
}

/// The mean time of a call, where the origin takes 1.4 ms and `empty` of each 100 users have nothing.
fn negative(redis: &RedisServer, empty: u64) -> Row {
    let origin = move |user: u64| async move {
        let began = Instant::now();
        while began.elapsed() < Duration::from_micros(1400) {}
        Ok::<u64, ()>((user >= empty).into())
    };
    let cache =
        leak(block_on(connect(redis)).cache("credit", Policy::negative(|credit| *credit == 0)));
    fn mean<F: Future>(call: impl Fn(u64) -> F) -> impl FnMut() -> f64 {
        move || {
            block_on(elapsed(async {
                for user in 0..100 {
                    call(user).await;
                }
            })) / 100.0
        }
    }
    let mut ours = mean(move |user| async move { cache.get_or_load(&user, || origin(user)).await });
    ours();
    Row::ours(ours).limit("no cache", mean(origin))
}

/// The time of a batch on a new node. Unless it `is_warm`, Redis has none of its ids either.
fn batch(redis: &RedisServer, size: u64, is_warm: bool) -> impl FnMut() -> f64 + use<> {
    let (url, ids, mut rounds) = (redis.url(), Vec::from_iter(0..size), 0..);
    let mut measure = move || {
        let node = block_on(Backend::connect(&url, "bench")).unwrap();
        let name = format!("{size}/{:?}", rounds.next().filter(|_| !is_warm));
        let (cache, ids) = (node.cache::<u64, Option<u64>>(&name, Policy::ttl(HOUR)), ids.clone());
        let load = |ids: Vec<u64>| {
            ready(Ok::<HashMap<_, _>, ()>(ids.into_iter().map(|id| (id, id)).collect()))
        };
        block_on(RUNTIME.spawn(async move { elapsed(cache.get_many_or_load(&ids, load)).await }))
            .unwrap()
    };
    measure();
    measure
}

pub fn rows(table: &mut Table) {
    for (work, keys) in [("Redis hit", 1000), ("Cold miss with lease and fill", u64::MAX)] {
        for (tasks, times) in [(1, 1.6), (64, 4.0)] {
            let reads = Reads { tasks, keys, size: 100 };
            table.add(format!("{work}, {}", plural(tasks, "task")), || {
                on_redis(|redis| reads.row(&redis.url()).must(Target::Peers(times)))
            });
        }
        table.add(format!("{work}, Cluster, 64 tasks"), || {
            let (cluster, reads) =
                (Cluster::start(3, false, &[]), Reads { tasks: 64, keys, size: 100 });
            let url = cluster.masters[0].url();
            let backend = block_on(Backend::builder().cluster().connect(&url, "bench")).unwrap();
            let client = redis::cluster::ClusterClient::builder([url])
                .tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true));
            let connection = block_on(client.build().unwrap().get_async_connection()).unwrap();
            Row::ours(reads.time(ours(&backend, keys != u64::MAX), get))
                .limit("bare scripts", reads.time(connection, get_bare))
                .must(Target::Against("bare scripts", 1.0 / 1.5))
                .holding(cluster)
        });
        table.add(format!("{work}, Redis 1 ms away, 64 tasks"), || {
            let redis = RedisServer::start();
            let link = block_on(SlowLink::start(redis.address()));
            link.set(Duration::from_millis(1), f64::INFINITY);
            Reads { tasks: 64, keys, size: 100 }.row(&link.url()).holding((link, redis))
        });
    }
    for (name, size) in &SIZES[1..] {
        table.add(format!("Redis hit, {name}"), || {
            let reads = Reads { tasks: 1, keys: 20, size: *size };
            on_redis(|redis| reads.row(&redis.url()).must(Target::Peers(1.0)))
        });
    }
    table.add("Redis hit, batch of 100 ids", || {
        on_redis(|redis| {
            let cache = leak(
                block_on(connect(redis))
                    .cache::<u64, Option<String>>("rows", Policy::ttl(HOUR).capacity(0)),
            );
            let (ids, peer) = (&*(0..100).collect::<Vec<u64>>().leak(), peer(&redis.url(), true));
            let load = |ids: Vec<u64>| {
                ready(Ok::<HashMap<_, _>, ()>(
                    ids.into_iter().map(|id| (id, "x".repeat(100))).collect(),
                ))
            };
            Row::ours(in_tasks(1, move |_| cache.get_many_or_load(ids, load))).peer(
                "amalgam",
                in_tasks(1, move |_| {
                    futures::future::join_all(
                        ids.iter().map(|id| get_theirs(peer.clone(), *id, 100)),
                    )
                }),
            )
        })
    });
    for (work, is_warm) in [("Warm", true), ("Cold", false)] {
        table.add(format!("{work} batch of 100,000 ids from Redis"), || {
            on_redis(|redis| {
                let [large, small] = [100_000, 10_000].map(|size| batch(redis, size, is_warm));
                Row::ours(large)
                    .limit("10,000 ids", small)
                    .rounds(5)
                    .must(Target::Against("10,000 ids", 1.0 / 13.0))
            })
        });
    }
    table.add("5% invalidations, on Redis, 64 tasks", || {
        on_redis(|redis| {
            let (ours, peer) = (ours(&block_on(connect(redis)), false), peer(&redis.url(), false));
            let keys = &*skewed(1000, 1 << 16).collect::<Vec<_>>().leak();
            Row::ours(in_tasks(64, move |n| {
                let (cache, key) = (ours.clone(), keys[n as usize % keys.len()]);
                async move {
                    if n % 20 == 0 {
                        cache.invalidate(&key).await.unwrap()
                    } else {
                        drop(get(cache, key, 100).await)
                    }
                }
            }))
            .peer(
                "amalgam",
                in_tasks(64, move |n| {
                    let (cache, key) = (peer.clone(), keys[n as usize % keys.len()]);
                    async move {
                        if n % 20 == 0 {
                            cache.remove(key.to_string()).await.unwrap()
                        } else {
                            drop(get_theirs(cache, key, 100).await)
                        }
                    }
                }),
            )
        })
    });
    table.add("Delay of a waiter on another node", || on_redis(waiter));
    table.add("`negative`, 46% of calls empty", || {
        on_redis(|redis| negative(redis, 46).must(Target::Against("no cache", 1.0 / 0.6)))
    });
    table.add("`negative`, no call empty", || {
        on_redis(|redis| negative(redis, 0).must(Target::Against("no cache", 1.0 / 1.02)))
    });
}
