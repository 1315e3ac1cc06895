//! The last quarter of an hour, in steps of ten seconds.
//!
//! Each node records its own steps, and adds each to the fleet's sums in Redis once it has ended.
//! So the sums do not grow with the number of nodes, and keep the work of one that has died. Steps
//! go by Redis's clock. If Redis loses the sums, the nodes add their steps again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::activity::MAX_SERIES;
use super::{Activity, id_text, redis_key, send};
use crate::RedisError;
use crate::clock::{Clock, Instant};
use crate::redis::Remote;
use crate::redis::script::{HISTORY, Request};

const STEP: Duration = Duration::from_secs(10);
const STEPS: u64 = 90;
/// One more is kept than is shown, since the latest is shown only once it has settled.
const KEPT: u64 = STEPS + 1;
/// The steps that make "the last minute", besides the one that is under way.
const RECENT_STEPS: u64 = 6;
/// How long after its end every node has added a step.
const SETTLING: Duration = Duration::from_secs(3);
/// After a longer pause, the growth of the totals cannot be put down to one step.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What was done in the last quarter of an hour.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History {
    /// The length of a step.
    pub step: Duration,
    /// When the last step ended.
    pub end: SystemTime,
    /// The oldest first. A step for which no node reported is `None`.
    pub steps: Vec<Option<Activity>>,
    /// Why this is one node's history and not the fleet's, if that is so.
    pub error: Option<RedisError>,
}

pub(crate) struct Recorder {
    clock: Clock,
    state: Mutex<State>,
    /// The fleet's history as it was last read, and until when that serves all who ask.
    read: tokio::sync::Mutex<Option<(Instant, Arc<History>)>>,
}

struct State {
    /// A moment on this node's clock, and the time since 1970 that it was.
    anchor: (Instant, Duration),
    /// The totals at the last sample, and its time.
    totals: Option<(Instant, Activity)>,
    steps: BTreeMap<u64, Activity>,
    /// The latest step that is in the fleet's sums.
    added: Option<u64>,
    /// How often Redis had lost writes when that was last looked at.
    losses: usize,
}

impl State {
    fn step_at(&self, time: Instant) -> u64 {
        // `time` may be on either side of the anchor, and a negative difference is zero.
        let (anchor, since_1970) = self.anchor;
        (since_1970 + (time - anchor)).saturating_sub(anchor - time).as_secs() / STEP.as_secs()
    }
}

impl Recorder {
    pub(super) fn new(clock: Clock) -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A clock that was never set must still leave room for a history before it.
        let anchor = (clock.now(), since_1970.max(2 * KEPT as u32 * STEP));
        let state = State { anchor, totals: None, steps: BTreeMap::new(), added: None, losses: 0 };
        Self { clock, state: state.into(), read: None.into() }
    }

    pub(crate) fn set_time(&self, since_1970: Duration) {
        self.state.lock().anchor = (self.clock.now(), since_1970.max(2 * KEPT as u32 * STEP));
    }

    /// Records the growth of the node's `totals` since the last sample. `levels` gives what is
    /// measured by looking, for the time that has passed.
    pub(crate) fn sample(&self, totals: Activity, levels: impl FnOnce(Duration) -> Activity) {
        let (now, mut state) = (self.clock.now(), self.state.lock());
        let current = state.step_at(now);
        // A late reply from Redis can set the clock back a little.
        state.steps.retain(|step, _| (current - KEPT..=current + 1).contains(step));
        if let Some((then, earlier)) = state.totals.take()
            && now - then < LONGEST_PAUSE
        {
            let step = state.steps.entry(current).or_default();
            step.extend(&Activity { span: now - then, ..totals.since(&earlier) });
            step.extend(&levels(now - then));
        }
        state.totals = Some((now, totals));
    }

    pub(crate) fn recent(&self) -> Activity {
        let (mut recent, state) = (Activity::default(), self.state.lock());
        for (_, step) in state.steps.range(state.step_at(self.clock.now()) - RECENT_STEPS..) {
            recent.extend(step);
        }
        recent
    }

    /// Adds the steps that have ended to the fleet's sums.
    pub(crate) async fn share(&self, remote: &Remote) -> Result<(), RedisError> {
        {
            let (mut state, losses) = (self.state.lock(), remote.outbox.losses());
            if std::mem::replace(&mut state.losses, losses) != losses {
                state.added = None;
            }
        }
        while let Some((step, request, size)) = self.next_request(remote) {
            send(remote, &request, size).await?;
            self.state.lock().added = Some(step);
        }
        Ok(())
    }

    /// The next step to add, the request that does so, and its size.
    fn next_request(&self, remote: &Remote) -> Option<(u64, Request, usize)> {
        let state = self.state.lock();
        let current = state.step_at(self.clock.now());
        let is_next = |(step, _): &(&u64, _)| Some(**step) > state.added;
        let (step, activity) = state.steps.range(..current).find(is_next)?;
        let figures = serde_json::to_vec(&activity.series).ok()?;
        let request = HISTORY
            .on(&redis_key(remote, "history"))
            .arg(*step)
            .arg(id_text(remote.node.id))
            .arg(&figures)
            .arg(KEPT)
            .millis(KEPT as u32 * STEP)
            .arg(MAX_SERIES);
        Some((*step, request, figures.len()))
    }

    /// The fleet's history, or this node's if there is no Redis to ask.
    pub(crate) async fn read(&self, remote: Option<&Remote>) -> Arc<History> {
        let mut read = self.read.lock().await;
        let now = self.clock.now();
        if let Some((_, history)) = read.as_ref().filter(|(until, _)| now < *until) {
            return history.clone();
        }
        let end = self.state.lock().step_at(now - SETTLING);
        let shown = end - STEPS..end;
        let sums = match remote {
            Some(remote) => Some(read_sums(remote, shown.clone()).await),
            None => None,
        };
        let error = sums.as_ref().and_then(|sums| sums.as_ref().err().cloned());
        let steps = sums.and_then(Result::ok).unwrap_or_else(|| {
            let state = self.state.lock();
            let own = |step| Some(Activity { span: STEP, ..state.steps.get(&step)?.clone() });
            shown.map(own).collect()
        });
        let end = SystemTime::UNIX_EPOCH + Duration::from_secs(end * STEP.as_secs());
        let history = Arc::new(History { step: STEP, end, steps, error });
        *read = Some((self.clock.now() + Duration::from_secs(1), history.clone()));
        history
    }
}

async fn read_sums(
    remote: &Remote,
    steps: std::ops::Range<u64>,
) -> Result<Vec<Option<Activity>>, RedisError> {
    let fields: Vec<_> = steps.map(|step| format!("s{step}")).collect();
    let request = Request::command("HMGET").arg(redis_key(remote, "history")).arg(fields);
    let sums: Vec<Option<Vec<u8>>> = remote.link.transfer(&request).await?;
    let parse = |json: Option<Vec<u8>>| {
        Some(Activity { span: STEP, series: serde_json::from_slice(&json?).ok()? })
    };
    Ok(sums.into_iter().map(parse).collect())
}
