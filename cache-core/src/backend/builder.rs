//! The settings of a backend on Redis.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Backend;
use crate::clock::Clock;
use crate::node::Node;
use crate::policy::check_duration;
use crate::redis::{ConnectOptions, Remote, Server, Topology};
use crate::{ConfigError, ConnectError};

pub(super) const MAX_VALUE_SIZE: usize = 8 << 20;

/// Makes a [`Backend`] on Redis.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn start() -> Result<(), cache_core::ConnectError> {
/// let backend = cache_core::Backend::builder()
///     .redis_timeout(Duration::from_millis(100))
///     .connect("redis://127.0.0.1:6379", "shop")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    redis_timeout: Duration,
    max_value_size: usize,
    pub(super) redis: ConnectOptions,
    #[cfg(feature = "config")]
    pub(super) url: Option<String>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            redis_timeout: Duration::from_millis(250),
            max_value_size: MAX_VALUE_SIZE,
            redis: ConnectOptions::default(),
            #[cfg(feature = "config")]
            url: None,
        }
    }

    /// How long Redis may take to answer before it counts as down. Default: 250 ms.
    pub fn redis_timeout(mut self, timeout: Duration) -> Self {
        self.redis_timeout = timeout;
        self
    }

    /// The size in bytes of the largest value that goes to Redis; a larger one is not cached.
    /// Default: 8 MiB. Redis allows 512 MiB.
    pub fn max_value_size(mut self, bytes: usize) -> Self {
        self.max_value_size = bytes;
        self
    }

    /// The URL is that of a node of a Redis Cluster, which tells of the others.
    pub fn cluster(mut self) -> Self {
        self.redis.topology = Topology::Cluster;
        self
    }

    /// The URL's address is that of a Sentinel, which watches the master of this name. Its user,
    /// password and database are for the master.
    pub fn sentinel(mut self, master: impl Into<String>) -> Self {
        self.redis.topology = Topology::Sentinel(master.into());
        self
    }

    /// The credentials for the Sentinels themselves. With a plain `requirepass`, the user is `default`.
    pub fn sentinel_auth(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.redis.sentinel_auth = Some((user.into(), password.into()));
        self
    }

    /// The URLs of further Cluster nodes or Sentinels, for when the first is down. Only their
    /// addresses count.
    pub fn seeds(mut self, urls: impl IntoIterator<Item: Into<String>>) -> Self {
        self.redis.seeds = urls.into_iter().map(Into::into).collect();
        self
    }

    /// Asks `provide` for the password on each new connection, for tokens that rotate.
    ///
    /// ```
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let builder = cache_core::Backend::builder().credentials(|| fetch_token());
    /// ```
    #[cfg(feature = "redis")]
    pub fn credentials<F>(mut self, provide: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: crate::Credentials> + Send + 'static,
    {
        self.redis.credentials = Some(Arc::new(move || {
            Box::pin(futures::FutureExt::map(provide(), crate::Credentials::into_login))
        }));
        self
    }

    /// With `rediss://`, trusts these certificates, in PEM, instead of the system's.
    #[cfg(feature = "tls")]
    pub fn tls_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.redis.ca = Some(pem.into());
        self
    }

    /// With `rediss://`, shows this certificate to a server that asks for one. Both are in PEM.
    #[cfg(feature = "tls")]
    pub fn tls_identity(
        mut self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.redis.identity = Some((certificate.into(), key.into()));
        self
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if !(1..=512 << 20).contains(&self.max_value_size) {
            return Err(ConfigError::invalid("max_value_size", "must be from 1 byte to 512 MiB"));
        }
        check_duration(&cache_options::REDIS_TIMEOUT, self.redis_timeout)
    }

    pub(super) fn server(&self, url: &str) -> Result<Server, ConnectError> {
        Server::new(url, &self.redis)
    }

    /// Like [`Backend::connect`], with these settings.
    pub async fn connect(self, url: &str, namespace: &str) -> Result<Backend, ConnectError> {
        self.validate()?;
        if namespace.trim().is_empty() {
            return Err(ConfigError::invalid(
                "namespace",
                "is empty; use the name of your application",
            )
            .into());
        }
        let server = self.server(url)?;
        let node = Arc::new(Node::new(Clock::System));
        let remote = Remote::connect(node.clone(), server, namespace, self.redis_timeout).await?;
        let backend = Backend::new(node, Some(remote), self.max_value_size);
        backend.member().join().await;
        super::current::HAS_CONNECTED.store(true, std::sync::atomic::Ordering::Relaxed);
        Ok(backend)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("redis_timeout", &self.redis_timeout)
            .field("topology", &self.redis.topology)
            .finish_non_exhaustive()
    }
}
