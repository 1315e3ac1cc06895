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
    desks: Mutex<HashMap<Arc<str>, Desk, Hasher>>,
}

/// One limit's claims on this node.
struct Desk {
    claims: HashMap<PermitId, Arc<Claim>, Hasher>,
    todo: VecDeque<(Arc<Claim>, Option<Op>)>,
    renew_at: Instant,
    bell: Arc<Notify>,
    /// Dropped once what was to do when they came has reached Redis.
    watchers: Vec<oneshot::Sender<()>>,
}

impl Desk {
    /// Without an operation, the claim's status decides on one when its turn comes.
    fn push(&mut self, claim: Arc<Claim>, op: Option<Op>) {
        self.todo.push_back((claim, op));
        self.bell.notify_one();
    }

    fn next_batch(&mut self, now: Instant) -> Vec<(Arc<Claim>, Op)> {
        if now >= self.renew_at {
            self.renew_at = Instant::NEVER;
            let answered =
                self.claims.values().filter(|claim| !matches!(claim.status(now), Status::Asked));
            self.todo.extend(answered.map(|claim| (claim.clone(), None)));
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
        let ledger = Arc::new(Self { remote: remote.clone(), desks: Mutex::default() });
        remote.node.listen(Topic::Permits, Arc::downgrade(&ledger) as Weak<Self>);
        ledger
    }

    pub(super) fn ask(self: &Arc<Self>, claim: &Arc<Claim>) {
        if let Some(error) = self.remote.link.outage() {
            return claim.end(LimitError::Unavailable(error));
        }
        let mut clerk = None;
        let mut desks = self.desks.lock();
        let desk = desks.entry(claim.limit.clone()).or_insert_with(|| {
            let bell = Arc::new(Notify::new());
            clerk = Some(Clerk {
                ledger: self.clone(),
                limit: claim.limit.clone(),
                bell: bell.clone(),
                retired: false,
            });
            Desk {
                claims: HashMap::default(),
                todo: VecDeque::new(),
                renew_at: Instant::NEVER,
                bell,
                watchers: Vec::new(),
            }
        });
        desk.claims.insert(claim.id, claim.clone());
        desk.push(claim.clone(), None);
        drop(desks);
        if let Some(clerk) = clerk {
            self.remote.spawn(clerk.serve());
        }
    }

    pub(super) fn release(&self, claim: &Claim) {
        let mut desks = self.desks.lock();
        if let Some(desk) = desks.get_mut(&claim.limit)
            && let Some(claim) = desk.claims.remove(&claim.id)
        {
            let held = matches!(claim.status(Instant::LONG_AGO), Status::Held { .. });
            desk.push(claim, Some(if held { Op::Release } else { Op::Withdraw }));
        }
    }

    /// Returns once Redis knows of the permits that this node has dropped so far.
    pub(super) async fn caught_up(&self, limit: &str) {
        let (watcher, done) = oneshot::channel();
        self.desks.lock().get_mut(limit).into_iter().zip([watcher]).for_each(|(desk, watcher)| {
            desk.watchers.push(watcher);
            desk.bell.notify_one();
        });
        let _ = tokio::time::timeout(2 * self.remote.link.timeout, done).await;
    }

    pub(super) fn visit(&self, visit: &mut impl FnMut(&str, Terms)) {
        for claim in self.desks.lock().values().filter_map(|desk| desk.claims.values().next()) {
            visit(&claim.limit, claim.terms);
        }
    }

    pub(super) fn release_all(&self) {
        for desk in self.desks.lock().values_mut() {
            for (_, claim) in std::mem::take(&mut desk.claims) {
                claim.end(LimitError::Unavailable(RedisError::ShutDown));
                desk.push(claim, Some(Op::Withdraw));
            }
        }
    }
}

impl Listener for FleetLedger {
    /// A notice only prompts a question. The script's answer is what counts.
    fn hear(&self, news: News<'_>) {
        let mut desks = self.desks.lock();
        if let News::Permit(notice) = news {
            if let Some((id, limit)) =
                str::from_utf8(notice).ok().and_then(|text| text.split_at_checked(16))
                && let Some(desk) = desks.get_mut(limit)
                && let Some(claim) = id.parse().ok().and_then(|id| desk.claims.get(&id))
            {
                desk.push(claim.clone(), None);
            }
        } else {
            for desk in desks.values_mut() {
                desk.renew_at = Instant::LONG_AGO;
                desk.bell.notify_one();
            }
        }
    }
}

/// The task that speaks for a [`Desk`].
struct Clerk {
    ledger: Arc<FleetLedger>,
    limit: Arc<str>,
    bell: Arc<Notify>,
    retired: bool,
}

impl Clerk {
    async fn serve(mut self) {
        let remote = self.ledger.remote.clone();
        loop {
            let sent = remote.node.clock.now();
            let (batch, renew_at, watchers) = {
                let mut desks = self.ledger.desks.lock();
                let Some(desk) = desks.get_mut(&self.limit) else { return };
                let batch = desk.next_batch(sent);
                let watchers = if desk.todo.is_empty() {
                    std::mem::take(&mut desk.watchers)
                } else {
                    Vec::new()
                };
                if batch.is_empty() && desk.claims.is_empty() {
                    desks.remove(&self.limit);
                    self.retired = true;
                    return;
                }
                (batch, desk.renew_at, watchers)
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
            if let Some(desk) = self.ledger.desks.lock().get_mut(&self.limit) {
                desk.renew_at = desk.renew_at.min(sent + pause.min(first.terms.lease / 3));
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
        if let Some(desk) = self.ledger.desks.lock().get_mut(&self.limit) {
            desk.claims.remove(&claim.id);
        }
        claim.end(error);
    }
}

/// If the backend or its runtime stops, nobody is left waiting for an answer.
impl Drop for Clerk {
    fn drop(&mut self) {
        if !self.retired {
            let desk = self.ledger.desks.lock().remove(&self.limit);
            for claim in desk.iter().flat_map(|desk| desk.claims.values()) {
                claim.end(LimitError::Unavailable(RedisError::ShutDown));
            }
        }
    }
}
