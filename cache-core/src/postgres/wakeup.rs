//! Tells the working node when to read the outbox. Only the delay depends on this.
//!
//! A transaction that has sent a `NOTIFY` commits under a lock on the whole server. So writers send
//! one only while the feed *sleeps*, which it shows by holding an advisory lock. While changes come
//! thick it stays awake, and polls. A writer that sends none shares the lock until it commits, so the
//! feed cannot fall asleep on it.
//!
//! Behind a transaction pooler neither `LISTEN` nor a session's lock works. The feed therefore sleeps
//! only once a notification of its own has arrived, and otherwise always polls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::FeedError;
use super::connection::{Connection, Database};
use super::outbox::Outbox;
use super::schema::Schema;

const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(50);

/// After a round the feed waits one [`SHORTEST_POLL`] for each change that it found, up to this many.
/// A round's fixed cost is then spread over more changes, just when the database is busy.
const MAX_PACE: u64 = 10;

/// Changes that are closer together than this keep the feed awake.
const BUSY: Duration = Duration::from_millis(10);

/// How long the feed waits for its own notification, and how long it then polls before it tries again.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_PERIOD: Duration = Duration::from_secs(600);

/// The listener shows this often that it is alive. PostgreSQL ends it after three times as long, so
/// that a node that hangs does not keep the lock.
const PING_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Wakeup {
    listener: Option<Listener>,
    listen_at: Instant,
    last_change: Instant,
    bell: Arc<Notify>,
}

struct Listener {
    connection: Connection,
    has_heard_probe: Arc<AtomicBool>,
    is_asleep: bool,
    last_used: Instant,
}

impl Wakeup {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { listener: None, listen_at: now, last_change: now, bell: Arc::default() }
    }

    pub(super) async fn rung(&self) {
        self.bell.notified().await;
    }

    /// Says how long to wait after a round, unless the bell rings first.
    pub(super) async fn next_pause(
        &mut self,
        changes: u64,
        database: &Database,
        outbox: Outbox<'_>,
    ) -> Duration {
        // A pause and a round together can take longer than `BUSY`, however fast the changes come.
        let (is_busy, found_changes) =
            (changes > 1 || self.last_change.elapsed() < BUSY, changes > 0);
        if found_changes {
            self.last_change = Instant::now();
        }
        let shortest = SHORTEST_POLL * changes.clamp(1, MAX_PACE) as u32;
        let poll = (self.last_change.elapsed() / 2).clamp(shortest, LONGEST_POLL);
        match self.sleep_if_idle(is_busy, found_changes, database, outbox).await {
            Ok(pause) => pause.unwrap_or(poll),
            Err(error) => {
                tracing::debug!(%error, "the feed polls until it can listen again");
                (self.listener, self.listen_at) = (None, Instant::now() + PROBE_TIMEOUT);
                poll
            }
        }
    }

    /// Gives `None` if the feed stays awake.
    async fn sleep_if_idle(
        &mut self,
        is_busy: bool,
        found_changes: bool,
        database: &Database,
        outbox: Outbox<'_>,
    ) -> Result<Option<Duration>, FeedError> {
        let Some(listener) = self.listener.as_mut().filter(|it| !it.connection.is_closed()) else {
            if Instant::now() >= self.listen_at {
                self.listen_at = Instant::now() + PROBE_PERIOD;
                self.listener = Listener::start(database, outbox, self.bell.clone()).await?;
            }
            return Ok(None);
        };
        if !listener.has_heard_probe.load(Relaxed) {
            if listener.last_used.elapsed() > PROBE_TIMEOUT {
                tracing::info!(
                    "notifications do not arrive, as behind a pooler, so the feed polls"
                );
                self.listener = None;
            }
            return Ok(None);
        }
        self.listen_at = Instant::now();
        if listener.last_used.elapsed() > PING_PERIOD {
            listener.query("select 'true'").await?;
        }
        match (listener.is_asleep, is_busy) {
            (true, true) if found_changes => listener.wake(outbox.schema).await.map(|()| None),
            (true, _) => Ok(Some(PING_PERIOD)),
            (false, true) => Ok(None),
            (false, false) => {
                listener.try_to_sleep(outbox.schema).await?;
                // A writer may have committed between the last round and the lock.
                Ok(listener.is_asleep.then_some(Duration::ZERO))
            }
        }
    }
}

impl Listener {
    /// Gives `None` on a server with two-phase commits, since a transaction that has sent a `NOTIFY`
    /// cannot be prepared.
    async fn start(
        database: &Database,
        outbox: Outbox<'_>,
        bell: Arc<Notify>,
    ) -> Result<Option<Self>, FeedError> {
        let two_phase = "select to_json(current_setting('max_prepared_transactions') <> '0')";
        if outbox.connection.query(two_phase).await? {
            return Ok(None);
        }
        let (channel, probe) = (&outbox.schema.name, fastrand::u64(..).to_string());
        let notify = format!("notify {channel}, '{probe}'");
        let has_heard_probe = Arc::new(AtomicBool::new(false));
        let heard = has_heard_probe.clone();
        let connection = database
            .connect_with(move |payload| {
                heard.fetch_or(payload == probe, Relaxed);
                bell.notify_one();
            })
            .await?;
        connection.execute(&format!("listen {channel}")).await?;
        outbox.connection.execute(&notify).await?;
        Ok(Some(Self { connection, has_heard_probe, is_asleep: false, last_used: Instant::now() }))
    }

    async fn try_to_sleep(&mut self, schema: &Schema) -> Result<(), FeedError> {
        let sql = format!(
            "set idle_session_timeout = {}; select to_json(pg_try_advisory_lock({}))",
            3 * PING_PERIOD.as_millis(),
            schema.lock
        );
        self.is_asleep = self.query(&sql).await?;
        Ok(())
    }

    async fn wake(&mut self, schema: &Schema) -> Result<(), FeedError> {
        self.is_asleep = false;
        self.query(&format!("select to_json(pg_advisory_unlock({}))", schema.lock)).await.map(drop)
    }

    async fn query(&mut self, sql: &str) -> Result<bool, FeedError> {
        self.last_used = Instant::now();
        self.connection.query(sql).await
    }
}
