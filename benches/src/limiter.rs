//! A permit, taken and given back.

use std::sync::LazyLock;

use cache_tests::RedisServer;
use distributed_lock_core::traits::{DistributedSemaphore, LockHandle, SemaphoreProvider};
use distributed_lock_redis::RedisLockProvider;

use crate::connect;
use crate::fleet::{on_redis, plain};
use crate::measure::{HOUR, block_on, in_tasks, leak, plural};
use crate::row::{Row, Table, Target};

const MAX: u32 = 100_000;

static TAKE: LazyLock<redis::Script> = LazyLock::new(|| {
    redis::Script::new(
        "local time = redis.call('TIME')
         local now = time[1] * 1000 + math.floor(time[2] / 1000)
         redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
         if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
         redis.call('ZADD', KEYS[1], now + 5000, ARGV[2])
         return redis.call('PEXPIRE', KEYS[1], 5000)",
    )
});

/// Another node holds `holders` permits meanwhile.
fn ours(redis: &RedisServer, tasks: usize, holders: usize) -> impl FnMut() -> f64 + use<> {
    let [limiter, other] =
        [(); 2].map(|()| block_on(connect(redis)).limiter(&holders.to_string(), MAX));
    let (limiter, other) = (leak(limiter), other.lease(HOUR));
    leak(
        block_on(futures::future::try_join_all((0..holders).map(|_| other.try_acquire()))).unwrap(),
    );
    in_tasks(tasks, move |_| async move { limiter.try_acquire().await.unwrap().release().await })
}

fn with_peers(redis: &RedisServer, tasks: usize) -> Row {
    let (connection, semaphore) = (
        plain(&redis.url()),
        leak(block_on(RedisLockProvider::new(redis.url())).unwrap().create_semaphore("peer", MAX)),
    );
    let script = move |id| {
        let mut connection = connection.clone();
        async move {
            assert!(
                TAKE.key("script")
                    .arg(MAX)
                    .arg(id)
                    .invoke_async::<bool>(&mut connection)
                    .await
                    .unwrap()
            );
            redis::cmd("ZREM").arg("script").arg(id).exec_async(&mut connection).await.unwrap();
        }
    };
    Row::ours(ours(redis, tasks, 0)).peer("sorted-set script", in_tasks(tasks, script)).peer(
        "distributed-lock-redis",
        in_tasks(tasks, move |_| async move {
            semaphore.try_acquire().await.unwrap().unwrap().release().await.unwrap()
        }),
    )
}

pub fn rows(table: &mut Table) {
    let name = |tasks| format!("Permit taken and returned, {}", plural(tasks, "task"));
    table.add(name(1), || on_redis(|redis| with_peers(redis, 1)));
    table.add(name(64), || on_redis(|redis| with_peers(redis, 64).must(Target::Peers(1.0))));
    table.add("Permit among 10,000 holders", || {
        on_redis(|redis| {
            Row::ours(ours(redis, 1, 10_000))
                .limit("among 3", ours(redis, 1, 3))
                .must(Target::Against("among 3", 0.8))
        })
    });
}
