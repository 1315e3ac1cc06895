//! The task that runs a feed on one node.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::FeedError;
use super::connection::{Connection, Database};
use super::layout::Survey;
use super::outbox::{Changes, LEASE, Lease, Outbox, Reader, Snapshot};
use super::schema::Schema;
use super::tables::Tables;
use super::wakeup::Wakeup;
use crate::hub::{Hub, Write};
use crate::key::Key;
use crate::node::{TagId, Target};
use crate::{FeedHealth, RedisError};

/// How often each node tries to take or renew the lease, and its holder looks at the catalog.
const TICK: Duration = Duration::from_millis(500);

/// A row that has waited this long may be one that the cursor has passed by.
const OVERDUE: Duration = Duration::from_millis(50);

/// After a failure a node waits for longer than a tick, so that another gets the lease first.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How many invalidations are on their way at once.
const BATCH: usize = 512;

/// Asks for a round on this node, whoever has the lease.
pub(super) type Request = oneshot::Sender<Result<(), FeedError>>;

pub(super) struct Worker {
    hub: Arc<Hub>,
    name: String,
    tables: Tables,
    database: Database,
    schema: Schema,
    reader: Reader,
    connection: Option<Arc<Connection>>,
    report: Arc<Mutex<FeedHealth>>,
    /// Present while this node has the lease.
    wakeup: Option<Wakeup>,
    term: String,
    claimed_at: Instant,
    next_tick: Instant,
    /// What had committed at the last round. It goes back to the start if a row is [`OVERDUE`].
    cursor: Snapshot,
    /// What the last look at the catalog found wrong.
    problem: Option<FeedError>,
    /// Names a table of this node's list that a later `install` has left out.
    uninstalled: Option<FeedError>,
}

impl Worker {
    pub(super) fn new(
        hub: Arc<Hub>,
        name: String,
        tables: Tables,
        database: Database,
        connection: Connection,
    ) -> Self {
        let audience = match &hub.remote {
            Some(remote) => format!("fleet {}", remote.names.fleet()),
            None => format!("process {:016x}", hub.node.id),
        };
        Self {
            reader: Reader { node: format!("{:016x}", hub.node.nonce()), audience },
            report: Arc::new(FeedHealth { name: name.clone(), ..FeedHealth::default() }.into()),
            schema: Schema::of_feed(&name),
            hub,
            name,
            tables,
            database,
            connection: Some(Arc::new(connection)),
            wakeup: None,
            term: String::new(),
            claimed_at: Instant::now(),
            next_tick: Instant::now(),
            cursor: Snapshot::before_all(),
            problem: None,
            uninstalled: None,
        }
    }

    /// Waits out the lease of a process of another audience that has died, and fails if one lives.
    /// Then it applies what is waiting, if this node is the one to do so.
    pub(super) async fn begin(&mut self) -> Result<(), FeedError> {
        let connection = self.connect().await?;
        let mut first_seen = None;
        loop {
            let lease = self.outbox(&connection).claim(&self.reader).await?;
            if lease.is_ours {
                break;
            }
            if *first_seen.get_or_insert_with(|| lease.until.clone()) != lease.until {
                return Err(self.in_use());
            }
            sleep(TICK / 5).await;
        }
        let outcome = self.step(false).await;
        self.settle(outcome.as_ref().err()).await;
        self.hub.feeds.add(&self.report);
        Ok(())
    }

    pub(super) async fn run(mut self, requests: mpsc::Receiver<Request>, stop: CancellationToken) {
        stop.run_until_cancelled(self.work(requests)).await;
        let _ = timeout(RETRY_PAUSE, self.release()).await;
    }

