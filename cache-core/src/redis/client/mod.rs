//! All that uses the `redis` crate. Without that feature, `no_client.rs` takes its place.

mod connection;
mod error;
mod request;
mod server;
mod tls;

pub(crate) use redis::FromRedisValue;

pub(super) use self::connection::Connection;
pub(super) use self::error::from_script;
pub(super) use self::request::Fields;
pub(crate) use self::request::{Request, Script};
pub(crate) use self::server::Server;
