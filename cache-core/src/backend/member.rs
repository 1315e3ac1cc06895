//! A node's standing duties to its fleet: it reports, follows the switches and answers searches.
//!
//! A cache goes on working after the last handle to its backend is dropped. So these duties last as
//! long as the hub does, and hold the backend's other parts only weakly.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::{Backend, WeakBackend};
use crate::RedisError;
use crate::fleet::{
    Activity, Fleet, Matches, NodeReport, Question, Searches, Signal, Subscriber, id_text,
};
use crate::hub::Hub;
use crate::key::Key;
use crate::limit::{Ledgers, Limiter};
use crate::rate::{RateReport, Rates};
use crate::redis::Remote;
use crate::registry::{self, Managed, Roster, reports_of};

/// Whether an admin router was made for the process's default backend, which may not exist yet.
pub(super) static DEFAULT_SERVES_ADMIN: AtomicBool = AtomicBool::new(false);

pub(super) struct Member {
    pub(super) fleet: Fleet,
    hub: Weak<Hub>,
    backend: WeakBackend,
    roster: Arc<Mutex<Roster>>,
    ledgers: Weak<Ledgers>,
    rates: Weak<Rates>,
    /// The node tells them of signals for as long as they are held.
    subscribers: OnceLock<[Arc<Subscriber>; 3]>,
}

impl Member {
    pub(super) fn new(backend: &Backend) -> Arc<Self> {
        Arc::new(Self {
            fleet: Fleet::new(backend.hub()),
            hub: Arc::downgrade(backend.hub()),
            backend: WeakBackend::new(backend),
            roster: backend.registry().roster.clone(),
            ledgers: Arc::downgrade(backend.ledgers()),
            rates: Arc::downgrade(&backend.0.rates),
            subscribers: OnceLock::new(),
        })
    }

    fn remote(&self) -> Option<Arc<Remote>> {
        self.hub.upgrade()?.remote.clone()
    }

    fn caches(&self) -> Vec<Arc<dyn Managed>> {
        self.roster.lock().live()
    }

    fn rates(&self) -> Vec<RateReport> {
        self.rates.upgrade().map_or(Vec::new(), |rates| rates.reports())
    }

