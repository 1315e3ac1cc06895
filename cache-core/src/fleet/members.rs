//! Which nodes are alive, and their reports.
//!
//! A node that serves the admin API reports, and asks all others to. So a fleet in which none does
//! writes nothing, and a worker without an HTTP server is listed all the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, stream};

use super::{FleetReport, NodeReport, Signal, encode, id_text, post, redis_key};
use crate::RedisError;
use crate::clock::{AtomicInstant, Instant};
use crate::key::Key;
use crate::redis::Remote;
use crate::redis::script::{MEMBERS, Request};

/// The chores run each second, so a node reports at every second turn.
const PERIOD: Duration = Duration::from_millis(1500);
/// How long a silent node stays listed, and how long a request to report holds.
const LIFE: Duration = Duration::from_secs(12);
/// The request to report is repeated when no node has made it for this long.
const REQUEST_PERIOD: Duration = Duration::from_secs(3);
/// A large report is sent less often, to stay within this.
const BYTES_PER_SECOND: f64 = 65_536.0;
/// How long the reports that were read serve all who ask.
const REUSE: Duration = Duration::from_millis(500);
const READS_AT_ONCE: usize = 4;

pub(crate) struct Members {
    pub(crate) started: Instant,
    serves_admin: AtomicBool,
    has_left: AtomicBool,
    /// When any node last asked for reports.
    requested: AtomicInstant,
    next_turn: AtomicInstant,
    next_report: AtomicInstant,
    /// Held while this node writes to the list, so that its leaving comes last.
    pub(crate) turn: tokio::sync::Mutex<()>,
    others: tokio::sync::Mutex<(Instant, FleetReport)>,
}

impl Members {
    pub(super) fn new(started: Instant) -> Self {
        let long_ago = || AtomicInstant::new(Instant::LONG_AGO);
        Self {
            started,
            serves_admin: false.into(),
            has_left: false.into(),
            requested: long_ago(),
            next_turn: long_ago(),
            next_report: long_ago(),
            turn: ().into(),
            others: (Instant::LONG_AGO, FleetReport::default()).into(),
        }
    }

    /// Says whether that is news.
    pub(crate) fn note_admin(&self) -> bool {
        !self.serves_admin.swap(true, Relaxed)
    }

    pub(crate) fn note_request(&self, now: Instant) {
        self.requested.advance(now);
    }

    fn was_requested_within(&self, time: Duration, now: Instant) -> bool {
        let requested = self.requested.get();
        requested != Instant::LONG_AGO && now < requested + time
    }

    /// Whether this node reports.
    pub(crate) fn is_wanted(&self, now: Instant) -> bool {
        !self.has_left.load(Relaxed)
            && (self.serves_admin.load(Relaxed) || self.was_requested_within(LIFE, now))
    }

    /// Whether it is time to [`announce`](Self::announce). Only one caller is told so.
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.next_turn.claim(now, now + PERIOD)
    }

    /// Sends this node's report if one is due, and keeps the node listed. Gives Redis's time.
    pub(crate) async fn announce(
        &self,
        remote: &Remote,
        report: impl FnOnce() -> NodeReport,
    ) -> Result<Duration, RedisError> {
        let (id, now) = (id_text(remote.node.id), remote.node.clock.now());
        // On a Cluster, each of the three steps may go to another master, and fail alone.
        if self.serves_admin.load(Relaxed)
            && !self.was_requested_within(REQUEST_PERIOD, now)
            && Signal::Report.send(remote, Key::any()).await.is_ok()
        {
            self.note_request(now);
        }
        if self.next_report.get() <= now {
            let bytes = encode(&report());
            let pause = Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_SECOND);
            if post(remote, &report_key(remote, &id), "r", &bytes, LIFE + 2 * pause).await.is_ok() {
                self.next_report.set(now + pause);
            }
        }
        Ok(run(remote, "j").await?.0)
    }

    /// Stops reporting. Says whether the node may be listed, and so has to [`leave`](Self::leave).
    pub(crate) fn stop(&self) -> bool {
        !self.has_left.swap(true, Relaxed) && self.next_turn.get() != Instant::LONG_AGO
    }

    pub(crate) async fn leave(&self, remote: &Remote) {
        let _turn = self.turn.lock().await;
        // If this fails, the node drops out as a dead one does.
        let _ = run(remote, "x").await;
    }

    /// The other nodes that are listed, each with the time since it was heard from.
    pub(super) async fn list(remote: &Remote) -> Result<Vec<(String, Duration)>, RedisError> {
        let own = id_text(remote.node.id);
        let others = run(remote, "l").await?.1.into_iter().filter(|(id, _)| *id != own);
        Ok(others.map(|(id, silence)| (id, Duration::from_millis(silence))).collect())
    }

    /// The reports of the other nodes.
    pub(crate) async fn others(&self, remote: &Remote) -> FleetReport {
        let mut latest = self.others.lock().await;
        if latest.0 <= remote.node.clock.now() {
            let fleet = read_reports(remote).await.unwrap_or_else(|error| FleetReport {
                error: Some(error),
                ..FleetReport::default()
            });
            *latest = (remote.node.clock.now() + REUSE, fleet);
        }
        latest.1.clone()
    }
}

fn report_key(remote: &Remote, id: &str) -> String {
    redis_key(remote, &format!("report/{id}"))
}

async fn run(remote: &Remote, action: &str) -> Result<(Duration, Vec<(String, u64)>), RedisError> {
    let request = MEMBERS.on(&redis_key(remote, "nodes")).arg(action);
    let (now, members) =
        remote.link.run(&request.arg(id_text(remote.node.id)).millis(LIFE)).await?;
    Ok((Duration::from_millis(now), members))
}

async fn read_reports(remote: &Remote) -> Result<FleetReport, RedisError> {
    let read = async |(id, silence): (String, Duration)| {
        let request = Request::command("HGET").arg(report_key(remote, &id)).arg("r");
        let bytes: Option<Vec<u8>> = remote.link.transfer(&request).await.ok()?;
        Some(Arc::new(NodeReport { silence, ..rmp_serde::from_slice(&bytes?).ok()? }))
    };
    let reads: Vec<_> = Members::list(remote).await?.into_iter().map(read).collect();
    let listed = reads.len();
    let reports: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).collect().await;
    let nodes: Vec<_> = reports.into_iter().flatten().collect();
    Ok(FleetReport { unread: listed - nodes.len(), nodes, error: None })
}
