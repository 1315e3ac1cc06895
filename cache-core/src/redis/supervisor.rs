//! Keeps the connection for requests alive.

use std::time::Duration;

use tokio::time::Instant;

use super::Remote;
use super::client::Connection;
use super::script::PROBE;
use crate::RedisError;

/// Pauses between attempts, which double from 20 ms to a second.
pub(crate) struct Backoff(Duration);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(1);

    pub(crate) fn new() -> Self {
        Self(Duration::from_millis(20))
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
        self.0 = (2 * self.0).min(Self::LONGEST);
    }

    /// Starts afresh after a connection that lasted, and says whether it did.
    pub(super) fn reset_if_stable(&mut self, since: Instant) -> bool {
        let stable = since.elapsed() > Self::LONGEST;
        if stable {
            *self = Self::new();
        }
        stable
    }
}

impl Remote {
    /// A connection that has just run a script, written, and published through every master.
    pub(super) async fn dial(&self) -> Result<Connection, RedisError> {
        let mut connection = self.server.connect().await?;
        let probe = PROBE.on(&self.names.key("probe", "", None));
        let checks = async {
            connection.send::<()>(&probe).await?;
            connection.broadcast(&self.inbox, b"").await
        };
        tokio::time::timeout(2 * self.link.timeout, checks)
            .await
            .unwrap_or(Err(RedisError::Timeout))?;
        Ok(connection)
    }

    pub(super) async fn follow_master(&self) {
        loop {
            self.server.moved().await;
            self.link.reconnect();
            self.moved.notify_waiters();
        }
    }

    pub(super) async fn supervise(&self) {
        let mut backoff = Backoff::new();
        let mut quick_losses = 0;
        loop {
            let connected = Instant::now();
            self.link.lost().await;
            let lost = self.node.clock.now();
            quick_losses = if backoff.reset_if_stable(connected) { 0 } else { quick_losses + 1 };
            if quick_losses > 3 {
                backoff.pause().await;
            }
            let mut reported = false;
            let connection = loop {
                match self.dial().await {
                    Ok(connection) => break connection,
                    Err(error) => {
                        if !std::mem::replace(&mut reported, true) {
                            tracing::warn!(%error, "Redis is down; caching goes on in this process alone");
                        }
                        self.link.set(Err(error));
                        backoff.pause().await;
                    }
                }
            };
            self.outbox.resend_recent(lost);
            self.link.set(Ok(connection));
            if reported {
                tracing::info!("Redis is back");
            }
        }
    }
}
