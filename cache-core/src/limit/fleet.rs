//! Limits on Redis.
//!
//! While a node has claims on a limit, one task speaks for them all. It has one request in flight,
//! and the next carries whatever came up meanwhile. That makes a busy limit cheap, and a permit that
//! was dropped is always given back before the node's next one is asked for.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::claim::{Claim, Status, Terms};
use super::script::{self, Op, Reply};
use super::{LimitError, PermitId};
use crate::RedisError;
use crate::clock::Instant;
use crate::node::{Listener, News, Topic};
use crate::redis::Remote;

/// Keeps one run of the script short, and within what Lua can unpack.
const MAX_BATCH: usize = 500;
/// How often the task asks again after an error, or for waiters who cannot hear notices.
const RETRY: Duration = Duration::from_millis(200);

type Hasher = foldhash::fast::RandomState;

pub(super) struct FleetLedger {
    pub(super) remote: Arc<Remote>,
    backlogs: Mutex<HashMap<Arc<str>, Backlog, Hasher>>,
}

/// One limit's claims on this node.
struct Backlog {
    claims: HashMap<PermitId, Arc<Claim>, Hasher>,
    todo: VecDeque<(Arc<Claim>, Option<Op>)>,
    renew_at: Instant,
    bell: Arc<Notify>,
    /// Dropped once what was to do when they came has reached Redis.
    watchers: Vec<oneshot::Sender<()>>,
}

impl Backlog {
    /// Without an operation, the claim's status decides on one when its turn comes.
    fn push(&mut self, claim: Arc<Claim>, op: Option<Op>) {
        self.todo.push_back((claim, op));
        self.bell.notify_one();
    }

    fn next_batch(&mut self, now: Instant) -> Vec<(Arc<Claim>, Op)> {
        if now >= self.renew_at {
            self.renew_at = Instant::NEVER;
            let mut answered: Vec<_> = self.claims.values().collect();
            answered.retain(|claim| !matches!(claim.status(now), Status::Asked));
            // A batch ends where the terms change.
            answered.sort_unstable_by_key(|claim| claim.terms);
            self.todo.extend(answered.into_iter().map(|claim| (claim.clone(), None)));
        }
        let mut batch: Vec<(Arc<Claim>, Op)> = Vec::new();
        // The script must not see a claim twice in one batch.
        let mut asked = std::collections::HashSet::<_, Hasher>::default();
        while batch.len() < MAX_BATCH
            && let Some((claim, op)) = self.todo.pop_front_if(|(next, _)| {
                batch.first().is_none_or(|(first, _)| first.terms == next.terms)
            })
        {
            let op = match (op, claim.status(now)) {
                (Some(op), _) => op,
                _ if !self.claims.contains_key(&claim.id) || !asked.insert(claim.id) => continue,
                (_, Status::Held { .. }) => Op::Renew,
                (_, Status::Asked | Status::Queued) if claim.may_queue => Op::Wait,
                (_, Status::Asked | Status::Queued) => Op::Take,
                (_, Status::Lost | Status::Refused(_)) => {
                    self.claims.remove(&claim.id);
                    Op::Withdraw
                }
            };
            batch.push((claim, op));
        }
        batch
    }
}

impl FleetLedger {
    pub(super) fn new(remote: &Arc<Remote>) -> Arc<Self> {
        let ledger = Arc::new(Self { remote: remote.clone(), backlogs: Mutex::default() });
        remote.node.listen(Topic::Permits, Arc::downgrade(&ledger) as Weak<Self>);
        ledger
    }

    pub(super) fn ask(self: &Arc<Self>, claim: &Arc<Claim>) {
        if let Some(error) = self.remote.link.outage_at(&claim.limit) {
            return claim.end(LimitError::Unavailable(error));
        }
        let mut sender = None;
        let mut backlogs = self.backlogs.lock();
        let backlog = backlogs.entry(claim.limit.clone()).or_insert_with(|| {
            let bell = Arc::new(Notify::new());
            sender = Some(Sender {
                ledger: self.clone(),
                limit: claim.limit.clone(),
                bell: bell.clone(),
                retired: false,
            });
            Backlog {
                claims: HashMap::default(),
                todo: VecDeque::new(),
                renew_at: Instant::NEVER,
                bell,
                watchers: Vec::new(),
            }
        });
        backlog.claims.insert(claim.id, claim.clone());
        backlog.push(claim.clone(), None);
        drop(backlogs);
        if let Some(sender) = sender {
            self.remote.spawn(sender.serve());
        }
    }

    pub(super) fn release(&self, claim: &Claim) {
        let mut backlogs = self.backlogs.lock();
        if let Some(backlog) = backlogs.get_mut(&claim.limit)
            && let Some(claim) = backlog.claims.remove(&claim.id)
        {
            let held = matches!(claim.status(Instant::LONG_AGO), Status::Held { .. });
            backlog.push(claim, Some(if held { Op::Release } else { Op::Withdraw }));
        }
    }

    /// Returns once Redis knows of the permits that this node has dropped so far.
    pub(super) async fn caught_up(&self, limit: &str) {
        let (watcher, done) = oneshot::channel();
        {
            let mut backlogs = self.backlogs.lock();
            let Some(backlog) = backlogs.get_mut(limit) else { return };
            backlog.watchers.push(watcher);
            backlog.bell.notify_one();
        }
        let _ = tokio::time::timeout(2 * self.remote.link.timeout, done).await;
    }

