//! The config file. This crate reads its top-level keys, `[caches]` and `[[tables]]`;
//! `cache-tower`, `[[routes]]`.

mod table;

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use toml::de::DeTable;

pub use self::table::{Table, Word};
use crate::policy::Tuning;
use crate::{ConfigError, Policy, Strategy};

const MAX_SIZE: u64 = 4 << 20;

const KEYS: &[&str] = &[
    "redis",
    "namespace",
    "redis_timeout",
    "max_value_size",
    "max_memory",
    "cluster",
    "sentinel",
    "sentinel_user",
    "sentinel_password",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "postgres",
    "feed_name",
    "tables",
    "caches",
    "routes",
];

/// What is wrong with a config file, and where. It never quotes the file, which may hold a password.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{}: {message}", path.display(), line.map_or(String::new(), |line| format!(":{line}")))]
#[non_exhaustive]
pub struct FileError {
    /// The file.
    pub path: PathBuf,
    /// The line, from 1, unless the fault is the whole file's.
    pub line: Option<usize>,
    /// The fault and its fix.
    pub message: String,
}

/// As `Display`, since this is what an error from `main` shows.
impl fmt::Debug for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A config file's text.
pub struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    /// Parses the file, checks what this crate knows of it, and lends its top table to `read`.
    pub fn read<T>(
        path: &Path,
        read: impl FnOnce(&Table<'_>) -> Result<T, FileError>,
    ) -> Result<T, FileError> {
        let whole = |message: String| FileError { path: path.into(), line: None, message };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes))
            .map_err(|error| whole(format!("cannot be read: {error}")))?;
        if bytes.len() as u64 > MAX_SIZE {
            return Err(whole("is larger than the limit of 4 MiB".into()));
        }
        let text = String::from_utf8(bytes)
            .map_err(|_| whole("is not UTF-8 text; save it as UTF-8".into()))?;
        let document = Self { path: path.into(), text };
        let root = DeTable::parse(&document.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            // A no-break space or a curly quote looks right in an editor.
            let found = document.text.get(offset..).and_then(|rest| rest.chars().next());
            let odd = found
                .filter(|found| !found.is_ascii())
                .map(|odd| format!(", but found U+{:04X}", u32::from(odd)));
            document.error_at(
                offset,
                format!("this is not valid TOML: {}{}", error.message(), odd.unwrap_or_default()),
            )
        })?;
        let table = Table { document: &document, entries: root.get_ref(), span: 0..0 };
        table.only(KEYS, false)?;
        tunings(&table)?;
        read(&table)
    }

    fn error_at(&self, offset: usize, message: impl Into<String>) -> FileError {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        FileError { path: self.path.clone(), line: Some(line), message: message.into() }
    }
}

impl fmt::Debug for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Document").field("path", &self.path).finish_non_exhaustive()
    }
}

/// The entries of `[caches]`, each with its table for errors.
pub(crate) fn tunings<'a>(root: &Table<'a>) -> Result<Vec<(String, Tuning, Table<'a>)>, FileError> {
    let Some(caches) = root.table("caches")? else { return Ok(Vec::new()) };
    let mut tunings = Vec::new();
    for name in caches.keys() {
        let usage =
            |_| name.error("each cache has a table of its own, such as `[caches.\"shop::user\"]`");
        let Some(table) = caches.table(name.text).map_err(usage)? else { continue };
        table.only(&[], true)?;
        let tuning = table.tuning()?;
        check_alone(&tuning).map_err(|error| table.blame(&error))?;
        tunings.push((name.text.to_owned(), tuning, table));
    }
    Ok(tunings)
}

/// Finds what would be wrong with any cache, since most are made only when they are first used.
fn check_alone(tuning: &Tuning) -> Result<(), ConfigError> {
    let fits = |strategy: &Strategy| {
        let mut given = cache_options::CACHE
            .iter()
            .filter(|rule| tuning.options().any(|option| option == rule.name));
        given.all(|rule| rule.check_strategy(strategy.as_str()).is_ok())
    };
    let strategy = [Strategy::Lock, Strategy::Refresh, Strategy::Quota].into_iter().find(fits);
    tuning
        .apply(Policy::<()>::new(strategy.unwrap_or(Strategy::Refresh)).ttl(cache_options::LONGEST))
        .map(drop)
}
