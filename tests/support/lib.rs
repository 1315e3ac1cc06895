//! Servers for tests and benchmarks: a real `redis-server`, and a proxy that misbehaves on request.

mod cluster;
mod link;
mod postgres;
mod proxy;
mod server;

pub use self::cluster::Cluster;
pub use self::link::SlowLink;
pub use self::postgres::*;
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

    pages!(
        budgets configuration dependencies grpc layers limiter macros operations postgres preload redis strategies
    );

    #[doc = include_str!("../../README.md")]
    mod readme {}
}
