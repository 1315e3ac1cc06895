//! A Redis Cluster of a test's own.

use crate::RedisServer;

/// Its servers are killed when it is dropped.
#[derive(Debug)]
pub struct Cluster {
    /// The servers that began as masters.
    pub masters: Vec<RedisServer>,
    /// The replica of the first master, if there is one.
    pub replica: Option<RedisServer>,
}

impl Cluster {
    /// Returns once every node serves. Each gets these lines for its config file.
    pub fn start(masters: usize, with_replica: bool, options: &[&str]) -> Self {
        let options = [
            &["cluster-enabled yes", "cluster-announce-ip 127.0.0.1", "cluster-node-timeout 2000"],
            options,
        ]
        .concat();
        let start = || RedisServer::with_options(&options);
        let cluster = Self {
            masters: (0..masters).map(|_| start()).collect(),
            replica: with_replica.then(start),
        };
        for (at, master) in cluster.masters.iter().enumerate() {
            let slots =
                (at * 16_384 / masters..(at + 1) * 16_384 / masters).map(|slot| slot.to_string());
            master.run::<()>(
                &["CLUSTER".into(), "ADDSLOTS".into()].into_iter().chain(slots).collect::<Vec<_>>(),
            );
            master.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(at + 1).to_string()]);
        }
        for (at, node) in cluster.nodes().enumerate() {
            for other in cluster.nodes().take(at) {
                node.run::<()>(&[
                    "CLUSTER",
                    "MEET",
                    "127.0.0.1",
                    &other.address().port().to_string(),
                ]);
            }
        }
        cluster.nodes().for_each(|node| node.await_reply(&["CLUSTER", "INFO"], "cluster_state:ok"));
        if let Some(replica) = &cluster.replica {
            let master = id(&cluster.masters[0]);
            replica.run::<()>(&["CLUSTER", "REPLICATE", &master]);
            replica.await_reply(&["INFO", "replication"], "master_link_status:up");
            cluster.nodes().for_each(|node| {
                node.await_reply(&["CLUSTER", "NODES"], &format!("slave {master}"))
            });
        }
        cluster
    }

    /// Every server.
    pub fn nodes(&self) -> impl Iterator<Item = &RedisServer> {
        self.masters.iter().chain(&self.replica)
    }

    /// Moves a slot between two masters, one key at a time.
    pub fn migrate(&self, slot: u16, from: usize, to: usize) {
        let (slot, from, to) = (&slot.to_string(), &self.masters[from], &self.masters[to]);
        to.run::<()>(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &id(from)]);
        from.run::<()>(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &id(to)]);
        loop {
            // Requests come both before and after each key has moved.
            std::thread::sleep(std::time::Duration::from_millis(30));
            let Some(key) = from.run::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", slot, "1"]).pop()
            else {
                break;
            };
            from.run::<()>(&[
                "MIGRATE",
                "127.0.0.1",
                &to.address().port().to_string(),
                &key,
                "0",
                "5000",
                "REPLACE",
            ]);
        }
        for node in [to, from] {
            node.run::<()>(&["CLUSTER", "SETSLOT", slot, "NODE", &id(to)]);
        }
    }
}

fn id(node: &RedisServer) -> String {
    node.run(&["CLUSTER", "MYID"])
}