    /// Runs a task if there is a Redis.
    fn spawn<F>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>, Arc<Remote>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(remote) = self.remote() {
            remote.spawn_daemon(task(self.clone(), remote.clone()));
        }
    }

    /// Starts to listen for the fleet's signals, and returns once it knows which caches are off.
    pub(super) async fn join(self: &Arc<Self>) {
        let Some(remote) = self.remote() else { return };
        let on = |signal: Signal, hear: fn(Arc<Self>, Option<&Key>)| {
            let member = Arc::downgrade(self);
            signal.subscribe(&remote.node, move |key| {
                if let Some(member) = member.upgrade() {
                    hear(member, key);
                }
            })
        };
        self.subscribers.get_or_init(|| {
            [
                on(Signal::Report, |member, key| {
                    if key.is_some() {
                        member.hear_request_to_report();
                    }
                }),
                on(Signal::Switched, |member, _| member.spawn(Self::follow_switches)),
                on(Signal::Search, |member, id| {
                    if let Some(id) = id.cloned() {
                        member.spawn(|member, remote| member.answer_search(remote, id));
                    }
                }),
            ]
        });
        self.clone().follow_switches(remote).await;
    }

    /// Takes the node off the list. A shutdown waits for that.
    pub(super) fn leave(self: &Arc<Self>) {
        if let Some(remote) = self.remote().filter(|_| self.fleet.members.stop()) {
            let member = self.clone();
            remote.clone().spawn(async move { member.fleet.members.leave(&remote).await });
        }
    }

    /// Runs each second.
    pub(super) fn do_chores(self: &Arc<Self>) {
        let Some(hub) = self.hub.upgrade() else { return };
        let (Fleet { members, switches, .. }, now) = (&self.fleet, hub.node.clock.now());
        if switches.is_due() {
            self.spawn(Self::follow_switches);
        }
        if DEFAULT_SERVES_ADMIN.load(Relaxed)
            && self.backend.upgrade().is_some_and(|backend| backend.is_default())
        {
            members.note_admin();
        }
        if members.is_wanted(now) {
            self.sample();
            if members.is_due(now) {
                self.spawn(|member, remote| async move {
                    if let Err(error) = member.report_to(&remote).await {
                        tracing::debug!(%error, "this node could not report to the fleet");
                    }
                });
            }
        }
    }

    fn hear_request_to_report(self: &Arc<Self>) {
        let Some(hub) = self.hub.upgrade() else { return };
        let (members, now) = (&self.fleet.members, hub.node.clock.now());
        let was_reporting = members.is_wanted(now);
        members.note_request(now);
        if !was_reporting {
            self.do_chores();
        }
    }

    async fn follow_switches(self: Arc<Self>, remote: Arc<Remote>) {
        self.fleet.switches.catch_up(&remote).await;
        self.apply_switches();
    }

    pub(super) fn apply_switches(&self) {
        // The switches are read under the lock, so that an older state cannot be applied last.
        registry::change(&self.roster, |roster| roster.turn_off(self.fleet.switches.off()));
    }

    async fn answer_search(self: Arc<Self>, remote: Arc<Remote>, id: Key) {
        if let Some(question) = Searches::question(&remote, &id).await
            && let Some(answer) = self.fleet.searches.scan(self.scanner(question)).await
        {
            Searches::answer(&remote, &id, &answer).await;
        }
    }

    /// What looks through this node's local tiers.
    pub(super) fn scanner(&self, question: Question) -> impl FnOnce() -> Matches + use<> {
        let caches = self.caches();
        move || {
            let mut matches = Matches::default();
            for cache in caches {
                cache.search(&question, &mut matches);
            }
            matches
        }
    }

    /// Adds to this node's history.
    fn sample(&self) {
        let tallies = self.ledgers.upgrade().map_or(Vec::new(), |ledgers| ledgers.tallies.all());
        let mut totals = Activity::default();
        for cache in self.caches() {
            totals.add_cache(cache.name(), &cache.counters().read(cache.size()));
        }
        for tally in &tallies {
            totals.add_limit(&tally.name, tally.refused.load(Relaxed), Default::default());
        }
        for rate in self.rates() {
            totals.add_rate(&rate);
        }
        self.fleet.history.sample(totals, |elapsed| {
            let mut levels = Activity::default();
            for tally in &tallies {
                levels.add_limit(&tally.name, 0, elapsed * tally.held.load(Relaxed) as u32);
            }
            levels
        });
    }

    async fn report_to(&self, remote: &Remote) -> Result<(), RedisError> {
        let Fleet { members, history, .. } = &self.fleet;
        // The last turn is still waiting for Redis, or the node is leaving.
        let Ok(_turn) = members.turn.try_lock() else { return Ok(()) };
        if let Some(hub) = self.hub.upgrade().filter(|hub| members.is_wanted(hub.node.clock.now()))
        {
            history.set_time(members.announce(remote, || self.report(&hub)).await?);
            history.share(remote).await?;
        }
        Ok(())
    }

    pub(super) fn report(&self, hub: &Hub) -> NodeReport {
        let (remote, caches) = (hub.remote.as_deref(), self.caches());
        let hold_offs = caches.iter().map(|cache| (cache.name().to_string(), cache.hold_off()));
        let mut report = NodeReport {
            id: id_text(hub.node.id),
            uptime: hub.node.clock.now() - self.fleet.members.started,
            outage: remote.and_then(|remote| Some(remote.link.outage()?.to_string())),
            subscribed: remote.is_some_and(Remote::is_subscribed),
            pending_invalidations: remote.map_or(0, |remote| remote.outbox.len() as u64),
            memory: hub.budget.used(),
            max_memory: hub.budget.max(),
            caches: reports_of(&caches),
            rates: self.rates(),
            budgets: self
                .backend
                .upgrade()
                .map_or(Vec::new(), |backend| backend.0.budgets.reports()),
            feeds: hub.feeds.health(),
            recent: self.fleet.history.recent(),
            hold_offs: hold_offs.filter(|(_, hold_off)| !hold_off.is_zero()).collect(),
            ..NodeReport::of_this_process()
        };
        if let Some(ledgers) = self.ledgers.upgrade() {
            for (limit, terms) in Limiter::reports(&ledgers) {
                report.terms.insert(limit.name.clone(), terms);
                report.limits.push(limit);
            }
        }
        report.bound();
        report
    }
}