    pub(super) fn visit(&self, visit: &mut impl FnMut(&str, Terms)) {
        for claim in
            self.backlogs.lock().values().filter_map(|backlog| backlog.claims.values().next())
        {
            visit(&claim.limit, claim.terms);
        }
    }

    pub(super) fn release_all(&self) {
        for backlog in self.backlogs.lock().values_mut() {
            for (_, claim) in std::mem::take(&mut backlog.claims) {
                claim.end(LimitError::Unavailable(RedisError::ShutDown));
                backlog.push(claim, Some(Op::Withdraw));
            }
        }
    }
}

impl Listener for FleetLedger {
    /// A notice only prompts a question. The script's answer is what counts.
    fn hear(&self, news: News<'_>) {
        let mut backlogs = self.backlogs.lock();
        if let News::Permit(notice) = news {
            if let Some((id, limit)) =
                str::from_utf8(notice).ok().and_then(|text| text.split_at_checked(16))
                && let Some(backlog) = backlogs.get_mut(limit)
                && let Some(claim) = id.parse().ok().and_then(|id| backlog.claims.get(&id))
            {
                backlog.push(claim.clone(), None);
            }
        } else {
            for backlog in backlogs.values_mut() {
                backlog.renew_at = Instant::LONG_AGO;
                backlog.bell.notify_one();
            }
        }
    }
}

/// The task that speaks for a [`Backlog`].
struct Sender {
    ledger: Arc<FleetLedger>,
    limit: Arc<str>,
    bell: Arc<Notify>,
    retired: bool,
}

impl Sender {
    async fn serve(mut self) {
        let remote = self.ledger.remote.clone();
        loop {
            let sent = remote.node.clock.now();
            let (batch, renew_at, watchers) = {
                let mut backlogs = self.ledger.backlogs.lock();
                let Some(backlog) = backlogs.get_mut(&self.limit) else { return };
                let batch = backlog.next_batch(sent);
                let watchers = if backlog.todo.is_empty() {
                    std::mem::take(&mut backlog.watchers)
                } else {
                    Vec::new()
                };
                if batch.is_empty() && backlog.claims.is_empty() {
                    backlogs.remove(&self.limit);
                    self.retired = true;
                    return;
                }
                (batch, backlog.renew_at, watchers)
            };
            let Some((first, _)) = batch.first() else {
                drop(watchers);
                remote.node.clock.before(renew_at, self.bell.notified()).await;
                continue;
            };
            let ops: Vec<_> = batch
                .iter()
                .map(|(claim, op)| (*op, script::name_of(claim, remote.node.id)))
                .collect();
            let pause = match script::run(&remote, &self.limit, first.terms, &ops).await {
                Ok(reply) => self.apply(&batch, &reply, sent),
                Err(error) => {
                    self.give_up(&batch, ops, &error);
                    RETRY
                }
            };
            if let Some(backlog) = self.ledger.backlogs.lock().get_mut(&self.limit) {
                backlog.renew_at = backlog.renew_at.min(sent + pause.min(first.terms.lease / 3));
            }
            // Callers who were just answered may be about to release or ask again.
            tokio::task::yield_now().await;
        }
    }

    /// Tells each claim its answer, and says how soon the waiters among them must ask again.
    fn apply(&self, batch: &[(Arc<Claim>, Op)], reply: &Reply, sent: Instant) -> Duration {
        let now = self.ledger.remote.node.clock.now();
        for ((claim, _), answer) in batch.iter().zip(&reply.answers) {
            match answer {
                b'H' => claim.hold(now, sent + claim.terms.lease),
                b'Q' => claim.queue(),
                b'-' => {}
                refusal => self.dismiss(
                    claim,
                    if *refusal == b'B' { LimitError::QueueFull } else { LimitError::Full },
                ),
            }
        }
        let poll = if self.ledger.remote.is_subscribed() { Duration::MAX } else { RETRY };
        match reply.answers.contains(&b'Q') {
            true => {
                reply.next_expiry.map_or(poll, |left| poll.min(left + Duration::from_millis(2)))
            }
            false => Duration::MAX,
        }
    }

    /// Holders keep their permits for now. What the others may have got is given back later.
    fn give_up(&self, batch: &[(Arc<Claim>, Op)], mut ops: Vec<(Op, Vec<u8>)>, error: &RedisError) {
        for (claim, _) in batch.iter().filter(|(_, op)| matches!(op, Op::Take | Op::Wait)) {
            self.dismiss(claim, LimitError::Unavailable(error.clone()));
        }
        ops.retain_mut(|(op, _)| std::mem::replace(op, Op::Withdraw) != Op::Renew);
        if let Some((first, _)) = batch.first().filter(|_| !ops.is_empty()) {
            let remote = &self.ledger.remote;
            remote.deliver(
                script::request(remote, &self.limit, first.terms, &ops),
                first.terms.lease,
            );
        }
    }

    /// Ends a claim that needs no release.
    fn dismiss(&self, claim: &Claim, error: LimitError) {
        if let Some(backlog) = self.ledger.backlogs.lock().get_mut(&self.limit) {
            backlog.claims.remove(&claim.id);
        }
        claim.end(error);
    }
}

/// If the backend or its runtime stops, nobody is left waiting for an answer.
impl Drop for Sender {
    fn drop(&mut self) {
        if !self.retired {
            let backlog = self.ledger.backlogs.lock().remove(&self.limit);
            for claim in backlog.iter().flat_map(|backlog| backlog.claims.values()) {
                claim.end(LimitError::Unavailable(RedisError::ShutDown));
            }
        }
    }
}
