//! All that uses the `redis` crate. Without that feature, `no_client.rs` takes its place.
//!
//! The crate speaks the protocol, over sockets that are opened here. Its own clients would install
//! a TLS provider for the whole process, hide whether bytes are moving, and fail a Cluster as one.

mod connection;
mod error;
mod request;
mod server;
mod socket;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;

pub(crate) use redis::FromRedisValue;

pub(super) use self::connection::Connection;
pub(super) use self::error::from_script;
pub(super) use self::request::{Fields, slot_of};
pub(crate) use self::request::{Request, Script};
pub(crate) use self::server::Server;
