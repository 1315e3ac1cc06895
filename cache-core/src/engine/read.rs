//! A read that found no fresh local copy. It gathers the events that `decide` goes by, and carries
//! out what that says.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::copy::LocalCopy;
use super::decide::{Action, Event, Patience, Situation, Waiter};
use super::flight::{Exit, Flight, FlightRef, Lead, Outcome as Ended, Start, Waiters};
use super::marks::Mark;
use super::shared::{Ask, Ending, Finding, Session, Take};
use super::watch::Watch;
use super::{Call, Engine, Hit, Refresh, Soon, Source, Ticket};
use crate::clock::Instant;
use crate::context::{self, Mode};
use crate::key::Key;
use crate::observe::Outcome;

/// What a caller must do next.
#[must_use]
#[derive(Debug)]
pub enum Step {
    /// Return this value.
    Hit(Hit),
    /// Return this value, and see to its refresh.
    Stale(Hit, Box<Refresh>),
    /// Run the loader.
    Load(Ticket),
    /// Give up: `wait` ran out under `lock`.
    TimedOut,
}

/// One caller's way through the engine.
pub(super) struct Reader {
    call: Call,
    key: Key,
    mode: Mode,
    watch: Option<Box<Watch>>,
    waiter: Waiter,
    /// Flights from this id on began after this caller did.
    first_later_flight: u64,
    pub(super) may_wait: bool,
    /// Why it would have to load.
    reason: &'static str,
}

pub(super) enum Next {
    Done(Step),
    Lead(Lead, Take),
    Join(Joined),
    Retry,
    LoadAloneAt(Instant, &'static str),
    /// It would have to wait for another's load, and may not.
    WouldWait,
}

/// A caller's place among a flight's waiters.
pub(super) struct Joined {
    flight: FlightRef,
    waiters: Arc<Waiters>,
    is_refresh: bool,
    /// Failures from before it joined do not count against it.
    earlier_failures: u32,
    /// The load that this waiter has taken on from a leader who left.
    adopted: Option<BoxFuture<'static, ()>>,
}

impl Drop for Joined {
    fn drop(&mut self) {
        let mut room = self.waiters.room.lock();
        room.present -= 1;
        let load = self.adopted.take().or_else(|| room.orphan.take());
        drop(room);
        if let Some(load) = load {
            self.waiters.bequeath(load);
        }
    }
}

impl Engine {
    /// Finds a value for the call, or gives it the turn to load one.
    #[inline]
    pub fn begin(self: &Arc<Self>, call: Call) -> Soon<Step> {
        let mut reader = match Reader::new(self, call) {
            Ok(reader) => reader,
            Err(reason) => {
                return Soon::ready(self.counted(Step::Load(Ticket::uncached(self)), reason));
            }
        };
        match reader.look(self) {
            Next::Done(step) => Soon::ready(reader.finish(self, step)),
            next => {
                let engine = self.clone();
                Soon::later(async move {
                    let step = reader.run(&engine, next).await.unwrap_or(Step::TimedOut);
                    reader.finish(&engine, step)
                })
            }
        }
    }

    /// Like [`begin`](Self::begin), for a key whose value may not suit every caller.
    ///
    /// Gives `None` if `suits` refuses the value. The call is then not counted.
    pub async fn begin_if(
        self: &Arc<Self>,
        call: Call,
        suits: &mut (dyn FnMut(&Hit) -> bool + Send),
    ) -> Option<Step> {
        let mut reader = match Reader::new(self, call) {
            Ok(reader) => reader,
            Err(reason) => return Some(self.counted(Step::Load(Ticket::uncached(self)), reason)),
        };
        match reader.run(self, Next::Retry).await.unwrap_or(Step::TimedOut) {
            Step::Hit(hit) | Step::Stale(hit, _) if !suits(&hit) => None,
            step => Some(reader.finish(self, step)),
        }
    }

    /// The turn to call the origin as if there were no cache, for a call that is not a read of it.
    pub fn pass(self: &Arc<Self>) -> Step {
        self.counted(Step::Load(Ticket::bypass(self)), "uncacheable_request")
    }

