//! A backend from a config file.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use super::{Backend, Builder};
use crate::ConnectError;
use crate::config::{Document, FileError, Table, tunings};
use crate::redis::Topology;
use crate::registry;

/// Overrides the file's `redis`. Empty means no Redis.
const URL_VARIABLE: &str = "CACHE_REDIS_URL";

/// Most caches are made on first use, so an entry cannot be called unmatched at once.
pub(super) const GRACE: Duration = Duration::from_secs(60);

impl Backend {
    /// The backend that a TOML file describes: on Redis if it has `redis` or the environment has
    /// `CACHE_REDIS_URL`, and otherwise in the process. Its `[caches]` retune caches by name.
    /// With `postgres` and `[[tables]]`, it installs and starts a feed from that database.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), or with the line at which the file is wrong. A feed that
    /// cannot start is such an error too.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self, ConnectError> {
        Builder::new().from_file(path).await
    }

    /// Applies the file's `[caches]` and `max_memory` anew. The connection's settings and `[[tables]]`
    /// need a restart.
    ///
    /// # Errors
    ///
    /// If the file is wrong, which changes nothing. A backend without a file does nothing.
    pub fn reload(&self) -> Result<(), FileError> {
        let Some(path) = self.0.file.get() else { return Ok(()) };
        Document::read(path, |root| self.retune(root))?;
        let backend = super::WeakBackend::new(self);
        if let Some(runtime) = tokio::runtime::Handle::try_current()
            .ok()
            .filter(|_| !self.unmatched_overrides().is_empty())
        {
            runtime.spawn(async move {
                tokio::time::sleep(GRACE).await;
                for name in backend.upgrade().iter().flat_map(Self::unmatched_overrides) {
                    tracing::warn!(
                        name,
                        "no cache that has been used so far matches this [caches] entry"
                    );
                }
            });
        }
        Ok(())
    }

    /// The names in `[caches]` that no cache has. A function's cache exists from its first use.
    /// They are also logged, a minute after each reading of the file.
    pub fn unmatched_overrides(&self) -> Vec<String> {
        let roster = self.registry().roster.lock();
        let caches = roster.live();
        let names: HashSet<&str> = caches.iter().map(|cache| &**cache.name()).collect();
        roster.tunings.keys().filter(|name| !names.contains(name.as_str())).cloned().collect()
    }

    fn retune(&self, root: &Table<'_>) -> Result<(), FileError> {
        let entries: std::collections::BTreeMap<_, _> = tunings(root)?
            .into_iter()
            .map(|(name, tuning, table)| (name, (tuning, table)))
            .collect();
        let max_memory = root.count("max_memory")?;
        registry::change(&self.registry().roster, |roster| {
            let caches = roster.live();
            for cache in &caches {
                if let Some((tuning, table)) = entries.get(&**cache.name()) {
                    cache.check(tuning).map_err(|error| table.blame(&error))?;
                }
            }
            max_memory.into_iter().for_each(|bytes| self.set_max_memory(bytes));
            roster.tunings =
                entries.into_iter().map(|(name, (tuning, _))| (name, tuning)).collect();
            for cache in caches {
                roster.tune(&*cache);
            }
            Ok(())
        })
    }
}

impl Builder {
    /// Makes [`from_file`](Self::from_file) use this Redis, whatever the file and the environment
    /// say. It is for a command-line option.
    #[cfg(feature = "redis")]
    pub fn override_url(mut self, url: impl Into<String>) -> Self {
        self.url = Some(url.into());
        self
    }

    /// Like [`Backend::from_file`], with these settings where the file has none.
    #[allow(clippy::wrong_self_convention)]
    pub async fn from_file(mut self, path: impl AsRef<Path>) -> Result<Backend, ConnectError> {
        let path = path.as_ref();
        let target = Document::read(path, |root| self.read(root, path))?;
        let backend = match target {
            Some((url, namespace)) => self.connect(&url, &namespace).await?,
            None => Backend::memory(),
        };
        backend.0.file.get_or_init(|| path.into());
        backend.reload()?;
        #[cfg(feature = "postgres")]
        Box::pin(backend.follow_tables(path)).await?;
        Ok(backend)
    }

