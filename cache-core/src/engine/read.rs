//! A read that found no fresh local copy: who answers it, who loads, and who waits.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::consult::Answer;
use super::flight::{Flight, Landing, Lead, Seat};
use super::{Call, Engine, Hit, Refresh, Source, Ticket, Value};
use crate::clock::Instant;
use crate::key::Key;
use crate::observe::Outcome;
use crate::policy::Settings;
use crate::redis::{Ending, History, Take};

/// How often a waiter asks Redis again, in case a notice was lost.
const POLL: Duration = Duration::from_millis(200);
/// After this many failed loads in a row, waiters stop waiting for each other.
pub(crate) const MAX_FAILURES: usize = 2;

/// What a caller must do next.
#[must_use]
pub enum Step<V: Value> {
    /// Return this value.
    Hit(Hit<V>),
    /// Return this value, and see to its refresh.
    Stale(Hit<V>, Refresh<V>),
    /// Run the loader.
    Load(Ticket<V>),
    /// Give up: `wait` ran out under `lock`.
    TimedOut,
}

/// One caller's way through the engine.
struct Reader<'a, V: Value> {
    engine: &'a Arc<Engine<V>>,
    call: &'a Call,
    key: &'a Key,
    settings: &'a Settings,
    began: Instant,
    may_wait: bool,
    reason: &'static str,
    /// How many failed loads it has waited for.
    failures: usize,
}

enum Turn<V: Value> {
    Done(Step<V>),
    Again,
    WouldWait,
}

impl<V: Value> Engine<V> {
    /// Finds a value for the call, or gives it the turn to load one.
    pub async fn begin(self: &Arc<Self>, call: &Call) -> Step<V> {
        self.begin_if(call, |_| true).await.unwrap_or(Step::TimedOut)
    }

    /// Like [`begin`](Self::begin), for a key whose value may not suit every caller.
    ///
    /// # Errors
    ///
    /// With a value that `suits` refuses. The call is then not counted.
    pub async fn begin_if(
        self: &Arc<Self>,
        call: &Call,
        mut suits: impl FnMut(&Hit<V>) -> bool,
    ) -> Result<Step<V>, Hit<V>> {
        let (step, reason) = self.read(call, true).await.unwrap_or((Step::TimedOut, ""));
        let unsuited = matches!(&step, Step::Hit(hit) | Step::Stale(hit, _) if !suits(hit));
        match step {
            Step::Hit(hit) | Step::Stale(hit, _) if unsuited => Err(hit),
            step => Ok(self.counted(step, reason)),
        }
    }

    /// The turn to call the origin without the cache, for a call that must not use it.
    pub fn pass(self: &Arc<Self>) -> Step<V> {
        self.counted(Step::Load(Ticket::uncached(self)), "uncacheable_request")
    }

    /// Also says why the call would have to load. Gives `None` only where it would have to, and may not.
    pub(super) async fn read(
        self: &Arc<Self>,
        call: &Call,
        may_wait: bool,
    ) -> Option<(Step<V>, &'static str)> {
        let policy = self.policy.load_full();
        let settings = policy.settings();
        let (Ok(key), true) = (&call.key, settings.enabled) else {
            if let Err(error) = &call.key {
                self.note_unencodable(error);
            }
            return Some((
                Step::Load(Ticket::uncached(self)),
                if call.key.is_err() { "unencodable_key" } else { "disabled" },
            ));
        };
        let began = self.clock.now();
        let mut reader = Reader {
            engine: self,
            call,
            key,
            settings,
            began,
            may_wait,
            reason: "absent",
            failures: 0,
        };
        loop {
            match reader.turn().await {
                Turn::Done(step) => return Some((step, reader.reason)),
                Turn::Again => {}
                Turn::WouldWait => return None,
            }
        }
    }

    /// Records the call's outcome. `reason` is why it would have to load.
    pub(super) fn counted(&self, step: Step<V>, reason: &'static str) -> Step<V> {
        let (outcome, reason) = match &step {
            Step::Hit(hit) | Step::Stale(hit, _) => match hit.outcome() {
                Outcome::Wait => (Outcome::Wait, "another_load"),
                Outcome::StaleHit if hit.source == Source::StandIn => {
                    (Outcome::StaleHit, "load_failed")
                }
                Outcome::StaleHit => (Outcome::StaleHit, "refreshing"),
                fresh => (fresh, "fresh"),
            },
            Step::Load(ticket) if ticket.is_pass() => (Outcome::Pass, reason),
            Step::Load(_) => (Outcome::Miss, reason),
            Step::TimedOut => (Outcome::Timeout, "another_load"),
        };
        self.stats.record(&self.name, outcome, reason);
        step
    }