    /// Records the call's outcome. `reason` is why it would have to load.
    #[inline]
    pub(super) fn counted(&self, step: Step, reason: &'static str) -> Step {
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

    pub(super) fn hit_of(&self, copy: &LocalCopy, source: Source, now: Instant) -> Option<Hit> {
        Some(Hit::new((self.functions.copy)(copy.value.as_any())?, source, copy.basis(), now))
    }

    pub(super) fn clone_hit(&self, hit: &Hit) -> Option<Hit> {
        Some(hit.with_value((self.functions.copy)(hit.value.as_any())?))
    }

    /// Lends the expired value that may stand in for the flight's load, for a call that `began` then.
    fn with_stand_in<R>(
        &self,
        flight: &FlightRef,
        is_refresh: bool,
        began: Instant,
        read: impl FnOnce(&LocalCopy) -> Option<R>,
    ) -> Option<R> {
        let settings = self.settings();
        if !is_refresh && settings.stale_if_error.is_zero() {
            return None;
        }
        let guard = self.table.guard();
        let copy = self.table.peek(&flight.key, &guard)?;
        let is_good = copy.has_tags_of(flight.tagger)
            && !copy.is_spent(self.node.clock.now())
            && began <= copy.trusted_until(&self.node, settings.local_ttl).0;
        if is_good { read(copy) } else { None }
    }

    pub(super) fn stand_in(
        &self,
        flight: &FlightRef,
        is_refresh: bool,
        began: Instant,
    ) -> Option<Hit> {
        self.with_stand_in(flight, is_refresh, began, |copy| {
            self.hit_of(copy, Source::StandIn, self.node.clock.now())
        })
    }

    /// Whether a caller who comes now may go by what the flight finds.
    fn is_joinable(&self, flight: &Flight, call: &Call, now: Instant) -> bool {
        let settings = self.settings();
        let is_trusted = self.hub.remote.is_none()
            || now + settings.token_age()
                < self.node.hearing.vouch(flight.began).0 + settings.local_ttl;
        is_trusted
            && !flight.is_void()
            && (call.tagger == 0 || call.tagger == flight.tagger)
            && now < flight.last_load + settings.max_load
    }
}

impl Reader {
    /// Fails with the reason why the call cannot use the cache.
    #[inline]
    pub(super) fn new(engine: &Engine, call: Call) -> Result<Self, &'static str> {
        let key = match &call.key {
            Ok(key) if engine.settings().enabled => key.clone(),
            Ok(_) => return Err("disabled"),
            Err(error) => {
                engine.note_unencodable(error);
                return Err("unencodable_key");
            }
        };
        let mode = Mode::current();
        Ok(Self {
            watch: engine.watch(&key, mode),
            call,
            key,
            mode,
            waiter: Waiter::new(engine.node.clock.now()),
            first_later_flight: u64::MAX,
            may_wait: true,
            reason: "absent",
        })
    }

    /// Counts the call, and tells the load around it what it has read or will.
    #[inline]
    pub(super) fn finish(&mut self, engine: &Engine, mut step: Step) -> Step {
        if let Some(watch) = self.watch.take() {
            match &mut step {
                Step::Hit(hit) => watch.saw(engine, &hit.basis),
                Step::Stale(hit, refresh) => {
                    watch.saw(engine, &hit.basis);
                    refresh.watch = Some(watch);
                }
                Step::Load(ticket) => ticket.report_to(watch),
                Step::TimedOut => {}
            }
        }
        engine.counted(step, self.reason)
    }

    /// Gives `None` if the caller would have to wait for another's load, and may not.
    pub(super) async fn run(&mut self, engine: &Arc<Engine>, mut next: Next) -> Option<Step> {
        loop {
            next = match next {
                Next::Done(step) => return Some(step),
                Next::WouldWait => return None,
                Next::Retry => self.look(engine),
                Next::Lead(lead, take) => self.lead(engine, lead, take).await,
                Next::Join(joined) => Box::pin(self.wait(engine, joined)).await,
                Next::LoadAloneAt(at, reason) => {
                    engine.node.clock.sleep_until(at).await;
                    self.load_alone(engine, reason)
                }
            }
        }
    }

    /// Whether the caller has no use for a stale value.
    fn wants_fresh(&self) -> bool {
        self.mode.has(Mode::REFRESHING) && self.call.store
    }