    async fn work(&mut self, mut requests: mpsc::Receiver<Request>) {
        let mut asked = Vec::new();
        loop {
            let outcome = self.step(!asked.is_empty()).await;
            self.settle(outcome.as_ref().err()).await;
            for request in asked.drain(..) {
                let _ = Request::send(request, self.answer(&outcome));
            }
            let wake_at = match outcome {
                Ok(changes) => self.next_round(changes).await,
                Err(_) => Instant::now() + RETRY_PAUSE,
            };
            let rung = async {
                match &self.wakeup {
                    Some(wakeup) => wakeup.rung().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                1.. = requests.recv_many(&mut asked, usize::MAX) => {}
                () = rung => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    /// Does what is due, and gives the number of changes that it applied.
    async fn step(&mut self, is_asked: bool) -> Result<u64, FeedError> {
        let connection = self.connect().await?;
        let is_tick = is_asked || Instant::now() >= self.next_tick;
        if is_tick {
            self.next_tick = Instant::now() + TICK;
            self.claim(&connection).await?;
        }
        if self.wakeup.is_none() && !is_asked {
            self.problem = None;
            return Ok(0);
        }
        if is_tick {
            // Reading from the start also goes through every deleted row that is not vacuumed yet.
            if is_asked || self.report.lock().lag.is_none_or(|lag| lag > OVERDUE) {
                self.cursor = Snapshot::before_all();
            }
            self.check_layout(&connection).await?;
        }
        self.round(&connection).await
    }

    async fn connect(&mut self) -> Result<Arc<Connection>, FeedError> {
        if let Some(open) = self.connection.clone().filter(|open| !open.is_closed()) {
            return Ok(open);
        }
        // After a failover, new transactions can have ids that the cursor has passed.
        (self.next_tick, self.cursor) = (Instant::now(), Snapshot::before_all());
        Ok(self.connection.insert(Arc::new(self.database.connect().await?)).clone())
    }

    async fn claim(&mut self, connection: &Connection) -> Result<(), FeedError> {
        self.claimed_at = Instant::now();
        let Lease { is_held, is_ours, term, installed, backlog, lag_seconds, .. } =
            self.outbox(connection).claim(&self.reader).await?;
        if !is_ours {
            return Err(self.in_use());
        }
        self.term = term;
        self.uninstalled = (self.tables.first_not_in(&installed))
            .map(|table| FeedError::NotInstalled { table: table.into() });
        if is_held != self.wakeup.is_some() {
            self.wakeup = is_held.then(Wakeup::new);
        }
        let mut report = self.report.lock();
        (report.backlog, report.lag) = (backlog, Duration::try_from_secs_f64(lag_seconds).ok());
        Ok(())
    }

    async fn check_layout(&mut self, connection: &Connection) -> Result<(), FeedError> {
        let survey = Survey::take(self.outbox(connection)).await?;
        if survey.differs() {
            let suspects = survey.suspects(self.outbox(connection)).await?;
            if !suspects.is_empty() {
                tracing::info!(feed = self.name, ?suspects, "rows may have changed unseen");
                self.invalidate_tags(Vec::from_iter(suspects), connection).await?;
            }
            survey.save(self.outbox(connection)).await?;
        }
        self.problem = survey.problems().next();
        Ok(())
    }

    async fn round(&mut self, connection: &Connection) -> Result<u64, FeedError> {
        let changes = self.outbox(connection).read(&self.cursor).await?;
        if changes.term != self.term {
            return Err(self.in_use());
        }
        if changes.count > 0 {
            let Changes { tags, patterns, .. } = &changes;
            if !patterns.is_empty() {
                tracing::debug!(feed = self.name, ?patterns, "a bulk change");
            }
            let tags = tags.iter().map(|tag| TagId::Named(Key::of_text(tag)));
            let patterns = patterns.iter().map(|pattern| TagId::of_pattern(pattern));
            self.invalidate_tags(patterns.chain(tags).collect(), connection).await?;
            self.outbox(connection).delete(&self.cursor, &changes).await?;
        }
        self.cursor = changes.snapshot;
        let mut report = self.report.lock();
        (report.backlog, report.lag) = (Some(0), Some(Duration::ZERO));
        Ok(changes.count)
    }

    /// It goes on after a failure, since the other masters of a Cluster may still work.
    async fn invalidate_tags(
        &mut self,
        tags: Vec<TagId>,
        connection: &Connection,
    ) -> Result<(), FeedError> {
        let mut outcome = Ok(());
        for batch in tags.chunks(BATCH) {
            let sends = batch.iter().map(|tag| self.invalidate(tag.clone()));
            outcome = join_all(sends).await.into_iter().fold(outcome, Result::and);
            if outcome.is_ok() && self.claimed_at.elapsed() > LEASE / 3 {
                self.claim(connection).await?;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(outcome?)
    }

    /// Returns once Redis has confirmed it.
    async fn invalidate(&self, tag: TagId) -> Result<(), RedisError> {
        if let Some(unsent) = self.hub.invalidate(Target::Tag(tag), Duration::ZERO, Write::Done) {
            unsent.transmit().await?;
            unsent.confirm(true);
        }
        Ok(())
    }

    /// Recovers from a step's failure, and reports how the feed stands.
    async fn settle(&mut self, failure: Option<&FeedError>) {
        match failure {
            None => {}
            Some(FeedError::Unreachable(_)) => self.connection = None,
            // Another process takes the changes, so nothing that is cached here can be trusted.
            Some(FeedError::InUse { .. }) => drop(self.invalidate(TagId::All).await),
            // Another node may be able to do what this one cannot.
            Some(_) if self.hub.remote.is_some() => self.release().await,
            Some(_) => {}
        }
        if failure.is_some() {
            (self.wakeup, self.next_tick) = (None, Instant::now());
        }

        // In an outage of Redis the nodes fail in turn, and none has recovered between its turns.
        let outage = self.hub.remote.as_ref().and_then(|remote| remote.link.outage());
        let outage = outage.map(FeedError::Redis);
        let error = failure.or(self.problem()).or(outage.as_ref()).map(ToString::to_string);
        let mut report = self.report.lock();
        match (&report.error, &error) {
            (None, Some(error)) => tracing::error!(feed = self.name, error, "a feed has a problem"),
            (Some(_), None) => tracing::info!(feed = self.name, "a feed works again"),
            _ => {}
        }
        (report.working, report.error) = (self.wakeup.is_some(), error);
        if self.connection.is_none() {
            (report.backlog, report.lag) = (None, None);
        }
    }

    fn problem(&self) -> Option<&FeedError> {
        self.uninstalled.as_ref().or(self.problem.as_ref())
    }

    /// A table without its triggers is the one problem that a round does not make up for.
    fn answer(&self, outcome: &Result<u64, FeedError>) -> Result<(), FeedError> {
        match (outcome, self.problem()) {
            (Err(error), _) | (_, Some(error @ FeedError::NotInstalled { .. })) => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    async fn next_round(&mut self, changes: u64) -> Instant {
        let (Some(wakeup), Some(connection)) = (&mut self.wakeup, &self.connection) else {
            return self.next_tick;
        };
        let outbox = Outbox { connection, schema: &self.schema };
        let pause = wakeup.next_pause(changes, &self.database, outbox).await;
        self.next_tick.min(Instant::now() + pause)
    }

    /// If it fails, the lease runs out by itself.
    async fn release(&self) {
        if let Some(connection) = &self.connection {
            let _ = self.outbox(connection).release(&self.reader).await;
        }
    }

    fn outbox<'a>(&'a self, connection: &'a Connection) -> Outbox<'a> {
        Outbox { connection, schema: &self.schema }
    }

    fn in_use(&self) -> FeedError {
        FeedError::InUse { name: self.name.clone() }
    }
}
