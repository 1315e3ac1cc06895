//! One master's connections, and its breaker.
//!
//! A timeout or a broken connection opens the breaker. Requests for this master's keys then fail at
//! once, until the supervisor has new connections.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Endpoint;
use super::client::Connection;
use crate::RedisError;
use crate::clock::{AtomicInstant, Instant};

/// Each kind of traffic has a connection of its own, so that none queues behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Invalidations, renewals, permits and heartbeats.
    Control,
    /// Reads and fills of entries.
    Data,
    /// Large values. It is connected when it is first needed.
    Bulk,
}

pub(super) struct Connections {
    pub(super) endpoint: Endpoint,
    pub(super) control: Arc<Connection>,
    pub(super) data: Arc<Connection>,
    pub(super) bulk: tokio::sync::Mutex<Option<Arc<Connection>>>,
}

pub(super) enum State {
    Up(Arc<Connections>),
    /// A connection broke a moment ago. Requests wait for the first attempt to replace it, since
    /// servers and proxies close connections without being down.
    Reconnecting,
    Down(RedisError),
}

pub(super) struct Shard {
    /// Its address in a Cluster. Any other master is looked up for each connection.
    pub(super) endpoint: Option<Endpoint>,
    /// Tells its heartbeats from those of other masters.
    pub(super) number: u64,
    state: watch::Sender<State>,
    pub(super) subscribed: AtomicBool,
    /// When the latest heartbeat that the master has published was sent.
    pub(super) beats_sent: AtomicInstant,
    /// When the latest heartbeat that came back through its subscription was sent.
    pub(super) heard: AtomicInstant,
    /// Cancelled when it is no longer a master of the Cluster.
    pub(super) retired: CancellationToken,
}

impl Shard {
    pub(super) fn new(endpoint: Option<Endpoint>) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            number: fastrand::u64(..),
            state: watch::Sender::new(State::Reconnecting),
            subscribed: false.into(),
            beats_sent: AtomicInstant::new(Instant::LONG_AGO),
            heard: AtomicInstant::new(Instant::LONG_AGO),
            retired: CancellationToken::new(),
        })
    }

    pub(super) async fn connections(&self) -> Result<Arc<Connections>, RedisError> {
        loop {
            match &*self.state.borrow() {
                State::Up(connections) => return Ok(connections.clone()),
                State::Down(error) => return Err(error.clone()),
                State::Reconnecting => {}
            }
            self.until(|state| !matches!(state, State::Reconnecting)).await;
        }
    }

    /// Gives up `failed`, unless it has been replaced already. `None` stands for the wait for a new one.
    pub(super) fn replace(&self, failed: Option<&Arc<Connections>>, next: State) {
        self.state.send_if_modified(|state| {
            let is_current = match (&*state, failed) {
                (State::Up(current), Some(failed)) => Arc::ptr_eq(current, failed),
                (State::Reconnecting, None) => true,
                _ => false,
            };
            if is_current {
                *state = next;
            }
            is_current
        });
    }

    pub(super) fn set(&self, state: State) {
        self.state.send_replace(state);
    }

    /// Why the breaker is open, if it is.
    pub(super) fn outage(&self) -> Option<RedisError> {
        match &*self.state.borrow() {
            State::Down(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(*self.state.borrow(), State::Up(_))
    }

    pub(super) async fn lost(&self) {
        self.until(|state| !matches!(state, State::Up(_))).await;
    }

    async fn until(&self, condition: fn(&State) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}
