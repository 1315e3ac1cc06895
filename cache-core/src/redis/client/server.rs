//! Finds Redis and connects to it: one server, a Cluster's masters, or the one that Sentinels name.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::{FutureExt, select_ok};
use futures::stream::{BoxStream, FuturesUnordered, StreamExt};
use redis::aio::PubSub;
use redis::{
    ConnectionAddr, FromRedisValue, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo, Value,
};

use super::error::classify;
use super::socket::Socket;
use super::tls::Tls;
use super::{Connection, Request};
use crate::redis::{ConnectOptions, Endpoint, Lane, SlotRange, Topology};
use crate::{ConnectError, RedisError};

/// How long one attempt to connect or subscribe may take. No caller waits for it but `connect`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Server {
    /// The first URL's credentials and database, which hold for every address.
    login: RedisConnectionInfo,
    sentinel_login: RedisConnectionInfo,
    seeds: Vec<Endpoint>,
    tls: Option<Tls>,
    options: ConnectOptions,
}

/// The address in a URL, whether it asks for TLS, and its credentials and database.
fn parse(url: &str) -> Result<(Endpoint, bool, RedisConnectionInfo), ConnectError> {
    let secure = url.strip_prefix("rediss:").or(url.strip_prefix("valkeys:"));
    let info = secure
        .map_or(url.to_owned(), |rest| format!("redis:{rest}"))
        .into_connection_info()
        .map_err(|error| ConnectError::Url(error.to_string().into()))?;
    let endpoint = match info.addr() {
        ConnectionAddr::Tcp(host, port) => Endpoint::Tcp(host.clone(), *port),
        ConnectionAddr::Unix(path) => Endpoint::Unix(path.clone()),
        _ => return Err(ConnectError::Url("this kind of address is not supported".into())),
    };
    Ok((
        endpoint,
        secure.is_some(),
        info.redis_settings().clone().set_protocol(ProtocolVersion::RESP2),
    ))
}

impl Server {
    pub(crate) fn new(url: &str, options: &ConnectOptions) -> Result<Self, ConnectError> {
        let (first, is_tls, login) = parse(url)?;
        let mut seeds = vec![first];
        for seed in &options.seeds {
            let (seed, its_tls, _) = parse(seed)?;
            if its_tls != is_tls {
                return Err(ConnectError::Url("the URLs have different schemes".into()));
            }
            seeds.push(seed);
        }
        if seeds.len() > 1 && options.topology == Topology::Standalone {
            return Err(ConnectError::Url("several URLs need `cluster` or `sentinel`".into()));
        } else if !is_tls && (options.ca.is_some() || options.identity.is_some()) {
            return Err(ConnectError::Url("certificates need `rediss://`".into()));
        }
        let mut sentinel_login = RedisConnectionInfo::default();
        if let Some((user, password)) = &options.sentinel_auth {
            sentinel_login = sentinel_login.set_username(user).set_password(password);
        }
        let tls = is_tls.then(|| Tls::new(options)).transpose()?;
        Ok(Self { login, sentinel_login, seeds, tls, options: options.clone() })
    }

    pub(crate) fn database(&self) -> i64 {
        self.login.db()
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.options.topology == Topology::Cluster
    }

    async fn login(&self) -> Result<RedisConnectionInfo, RedisError> {
        let Some(source) = &self.options.credentials else { return Ok(self.login.clone()) };
        let (user, password) = source().await.map_err(|problem| {
            RedisError::Unreachable(format!("the credentials could not be had: {problem}").into())
        })?;
        let login = self.login.clone().set_password(password);
        Ok(match user {
            Some(user) => login.set_username(user),
            None => login,
        })
    }

    async fn socket(&self, endpoint: &Endpoint) -> Result<Socket, RedisError> {
        Socket::open(endpoint, self.tls.as_ref()).await.map_err(|error| classify(error.into()))
    }

    async fn open(
        &self,
        endpoint: &Endpoint,
        login: &RedisConnectionInfo,
        lane: Lane,
        timeout: Duration,
    ) -> Result<Connection, RedisError> {
        let start = async {
            Connection::start(self.socket(endpoint).await?, login, lane, timeout)
                .await
                .map_err(classify)
        };
        promptly(start).await
    }

    /// Asks for the credentials, and connects with them.
    pub(crate) async fn connect(
        &self,
        endpoint: &Endpoint,
        lane: Lane,
        timeout: Duration,
    ) -> Result<Connection, RedisError> {
        self.open(endpoint, &self.patient_login().await?, lane, timeout).await
    }

    /// A cloud's token service may take some seconds.
    async fn patient_login(&self) -> Result<RedisConnectionInfo, RedisError> {
        let late = || RedisError::Unreachable("the credentials took over 10 seconds".into());
        tokio::time::timeout(5 * CONNECT_TIMEOUT, self.login()).await.map_err(|_| late())?
    }

    /// Refuses a server that would take a connection, and then refuse most requests.
    pub(crate) async fn check_role(&self, connection: &Connection) -> Result<(), RedisError> {
        let hello: HashMap<String, Value> =
            connection.send(&Request::command("HELLO"), false).await.unwrap_or_default();
        let text =
            |name| hello.get(name).and_then(|value| String::from_redis_value_ref(value).ok());
        match (text("mode").as_deref(), text("role").as_deref(), &self.options.topology) {
            (Some(mode @ ("cluster" | "sentinel")), _, Topology::Standalone) => {
                Err(RedisError::Refused(
                    format!("the server is in {mode} mode; set the `{mode}` option").into(),
                ))
            }
            (_, Some("replica"), Topology::Standalone) => {
                Err(RedisError::Refused("the server is a replica; use its master's URL".into()))
            }
            (_, Some("replica"), _) => {
                Err(RedisError::Unreachable("a failover is under way".into()))
            }
            _ => Ok(()),
        }
    }

