//! The feed that a config file describes.

use std::path::Path;

use crate::backend::WeakBackend;
use crate::backend::file::GRACE;
use crate::config::{Document, FileError, Table};
use crate::{Backend, FeedError, PostgresFeed};

/// Overrides the file's `postgres`. Empty means that the file starts no feed.
const URL_VARIABLE: &str = "CACHE_POSTGRES_URL";

impl Backend {
    /// Installs and starts the file's feed, or keeps its tables for one that the code starts.
    pub(in crate::backend) async fn follow_tables(&self, path: &Path) -> Result<(), FileError> {
        let Some(feed) = Document::read(path, |root| self.read_feed(root))? else {
            return Ok(());
        };
        let started = match feed.install().await {
            Ok(()) => feed.start().await,
            Err(error) => Err(error),
        };
        match started {
            Ok(running) => drop(self.0.postgres.running.set(running)),
            Err(error) => Document::read(path, |root| Err(blame(root, &error)))?,
        }
        Ok(())
    }

    fn read_feed(&self, root: &Table<'_>) -> Result<Option<PostgresFeed>, FileError> {
        let (mut feed, entries) = (self.postgres_feed(""), root.tables("tables")?);
        if let Some(name) = root.word("feed_name")? {
            feed = feed.name(name.text);
        }
        for entry in &entries {
            entry.only(&["name", "tags"], false)?;
            let (Some(name), Some(tags)) = (entry.word("name")?, entry.words("tags")?) else {
                let usage = "a table needs both `name = \"items\"` and `tags = [\"item:{id}\"]`";
                return Err(entry.error("name", usage));
            };
            feed = feed.table(name.text, tags.iter().map(|tag| tag.text));
            feed.validate().map_err(|error| entry.blame(&error))?;
        }
        let in_file = root.word("postgres")?.map(|url| url.text.to_owned());
        if entries.is_empty() {
            return match in_file {
                Some(_) => Err(root.error("postgres", "add the `[[tables]]` to follow")),
                None => Ok(None),
            };
        }
        let url = std::env::var(URL_VARIABLE).ok().or(in_file).unwrap_or_default();
        if url.trim().is_empty() {
            self.0.postgres.template.get_or_init(|| feed);
            self.warn_unless_followed();
            return Ok(None);
        }
        Ok(Some(feed.at(&url)))
    }

    fn warn_unless_followed(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let backend = WeakBackend::new(self);
        runtime.spawn(async move {
            tokio::time::sleep(GRACE).await;
            if backend.upgrade().is_some_and(|backend| backend.health().feeds.is_empty()) {
                tracing::warn!("no feed follows the [[tables]]; add the `postgres` URL");
            }
        });
    }
}

/// `error`, on the line that it is about.
fn blame(root: &Table<'_>, error: &FeedError) -> FileError {
    let (table, key) = match error {
        FeedError::UnknownTable { table } => (table, "name"),
        FeedError::UnknownColumn { table, .. } => (table, "tags"),
        _ => return root.error("postgres", error.to_string()),
    };
    let is_about = |entry: &&Table<'_>| {
        entry.word("name").is_ok_and(|name| name.is_some_and(|name| name.text == table))
    };
    let entries = root.tables("tables").unwrap_or_default();
    entries.iter().find(is_about).unwrap_or(root).error(key, error.to_string())
}
