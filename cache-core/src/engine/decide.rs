//! What a caller who has no value does next: wait, load, take an expired value, or give up.
//!
//! It is a pure function of the caller's state, an event and the time. `read` supplies the events
//! and carries out the actions.

use std::time::Duration;

use crate::clock::Instant;

/// After this many failed loads in a row, callers stop waiting for each other.
pub(crate) const MAX_FAILURES: u32 = 2;

/// After this many leases have ended without a result, a caller loads beside the next one's holder.
/// Otherwise it would never get a turn on a key that is invalidated all the time.
const MAX_LOST_LEASES: u32 = 2;

/// How often a caller who waits for another node asks Redis again, in case a notice was lost.
const POLL: Duration = Duration::from_millis(200);

/// What the policy and the call say about waiting.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// Under `lock`, loads never run side by side.
    pub(super) is_lock: bool,
    pub(super) may_time_out: bool,
    pub(super) wait: Duration,
    pub(super) max_load: Duration,
    pub(super) redis_timeout: Duration,
}

/// The key's flight on this node, at the time of an event.
#[derive(Clone, Copy)]
pub(super) struct Situation {
    pub(super) has_stand_in: bool,
    /// How many of the key's loads have failed in a row.
    pub(super) failure_streak: u32,
    /// When the flight's latest load began, or the flight itself if none has.
    pub(super) last_load: Instant,
    /// Whether it has been invalidated, so that its result will not be kept.
    pub(super) is_void: bool,
    /// Whether it is waiting for a reply from Redis, and not for a load.
    pub(super) is_asking: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    /// Another caller on this node leads the flight, and it has not ended.
    InFlight,
    /// Another node holds this lease.
    LeaseTaken { lease: u64, until: Instant },
    /// The awaited load gave a result that may not be shared.
    Declined,
    /// This many awaited loads failed. The first caller to wait for them began at `first_began`.
    Failed { loads: u32, first_began: Instant },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    WaitUntil(Instant),
    /// Looks at the key anew, and leads or joins whatever flight it has then.
    Retry,
    /// Loads for the flight too. Whichever load ends first answers everyone.
    LoadToo,
    /// Loads for itself at that time, and shares nothing.
    LoadAlone {
        at: Instant,
        reason: &'static str,
    },
    StandIn,
    TimeOut,
}

/// One caller's state.
pub(super) struct Waiter {
    pub(super) began: Instant,
    has_waited: bool,
    failures: u32,
    last_lease: Option<u64>,
    lost_leases: u32,
    /// How many times longer than [`POLL`] it waits, as one of many keys in a batch.
    pub(super) poll_factor: u32,
}

impl Waiter {
    #[inline]
    pub(super) fn new(began: Instant) -> Self {
        Self {
            began,
            has_waited: false,
            failures: 0,
            last_lease: None,
            lost_leases: 0,
            poll_factor: 1,
        }
    }

    pub(super) fn step(
        &mut self,
        event: Event,
        flight: &Situation,
        rules: &Patience,
        now: Instant,
    ) -> Action {
        let action = match event {
            Event::InFlight | Event::LeaseTaken { .. }
                if flight.failure_streak > 0 && flight.has_stand_in =>
            {
                Action::StandIn
            }
            // Those who come to an origin that keeps failing reach it at their own pace.
            Event::InFlight | Event::LeaseTaken { .. }
                if flight.failure_streak >= MAX_FAILURES
                    && !self.has_waited
                    && !flight.is_asking
                    && !rules.is_lock =>
            {
                Action::LoadAlone { at: now, reason: "loads_failing" }
            }
            Event::InFlight => self.behind_this_node(flight, rules, now),
            Event::LeaseTaken { lease, until } => {
                self.behind_another_node(lease, until, flight, rules, now)
            }
            Event::Declined if rules.is_lock => Action::Retry,
            Event::Declined => Action::LoadAlone { at: now, reason: "declined" },
            Event::Failed { loads, first_began } => {
                self.failures += loads;
                match self.failures {
                    ..MAX_FAILURES => Action::Retry,
                    _ if flight.has_stand_in => Action::StandIn,
                    _ if rules.is_lock => Action::Retry,
                    // They leave as far apart as they came, so that the origin sees no burst.
                    _ => Action::LoadAlone {
                        at: now + (self.began - first_began).min(rules.wait),
                        reason: "loads_failing",
                    },
                }
            }
        };
        self.has_waited |= matches!(action, Action::WaitUntil(_));
        action
    }

    /// When the caller has waited too long.
    fn deadline(&self, flight: &Situation, rules: &Patience) -> Instant {
        match (rules.is_lock, rules.may_time_out) {
            (true, true) => self.began + rules.wait,
            (true, false) => Instant::NEVER,
            (false, _) => self.began.max(flight.last_load) + rules.wait,
        }
    }

    fn out_of_patience(flight: &Situation, rules: &Patience) -> Action {
        match (flight.has_stand_in, rules.is_lock) {
            (true, _) => Action::StandIn,
            (false, true) => Action::TimeOut,
            (false, false) => Action::LoadToo,
        }
    }

