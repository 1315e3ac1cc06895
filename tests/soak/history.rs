//! What happened in one round. Times count from its start.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use crate::ms;

pub type Time = Duration;
/// A kind of cache, and a key in it.
pub type Entry = (Kind, u64);

pub const NODES: usize = 3;
pub const KEYS: u64 = 12;
pub const PERMITS: usize = 3;
pub const RATE: (usize, Duration) = (5, ms(200));
pub const LOCAL_TTL: Duration = ms(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Plain,
    Refresh,
    /// Its values stay in the process.
    Local,
    /// It is never invalidated, and only expiry sends it back to Redis.
    Steady,
    /// Its tags are named at the end of each load.
    Late,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Plain, Self::Refresh, Self::Local, Self::Steady, Self::Late];

    pub fn ttl(self) -> Duration {
        if self == Self::Steady { ms(250) } else { ms(5000) }
    }
}

/// A value or an error names the operation that made it.
pub type Operation = u64;

#[derive(Debug)]
pub struct Read {
    pub operation: Operation,
    pub node: usize,
    pub entry: Entry,
    pub start: Time,
    pub result: Result<Operation, Operation>,
    /// Whether it went through two further caches, which pass the entry's value on.
    pub is_nested: bool,
}

/// A read of a key that every node had at the start, and that never changes.
#[derive(Debug)]
pub struct WarmRead {
    /// When this node's previous read of the key began.
    pub previous: Time,
    pub during: Range<Time>,
    pub was_local: bool,
    pub loaded: bool,
}

/// A run of the loader, or a put.
#[derive(Debug)]
pub struct Load {
    pub node: usize,
    /// When its caller's operation started.
    pub called: Time,
    /// For a put, whose place among concurrent ones is open, this is the moment that it returned.
    pub during: Range<Time>,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Value,
    Error,
    Cancelled,
    Put,
}

#[derive(Clone, Debug)]
pub struct Invalidation {
    pub node: usize,
    pub during: Range<Time>,
    pub confirmed: bool,
}

/// Where a round's credit has gone. The last two are known once the nodes have shut down.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credit {
    pub paid_in: u64,
    pub spent: u64,
    /// How often more had been spent than paid in.
    pub overdrafts: u64,
    pub balance: u64,
    pub in_doubt: u64,
}

#[derive(Default)]
pub struct History {
    pub operations: u64,
    pub reads: Vec<Read>,
    /// When a read was cancelled. It may have had a lease, even if its loader never ran.
    pub cancelled_reads: HashMap<Entry, Vec<Time>>,
    pub warm_reads: Vec<WarmRead>,
    /// From the saving of a file to the restart from it.
    pub rollback: Option<Range<Time>>,
    pub loads: HashMap<Entry, HashMap<Operation, Load>>,
    /// That of a tag or a cache is here for each entry that it covers.
    pub invalidations: HashMap<Entry, Vec<Invalidation>>,
    /// From each grant to the last time that its holder saw the permit as not lost.
    pub permits: Vec<Range<Time>>,
    /// From each request that the rate admitted to its answer.
    pub admissions: Vec<Range<Time>>,
    pub credit: Credit,
    /// For each node, the times at which Redis had confirmed all its invalidations.
    pub drained: [Vec<Time>; NODES],
    /// The times at which a fault was on, a node was unhealthy, or this process had stalled.
    pub troubled: Vec<Time>,
}
