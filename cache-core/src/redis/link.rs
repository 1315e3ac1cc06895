//! The connection for requests, and its breaker.
//!
//! A timeout or a broken connection opens the breaker. Requests then fail at once, until the
//! supervisor has a new connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use super::client::{Connection, FromRedisValue, Request};
use crate::RedisError;
use crate::clock::Clock;
use crate::observe::time_redis_request;

/// Further requests queue here, and their timeout starts when they leave the queue. So a burst of
/// any size is not mistaken for an outage.
pub(super) const MAX_IN_FLIGHT: usize = 512;

enum State {
    Up(Arc<Connection>),
    /// The connection broke a moment ago. Requests wait for the first attempt to replace it,
    /// since servers and proxies close connections without being down.
    Reconnecting,
    Down(RedisError),
}

pub(crate) struct Link {
    state: watch::Sender<State>,
    in_flight: Semaphore,
    clock: Clock,
    pub(crate) timeout: Duration,
}

impl Link {
    pub(super) fn new(timeout: Duration, clock: Clock) -> Self {
        Self {
            state: watch::Sender::new(State::Reconnecting),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            timeout,
            clock,
        }
    }

    pub(crate) async fn run<T: FromRedisValue>(&self, request: &Request) -> Result<T, RedisError> {
        self.exchange(1, |mut connection| async move { connection.send(request).await }).await
    }

    /// Runs `send` within the timeout, and opens the breaker if that fails. It counts as `weight`
    /// requests.
    pub(super) async fn exchange<T, F>(
        &self,
        weight: usize,
        send: impl Fn(Connection) -> F,
    ) -> Result<T, RedisError>
    where
        F: Future<Output = Result<T, RedisError>>,
    {
        let _slot = self.in_flight.acquire_many(weight as u32).await;
        let (mut used, record_time) = (None, time_redis_request(&self.clock));
        let reply = tokio::time::timeout(self.timeout, self.send(send, &mut used)).await;
        if used.is_some() {
            record_time();
        }
        reply.unwrap_or_else(|_| {
            self.replace(used.as_ref(), State::Down(RedisError::Timeout));
            Err(RedisError::Timeout)
        })
    }

    /// Every script is safe to run twice, so a request is sent once more on a new connection.
    async fn send<T, F>(
        &self,
        send: impl Fn(Connection) -> F,
        used: &mut Option<Arc<Connection>>,
    ) -> Result<T, RedisError>
    where
        F: Future<Output = Result<T, RedisError>>,
    {
        let mut may_retry = true;
        loop {
            let connection = used.insert(self.connection().await?);
            match send(Connection::clone(connection)).await {
                Err(RedisError::Unreachable(_)) if may_retry => {
                    self.replace(used.take().as_ref(), State::Reconnecting)
                }
                Err(error @ RedisError::Unreachable(_)) => {
                    self.replace(used.as_ref(), State::Down(error.clone()));
                    return Err(error);
                }
                reply => return reply,
            }
            may_retry = false;
        }
    }

    async fn connection(&self) -> Result<Arc<Connection>, RedisError> {
        loop {
            match &*self.state.borrow() {
                State::Up(connection) => return Ok(connection.clone()),
                State::Down(error) => return Err(error.clone()),
                State::Reconnecting => {}
            }
            self.until(|state| !matches!(state, State::Reconnecting)).await;
        }
    }

    /// Changes the state, unless the connection that failed has been replaced already.
    fn replace(&self, failed: Option<&Arc<Connection>>, next: State) {
        self.state.send_if_modified(|state| {
            let current = match (&*state, failed) {
                (State::Up(connection), Some(failed)) => Arc::ptr_eq(connection, failed),
                (State::Reconnecting, None) => true,
                _ => false,
            };
            if current {
                *state = next;
            }
            current
        });
    }

    /// Drops a connection that works, but leads to the wrong server.
    pub(super) fn reconnect(&self) {
        let current = match &*self.state.borrow() {
            State::Up(connection) => connection.clone(),
            _ => return,
        };
        self.replace(Some(&current), State::Reconnecting);
    }

    /// Why the breaker is open, if it is.
    pub(crate) fn outage(&self) -> Option<RedisError> {
        match &*self.state.borrow() {
            State::Down(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub(super) fn set(&self, connection: Result<Connection, RedisError>) {
        self.state.send_replace(
            connection.map_or_else(State::Down, |connection| State::Up(connection.into())),
        );
    }

    pub(crate) async fn up(&self) {
        self.until(|state| matches!(state, State::Up(_))).await;
    }

    pub(super) async fn lost(&self) {
        self.until(|state| !matches!(state, State::Up(_))).await;
    }

    async fn until(&self, condition: fn(&State) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}
