//! Finds Redis and connects to it: one server, a Cluster, or the master that the Sentinels name.

use std::collections::HashSet;
use std::time::Duration;

use futures::future::{FutureExt, select_ok};
use futures::stream::{BoxStream, StreamExt};
use parking_lot::Mutex;
use redis::aio::PubSub;
use redis::cluster::ClusterClientBuilder;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, FromRedisValue,
    IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo, RedisResult, TlsMode, Value,
};

use super::Connection;
use super::error::classify;
use super::tls::Tls;
use crate::redis::link::MAX_IN_FLIGHT;
use crate::redis::{Settings, Topology};
use crate::{ConfigError, ConnectError, RedisError};

/// How long one attempt to connect or subscribe may take. No caller waits for it but `connect`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Server {
    /// The first URL, whose scheme, credentials and database hold for every address.
    info: ConnectionInfo,
    seeds: Vec<ConnectionAddr>,
    /// The nodes that a Cluster had when it was last reached, since the seeds may all be gone.
    learned: Mutex<Vec<ConnectionAddr>>,
    topology: Topology,
    sentinel_auth: RedisConnectionInfo,
    tls: Tls,
}

impl Server {
    pub(crate) fn new(url: &str, settings: &Settings) -> Result<Self, ConnectError> {
        let parse = |url: &str| {
            if url.starts_with("rediss:") && !cfg!(feature = "tls") {
                return Err(ConnectError::Url(
                    "`rediss://` needs the `tls` feature of cache-core".into(),
                ));
            }
            url.into_connection_info().map_err(|error| ConnectError::Url(error.to_string().into()))
        };
        let info = parse(url)?;
        let mut seeds = vec![info.addr().clone()];
        for seed in &settings.seeds {
            seeds.push(parse(seed)?.addr().clone());
        }
        let is_tls = matches!(info.addr(), ConnectionAddr::TcpTls { .. });
        if seeds
            .iter()
            .any(|seed| std::mem::discriminant(seed) != std::mem::discriminant(info.addr()))
        {
            return Err(ConnectError::Url("the URLs have different schemes".into()));
        } else if seeds.len() > 1 && settings.topology == Topology::Standalone {
            return Err(ConnectError::Url("several URLs need `cluster` or `sentinel`".into()));
        } else if !is_tls && (settings.ca.is_some() || settings.identity.is_some()) {
            return Err(ConnectError::Url("certificates need `rediss://`".into()));
        }

        let auth = settings
            .sentinel_auth
            .iter()
            .fold(RedisConnectionInfo::default(), |auth, (user, password)| {
                auth.set_username(user).set_password(password)
            });
        let login = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP2);
        let server = Self {
            info: info
                .set_redis_settings(login)
                .set_tcp_settings(TcpSettings::default().set_nodelay(true)),
            seeds,
            learned: Mutex::default(),
            topology: settings.topology.clone(),
            sentinel_auth: auth,
            tls: Tls::new(settings, is_tls),
        };
        match server.tls.client(server.info.clone()) {
            Ok(_) => Ok(server),
            // The parser's error can quote the key.
            Err(_) => {
                Err(ConfigError::invalid("tls", "has a certificate or a key that is not valid PEM")
                    .into())
            }
        }
    }

    pub(crate) fn database(&self) -> i64 {
        self.info.redis_settings().db()
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.topology == Topology::Cluster
    }

    /// The seeds and the learned nodes, in a random order.
    fn nodes(&self) -> Vec<ConnectionInfo> {
        let learned = self.learned.lock();
        let mut seen = HashSet::new();
        let addresses =
            self.seeds.iter().chain(&*learned).filter(|address| seen.insert(address.to_string()));
        let mut nodes: Vec<_> =
            addresses.map(|address| self.info.clone().set_addr(address.clone())).collect();
        fastrand::shuffle(&mut nodes);
        nodes
    }

    /// The one server, or the current master.
    async fn master(&self) -> RedisResult<Client> {
        let Topology::Sentinel(name) = &self.topology else {
            return self.tls.client(self.info.clone());
        };
        let (login, auth) = (self.info.redis_settings(), &self.sentinel_auth);
        let sentinels = self.nodes().into_iter().map(|node| node.addr().clone());
        let mut builder = SentinelClientBuilder::new(sentinels, name, SentinelServerType::Master)?
            .set_client_to_redis_db(login.db())
            .set_client_to_redis_tcp_settings(self.info.tcp_settings().clone());
        if let Some(user) = login.username() {
            builder = builder.set_client_to_redis_username(user);
        }
        if let Some(password) = login.password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(user) = auth.username() {
            builder = builder.set_client_to_sentinel_username(user);
        }
        if let Some(password) = auth.password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) {
            builder = builder
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_sentinel_tls_mode(TlsMode::Secure);
        }
        self.tls.sentinel(builder).build()?.async_get_client().await
    }

    pub(crate) async fn connect(&self) -> Result<Connection, RedisError> {
        if self.is_cluster() {
            return promptly(self.connect_to_cluster()).await;
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(MAX_IN_FLIGHT);
        let (connection, mode) = promptly(async {
            let mut connection =
                self.master().await?.get_multiplexed_async_connection_with_config(&config).await?;
            let hello: Result<std::collections::HashMap<String, Value>, _> =
                redis::cmd("HELLO").query_async(&mut connection).await;
            Ok((
                connection,
                hello
                    .ok()
                    .and_then(|mut hello| String::from_redis_value(hello.remove("mode")?).ok()),
            ))
        })
        .await?;
        // Either would take a connection, and then refuse most requests.
        match mode.as_deref() {
            Some(mode @ ("cluster" | "sentinel")) => Err(RedisError::Refused(
                format!("the server is in {mode} mode; set the `{mode}` option").into(),
            )),
            _ => Ok(Connection::Single(connection)),
        }
    }

    async fn connect_to_cluster(&self) -> RedisResult<Connection> {
        // The link has the timeout. These retries are for redirects, and must fit within it.
        let builder = ClusterClientBuilder::new(self.nodes())
            .tcp_settings(self.info.tcp_settings().clone())
            .connection_timeout(CONNECT_TIMEOUT / 4)
            .retries(5)
            .min_retry_wait(2)
            .max_retry_wait(20);
        let mut connection =
            Connection::Cluster(self.tls.cluster(builder).build()?.get_async_connection().await?);
        let ranges = Vec::<Vec<Value>>::from_redis_value(
            connection.command(redis::cmd("CLUSTER").arg("SLOTS")).await?,
        )?;
        let nodes = ranges.into_iter().flat_map(|range| range.into_iter().skip(2));
        *self.learned.lock() = nodes.filter_map(|node| self.address_of(node)).collect();
        Ok(connection)
    }

    fn address_of(&self, node: Value) -> Option<ConnectionAddr> {
        let mut fields = node.into_sequence().ok()?.into_iter();
        let mut address = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            *host = String::from_redis_value(fields.next()?)
                .ok()
                .filter(|host| !matches!(host.as_str(), "" | "?"))?;
            *port = u16::from_redis_value(fields.next()?).ok()?;
        }
        Some(address)
    }

    /// The messages on two channels until the connection breaks, each with whether it is on the second.
    pub(crate) async fn subscribe(
        &self,
        first: &str,
        second: &str,
    ) -> Result<BoxStream<'static, (bool, Vec<u8>)>, RedisError> {
        let pubsub = promptly(async {
            let mut pubsub = match self.topology {
                Topology::Cluster => self.any_pubsub(self.nodes()).await?,
                _ => self.master().await?.get_async_pubsub().await?,
            };
            pubsub.subscribe(first).await?;
            pubsub.subscribe(second).await?;
            Ok(pubsub)
        });
        let second = second.to_owned();
        let open = move |message: redis::Msg| {
            (message.get_channel_name() == second, message.get_payload_bytes().to_vec())
        };
        Ok(pubsub.await?.into_on_message().map(open).boxed())
    }

    /// Races a few of the nodes, of which there is at least one, so that a dead one costs no time.
    async fn any_pubsub(&self, nodes: Vec<ConnectionInfo>) -> RedisResult<PubSub> {
        let attempts = nodes
            .into_iter()
            .take(3)
            .map(|node| async { self.tls.client(node)?.get_async_pubsub().await }.boxed());
        Ok(select_ok(attempts).await?.0)
    }

    /// Returns when a Sentinel says that the master has changed. The old one may go on taking
    /// writes for some seconds, all of which are lost.
    pub(crate) async fn moved(&self) {
        let Topology::Sentinel(name) = &self.topology else { return std::future::pending().await };
        let is_ours = |message: &redis::Msg| {
            message.get_payload_bytes().split(|byte| *byte == b' ').next() == Some(name.as_bytes())
        };
        loop {
            let switch = async {
                let sentinels = self
                    .nodes()
                    .into_iter()
                    .map(|node| node.set_redis_settings(self.sentinel_auth.clone()));
                let mut pubsub = promptly(self.any_pubsub(sentinels.collect())).await.ok()?;
                pubsub.subscribe("+switch-master").await.ok()?;
                pubsub
                    .into_on_message()
                    .any(|message| std::future::ready(is_ours(&message)))
                    .await
                    .then_some(())
            };
            // A subscription has no heartbeat here, so none is trusted for long.
            match tokio::time::timeout(Duration::from_secs(60), switch).await {
                Ok(Some(())) => return,
                Ok(None) => tokio::time::sleep(CONNECT_TIMEOUT).await,
                Err(_) => {}
            }
        }
    }
}

async fn promptly<T>(attempt: impl Future<Output = RedisResult<T>>) -> Result<T, RedisError> {
    let outcome = tokio::time::timeout(CONNECT_TIMEOUT, attempt).await;
    outcome.map_err(|_| RedisError::Timeout)?.map_err(classify)
}