    /// The one server, or the master that the first Sentinel to answer names.
    pub(crate) async fn master(&self) -> Result<Endpoint, RedisError> {
        let Topology::Sentinel(name) = &self.options.topology else {
            return Ok(self.seeds[0].clone());
        };
        let ask = |sentinel| async move {
            let connection =
                self.open(sentinel, &self.sentinel_login, Lane::Control, CONNECT_TIMEOUT).await?;
            let request = Request::command("SENTINEL").arg("get-master-addr-by-name").arg(name);
            match connection.send(&request, false).await? {
                Some((host, port)) => Ok(Endpoint::Tcp(host, port)),
                None => Err(RedisError::Refused(
                    format!("the Sentinels know no master called `{name}`").into(),
                )),
            }
        };
        first_success(self.seeds.iter().map(ask).collect()).await
    }

    /// Which master has which of a Cluster's slots. The seeds may all be gone, so it asks `known` too.
    pub(crate) async fn slots(
        &self,
        mut known: Vec<Endpoint>,
    ) -> Result<Vec<SlotRange>, RedisError> {
        known.extend(
            self.seeds.iter().filter(|seed| !known.contains(seed)).cloned().collect::<Vec<_>>(),
        );
        fastrand::shuffle(&mut known);
        let ask = |endpoint| async move {
            let connection = self.connect(endpoint, Lane::Control, CONNECT_TIMEOUT).await?;
            let request = Request::command("CLUSTER").arg("SLOTS");
            let ranges: Vec<Vec<Value>> = connection.send(&request, false).await?;
            let ranges: Vec<_> =
                ranges.iter().filter_map(|range| slot_range(range, endpoint)).collect();
            match ranges.is_empty() {
                true => Err(RedisError::Unreachable("the Cluster has no slots".into())),
                false => Ok(ranges),
            }
        };
        // A few at a time, so that a dead one costs no time and a large Cluster little work.
        let mut outcome = Ok(Vec::new());
        for some in known.chunks(3) {
            outcome = first_success(some.iter().map(ask).collect()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn pubsub(
        &self,
        endpoint: &Endpoint,
        login: &RedisConnectionInfo,
    ) -> Result<PubSub, RedisError> {
        PubSub::new(login, self.socket(endpoint).await?).await.map_err(classify)
    }

    /// The messages on two channels until the connection breaks, each with whether it is on the second.
    pub(crate) async fn subscribe(
        &self,
        endpoint: &Endpoint,
        channels: [&str; 2],
    ) -> Result<BoxStream<'static, (bool, Vec<u8>)>, RedisError> {
        let login = self.patient_login().await?;
        let pubsub = promptly(async {
            let mut pubsub = self.pubsub(endpoint, &login).await?;
            for channel in channels {
                pubsub.subscribe(channel).await.map_err(classify)?;
            }
            Ok(pubsub)
        });
        let second = channels[1].to_owned();
        let open = move |message: redis::Msg| {
            (message.get_channel_name() == second, message.get_payload_bytes().to_vec())
        };
        Ok(pubsub.await?.into_on_message().map(open).boxed())
    }

    /// Returns when a Sentinel says that the master has changed. The old one may go on taking
    /// writes for some seconds, all of which are lost.
    pub(crate) async fn moved(&self) {
        let Topology::Sentinel(name) = &self.options.topology else {
            return std::future::pending().await;
        };
        let is_ours = |message: &redis::Msg| {
            message.get_payload_bytes().split(|byte| *byte == b' ').next() == Some(name.as_bytes())
        };
        loop {
            let switch = async {
                let attempts =
                    self.seeds.iter().map(|seed| self.pubsub(seed, &self.sentinel_login).boxed());
                let mut pubsub = promptly(select_ok(attempts)).await.ok()?.0;
                pubsub.subscribe("+switch-master").await.ok()?;
                let messages = pubsub.into_on_message();
                messages.any(|message| std::future::ready(is_ours(&message))).await.then_some(())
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

/// One item of the reply to `CLUSTER SLOTS`. A server without a host name is on the one that was `asked`.
fn slot_range(fields: &[Value], asked: &Endpoint) -> Option<SlotRange> {
    let endpoint = |server: &Value| {
        let [host, port, ..] = server.as_sequence()? else { return None };
        let host = String::from_redis_value_ref(host).unwrap_or_default();
        Some(asked.neighbour(&host, u16::from_redis_value_ref(port).ok()?))
    };
    let [first, last, master, replicas @ ..] = fields else { return None };
    Some(SlotRange {
        slots: u16::from_redis_value_ref(first).ok()?..=u16::from_redis_value_ref(last).ok()?,
        master: endpoint(master)?,
        replicas: replicas.iter().filter_map(endpoint).collect(),
    })
}

/// Failing that, a refusal if there was one, as it says more than an outage does.
async fn first_success<T>(
    mut attempts: FuturesUnordered<impl Future<Output = Result<T, RedisError>>>,
) -> Result<T, RedisError> {
    let mut failure = RedisError::Timeout;
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(found) => return Ok(found),
            Err(error) if !failure.is_refusal() => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

async fn promptly<T>(
    attempt: impl Future<Output = Result<T, RedisError>>,
) -> Result<T, RedisError> {
    tokio::time::timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or(Err(RedisError::Timeout))
}