    fn good_until(&self, copy: &LocalCopy) -> Instant {
        if self.wants_fresh() { copy.times().fresh_until } else { copy.times().usable_until }
    }

    /// Takes the key's copy, joins its flight, or starts one.
    #[inline]
    fn look(&mut self, engine: &Arc<Engine>) -> Next {
        let is_first = self.first_later_flight == u64::MAX;
        let now = if is_first { self.waiter.began } else { engine.node.clock.now() };
        let must_ask = engine.must_ask_redis(self.mode);
        let guard = engine.table.guard();
        let mut state = engine.state.lock();
        self.first_later_flight = self.first_later_flight.min(state.flights.next_id);

        let mut is_refresh = false;
        if let Some(copy) = engine.table.peek(&self.key, &guard) {
            let (trusted_until, is_unbroken) =
                copy.trusted_until(&engine.node, engine.settings().local_ttl);
            let serves = copy.serves(self.call.tagger);
            if serves && is_unbroken && now < self.good_until(copy).min(trusted_until) && !must_ask
            {
                drop(state);
                return engine
                    .hit_of(copy, Source::Local, now)
                    .map_or(Next::WouldWait, |hit| self.serve(engine, hit));
            }
            is_refresh = serves && self.wants_fresh() && now < copy.times().usable_until;
            self.reason = if copy.is_alive() { "expired" } else { "invalidated" };
        }
        let failure_streak = match state.marks.get(&self.key, now) {
            Some(Mark::Declined) => {
                drop(state);
                return self.load_alone(engine, "declined");
            }
            Some(Mark::Failed(streak)) => streak,
            None => 0,
        };
        let is_later = |flight: &Flight| flight.id >= self.first_later_flight && !is_first;
        if state.flights.current(&self.key).is_some_and(|flight| {
            engine.is_joinable(flight, &self.call, now) && (!must_ask || is_later(flight))
        }) {
            let cache = engine.cache_tag(&mut state);
            if let Some(flight) = state.flights.current(&self.key) {
                if context::is_inside((Arc::as_ptr(engine).addr(), flight.load)) {
                    self.reason = "recursive";
                    return Next::Done(Step::Load(Ticket::bypass(engine)));
                }
                let waiters =
                    flight.waiters.get_or_insert_with(|| Waiters::new(self.waiter.began)).clone();
                waiters.room.lock().present += 1;
                return Next::Join(Joined {
                    flight: FlightRef {
                        key: self.key.clone(),
                        id: flight.id,
                        tagger: flight.tagger,
                        cache,
                        tags: flight.tags.clone(),
                    },
                    waiters,
                    is_refresh: flight.is_refresh,
                    earlier_failures: flight.failure_streak,
                    adopted: None,
                });
            }
        }
        if engine.hub.remote.is_none() && !self.call.store {
            return self.load_alone(engine, "declined");
        }
        let lead = engine.start_flight(
            &mut state,
            &self.key,
            &self.call,
            Start { now, is_refresh, failure_streak },
        );
        drop(state);
        match engine.hub.remote {
            Some(_) => Next::Lead(lead, if self.call.store { Take::Lease } else { Take::Nothing }),
            None => Next::Done(Step::Load(Ticket::lead(lead, None, self.waiter.began, now))),
        }
    }

    fn serve(&self, engine: &Arc<Engine>, hit: Hit) -> Next {
        let times = hit.basis.times;
        let may_refresh = hit.stale
            && self.call.store
            && times.fresh_until < times.usable_until
            && hit.source != Source::StandIn;
        Next::Done(
            match may_refresh.then(|| Refresh::claim(engine, &self.key, &self.call)).flatten() {
                Some(refresh) => Step::Stale(hit, refresh),
                None => Step::Hit(hit),
            },
        )
    }

    fn load_alone(&mut self, engine: &Arc<Engine>, reason: &'static str) -> Next {
        self.reason = if self.call.store { reason } else { "read_only" };
        Next::Done(Step::Load(if self.call.store {
            Ticket::pass(engine, &self.key)
        } else {
            Ticket::uncached(engine)
        }))
    }

    fn ask(&self, engine: &Engine, take: Take) -> Ask {
        Ask { take, only_fresh: self.wants_fresh(), distrusts: engine.must_ask_redis(self.mode) }
    }

