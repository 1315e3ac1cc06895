//! Follows PostgreSQL: a committed change invalidates by itself.
//!
//! A trigger writes the tags of the old and the new rows to an outbox table, in the writer's
//! transaction. A *round* reads the outbox, invalidates the tags, and deletes the rows once Redis has
//! confirmed them. So whatever crashes, a committed change is either applied or still in the outbox.
//!
//! A round holds no lock between its statements, and is safe to repeat or to run on two nodes at
//! once. A lease in the database only saves that double work: its holder runs the rounds, and
//! another node takes over when it dies or hangs.
//!
//! `feed` and `running` are the public types, and `worker` is the task behind them. `outbox` and
//! `layout` hold its statements, and `wakeup` tells it when to look.

mod connection;
mod error;
mod feed;
mod layout;
mod outbox;
mod running;
mod schema;
mod tables;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;
mod url;
mod wakeup;
mod worker;

pub use self::error::FeedError;
pub use self::feed::PostgresFeed;
pub use self::running::RunningFeed;
