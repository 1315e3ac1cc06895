//! Connections to Redis, through the `redis` crate.

use std::time::Duration;

use futures::stream::{BoxStream, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Cmd, ErrorKind, IntoConnectionInfo, ServerErrorKind, Value};

use super::script::Request;
use crate::{ConnectError, RedisError};

/// How long one attempt to connect or subscribe may take. No caller waits for it but `connect`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Server(redis::Client);

#[derive(Clone)]
pub(super) struct Connection(MultiplexedConnection);

impl Server {
    pub(crate) fn new(url: &str) -> Result<Self, ConnectError> {
        let bad_url = |error: redis::RedisError| ConnectError::Url(error.to_string().into());
        let info = url.into_connection_info().map_err(bad_url)?;
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        redis::Client::open(info).map(Self).map_err(bad_url)
    }

    pub(super) fn database(&self) -> i64 {
        self.0.get_connection_info().redis_settings().db()
    }

    pub(super) async fn connect(&self) -> Result<Connection, RedisError> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(super::link::MAX_IN_FLIGHT);
        promptly(self.0.get_multiplexed_async_connection_with_config(&config)).await.map(Connection)
    }

    /// The messages on these channels, until the connection breaks.
    pub(super) async fn subscribe(
        &self,
        channels: [&str; 2],
    ) -> Result<BoxStream<'static, redis::Msg>, RedisError> {
        promptly(async {
            let mut pubsub = self.0.get_async_pubsub().await?;
            for channel in channels {
                pubsub.subscribe(channel).await?;
            }
            Ok(pubsub.into_on_message().boxed())
        })
        .await
    }
}

async fn promptly<T>(
    attempt: impl Future<Output = redis::RedisResult<T>>,
) -> Result<T, RedisError> {
    let outcome = tokio::time::timeout(CONNECT_TIMEOUT, attempt).await;
    outcome.map_err(|_| RedisError::Timeout)?.map_err(classify)
}

impl Connection {
    pub(super) async fn send(&mut self, request: &Request) -> Result<Value, RedisError> {
        match self.send_command(&request.cmd).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.send_command(&request.with_source()).await
            }
            reply => reply,
        }
        .map_err(classify)
    }

    async fn send_command(&mut self, cmd: &Cmd) -> redis::RedisResult<Value> {
        match self.0.send_packed_command(cmd).await? {
            error @ Value::ServerError(_) => error.extract_error(),
            reply => Ok(reply),
        }
    }
}

/// Goes by the text, since an error from inside a script arrives as a plain `ERR` on Redis 6.2.
fn classify(error: redis::RedisError) -> RedisError {
    const DENIALS: [&str; 6] = [
        "NOAUTH",
        "WRONGPASS",
        "NOPERM",
        "no permissions",
        "user executing the script",
        "ACL failure",
    ];
    const OUTAGES: [&str; 7] = [
        "MISCONF",
        "NOREPLICAS",
        "READONLY",
        "LOADING",
        "MASTERDOWN",
        "BUSY ",
        "max number of clients",
    ];

    let text = match error.code() {
        Some(code) => format!("{code} {}", error.detail().unwrap_or_default()),
        None => error.to_string(),
    };
    let mentions = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if error.kind() == ErrorKind::AuthenticationFailed || mentions(&DENIALS) {
        RedisError::Denied(text.into())
    } else if error.is_io_error() || error.kind() == ErrorKind::Parse || mentions(&OUTAGES) {
        RedisError::Unreachable(text.into())
    } else {
        RedisError::Refused(text.into())
    }
}
