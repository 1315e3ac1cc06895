//! A connection to PostgreSQL that also works through a transaction pooler.
//!
//! Each request is one message and one transaction. It prepares no statement and leaves no setting
//! behind, and a client that hangs holds no lock.

use std::future::poll_fn;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_postgres::{AsyncMessage, Client, Config, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use super::FeedError;
use super::tls::{self, Tls};

/// How long PostgreSQL may take to answer before the connection counts as dead.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Under a stricter default isolation, the feed's reads could make writers fail. What the feed
/// writes may be lost in a crash, which only repeats some work.
const SETTINGS: &str = "set transaction isolation level read committed; \
    set local synchronous_commit = off; set local jit = off; set local lock_timeout = '4s';";

/// Where PostgreSQL is.
pub(super) struct Database {
    config: Config,
    tls: Tls,
}

impl Database {
    pub(super) fn new(url: &str) -> Result<Self, FeedError> {
        let (mut config, files) = super::url::parse(url)?;
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(TIMEOUT);
        }
        Ok(Self { tls: tls::connector(config.get_ssl_mode(), &files)?, config })
    }

    pub(super) async fn connect(&self) -> Result<Connection, FeedError> {
        self.connect_with(|_| {}).await
    }

    /// `hear` is given the payload of each notification.
    #[cfg_attr(not(feature = "tls"), expect(clippy::clone_on_copy))]
    pub(super) async fn connect_with(
        &self,
        hear: impl Fn(&str) + Send + 'static,
    ) -> Result<Connection, FeedError> {
        // The client's own timeout is for each host, and does not cover the login.
        let for_each_host = self.config.get_connect_timeout().copied().unwrap_or(TIMEOUT);
        let limit = for_each_host.saturating_mul(self.config.get_hosts().len().max(1) as u32);
        let (client, mut socket) = timeout(limit, Box::pin(self.config.connect(self.tls.clone())))
            .await
            .map_err(|_| FeedError::silence())?
            .map_err(FeedError::from_client)?;
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| socket.poll_message(cx)).await {
                if let AsyncMessage::Notification(notification) = message {
                    hear(notification.payload());
                }
            }
        });
        Ok(Connection { client, _driver: AbortOnDropHandle::new(driver) })
    }
}

pub(super) struct Connection {
    client: Client,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub(super) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub(super) async fn execute(&self, sql: &str) -> Result<(), FeedError> {
        self.execute_within(TIMEOUT, sql).await
    }

    pub(super) async fn execute_within(&self, limit: Duration, sql: &str) -> Result<(), FeedError> {
        self.send(limit, sql).await.map(drop)
    }

    /// Runs statements of which the last gives one value, in JSON.
    pub(super) async fn query<T: DeserializeOwned>(&self, sql: &str) -> Result<T, FeedError> {
        let messages = self.send(TIMEOUT, sql).await?;
        let json = messages.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?,
            _ => None,
        });
        serde_json::from_str(json.unwrap_or("null")).map_err(|_| FeedError::Refused {
            code: "XX001".into(),
            message: "the feed's own tables are damaged; run `uninstall` and `install`".into(),
        })
    }

    async fn send(&self, limit: Duration, sql: &str) -> Result<Vec<SimpleQueryMessage>, FeedError> {
        timeout(limit, self.client.simple_query(&format!("{SETTINGS}\n{sql}")))
            .await
            .map_err(|_| FeedError::silence())?
            .map_err(FeedError::from_client)
    }
}
