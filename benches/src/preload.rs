//! A large set of ids: one in sixteen of a range, at random.

use std::collections::HashSet;
use std::future::ready;
use std::hint::black_box;

use cache_core::{Backend, PreloadedSet};
use cache_tests::RedisServer;
use redis::AsyncCommands;

use crate::fleet::{on_redis, plain};
use crate::measure::{block_on, elapsed, leak};
use crate::memory::growth;
use crate::row::{Row, Table, Target, Unit};

const IDS: usize = 500_000;

fn ids(count: usize) -> impl Iterator<Item = u64> {
    let (mut rng, mut id) = (fastrand::Rng::with_seed(1), 0);
    (0..count).map(move |_| {
        id += rng.u64(1..32);
        id
    })
}

pub fn new_node(url: &str) -> PreloadedSet<u64> {
    block_on(Backend::connect(url, "bench")).unwrap().preloaded_set("ids")
}

/// Stores the set in a database of its own, and gives that one's URL.
fn publish(redis: &RedisServer, database: u8, ids: impl Iterator<Item = u64>) -> String {
    let url = format!("{}/{database}", redis.url());
    block_on(new_node(&url).replace(ids)).unwrap();
    url
}

fn arrival(url: String) -> impl FnMut() -> f64 {
    move || {
        let set = new_node(&url);
        block_on(elapsed(async { set.snapshot().await.unwrap() }))
    }
}

fn as_redis_set(
    redis: &RedisServer,
    ids: impl Iterator<Item = u64>,
) -> impl FnMut() -> f64 + 'static {
    let mut connection = plain(redis);
    for chunk in ids.collect::<Vec<_>>().chunks(10_000) {
        block_on(connection.sadd::<_, _, ()>("set", chunk)).unwrap();
    }
    move || {
        block_on(elapsed(async {
            let (mut set, mut cursor) = (HashSet::<u64>::new(), None);
            while cursor != Some(0) {
                let scan = redis::cmd("SSCAN")
                    .arg("set")
                    .arg(cursor.unwrap_or(0_u64))
                    .arg("COUNT")
                    .arg(10_000)
                    .take();
                let (next, page): (u64, Vec<u64>) =
                    scan.query_async(&mut connection).await.unwrap();
                set.extend(page);
                cursor = Some(next);
            }
            set
        }))
    }
}

fn as_bitmap(redis: &RedisServer) -> impl FnMut() -> f64 + use<> {
    let (mut connection, mut bytes) = (plain(redis), Vec::new());
    ids(IDS).collect::<roaring::RoaringTreemap>().serialize_into(&mut bytes).unwrap();
    block_on(connection.set::<_, _, ()>("bitmap", bytes)).unwrap();
    move || {
        block_on(elapsed(async {
            roaring::RoaringTreemap::deserialize_from(
                &connection.get::<_, Vec<u8>>("bitmap").await.unwrap()[..],
            )
            .unwrap()
        }))
    }
}

/// Half of the probes are members.
fn membership<F: Future, C: Fn(u64) -> F>(
    ids: &[u64],
    contains: C,
) -> impl FnMut() -> f64 + use<F, C> {
    let mut rng = fastrand::Rng::with_seed(2);
    let probes: Vec<u64> =
        (0..1_000_000).map(|_| ids[rng.usize(..ids.len())] + rng.u64(..2)).collect();
    move || {
        let all = async {
            for probe in &probes {
                black_box(contains(*probe).await);
            }
        };
        block_on(elapsed(all)) / probes.len() as f64
    }
}

fn members(ids: Vec<u64>, on_snapshot: bool) -> Row {
    let set = leak(Backend::memory().preloaded_set("ids"));
    block_on(set.replace(ids.clone())).unwrap();
    let snapshot = block_on(set.snapshot()).unwrap();
    let (std, fold): (HashSet<u64>, foldhash::HashSet<u64>) =
        (ids.iter().copied().collect(), ids.iter().copied().collect());
    let row = match on_snapshot {
        true => Row::ours(membership(&ids, move |id| ready(snapshot.contains(&id)))),
        false => Row::ours(membership(&ids, move |id| async move { set.contains(&id).await })),
    };
    row.peer("`HashSet`", membership(&ids, move |id| ready(std.contains(&id))))
        .limit("foldhash set", membership(&ids, move |id| ready(fold.contains(&id))))
}

pub fn rows(table: &mut Table) {
    let scattered = || ids(IDS).map(|id| id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1);
    table.add("500,000 ids reach a new node", || {
        on_redis(|redis| {
            let row = Row::ours(arrival(publish(redis, 0, ids(IDS))))
                .peer("`SSCAN`", as_redis_set(redis, ids(IDS)));
            row.limit("roaring bitmap", as_bitmap(redis)).rounds(7).must(Target::Peers(10.0))
        })
    });
    table.add("500,000 ids in Redis's memory", || {
        on_redis(|redis| {
            drop((publish(redis, 0, ids(IDS)), as_redis_set(redis, ids(IDS)), as_bitmap(redis)));
            let [ours, set, bitmap] = ["bench:preload/ids", "set", "bitmap"]
                .map(|key| redis.run::<f64>(&["MEMORY", "USAGE", key, "SAMPLES", "0"]));
            Row::ours(move || ours)
                .peer("a Redis set", move || set)
                .limit("roaring bitmap", move || bitmap)
                .unit(Unit::Bytes)
                .must(Target::Peers(5.0))
        })
    });
    table.add("500,000 random 63-bit ids reach a new node", || {
        on_redis(|redis| {
            Row::ours(arrival(publish(redis, 0, scattered())))
                .peer("`SSCAN`", as_redis_set(redis, scattered()))
                .rounds(7)
        })
    });
    let tenfold =
        |redis: &RedisServer| (publish(redis, 0, ids(10 * IDS)), publish(redis, 1, ids(IDS)));
    let linear = Target::Against("500,000 ids", 1.0 / 14.0);
    table.add("5,000,000 ids reach a new node", || {
        on_redis(|redis| {
            let (large, small) = tenfold(redis);
            Row::ours(arrival(large)).limit("500,000 ids", arrival(small)).must(linear)
        })
    });
    table.add("5,000,000 ids in a node's memory", || {
        on_redis(|redis| {
            let (large, small) = tenfold(redis);
            Row::ours(move || growth(&large))
                .limit("500,000 ids", move || growth(&small))
                .unit(Unit::Bytes)
                .rounds(3)
                .must(linear)
        })
    });
    table.add("Membership, on a snapshot", || {
        members(ids(IDS).collect(), true).must(Target::Peers(2.0))
    });
    table.add("Membership, on a snapshot of random ids", || {
        members(scattered().collect(), true).must(Target::Peers(2.0))
    });
    table.add("Membership, through `contains`", || members(ids(IDS).collect(), false));
}
