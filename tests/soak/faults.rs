//! The servers of a round, and what goes wrong with them.

use std::ops::Range;

use cache_core::Backend;
use cache_tests::{Cluster, Fate, Lane, Proxy, RedisServer, SlowLink};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::history::{NODES, Time};
use crate::ms;

const STORM: std::time::Duration = ms(2000);

pub enum Servers {
    /// Each node reaches it through a proxy and a link of its own.
    One(RedisServer, Vec<(Proxy, SlowLink)>),
    Cluster(Cluster),
}

impl Servers {
    pub async fn start(is_cluster: bool) -> (Self, Vec<Backend>) {
        let mut nodes = Vec::new();
        if is_cluster {
            let cluster = Cluster::start(NODES, false, &["enable-debug-command local"]);
            for master in &cluster.masters {
                nodes.push(
                    Backend::builder().cluster().connect(&master.url(), "soak").await.unwrap(),
                );
            }
            return (Self::Cluster(cluster), nodes);
        }
        let (redis, mut paths) = (RedisServer::start(), Vec::new());
        for _ in 0..NODES {
            let link = SlowLink::start(redis.address()).await;
            let proxy = Proxy::start(link.address()).await;
            nodes.push(Backend::connect(&proxy.url(), "soak").await.unwrap());
            paths.push((proxy, link));
        }
        (Self::One(redis, paths), nodes)
    }

    /// Lets faults loose for a while. If Redis lost writes, it says from when to when they were made.
    pub async fn storm(&mut self, mut rng: Rng, now: impl Fn() -> Time) -> Option<Range<Time>> {
        let stall = stall(rng.fork());
        match self {
            Self::Cluster(cluster) => {
                let _ = tokio::join!(stall, timeout(STORM, upset_cluster(cluster, rng)));
                cluster
                    .masters
                    .iter()
                    .for_each(|master| master.run(&["DEBUG", "DROP-CLUSTER-PACKET-FILTER", "-1"]));
                None
            }
            Self::One(redis, paths) => {
                let storms = paths
                    .iter()
                    .map(|(proxy, link)| timeout(STORM, upset_path(proxy, link, rng.fork())));
                tokio::join!(stall, futures::future::join_all(storms));
                for (proxy, link) in paths {
                    proxy.heal();
                    link.set(ms(0), f64::INFINITY);
                }
                if rng.bool() {
                    return None;
                }
                let saved = now();
                redis.run::<()>(&["SAVE"]);
                sleep(ms(rng.u64(100..400))).await;
                redis.restart();
                Some(saved..now())
            }
        }
    }
}

/// Blocks both of the runtime's threads once.
async fn stall(mut rng: Rng) {
    sleep(ms(rng.u64(..1400))).await;
    let length = ms(rng.u64(100..600));
    futures::future::join_all(
        [(); 2].map(|()| tokio::spawn(async move { std::thread::sleep(length) })),
    )
    .await;
}

async fn upset_cluster(cluster: &Cluster, mut rng: Rng) {
    /// The type of the bus's packets that carry a `PUBLISH`.
    const PUBLISH: &str = "4";
    loop {
        let master = rng.choice(&cluster.masters).unwrap();
        master.run::<()>(&match rng.u8(..6) {
            0..3 => vec!["DEBUG", "DROP-CLUSTER-PACKET-FILTER", PUBLISH],
            3 => vec!["CLIENT", "KILL", "TYPE", "pubsub"],
            4 => vec!["CLIENT", "KILL", "TYPE", "normal"],
            _ => vec!["CLIENT", "PAUSE", "300"],
        });
        sleep(ms(rng.u64(50..400))).await;
    }
}

async fn upset_path(proxy: &Proxy, link: &SlowLink, mut rng: Rng) {
    loop {
        let lane =
            rng.choice([Lane::Requests, Lane::Replies, Lane::Notices, Lane::Notices]).unwrap();
        match rng.u8(..9) {
            0..3 => proxy.pause(lane),
            3 => proxy.cut(lane),
            4 => proxy.isolate(),
            5 => link.set(ms(rng.u64(..300)), 1.0 + 20.0 * rng.f64()),
            _ => {
                let mut rng = rng.fork();
                proxy.rule(move |command| match rng.u16(..400) {
                    _ if !command.is_script() => Fate::Pass,
                    0 => Fate::CutBefore,
                    1 => Fate::CutAfter,
                    2..10 => Fate::Refuse,
                    10..20 => Fate::Delay(ms(rng.u64(..20))),
                    20..50 => Fate::Repeat(ms(rng.u64(..200))),
                    _ => Fate::Pass,
                });
            }
        }
        sleep(ms(rng.u64(50..500))).await;
        proxy.heal();
        link.set(ms(0), f64::INFINITY);
        proxy.take_log();
        sleep(ms(rng.u64(..150))).await;
    }
}
