//! One connection to one server, which closes itself when the server stops answering.
//!
//! The task that reads the socket is also the one that counts its silence, in ticks. A stall of this
//! process stops both, and so never looks like an outage.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, RedisConnectionInfo, RedisResult,
    ServerErrorKind, Value,
};
use tokio_util::sync::CancellationToken;

use super::Request;
use super::error::classify;
use super::socket::{Socket, Traffic};
use crate::RedisError;
use crate::redis::{Lane, MAX_IN_FLIGHT};

/// A timeout is this many ticks of silence.
const TICKS: u8 = 4;

/// The kernel takes some megabytes at once, and does not show how they are getting on.
const LEAST_BULK_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Connection {
    inner: MultiplexedConnection,
    health: Arc<Health>,
}

struct Health {
    traffic: Arc<Traffic>,
    lane: Lane,
    /// Callers who wait for a reply.
    waiting: AtomicUsize,
    silent_ticks: AtomicU8,
    failure: OnceLock<RedisError>,
    closed: CancellationToken,
}

impl Health {
    fn close(&self, why: RedisError) {
        self.failure.get_or_init(|| why);
        self.closed.cancel();
    }

    /// Grows while the server shows signs of life. Only a large request takes long to send.
    fn progress(&self) -> u64 {
        let sent = if self.lane == Lane::Bulk { self.traffic.sent.load(Relaxed) } else { 0 };
        self.traffic.received.load(Relaxed) + sent
    }

    /// Returns once the server has owed a reply for `timeout`, without any progress.
    async fn silence(&self, timeout: Duration) {
        let tick = (timeout / TICKS.into()).max(Duration::from_millis(5));
        let (mut progress, mut ticks) = (self.progress(), 0);
        // The first tick may come just after the request.
        while ticks <= TICKS {
            tokio::time::sleep(tick).await;
            let is_owed = self.traffic.unanswered.load(Relaxed) || self.waiting.load(Relaxed) > 0;
            let before = std::mem::replace(&mut progress, self.progress());
            ticks = if is_owed && progress == before { ticks + 1 } else { 0 };
            self.silent_ticks.store(ticks, Relaxed);
        }
    }
}

/// Counts in [`Health::waiting`] while it lives.
struct Waiting<'a>(&'a Health);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

impl Connection {
    pub(super) async fn start(
        socket: Socket,
        login: &RedisConnectionInfo,
        lane: Lane,
        timeout: Duration,
    ) -> RedisResult<Self> {
        let health = Arc::new(Health {
            traffic: socket.traffic.clone(),
            lane,
            waiting: 0.into(),
            silent_ticks: 0.into(),
            failure: OnceLock::new(),
            closed: CancellationToken::new(),
        });
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(MAX_IN_FLIGHT);
        let (inner, driver) = MultiplexedConnection::new_with_config(login, socket, config).await?;
        let timeout = if lane == Lane::Bulk { timeout.max(LEAST_BULK_TIMEOUT) } else { timeout };
        let watched = health.clone();
        tokio::spawn(async move {
            let mut driver = std::pin::pin!(driver);
            tokio::select! {
                biased;
                () = &mut driver => watched.close(RedisError::Unreachable("the connection was closed".into())),
                () = watched.closed.cancelled() => {}
                () = watched.silence(timeout) => watched.close(RedisError::Timeout),
            }
        });
        Ok(Self { inner, health })
    }

    /// With `asking`, the request is for a slot that is on its way to this server.
    pub(crate) async fn send<T: FromRedisValue>(
        &self,
        request: &Request,
        asking: bool,
    ) -> Result<T, RedisError> {
        let mut reply = match self.command(&request.cmd, asking).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                Box::pin(self.command(&request.with_source(), asking)).await
            }
            reply => reply,
        };
        if let Ok(Value::Array(fields)) = &mut reply
            && matches!(fields.first(), Some(Value::SimpleString(mark)) if mark == "UNSENT")
        {
            let fields = std::mem::take(fields);
            reply = Box::pin(self.publish_unsent(fields)).await;
        }
        let reply = reply.map_err(|error| self.failure().unwrap_or_else(|| classify(error)))?;
        T::from_redis_value(reply)
            .map_err(|_| RedisError::Refused("the reply has an unexpected form".into()))
    }

    /// Sends the notices that a script was not allowed to, as `announce.lua` describes.
    async fn publish_unsent(&self, fields: Vec<Value>) -> RedisResult<Value> {
        type Unsent = (String, Value, Vec<(Vec<u8>, Vec<u8>)>);
        let (_, reply, notices) = Unsent::from_redis_value(Value::Array(fields))?;
        for notice in notices {
            self.command(redis::cmd("PUBLISH").arg(notice), false).await?;
        }
        Ok(reply)
    }

    pub(super) async fn command(&self, cmd: &Cmd, asking: bool) -> RedisResult<Value> {
        self.health.waiting.fetch_add(1, Relaxed);
        let (_waiting, mut inner) = (Waiting(&self.health), self.inner.clone());
        let reply = if asking {
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(cmd.clone());
            Box::pin(inner.send_packed_commands(&both, 0, 2)).await?.pop().unwrap_or(Value::Nil)
        } else {
            inner.send_packed_command(cmd).await?
        };
        match reply {
            error @ Value::ServerError(_) => error.extract_error(),
            reply => Ok(reply),
        }
    }

    /// A number that grows while bytes are moving.
    pub(crate) fn progress(&self) -> u64 {
        self.health.progress()
    }

    /// Whether its timeout has all but run out.
    pub(crate) fn is_silent(&self) -> bool {
        self.health.silent_ticks.load(Relaxed) >= TICKS - 1
    }

    /// Why it was closed, if it was.
    pub(crate) fn failure(&self) -> Option<RedisError> {
        self.health.failure.get().cloned()
    }

    /// Fails every request that is on its way, with this error.
    pub(crate) fn close(&self, why: RedisError) {
        self.health.close(why);
    }

    pub(crate) async fn closed(&self) -> RedisError {
        self.health.closed.cancelled().await;
        self.failure().unwrap_or(RedisError::ShutDown)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.health.closed.cancel();
    }
}
