//! Servers for tests and benchmarks: a real `redis-server`, and a proxy that misbehaves on request.

mod cluster;
mod link;
mod proxy;
mod server;

pub use self::cluster::Cluster;
pub use self::link::SlowLink;
pub use self::proxy::{Command, Fate, Lane, Proxy};
pub use self::server::RedisServer;

/// Makes the examples in the docs doctests.
#[cfg(doctest)]
mod docs {
    macro_rules! pages {
        ($($page:ident)*) => {$(
            #[doc = include_str!(concat!("../../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }

    pages!(configuration dependencies grpc layers limiter macros operations preload redis strategies);

    #[doc = include_str!("../../README.md")]
    mod readme {}
}