    /// Takes the file's settings, and gives its URL and namespace if it has Redis.
    fn read(
        &mut self,
        root: &Table<'_>,
        path: &Path,
    ) -> Result<Option<(String, String)>, FileError> {
        #[cfg(not(feature = "postgres"))]
        if let Some(key) = ["postgres", "tables"].into_iter().find(|key| root.has(key)) {
            return Err(
                root.error(key, format!("`{key}` needs the `postgres` feature of cache-core"))
            );
        }
        *self = root.duration("redis_timeout")?.into_iter().fold(self.clone(), Self::redis_timeout);
        *self = root.count("max_value_size")?.into_iter().fold(self.clone(), Self::max_value_size);
        self.validate().map_err(|error| root.blame(&error))?;

        let (in_file, in_environment) = (root.words("redis")?, std::env::var(URL_VARIABLE).ok());
        let urls: Vec<String> = match self.url.as_ref().or(in_environment.as_ref()) {
            Some(urls) => urls.split_whitespace().map(Into::into).collect(),
            None => in_file.iter().flatten().map(|url| url.text.into()).collect(),
        };
        let Some((url, seeds)) = urls.split_first().filter(|(url, _)| !url.is_empty()) else {
            return Ok(None);
        };
        self.redis.seeds.extend_from_slice(seeds);
        self.read_topology(root)?;
        self.read_certificates(root, path.parent().unwrap_or(path))?;
        match (self.server(url), &self.url, in_environment) {
            (Err(error), None, Some(_)) => {
                return Err(root.error("redis", format!("{URL_VARIABLE} has a {error}")));
            }
            (Err(error), None, None) => return Err(root.error("redis", error.to_string())),
            _ => {}
        }
        match root.word("namespace")?.filter(|namespace| !namespace.text.is_empty()) {
            Some(namespace) => Ok(Some((url.clone(), namespace.text.into()))),
            None => Err(root.error(
                "redis",
                "Redis needs a namespace; add `namespace = \"my-app\"` at the top",
            )),
        }
    }

    fn read_topology(&mut self, root: &Table<'_>) -> Result<(), FileError> {
        match (root.flag("cluster")?, root.word("sentinel")?) {
            (Some(true), Some(name)) => {
                return Err(name.error("Redis is either a Cluster or behind Sentinels; remove one"));
            }
            (Some(true), None) => self.redis.topology = Topology::Cluster,
            (_, Some(name)) => self.redis.topology = Topology::Sentinel(name.text.into()),
            _ => {}
        }
        if let Some(password) = root.word("sentinel_password")? {
            let user = root.word("sentinel_user")?.map_or("default", |user| user.text);
            self.redis.sentinel_auth = Some((user.into(), password.text.into()));
        }
        Ok(())
    }

    fn read_certificates(&mut self, root: &Table<'_>, directory: &Path) -> Result<(), FileError> {
        let pem = |key| {
            let read = |name: crate::config::Word<'_>| {
                std::fs::read(directory.join(name.text))
                    .map_err(|error| name.error(format!("`{}` cannot be read: {error}", name.text)))
            };
            root.word(key)?.map(read).transpose()
        };
        self.redis.ca = pem("tls_ca")?.or(self.redis.ca.take());
        match (pem("tls_cert")?, pem("tls_key")?) {
            (Some(certificate), Some(key)) => self.redis.identity = Some((certificate, key)),
            (Some(_), None) => {
                return Err(root.error("tls_cert", "a certificate needs its key; add `tls_key`"));
            }
            (None, Some(_)) => {
                return Err(root.error("tls_key", "a key needs its certificate; add `tls_cert`"));
            }
            (None, None) => {}
        }
        Ok(())
    }
}
