//! Spending from a budget, and passing a rate limit.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use cache_core::{Backend, Balances, Taken, limited};
use cache_tests::RedisServer;
use cache_tower::BudgetLayer;
use redis::aio::MultiplexedConnection;
use tower::{Layer, ServiceExt};

use crate::connect;
use crate::fleet::{client, on_redis, plain};
use crate::measure::{block_on, in_tasks, leak, plural};
use crate::row::{Row, Table, Target, Unit};

static DEBIT: LazyLock<redis::Script> = LazyLock::new(|| {
    redis::Script::new(
        "local amount = math.min(redis.call('GET', KEYS[1]), ARGV[1])
         return {amount, redis.call('DECRBY', KEYS[1], amount)}",
    )
});

/// A balance in Redis, so that both sides pay the same for a statement.
struct Store(MultiplexedConnection);

impl Store {
    fn new(redis: &RedisServer, balance: u64) -> Arc<Self> {
        redis.run::<()>(&["SET", "1", &balance.to_string()]);
        Arc::new(Self(plain(&redis.url())))
    }
}

impl Balances<u64> for Store {
    type Error = redis::RedisError;

    async fn take(&self, key: &u64, want: u64) -> redis::RedisResult<Taken> {
        let (amount, left) = DEBIT.key(key).arg(want).invoke_async(&mut self.0.clone()).await?;
        Ok(Taken { amount, left })
    }

    async fn give_back(&self, key: &u64, amount: u64) -> redis::RedisResult<()> {
        redis::Cmd::incr(key, amount).exec_async(&mut self.0.clone()).await
    }
}

/// Yields now and then as real work does, or one task would have the worker to itself.
async fn taking_turns(n: u64, work: impl Future) {
    work.await;
    if n.is_multiple_of(16) {
        tokio::task::yield_now().await;
    }
}

fn spending(redis: &RedisServer, through_layer: bool) -> Row {
    let store = leak(Store::new(redis, 1 << 45));
    let credits = leak(block_on(connect(redis)).budget("credits", store.clone()));
    let origin =
        tower::service_fn(async |_| Ok::<_, Infallible>(http::Response::new(Body::empty())));
    let service = BudgetLayer::http(credits.clone(), |_| 1).layer(origin);
    let row = match through_layer {
        true => Row::ours(in_tasks(64, move |n| {
            taking_turns(n, service.clone().oneshot(http::Request::new(())))
        })),
        false => Row::ours(in_tasks(64, move |n| {
            taking_turns(n, async { credits.spend(&1, 1).await.unwrap() })
        })),
    };
    row.peer(
        "a script that debits",
        in_tasks(64, move |_| async { store.take(&1, 1).await.unwrap() }),
    )
    .must(Target::Peers(20.0))
}

/// The statements for each hundred spends, as 64 tasks use up a balance of 100,000.
fn statements(redis: &RedisServer) -> Row {
    let credits = block_on(connect(redis)).budget("credits", Store::new(redis, 100_000));
    let spent = AtomicU64::new(0);
    let spend_all = async |_| {
        while credits.spend(&1, 1).await.is_ok() {
            taking_turns(spent.fetch_add(1, Relaxed), async {}).await;
        }
    };
    block_on(futures::future::join_all((0..64).map(spend_all)));
    let percent = 100.0 * credits.stats().statements as f64 / spent.into_inner() as f64;
    Row::ours(move || percent)
        .limit("none", || 0.0)
        .unit(Unit::Percent)
        .must(Target::Within("none", 1.0))
}

const PLENTY: u32 = 1_000_000_000;

#[limited(rate = "1000000000/s")]
async fn call_partner() -> Result<(), cache_core::LimitError> {
    Ok(())
}

fn rate(redis: &RedisServer, tasks: usize, ours: Row) -> Row {
    let throttle = block_on(throttle_kit::RedisBackend::connect(&redis.url())).unwrap();
    let quota = throttle_kit::Quota::from_parts(Duration::from_millis(1), PLENTY);
    let throttle = leak(throttle_kit::RateLimiter::new(quota, throttle));
    let manager = block_on(client(&redis.url()).get_connection_manager()).unwrap();
    let storage = limitador::storage::redis::AsyncRedisStorage::from_provider(Arc::new(manager));
    let (limitador, namespace) = (
        leak(limitador::AsyncRateLimiter::new_with_storage(Box::new(storage))),
        leak("partner".into()),
    );
    limitador.add_limit(limitador::limit::Limit::new("partner", PLENTY.into(), 1, [], []));
    let check = move |_| async move {
        let context = limitador::limit::Context::default();
        assert!(
            !limitador.check_rate_limited_and_update(namespace, &context, 1).await.unwrap().limited
        );
    };
    ours.peer(
        "throttle-kit",
        in_tasks(tasks, move |_| async { assert!(throttle.check("partner").await.allowed) }),
    )
    .peer("limitador", in_tasks(tasks, check))
}

pub fn rows(table: &mut Table) {
    table.add("Spending from a budget, 64 tasks", || on_redis(|redis| spending(redis, false)));
    table.add("Spending through `BudgetLayer`, 64 tasks", || {
        on_redis(|redis| spending(redis, true))
    });
    table.add("Spending 100,000 credits to zero, statements for each spend", || {
        on_redis(statements)
    });
    let passing = |node: Backend, tasks| {
        let limiter = leak(node.rate_limiter("partner", PLENTY, Duration::from_secs(1)));
        Row::ours(in_tasks(tasks, move |_| async { limiter.try_acquire().await.unwrap() }))
    };
    for tasks in [1, 64] {
        table.add(format!("Rate limit, {}", plural(tasks, "task")), || {
            let row =
                on_redis(|redis| rate(redis, tasks, passing(block_on(connect(redis)), tasks)));
            if tasks > 1 { row.must(Target::Peers(2.0)) } else { row }
        });
    }
    table.add("Rate limit through `#[limited]`, 64 tasks", || {
        let ours = Row::ours(in_tasks(64, |_| async { call_partner().await.unwrap() }));
        on_redis(|redis| rate(redis, 64, ours).must(Target::Peers(2.0)))
    });
}
