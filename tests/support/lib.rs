//! Servers for tests and benchmarks: a real `redis-server`, and a proxy that misbehaves on request.

mod cluster;
mod proxy;
mod server;

pub use self::cluster::Cluster;
pub use self::proxy::{Command, Fate, Lane, Proxy};
pub use self::server::RedisServer;