    /// An expired value that may stand in for the flight's load, for a call that `began` then.
    pub(super) fn stand_in(&self, flight: &Flight<V>, began: Instant) -> Option<Hit<V>> {
        if !flight.is_refresh && flight.policy.settings().stale_if_error.is_zero() {
            return None;
        }
        let now = self.clock.now();
        self.copies.peek(&flight.key, |copy| {
            let good =
                copy.serves(flight.tagger) && !copy.is_spent(now) && began <= copy.trusted_until;
            good.then(|| copy.hit(Source::StandIn, now))
        })
    }
}

impl<V: Value> Reader<'_, V> {
    async fn turn(&mut self) -> Turn<V> {
        if let Some(hit) = self.usable_copy() {
            return self.serve(hit);
        }
        if self.engine.is_marked(self.key) {
            return self.load_alone("declined");
        }
        match self.engine.board(self.key, self.call, false) {
            Seat::Lead(lead) => match self.usable_copy() {
                // Another flight landed between the first look and this one's start.
                Some(hit) => self.share(lead, hit),
                None if self.call.store => self.lead(lead, Take::Lease).await,
                None => match self.engine.peek(&lead.flight).await {
                    Some(hit) => self.share(lead, hit),
                    None => self.load_alone("declined"),
                },
            },
            Seat::Join(flight) => Box::pin(self.join(flight)).await,
        }
    }

    fn usable_copy(&mut self) -> Option<Hit<V>> {
        let now = self.engine.clock.now();
        self.engine.copies.read(self.key.borrowed(), |copy, _| {
            let usable = copy.serves(self.call.tagger)
                && now < copy.times.usable_until.min(copy.trusted_until);
            self.reason = if copy.tags.is_alive() { "expired" } else { "invalidated" };
            usable.then(|| copy.hit(Source::Local, now))
        })
    }

    /// Ends the flight with a value from a tier.
    fn share(&self, lead: Lead<V>, hit: Hit<V>) -> Turn<V> {
        lead.land(|| Landing::Value(hit.clone()));
        drop(lead);
        self.serve(hit)
    }

    fn serve(&self, hit: Hit<V>) -> Turn<V> {
        let refresh =
            (hit.stale && self.call.store && hit.refreshable && hit.source != Source::StandIn)
                .then(|| Refresh::claim(self.engine, self.key, self.call))
                .flatten();
        Turn::Done(match refresh {
            Some(refresh) => Step::Stale(hit, refresh),
            None => Step::Hit(hit),
        })
    }

    fn load_alone(&mut self, reason: &'static str) -> Turn<V> {
        self.reason = if self.call.store { reason } else { "read_only" };
        Turn::Done(Step::Load(if self.call.store {
            Ticket::pass(self.engine, self.key)
        } else {
            Ticket::uncached(self.engine)
        }))
    }

    /// Stops waiting for others after too many failures.
    fn scatter(&mut self, flight: &Flight<V>) -> Turn<V> {
        match self.engine.stand_in(flight, self.began) {
            Some(hit) => Turn::Done(Step::Hit(hit)),
            None if self.settings.is_lock() => Turn::Again,
            None => self.load_alone("loads_failing"),
        }
    }

    /// When this caller acts on having waited too long for `flight`.
    fn patience(&self, flight: &Flight<V>) -> Instant {
        match (self.settings.is_lock(), self.call.may_time_out) {
            (true, true) => self.began + self.settings.wait,
            (true, false) => Instant::NEVER,
            (false, _) => self.began.max(flight.last_load.get()) + self.settings.wait,
        }
    }

    /// How the call ends, now that it has waited too long, if it ends without a load.
    fn give_up(&self, flight: &Flight<V>) -> Option<Turn<V>> {
        let step = self.engine.stand_in(flight, self.began).map(Step::Hit);
        step.or(self.settings.is_lock().then_some(Step::TimedOut)).map(Turn::Done)
    }

    /// Waits for a flight on this node.
    async fn join(&mut self, flight: Arc<Flight<V>>) -> Turn<V> {
        // Nobody waits for a refresh just because the old value is due for a check.
        if (flight.is_refresh || !self.call.store)
            && let Some(hit) = self.engine.peek(&flight).await
        {
            return self.serve(hit);
        }
        if !self.call.store || flight.is_reentered() {
            self.reason = if self.call.store { "recursive" } else { "read_only" };
            return Turn::Done(Step::Load(Ticket::uncached(self.engine)));
        }
        if !self.may_wait {
            return Turn::WouldWait;
        }
        self.reason = "after_waiting";
        let (clock, had_failed) = (&self.engine.clock, flight.failed.load(Relaxed));
        // Failures from before this call do not count against it.
        let earlier_failures = flight.failures.load(Relaxed);
        loop {
            let lock = self.settings.is_lock();
            match clock
                .before(self.patience(&flight).min(flight.overdue_at()), flight.outcome())
                .await
            {
                Some(Landing::Value(hit)) => return self.serve(hit),
                Some(Landing::Declined) if !lock => return self.load_alone("declined"),
                Some(Landing::Failed) => {
                    self.failures += flight.failures.load(Relaxed) - earlier_failures;
                    return if self.failures < MAX_FAILURES {
                        Turn::Again
                    } else {
                        self.scatter(&flight)
                    };
                }
                Some(Landing::Declined | Landing::Abandoned) => return Turn::Again,
                // A look at Redis is not a load, and nobody times out behind one.
                None if (had_failed || !flight.missed.load(Relaxed))
                    && clock.now() < self.began + self.engine.redis_timeout() =>
                {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                None if clock.now() >= self.patience(&flight) => {
                    if let Some(turn) = self.give_up(&flight) {
                        return turn;
                    }
                    // A void flight's result is kept nowhere, so a load that helps it is wasted.
                    if !(flight.tags.is_alive() && self.engine.flights.is_current(&flight)) {
                        return Turn::Again;
                    }
                    if flight.claim_extra_load(clock.now()) {
                        return self.lead(Lead::new(self.engine, flight), Take::Share).await;
                    }
                }
                None if clock.now() >= flight.overdue_at() => return Turn::Again,
                None => {}
            }
        }
    }

    /// Gets this node's flight a value or the lease, waiting for other nodes if it must.
    async fn lead(&mut self, mut lead: Lead<V>, mut take: Take) -> Turn<V> {
        let (engine, flight) = (self.engine, lead.flight.clone());
        let mut history = History::default();
        loop {
            // Made before the read, so that a notice that overtakes the reply is not lost.
            let notice = engine.hub.node.bell(&engine.name, self.key).notified();
            let (answer, ending) = engine.consult(&flight, false, take, &mut history).await;
            if ending == Some(Ending::Failed) {
                self.failures += 1;
                flight.failures.fetch_add(1, Relaxed);
            }
            flight.missed.store(!matches!(answer, Answer::Found(_)), Relaxed);
            let declined = ending == Some(Ending::Declined) && !self.settings.is_lock();
            let scattered =
                ending.is_some() && self.failures >= MAX_FAILURES && !self.settings.is_lock();
            let until = match answer {
                Answer::Found(hit) => {
                    drop(flight);
                    let hit = if history.has_waited() {
                        Hit { source: Source::Load, stale: false, ..hit }
                    } else {
                        hit
                    };
                    return self.share(lead, hit);
                }
                _ if declined => {
                    engine.mark(self.key);
                    lead.land(|| Landing::Declined);
                    return self.load_alone("declined");
                }
                _ if scattered => {
                    lead.on_drop = Landing::Failed;
                    drop((answer, lead));
                    return self.scatter(&flight);
                }
                Answer::Free(grant) => {
                    if engine.hub.remote.is_some() && grant.stamp.is_none() {
                        self.reason = "without_redis";
                    }
                    return Turn::Done(Step::Load(Ticket::lead(lead, grant, self.began)));
                }
                Answer::Busy { until } => until,
            };
            if !self.may_wait {
                return Turn::WouldWait;
            }
            self.reason = "after_waiting";
            let now = engine.clock.now();
            if now >= self.patience(&flight) {
                if let Some(turn) = self.give_up(&flight) {
                    return turn;
                }
                if flight.claim_extra_load(now) {
                    take = Take::Share;
                    continue;
                }
            }
            engine.clock.before(self.patience(&flight).min(until).min(now + POLL), notice).await;
        }
    }
}