    fn behind_this_node(&self, flight: &Situation, rules: &Patience, now: Instant) -> Action {
        let (mut deadline, hung_at) =
            (self.deadline(flight, rules), flight.last_load + rules.max_load);
        if flight.is_asking {
            // A look at Redis is not a load, and nobody times out behind one.
            deadline = deadline.max(self.began + rules.redis_timeout);
        }
        if now < deadline {
            return if now < hung_at {
                Action::WaitUntil(deadline.min(hung_at))
            } else {
                Action::Retry
            };
        }
        match Self::out_of_patience(flight, rules) {
            // A void flight's result is kept nowhere, so a load that helps it is wasted.
            Action::LoadToo if flight.is_void => Action::Retry,
            action => action,
        }
    }

    fn behind_another_node(
        &mut self,
        lease: u64,
        until: Instant,
        flight: &Situation,
        rules: &Patience,
        now: Instant,
    ) -> Action {
        if self.last_lease.replace(lease).is_some_and(|last| last != lease) {
            self.lost_leases += 1;
        }
        let deadline = self.deadline(flight, rules);
        if now >= deadline {
            Self::out_of_patience(flight, rules)
        } else if self.lost_leases >= MAX_LOST_LEASES && !rules.is_lock {
            Action::LoadToo
        } else {
            Action::WaitUntil(deadline.min(until).min(now + POLL * self.poll_factor))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Instant {
        Instant::LONG_AGO + Duration::from_millis(millis)
    }

    const TTL: Patience = Patience {
        is_lock: false,
        may_time_out: true,
        wait: Duration::from_secs(10),
        max_load: Duration::from_secs(60),
        redis_timeout: Duration::from_millis(250),
    };
    const LOCK: Patience = Patience { is_lock: true, wait: Duration::ZERO, ..TTL };
    const LOADING: Situation = Situation {
        has_stand_in: false,
        failure_streak: 0,
        last_load: Instant::LONG_AGO,
        is_void: false,
        is_asking: false,
    };

    /// What a caller who began at 100 ms does on each event, at its time.
    fn actions<const N: usize>(
        flight: Situation,
        rules: Patience,
        events: [(u64, Event); N],
    ) -> [Action; N] {
        let mut waiter = Waiter::new(at(100));
        events.map(|(now, event)| waiter.step(event, &flight, &rules, at(now)))
    }

    const WAITING: [(u64, Event); 2] = [(100, Event::InFlight), (10_100, Event::InFlight)];

    #[test]
    fn after_its_wait_a_caller_loads_too_unless_it_has_something_better() {
        assert_eq!(
            actions(LOADING, TTL, WAITING),
            [Action::WaitUntil(at(10_100)), Action::LoadToo]
        );
        assert_eq!(
            actions(Situation { has_stand_in: true, ..LOADING }, TTL, WAITING)[1],
            Action::StandIn
        );
        assert_eq!(actions(Situation { is_void: true, ..LOADING }, TTL, WAITING)[1], Action::Retry);
        // Another waiter has started a second load meanwhile.
        assert_eq!(
            actions(Situation { last_load: at(10_000), ..LOADING }, TTL, WAITING)[1],
            Action::WaitUntil(at(20_000))
        );
    }

    #[test]
    fn under_lock_a_caller_times_out_behind_a_load_but_not_behind_a_look_at_redis() {
        assert_eq!(actions(LOADING, LOCK, WAITING)[0], Action::TimeOut);
        assert_eq!(
            actions(Situation { is_asking: true, ..LOADING }, LOCK, WAITING),
            [Action::WaitUntil(at(350)), Action::TimeOut]
        );
        let patient = Patience { may_time_out: false, ..LOCK };
        let events = [(100, Event::InFlight), (60_000, Event::InFlight), (60_000, Event::Declined)];
        assert_eq!(
            actions(LOADING, patient, events),
            [Action::WaitUntil(at(60_000)), Action::Retry, Action::Retry]
        );
    }

    #[test]
    fn after_two_failures_callers_leave_as_far_apart_as_they_came() {
        let failed = Event::Failed { loads: 1, first_began: at(30) };
        let alone = Action::LoadAlone { at: at(2070), reason: "loads_failing" };
        assert_eq!(actions(LOADING, TTL, [(1000, failed), (2000, failed)]), [Action::Retry, alone]);
        assert_eq!(actions(LOADING, LOCK, [(1000, failed), (2000, failed)]), [Action::Retry; 2]);
    }

    #[test]
    fn nobody_joins_the_queue_at_a_failing_origin() {
        let failing = |failure_streak, has_stand_in| {
            actions(Situation { failure_streak, has_stand_in, ..LOADING }, TTL, WAITING)[0]
        };
        assert_eq!(failing(1, true), Action::StandIn);
        assert_eq!(failing(1, false), Action::WaitUntil(at(10_100)));
        assert_eq!(failing(2, false), Action::LoadAlone { at: at(100), reason: "loads_failing" });
    }

    #[test]
    fn a_caller_waits_out_two_leases_and_no_more() {
        let taken = |now, lease| (now, Event::LeaseTaken { lease, until: at(450) });
        let expected = [
            Action::WaitUntil(at(300)),
            Action::WaitUntil(at(450)),
            Action::WaitUntil(at(450)),
            Action::LoadToo,
        ];
        assert_eq!(
            actions(LOADING, TTL, [taken(100, 1), taken(300, 1), taken(350, 2), taken(400, 3)]),
            expected
        );
    }
}
