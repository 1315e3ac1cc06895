//! A backend from a config file.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Backend, Builder};
use crate::ConnectError;
use crate::config::{Document, FileError, Table, tunings};

/// Overrides the file's `redis`. Empty means no Redis.
const URL_VARIABLE: &str = "CACHE_REDIS_URL";

/// Most caches are made on first use, so an entry cannot be called unmatched at once.
const GRACE: Duration = Duration::from_secs(60);

impl Backend {
    /// The backend that a TOML file describes: on Redis if it has `redis` or the environment has
    /// `CACHE_REDIS_URL`, and otherwise in the process. Its `[caches]` retune caches by name.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), or with the line at which the file is wrong.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self, ConnectError> {
        Self::builder().from_file(path).await
    }

    /// Applies the file's `[caches]` anew. The connection's settings need a restart.
    ///
    /// # Errors
    ///
    /// If the file is wrong, which changes nothing. A backend without a file does nothing.
    pub fn reload(&self) -> Result<(), FileError> {
        let Some(path) = self.0.file.get() else { return Ok(()) };
        Document::read(path, |root| self.retune(root))?;
        let backend = Arc::downgrade(&self.0);
        if let Some(runtime) = tokio::runtime::Handle::try_current()
            .ok()
            .filter(|_| !self.unmatched_overrides().is_empty())
        {
            runtime.spawn(async move {
                tokio::time::sleep(GRACE).await;
                for name in backend
                    .upgrade()
                    .iter()
                    .flat_map(|inner| Self(inner.clone()).unmatched_overrides())
                {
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
        let caches: Vec<_> = roster.caches.iter().filter_map(Weak::upgrade).collect();
        let names: HashSet<&str> = caches.iter().map(|cache| cache.name()).collect();
        roster.tunings.keys().filter(|name| !names.contains(name.as_str())).cloned().collect()
    }

    fn retune(&self, root: &Table<'_>) -> Result<(), FileError> {
        let entries: std::collections::BTreeMap<_, _> = tunings(root)?
            .into_iter()
            .map(|(name, tuning, table)| (name, (tuning, table)))
            .collect();
        let mut roster = self.registry().roster.lock();
        let caches: Vec<_> = roster.caches.iter().filter_map(Weak::upgrade).collect();
        for cache in &caches {
            if let Some((tuning, table)) = entries.get(cache.name()) {
                cache.check(tuning).map_err(|error| table.blame(&error))?;
            }
        }
        roster.tunings = entries.into_iter().map(|(name, (tuning, _))| (name, tuning)).collect();
        for cache in caches {
            cache.tune(roster.tunings.get(cache.name()).unwrap_or(&Default::default()));
        }
        Ok(())
    }
}

impl Builder {
    /// Makes [`from_file`](Self::from_file) use this Redis, whatever the file and the environment
    /// say. It is for a command-line option.
    pub fn override_url(mut self, url: impl Into<String>) -> Self {
        self.url = Some(url.into());
        self
    }

    /// Like [`Backend::from_file`], with these settings where the file has none.
    pub async fn from_file(mut self, path: impl AsRef<Path>) -> Result<Backend, ConnectError> {
        let path = path.as_ref();
        let target = Document::read(path, |root| {
            self =
                root.duration("redis_timeout")?.into_iter().fold(self.clone(), Self::redis_timeout);
            self =
                root.count("max_value_size")?.into_iter().fold(self.clone(), Self::max_value_size);
            self.validate().map_err(|error| root.blame(&error))?;
            let (in_file, in_environment) = (root.word("redis")?, std::env::var(URL_VARIABLE).ok());
            let url = self
                .url
                .as_deref()
                .or(in_environment.as_deref())
                .or(in_file.map(|url| url.text))
                .map(str::trim)
                .filter(|url| !url.is_empty());
            let namespace = root.word("namespace")?.filter(|namespace| !namespace.text.is_empty());
            let Some(url) = url else { return Ok(None) };
            if let (Err(error), None) = (self.server(url), &self.url) {
                return Err(root.error(
                    "redis",
                    if in_environment.is_some() {
                        format!("{URL_VARIABLE} has a {error}")
                    } else {
                        error.to_string()
                    },
                ));
            }
            let namespace = namespace.ok_or_else(|| {
                root.error(
                    "redis",
                    "Redis needs a namespace; add `namespace = \"my-app\"` at the top",
                )
            })?;
            Ok(Some((url.to_owned(), namespace.text.to_owned())))
        })?;
        let backend = match target {
            Some((url, namespace)) => self.connect(&url, &namespace).await?,
            None => Backend::memory(),
        };
        backend.0.file.get_or_init(|| path.into());
        backend.reload()?;
        Ok(backend)
    }
}