    /// Takes one step, under the lock so that only one waiter starts a further load. For
    /// [`Action::LoadToo`], it also makes the caller a leader.
    fn decide(
        &mut self,
        engine: &Arc<Engine>,
        flight: &FlightRef,
        is_refresh: bool,
        event: Event,
    ) -> (Action, Option<Lead>) {
        let (settings, now) = (engine.settings(), engine.node.clock.now());
        let rules = Patience {
            is_lock: settings.is_lock(),
            may_time_out: self.call.may_time_out,
            wait: settings.wait,
            max_load: settings.max_load,
            redis_timeout: engine.redis_timeout(),
        };
        let has_stand_in =
            engine.with_stand_in(flight, is_refresh, self.waiter.began, |_| Some(())).is_some();
        let mut state = engine.state.lock();
        let record = state.flights.get(flight);
        let situation = Situation {
            has_stand_in,
            failure_streak: record.as_ref().map_or(0, |record| record.failure_streak),
            last_load: record.as_ref().map_or(now, |record| record.last_load),
            is_void: record.as_ref().is_none_or(|record| record.is_void()),
            is_asking: record.as_ref().is_none_or(|record| record.is_asking),
        };
        let action = self.waiter.step(event, &situation, &rules, now);
        let lead = record.filter(|_| action == Action::LoadToo).map(|record| {
            record.last_load = now;
            Lead::beside(engine, record, flight.clone())
        });
        (action, lead)
    }

    /// Carries out any action but a wait.
    fn act(
        &mut self,
        engine: &Arc<Engine>,
        flight: &FlightRef,
        is_refresh: bool,
        decision: (Action, Option<Lead>),
    ) -> Next {
        match decision {
            (_, Some(lead)) => Next::Lead(lead, Take::Share),
            (Action::LoadAlone { at, reason }, _) => Next::LoadAloneAt(at, reason),
            (Action::TimeOut, _) => Next::Done(Step::TimedOut),
            (Action::StandIn, _) => match engine.stand_in(flight, is_refresh, self.waiter.began) {
                Some(hit) => Next::Done(Step::Hit(hit)),
                None => Next::Retry,
            },
            _ => Next::Retry,
        }
    }

    /// Waits for a flight on this node.
    async fn wait(&mut self, engine: &Arc<Engine>, mut joined: Joined) -> Next {
        let (flight, waiters, is_refresh) =
            (joined.flight.clone(), joined.waiters.clone(), joined.is_refresh);
        // Nobody waits for a refresh just because the old value is due for a check.
        if engine.hub.remote.is_some() && (!self.call.store || is_refresh && !self.wants_fresh()) {
            let finding = engine
                .consult(&flight, &mut Session::default(), self.ask(engine, Take::Nothing))
                .await
                .0;
            if let Finding::Found(hit) = finding {
                return self.serve(engine, hit);
            }
        }
        if !self.call.store {
            return self.load_alone(engine, "declined");
        } else if !self.may_wait {
            return Next::WouldWait;
        }
        self.reason = "after_waiting";
        loop {
            let changed = waiters.changed.notified();
            let event = match waiters.outcome.get() {
                None => Event::InFlight,
                Some(Ended::Value(hit)) if self.accepts(&flight, hit) => {
                    return engine
                        .clone_hit(hit)
                        .map_or(Next::Retry, |hit| self.serve(engine, hit));
                }
                Some(Ended::Value(_) | Ended::Abandoned) => return Next::Retry,
                Some(Ended::Declined) => Event::Declined,
                Some(Ended::Failed(streak)) => Event::Failed {
                    loads: streak - joined.earlier_failures,
                    first_began: waiters.first_began,
                },
            };
            let until = match self.decide(engine, &flight, is_refresh, event) {
                (Action::WaitUntil(until), _) => until,
                decision => return self.act(engine, &flight, is_refresh, decision),
            };
            if joined.adopted.is_none() {
                joined.adopted = waiters.room.lock().orphan.take();
            }
            let adopted = async {
                let Some(load) = &mut joined.adopted else { return std::future::pending().await };
                load.await;
                joined.adopted = None;
            };
            tokio::select! {
                biased;
                () = adopted => {}
                _ = engine.node.clock.before(until, changed) => {}
            }
        }
    }

