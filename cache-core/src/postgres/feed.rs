//! The description of a feed, and its way into the database.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::error::SqlState;

use super::connection::{Connection, Database};
use super::layout::Survey;
use super::outbox::Outbox;
use super::schema::Schema;
use super::tables::Tables;
use super::worker::Worker;
use super::{FeedError, RunningFeed};
use crate::ConfigError;
use crate::hub::Hub;

/// How long each attempt at a change of the triggers waits for a table's lock, in milliseconds.
/// Writers queue behind it meanwhile. The first attempts give up before PostgreSQL would look for a
/// deadlock, and the later ones last long enough to make autovacuum give way.
const LOCK_TIMEOUTS: [u64; 8] = [200, 500, 500, 500, 2000, 2000, 2000, 2000];

const INSTALL_TIMEOUT: Duration = Duration::from_secs(120);

/// Tables in PostgreSQL whose committed changes invalidate tags.
///
/// It comes from [`Backend::postgres_feed`](crate::Backend::postgres_feed), and needs PostgreSQL 14
/// or later, but no superuser, extension or replication slot.
///
/// ```no_run
/// # async fn example(backend: cache_core::Backend) -> Result<(), cache_core::FeedError> {
/// let feed = backend
///     .postgres_feed("postgres://shop@localhost/shop")
///     .table("items", ["item:{id}", "shelf:{shelf}"]);
/// feed.install().await?;
/// let running = feed.start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct PostgresFeed {
    hub: Arc<Hub>,
    url: String,
    name: String,
    tables: Tables,
}

impl PostgresFeed {
    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        let name = hub.remote.as_ref().map_or("local".into(), |remote| remote.names.fleet());
        Self { hub, url: String::new(), name, tables: Tables::default() }
    }

    pub(crate) fn at(self, url: &str) -> Self {
        Self { url: url.into(), ..self }
    }

    /// Watches a table. A change to a row invalidates the tags of the old row and of the new.
    ///
    /// `table` is `name` or `schema.name`. In a pattern, `{column}` stands for that column's value,
    /// and a row in which it is `NULL` has no such tag. Names keep their case, and take no quotes.
    pub fn table(
        mut self,
        table: impl Into<String>,
        patterns: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        self.tables.add(table.into(), patterns.into_iter().map(Into::into));
        self
    }

    /// Keeps feeds on one database apart: each has its own list of tables and its own outbox.
    /// Default: the backend's namespace, or `local` without Redis.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Makes the outbox and the triggers, and removes this feed's triggers from tables that are no
    /// longer listed. Any number of nodes may run it, at every start.
    ///
    /// # Errors
    ///
    /// On an unknown table or column, a missing right, or a table that stays locked for about 15
    /// seconds. Nothing has then been changed.
    pub async fn install(&self) -> Result<(), FeedError> {
        self.validate()?;
        let connection = Database::new(&self.url)?.connect().await?;
        self.check_columns(&connection).await?;
        change_schema(&connection, &self.sql()).await
    }

    /// What [`install`](Self::install) runs, as one statement for your own migrations.
    pub fn sql(&self) -> String {
        self.schema().install(&self.tables)
    }

    /// Removes all that [`install`](Self::install) made, with the changes that are still waiting.
    ///
    /// # Errors
    ///
    /// On a missing right, or a table that stays locked.
    pub async fn uninstall(&self) -> Result<(), FeedError> {
        change_schema(&Database::new(&self.url)?.connect().await?, &self.uninstall_sql()).await
    }

    /// What [`uninstall`](Self::uninstall) runs.
    pub fn uninstall_sql(&self) -> String {
        self.schema().uninstall()
    }

    /// Starts to apply changes, beginning with those that are waiting. Call it on every node: one
    /// works at a time, and another takes over within four seconds of its death.
    ///
    /// # Errors
    ///
    /// If PostgreSQL is out of reach, a table or a column is unknown, a right is missing, or a
    /// pattern is not installed. Without Redis, a second process gets [`FeedError::InUse`].
    /// Later failures are retried, and show in [`Backend::health`](crate::Backend::health).
    pub async fn start(&self) -> Result<RunningFeed, FeedError> {
        self.validate()?;
        let database = Database::new(&self.url)?;
        let connection = database.connect().await?;
        self.check_installed(&connection).await?;
        let mut worker = Worker::new(
            self.hub.clone(),
            self.name.clone(),
            self.tables.clone(),
            database,
            connection,
        );
        Box::pin(worker.begin()).await?;
        Ok(RunningFeed::spawn(self.hub.clone(), worker))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.tables.validate()
    }

    fn schema(&self) -> Schema {
        Schema::of_feed(&self.name)
    }

    async fn check_columns(&self, connection: &Connection) -> Result<(), FeedError> {
        for table in self.tables.names() {
            let sql = self.schema().fill(include_str!("sql/columns.sql"), &[("table", table)]);
            let Some(known) = connection.query::<Option<Vec<String>>>(&sql).await? else {
                return Err(FeedError::UnknownTable { table: table.into() });
            };
            for column in self.tables.columns(table) {
                if !known.iter().any(|name| name == column) {
                    let (table, column) = (table.into(), column.into());
                    return Err(FeedError::UnknownColumn { table, column });
                }
            }
        }
        Ok(())
    }

    /// More may be installed than this node lists, as during a deploy.
    async fn check_installed(&self, connection: &Connection) -> Result<(), FeedError> {
        let schema = &self.schema();
        let sql = schema.fill(include_str!("sql/installed.sql"), &[]);
        let installed = match connection.query(&sql).await {
            Err(error) if error.has_code(&SqlState::UNDEFINED_TABLE) => Tables::default(),
            outcome => outcome?,
        };
        if let Some(table) = self.tables.first_not_in(&installed) {
            self.check_columns(connection).await?;
            return Err(FeedError::NotInstalled { table: table.into() });
        }
        let survey = Survey::take(Outbox { connection, schema }).await?;
        let problem = survey.problems().find(|problem| match problem {
            FeedError::UnknownColumn { table, column } => {
                self.tables.columns(table).contains(&column.as_str())
            }
            FeedError::UnknownTable { table } | FeedError::NotInstalled { table } => {
                self.tables.names().any(|name| name == table)
            }
            _ => true,
        });
        problem.map_or(Ok(()), Err)
    }
}

async fn change_schema(connection: &Connection, sql: &str) -> Result<(), FeedError> {
    let mut outcome = Ok(());
    for millis in LOCK_TIMEOUTS {
        let sql = format!(
            "set local synchronous_commit to default; set local lock_timeout = {millis};\n{sql}"
        );
        outcome = connection.execute_within(INSTALL_TIMEOUT, &sql).await;
        let was_blocked = outcome.as_ref().is_err_and(|error| {
            error.has_code(&SqlState::LOCK_NOT_AVAILABLE)
                || error.has_code(&SqlState::T_R_DEADLOCK_DETECTED)
        });
        if !was_blocked {
            break;
        }
        tokio::time::sleep(Duration::from_millis(millis / 2)).await;
    }
    outcome
}

/// Without the URL, which may hold a password.
impl fmt::Debug for PostgresFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresFeed")
            .field("name", &self.name)
            .field("tables", &self.tables)
            .finish_non_exhaustive()
    }
}
