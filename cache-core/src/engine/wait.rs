//! Waiting for a load on this node or another. It gathers the events that `decide` goes by, and
//! carries out what that says.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::decide::{Action, Event, Patience, Situation};
use super::flight::{Exit, FlightRef, Lead, Outcome as Ended, Waiters};
use super::marks::Mark;
use super::read::{Next, Reader};
use super::shared::{Ask, Ending, Finding, Session, Take};
use super::{Engine, Hit, Source, Step, Ticket};
use crate::redis::Remote;

/// A caller's place among a flight's waiters.
pub(super) struct Joined {
    pub(super) flight: FlightRef,
    pub(super) waiters: Arc<Waiters>,
    pub(super) is_refresh: bool,
    /// Failures from before it joined do not count against it.
    pub(super) earlier_failures: u32,
    /// The load that this waiter has taken on from a leader who left.
    pub(super) adopted: Option<BoxFuture<'static, ()>>,
}

impl Drop for Joined {
    fn drop(&mut self) {
        let mut room = self.waiters.room.lock();
        room.present -= 1;
        let loads = [room.orphan.take(), self.adopted.take()];
        drop(room);
        loads.into_iter().flatten().for_each(|load| self.waiters.bequeath(load));
    }
}

impl Reader {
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
    pub(super) async fn wait(&mut self, engine: &Arc<Engine>, mut joined: Joined) -> Next {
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
                    loads: streak.saturating_sub(joined.earlier_failures).max(1),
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

    /// Waits until this node's invalidations of the key have reached Redis, and says whether they
    /// have. No lease is to be had before that, so under `lock` a load could run beside another.
    async fn wait_for_outbox(
        &mut self,
        engine: &Engine,
        remote: &Remote,
        flight: &FlightRef,
    ) -> bool {
        if remote.link.outage().is_some() {
            return false;
        }
        let (clock, targets) = (&engine.node.clock, Vec::from_iter(flight.targets(&engine.name)));
        let now = clock.now();
        self.outbox_deadline = self.outbox_deadline.min(now + remote.link.timeout);
        let settled = clock.before(self.outbox_deadline, remote.outbox.settled(&targets));
        now < self.outbox_deadline && settled.await.is_some()
    }

    /// Gets this node's flight a value or the lease, waiting for other nodes if it must.
    pub(super) async fn lead(
        &mut self,
        engine: &Arc<Engine>,
        mut lead: Lead,
        mut take: Take,
    ) -> Next {
        let (flight, is_refresh, mut session) =
            (lead.flight.clone(), lead.is_refresh, Session::default());
        loop {
            if let Some(remote) = &engine.hub.remote
                && remote.outbox.covers(flight.targets(&engine.name))
                && engine.settings().is_lock()
                && Box::pin(self.wait_for_outbox(engine, remote, &flight)).await
            {
                return Next::Retry;
            }
            // Made before the read, so that a notice that overtakes the reply is not lost.
            let notice = engine.node.bell(&engine.name, &self.key).notified();
            let permit = match &self.request_limit {
                Some(limit) => Box::pin(limit.clone().acquire_owned()).await.ok(),
                None => None,
            };
            let (finding, ending) =
                engine.consult(&flight, &mut session, self.ask(engine, take)).await;
            drop(permit);
            if let Finding::Found(mut hit) = finding {
                if session.has_waited() {
                    (hit.source, hit.stale) = (Source::Load, false);
                }
                lead.end(
                    |state, _| state.marks.remove(&flight.key),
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
