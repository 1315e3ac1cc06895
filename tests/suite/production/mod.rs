//! Redis as it is deployed: its topologies, its failures, and what it stores.

mod failures;
mod formats;
mod stress;
mod topologies;

use std::collections::HashMap;

use cache_core::{Backend, Policy};
use cache_tests::RedisServer;

use crate::harness::*;

/// Each feature works between two nodes. `round` keeps one use of this apart from another.
async fn assert_fleet_works(nodes: &[Backend; 2], round: &str) {
    let [a, b] = nodes.each_ref().map(|node| {
        node.cache::<u64, Option<u64>>(round, Policy::ttl(MINUTE))
            .tags(|id| [format!("parity:{}", id % 2)])
    });
    let ids: Vec<u64> = (0..50).collect();
    let total = async |cache: &cache_core::Cache<u64, Option<u64>>, value: u64| {
        let load = async |ids: Vec<u64>| {
            Ok::<HashMap<_, _>, ()>(ids.into_iter().map(|id| (id, value)).collect())
        };
        cache.get_many_or_load(&ids, load).await.unwrap().values().sum::<u64>()
    };
    assert_eq!([total(&a, 0).await, total(&b, 1).await], [0, 0]);
    a.invalidate(&0).await.unwrap();
    eventually(async || total(&b, 1).await == 1).await;
    nodes[0].invalidate_tag("parity:1").await.unwrap();
    eventually(async || total(&b, 1).await == 26).await;
    a.clear().await.unwrap();
    a.put(&0, Some(7)).await.unwrap();
    eventually(async || total(&b, 2).await == 105).await;

    let [a, b] = nodes.each_ref().map(|node| node.preloaded_set::<u64>(&format!("{round} set")));
    for id in [1, 2] {
        a.replace([id]).await.unwrap();
        eventually(async || b.contains(&id).await == Ok(true)).await;
    }

    let [a, b] = nodes.each_ref().map(|node| node.limiter(round, 1).lease(MINUTE));
    let permit = a.try_acquire().await.unwrap();
    let (handed, ()) = tokio::join!(promptly(b.acquire(MINUTE)), async {
        eventually(async || a.usage().await.unwrap().queued == 1).await;
        drop(permit);
    });
    let handed = handed.unwrap();
    assert!(a.revoke(handed.id()).await.unwrap());
    promptly(handed.lost()).await;
    a.set_limit(2).await.unwrap();
    a.reset_limit().await.unwrap();
}

async fn two(builder: cache_core::Builder, url: &str) -> [Backend; 2] {
    [
        builder.clone().connect(url, "test").await.unwrap(),
        builder.connect(url, "test").await.unwrap(),
    ]
}

fn sentinel(master_port: u16, options: &[&str]) -> RedisServer {
    let monitor = format!("sentinel monitor main 127.0.0.1 {master_port} 1");
    let timing =
        ["sentinel down-after-milliseconds main 1500", "sentinel failover-timeout main 3000"];
    RedisServer::with_options(&[&[monitor.as_str()], &timing[..], options].concat())
}
