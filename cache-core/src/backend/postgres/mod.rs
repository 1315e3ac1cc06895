//! Makes a backend's feeds from PostgreSQL, in code and from the config file.

#[cfg(feature = "config")]
mod file;

use std::sync::OnceLock;

use super::Backend;
use crate::PostgresFeed;

/// What the config file says of PostgreSQL.
#[derive(Default)]
pub(super) struct FromFile {
    /// The feed of a file that leaves the URL to the code.
    template: OnceLock<PostgresFeed>,
    #[cfg(feature = "config")]
    running: OnceLock<crate::RunningFeed>,
}

impl Backend {
    /// A feed from the database at `url`, whose committed changes invalidate tags on every node.
    ///
    /// The URL is `postgres://user:password@host/database`, or `key=value` pairs. If the config file
    /// has `[[tables]]` and no `postgres` URL, the feed begins with those tables.
    ///
    /// ```no_run
    /// # async fn example(backend: cache_core::Backend, url: String) -> Result<(), cache_core::FeedError> {
    /// let feed = backend.postgres_feed(&url).table("items", ["item:{id}"]);
    /// feed.install().await?;
    /// let running = feed.start().await?;
    /// # Ok(()) }
    /// ```
    pub fn postgres_feed(&self, url: &str) -> PostgresFeed {
        match self.0.postgres.template.get() {
            Some(template) => template.clone().at(url),
            None => PostgresFeed::new(self.hub().clone()).at(url),
        }
    }

    /// The feed that [`from_file`](Self::from_file) started, if it started one.
    #[cfg(feature = "config")]
    pub fn configured_feed(&self) -> Option<&crate::RunningFeed> {
        self.0.postgres.running.get()
    }
}