    /// A flight that began before this caller may have read something that had been invalidated, or
    /// had expired, by the time that the caller came.
    fn accepts(&self, flight: &FlightRef, hit: &Hit) -> bool {
        let (times, details) = (hit.basis.times, hit.basis.details.as_ref());
        if self.wants_fresh() && hit.stale {
            return false;
        }
        flight.id >= self.first_later_flight
            || self.waiter.began <= times.usable_until
                && details.is_none_or(|details| details.witnesses_are_alive())
    }

    /// Gets this node's flight a value or the lease, waiting for other nodes if it must.
    async fn lead(&mut self, engine: &Arc<Engine>, mut lead: Lead, mut take: Take) -> Next {
        let (flight, is_refresh, mut session) =
            (lead.flight.clone(), lead.is_refresh, Session::default());
        loop {
            // Made before the read, so that a notice that overtakes the reply is not lost.
            let notice = engine.node.bell(&engine.name, &self.key).notified();
            let (finding, ending) =
                engine.consult(&flight, &mut session, self.ask(engine, take)).await;
            if let Finding::Found(mut hit) = finding {
                if session.has_waited() {
                    (hit.source, hit.stale) = (Source::Load, false);
                }
                lead.end(
                    |_, _| {},
                    || engine.clone_hit(&hit).map_or(Ended::Abandoned, Ended::Value),
                );
                return self.serve(engine, hit);
            } else if take == Take::Nothing {
                return self.load_alone(engine, "declined");
            }
            engine.note_answer(&flight, ending == Some(Ending::Failed));

            let event = match ending {
                Some(Ending::Declined) => Some(Event::Declined),
                Some(_) => Some(Event::Failed { loads: 1, first_began: self.waiter.began }),
                None => None,
            };
            match event.map(|event| self.decide(engine, &flight, is_refresh, event)) {
                None | Some((Action::Retry, _)) => {}
                Some(decision) => {
                    if ending == Some(Ending::Declined) {
                        lead.end(
                            |state, _| {
                                state.marks.set(
                                    &flight.key,
                                    Mark::Declined,
                                    engine.node.clock.now(),
                                )
                            },
                            || Ended::Declined,
                        );
                    } else {
                        lead.on_drop = Some(Exit::Failed);
                    }
                    drop((finding, lead));
                    return self.act(engine, &flight, is_refresh, decision);
                }
            }

            let Finding::Busy { until, lease } = finding else {
                let grant = if let Finding::Free(grant) = finding { Some(grant) } else { None };
                if grant.is_none() && engine.hub.remote.is_some() {
                    self.reason = "without_redis";
                }
                return Next::Done(Step::Load(Ticket::after_asking(
                    lead,
                    grant,
                    self.waiter.began,
                )));
            };
            if !self.may_wait {
                return Next::WouldWait;
            }
            self.reason = "after_waiting";
            match self.decide(engine, &flight, is_refresh, Event::LeaseTaken { lease, until }) {
                (Action::WaitUntil(until), _) => {
                    let tag_died = async {
                        while let (died, true) = (
                            engine.node.tag_died.notified(),
                            flight.cache.is_alive() && super::copy::are_alive(&flight.tags),
                        ) {
                            died.await;
                        }
                    };
                    tokio::select! {
                        _ = engine.node.clock.before(until, notice) => {}
                        // The lease that it waits for is now worth nothing.
                        () = tag_died => return Next::Retry,
                    }
                }
                (Action::LoadToo, _) => take = Take::Share,
                decision => return self.act(engine, &flight, is_refresh, decision),
            }
        }
    }
}

impl Engine {
    /// Redis has answered the flight's leader, perhaps that another node's load has failed.
    pub(super) fn note_answer(&self, flight: &FlightRef, has_failed: bool) {
        let mut state = self.state.lock();
        let Some(record) = state.flights.get(flight) else { return };
        record.failure_streak += u32::from(has_failed);
        let (streak, was_asking) = (record.failure_streak, std::mem::take(&mut record.is_asking));
        if let Some(waiters) = record.waiters.as_ref().filter(|_| was_asking || has_failed) {
            waiters.changed.notify_waiters();
        }
        if has_failed {
            state.marks.set(&flight.key, Mark::Failed(streak), self.node.clock.now());
        }
    }
}
