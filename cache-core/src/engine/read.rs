//! A read that found no fresh local copy: it takes what there is, joins a flight or leads one.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::copy::LocalCopy;
use super::decide::Waiter;
use super::flight::{Flight, FlightRef, Lead, Start, Waiters};
use super::marks::Mark;
use super::shared::Take;
use super::verify::Check;
use super::wait::Joined;
use super::watch::Watch;
use super::{Call, Engine, Hit, Refresh, Soon, Source, Ticket};
use crate::clock::Instant;
use crate::context::{self, Mode};
use crate::key::Key;
use crate::local::Entry;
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
    pub(super) call: Call,
    pub(super) key: Key,
    pub(super) mode: Mode,
    watch: Option<Box<Watch>>,
    pub(super) waiter: Waiter,
    /// Flights from this id on began after this caller did.
    pub(super) first_later_flight: u64,
    pub(super) may_wait: bool,
    /// Until when it waits for this node's invalidations to reach Redis, once it has met one.
    pub(super) outbox_deadline: Instant,
    /// Limits how many of a batch's waiting keys ask Redis at once.
    pub(super) request_limit: Option<Arc<Semaphore>>,
    /// Why it would have to load.
    pub(super) reason: &'static str,
}

pub(super) enum Next {
    Done(Step),
    Lead(Lead, Take),
    Join(Joined),
    /// The caller is a part of the key's own load, so it cannot wait for that. What is made from its
    /// result must still follow the key.
    LoadInside(Lead),
    Retry,
    LoadAloneAt(Instant, &'static str),
    /// It would have to wait for another's load, and may not.
    WouldWait,
}

impl Engine {
    /// Finds a value for the call, or gives it the turn to load one.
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
            Step::Load(ticket) if ticket.checked().is_some_and(|hit| !suits(hit)) => None,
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
            Step::Load(ticket) if ticket.checked().is_some() => (Outcome::LocalHit, "verifying"),
            Step::Load(ticket) if ticket.is_pass() => (Outcome::Pass, reason),
            Step::Load(_) => (Outcome::Miss, reason),
            Step::TimedOut => (Outcome::Timeout, "another_load"),
        };
        self.stats.record(&self.name, outcome, reason);
        step
    }

    pub(super) fn hit_of(
        &self,
        copy: Entry<'_, LocalCopy>,
        source: Source,
        now: Instant,
    ) -> Option<Hit> {
        Some(Hit::new((self.functions.copy)(copy.value)?, source, copy.basis(), now))
    }

    pub(super) fn clone_hit(&self, hit: &Hit) -> Option<Hit> {
        Some(hit.with_value((self.functions.copy)(hit.value.as_any())?))
    }

    /// Lends the expired value that may stand in for the flight's load, for a call that `began` then.
    pub(super) fn with_stand_in<R>(
        &self,
        flight: &FlightRef,
        is_refresh: bool,
        began: Instant,
        read: impl FnOnce(Entry<'_, LocalCopy>) -> Option<R>,
    ) -> Option<R> {
        let settings = self.settings();
        if !is_refresh && settings.stale_if_error.is_zero() {
            return None;
        }
        let guard = self.table.guard();
        let copy = self.table.find(flight.key.borrowed(), &guard)?;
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
            outbox_deadline: Instant::NEVER,
            request_limit: None,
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
                Next::LoadInside(lead) => {
                    let grant = Box::pin(engine.grant_without_lease(&lead.flight)).await;
                    Next::Done(Step::Load(Ticket::after_asking(lead, grant, self.waiter.began)))
                }
                Next::LoadAloneAt(at, reason) => {
                    engine.node.clock.sleep_until(at).await;
                    self.load_alone(engine, reason)
                }
            }
        }
    }

    /// Whether the caller has no use for a stale value.
    pub(super) fn wants_fresh(&self) -> bool {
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
        let entry_to_check = engine.take_check(&self.key).filter(|_| self.call.store);
        let guard = engine.table.guard();
        let mut state = engine.state.lock();
        self.first_later_flight = self.first_later_flight.min(state.flights.next_id);

        let mut is_refresh = false;
        if let Some(copy) = engine.table.find(self.key.borrowed(), &guard) {
            let (trusted_until, is_unbroken) =
                copy.trusted_until(&engine.node, engine.settings().local_ttl);
            let serves = copy.serves(self.call.tagger);
            if serves && is_unbroken && now < self.good_until(&copy).min(trusted_until) && !must_ask
            {
                drop(state);
                return match (engine.hit_of(copy, Source::Local, now), entry_to_check) {
                    (Some(hit), Some(entry)) if !hit.stale => {
                        let check =
                            Check { engine: engine.clone(), key: self.key.clone(), hit, entry };
                        Next::Done(Step::Load(Ticket::verify(check)))
                    }
                    (Some(hit), _) => self.serve(engine, hit),
                    (None, _) => Next::WouldWait,
                };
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
                    if !self.call.store {
                        return self.only_read(engine);
                    }
                    self.reason = "recursive";
                    return Next::LoadInside(engine.start_flight(
                        &mut state,
                        &self.key,
                        &self.call,
                        Start { is_void: true, ..Start::at(now) },
                    ));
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
            return self.only_read(engine);
        }
        let lead = engine.start_flight(
            &mut state,
            &self.key,
            &self.call,
            Start { is_refresh, failure_streak, ..Start::at(now) },
        );
        drop(state);
        match engine.hub.remote {
            Some(_) => Next::Lead(lead, if self.call.store { Take::Lease } else { Take::Nothing }),
            None => Next::Done(Step::Load(Ticket::lead(lead, None, self.waiter.began, now))),
        }
    }

    pub(super) fn serve(&self, engine: &Arc<Engine>, hit: Hit) -> Next {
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

    pub(super) fn load_alone(&mut self, engine: &Arc<Engine>, reason: &'static str) -> Next {
        if !self.call.store {
            return self.only_read(engine);
        }
        self.reason = reason;
        Next::Done(Step::Load(Ticket::pass(engine, &self.key)))
    }

    /// For a call that may not store what it loads.
    fn only_read(&mut self, engine: &Arc<Engine>) -> Next {
        self.reason = "read_only";
        Next::Done(Step::Load(Ticket::uncached(engine)))
    }
}
