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
    let mut connection = plain(&redis.url());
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

fn as_bitmap(redis: &RedisServer, ids: impl Iterator<Item = u64>) -> impl FnMut() -> f64 + 'static {
    let (mut connection, mut bytes) = (plain(&redis.url()), Vec::new());
    ids.collect::<roaring::RoaringTreemap>().serialize_into(&mut bytes).unwrap();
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

/// The last `changes` ids are inserted one by one.
fn members(ids: Vec<u64>, changes: usize, on_snapshot: bool) -> Row {
    let set = leak(Backend::memory().preloaded_set("ids"));
    let (loaded, inserted) = ids.split_at(ids.len() - changes);
    block_on(set.replace(loaded.to_vec())).unwrap();
    inserted.iter().for_each(|id| block_on(set.insert([*id])).unwrap());
    let bitmap: roaring::RoaringTreemap = ids.iter().copied().collect();
    let snapshot = block_on(set.snapshot()).unwrap();
    let (std, fold): (HashSet<u64>, foldhash::HashSet<u64>) =
        (ids.iter().copied().collect(), ids.iter().copied().collect());
    let row = match on_snapshot {
        true => Row::ours(membership(&ids, move |id| ready(snapshot.contains(&id)))),
        false => Row::ours(membership(&ids, move |id| async move { set.contains(&id).await })),
    };
    row.peer("`HashSet`", membership(&ids, move |id| ready(std.contains(&id))))
        .peer("foldhash set", membership(&ids, move |id| ready(fold.contains(&id))))
        .peer("roaring bitmap", membership(&ids, move |id| ready(bitmap.contains(id))))
        .rounds(7)
}

pub fn rows(table: &mut Table) {
    let scattered = || ids(IDS).map(|id| id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1);
    table.add("500,000 ids reach a new node", || {
        on_redis(|redis| {
            let row = Row::ours(arrival(publish(redis, 0, ids(IDS))))
                .peer("`SSCAN`", as_redis_set(redis, ids(IDS)));
            row.peer("roaring bitmap", as_bitmap(redis, ids(IDS))).rounds(7)
        })
    });
    table.add("500,000 ids in Redis's memory", || {
        on_redis(|redis| {
            drop((
                publish(redis, 0, ids(IDS)),
                as_redis_set(redis, ids(IDS)),
                as_bitmap(redis, ids(IDS)),
            ));
            let [ours, set, bitmap] = ["bench:preload/ids", "set", "bitmap"]
                .map(|key| redis.run::<f64>(&["MEMORY", "USAGE", key, "SAMPLES", "0"]));
            Row::ours(move || ours)
                .peer("a Redis set", move || set)
                .peer("roaring bitmap", move || bitmap)
                .unit(Unit::Bytes)
        })
    });
    table.add("500,000 random 63-bit ids reach a new node", || {
        on_redis(|redis| {
            Row::ours(arrival(publish(redis, 0, scattered())))
                .peer("`SSCAN`", as_redis_set(redis, scattered()))
                .peer("roaring bitmap", as_bitmap(redis, scattered()))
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
    table.add("One id added to 500,000, bytes to and from Redis for two nodes", || {
        on_redis(one_change)
    });
    let twice_std = Target::Against("`HashSet`", 2.0);
    table.add("Membership, on a snapshot", || members(ids(IDS).collect(), 0, true).must(twice_std));
    table.add("Membership, on a snapshot after 1,000 changes", || {
        members(ids(IDS).collect(), 1000, true).must(twice_std)
    });
    table.add("Membership, on a snapshot of random ids", || {
        members(scattered().collect(), 0, true).must(twice_std)
    });
    table.add("Membership, through `contains` after 1,000 changes", || {
        members(ids(IDS).collect(), 1000, false)
    });
}

fn one_change(redis: &RedisServer) -> Row {
    let url = publish(redis, 0, ids(IDS));
    let (writer, reader) = (new_node(&url), new_node(&url));
    let traffic = || {
        let info: String = redis.run(&["INFO", "stats"]);
        let counts =
            info.lines().filter_map(|line| line.strip_prefix("total_net_")?.split_once(':'));
        counts.map(|(_, bytes)| bytes.parse::<f64>().unwrap()).sum::<f64>()
    };
    let add = |id: u64| {
        block_on(writer.insert([id])).unwrap();
        while block_on(reader.contains(&id)) != Ok(true) {
            std::thread::yield_now();
        }
    };
    add(0);
    let before = traffic();
    (1..=1000).for_each(|n| add(n << 32));
    let each = (traffic() - before) / 1000.0;
    Row::ours(move || each)
        .limit("the id", || 8.0)
        .unit(Unit::Bytes)
        .must(Target::Within("the id", 1016.0))
}
