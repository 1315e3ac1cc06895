//! Holds a history against the promises in `docs/guarantees.md`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::history::*;
use crate::ms;

/// How often each promise was put to the test.
pub type Coverage = BTreeMap<u8, u64>;
type Verdict = Result<(), String>;

/// How long a fault has effects: a request that comes again, a lease that was orphaned.
const AFTERMATH: Duration = ms(700);
/// How late a fill can reach Redis, or a reply its node: without trouble, and with it.
const LATENESS: [Duration; 2] = [ms(100), ms(2000)];

/// How long nodes take to find that Redis has lost invalidations, and to send them again.
const RESENDING: Duration = ms(1500);

pub fn check(history: &History, coverage: &mut Coverage) -> Verdict {
    let mut checker = Checker { history, coverage };
    checker.errors_stay_errors()?;
    checker.invalidation_wins()?;
    checker.misses_share_one_load()?;
    checker.copies_expire()?;
    checker.warm_nodes_stay_warm()?;
    checker.no_window_admits_too_many()?;
    checker.credit_is_neither_made_nor_lost_unseen()?;
    checker.permits_keep_to_the_limit()
}

struct Checker<'a> {
    history: &'a History,
    coverage: &'a mut Coverage,
}

impl<'a> Checker<'a> {
    fn require(&mut self, promise: u8, holds: bool, evidence: impl std::fmt::Debug) -> Verdict {
        *self.coverage.entry(promise).or_default() += 1;
        holds.then_some(()).ok_or_else(|| format!("promise {promise} is broken: {evidence:#?}"))
    }

    fn load(&self, entry: Entry, operation: Operation) -> Option<&'a Load> {
        self.history.loads.get(&entry)?.get(&operation)
    }

    /// Each read that got a value, with the load that made it.
    fn values(&self) -> Vec<(&'a Read, &'a Load)> {
        self.history
            .reads
            .iter()
            .filter_map(|read| Some((read, self.load(read.entry, read.result.ok()?)?)))
            .collect()
    }

    fn invalidations(&self, entry: Entry) -> &'a [Invalidation] {
        self.history.invalidations.get(&entry).map_or(&[], |all| all)
    }

    fn confirmation(&self, invalidation: &Invalidation) -> Time {
        let (drained, end) = (&self.history.drained[invalidation.node], invalidation.during.end);
        let later = drained.get(drained.partition_point(|time| *time < end));
        let confirmed =
            if invalidation.confirmed { end } else { later.copied().unwrap_or(Time::MAX / 2) };
        match &self.history.rollback {
            Some(lost) if lost.start <= confirmed && invalidation.during.start <= lost.end => {
                confirmed.max(lost.end + RESENDING)
            }
            _ => confirmed,
        }
    }

    fn is_troubled(&self, from: Time, to: Time) -> bool {
        let times = &self.history.troubled;
        times
            .get(times.partition_point(|time| *time + AFTERMATH < from))
            .is_some_and(|time| *time <= to)
    }

    fn errors_stay_errors(&mut self) -> Verdict {
        for read in &self.history.reads {
            let own = self.load(read.entry, read.operation);
            let failed = own.is_some_and(|load| load.ending == Ending::Error);
            let holds = match read.result {
                Err(operation) => operation == read.operation,
                // A refresh that fails leaves the old value, which is what it is for.
                Ok(_) if failed && read.entry.0 != Kind::Refresh => false,
                Ok(operation) => self
                    .load(read.entry, operation)
                    .is_some_and(|load| matches!(load.ending, Ending::Value | Ending::Put)),
            };
            self.require(4, holds, (read, own))?;
        }
        Ok(())
    }

    fn invalidation_wins(&mut self) -> Verdict {
        for (read, load) in self.values() {
            // They are in the order of their starts.
            let all = self.invalidations(read.entry);
            let later = &all[all
                .partition_point(|invalidation| invalidation.during.start <= load.during.start)..];
            let ignored = later
                .iter()
                .take_while(|invalidation| invalidation.during.start < read.start)
                .find(|invalidation| {
                    let here = invalidation.node == read.node;
                    read.start
                        > if here {
                            invalidation.during.end
                        } else {
                            self.confirmation(invalidation) + LOCAL_TTL
                        }
                });
            self.require(
                if read.is_nested { 13 } else { 1 },
                ignored.is_none(),
                (read, load, ignored),
            )?;
        }
        Ok(())
    }

    fn misses_share_one_load(&mut self) -> Verdict {
        for (entry, loads) in &self.history.loads {
            let mut loads: Vec<_> =
                loads.values().filter(|load| load.ending != Ending::Put).collect();
            loads.sort_by_key(|load| load.during.start);
            for (at, first) in loads.iter().enumerate() {
                if self.is_troubled(first.called, first.during.end) {
                    continue;
                }
                let overlapping = loads[at + 1..]
                    .iter()
                    .take_while(|other| other.during.start < first.during.end);
                let second = overlapping
                    .filter(|other| entry.0 != Kind::Local || other.node == first.node)
                    .find(|second| {
                        let (from, to) = (first.called.min(second.called), second.during.start);
                        // A tag that a batch names late is on each of its keys.
                        let keys =
                            if entry.0 == Kind::Late { 0..KEYS } else { entry.1..entry.1 + 1 };
                        let mut invalidations =
                            keys.flat_map(|key| self.invalidations((entry.0, key)));
                        let invalidated = invalidations.any(|invalidation| {
                            invalidation.during.start < to
                                && from < self.confirmation(invalidation) + LOCAL_TTL
                        });
                        let failed = loads.iter().any(|load| {
                            load.ending == Ending::Error && (from..to).contains(&load.during.end)
                        });
                        // A node that has seen two loads fail, and none succeed until just now, waits for no other.
                        let has_given_up = |node: usize| {
                            let earlier =
                                loads[..=at].iter().rev().filter(|load| load.during.end < to);
                            let since = earlier.take_while(|load| {
                                (load.node, load.ending) != (node, Ending::Value)
                                    || to < load.during.end + LATENESS[0]
                            });
                            since.filter(|load| load.ending == Ending::Error).count() >= 2
                        };
                        // A caller who has seen two leases end without a result loads beside the third.
                        let ends =
                            loads[..at].iter().filter(|load| load.ending == Ending::Cancelled);
                        let cancelled =
                            self.history.cancelled_reads.get(entry).into_iter().flatten();
                        let is_within = |time: &Time| (from..to).contains(time);
                        let has_lost_leases =
                            ends.map(|load| load.during.end).filter(is_within).count() >= 2
                                || cancelled.copied().filter(is_within).count() >= 2;
                        // Nobody joins a flight that heartbeats have long failed to vouch for. For
                        // other values, the lease still keeps the loads apart.
                        let is_unvouched = entry.0 == Kind::Local && from + LOCAL_TTL / 2 < to;
                        !(invalidated
                            || is_unvouched
                            || failed
                            || has_lost_leases
                            || has_given_up(first.node)
                            || has_given_up(second.node)
                            || self.is_troubled(from, to))
                    });
                self.require(
                    2,
                    second.is_none(),
                    (entry, first, second, &loads[at.saturating_sub(4)..at]),
                )?;
            }
        }
        Ok(())
    }

    fn copies_expire(&mut self) -> Verdict {
        for (read, load) in self.values() {
            let lateness = LATENESS[usize::from(self.is_troubled(load.called, read.start))];
            self.require(
                7,
                read.start < load.during.end + read.entry.0.ttl() + lateness,
                (read, load),
            )?;
        }
        Ok(())
    }

    fn warm_nodes_stay_warm(&mut self) -> Verdict {
        for read in &self.history.warm_reads {
            // After a gap, a copy is checked on its next read, however much later that is.
            let is_calm = !self.is_troubled(read.previous, read.during.end);
            self.require(15, !read.loaded && (read.was_local || !is_calm), read)?;
        }
        Ok(())
    }

    /// A request was admitted at some time between its asking and its answer.
    fn no_window_admits_too_many(&mut self) -> Verdict {
        let (History { admissions, rollback, .. }, (limit, period)) = (self.history, RATE);
        for first in admissions {
            let window = first.start..first.start + period;
            // A Redis that restarts from a file has forgotten the latest admissions.
            if rollback
                .as_ref()
                .is_none_or(|lost| window.end < lost.start || lost.end < window.start)
            {
                let is_within = |other: &&std::ops::Range<Time>| {
                    window.contains(&other.start) && window.contains(&other.end)
                };
                let within: Vec<_> = admissions.iter().filter(is_within).collect();
                self.require(19, within.len() <= limit, within)?;
            }
        }
        Ok(())
    }

    fn credit_is_neither_made_nor_lost_unseen(&mut self) -> Verdict {
        let credit = self.history.credit;
        let lost = credit.paid_in.checked_sub(credit.spent + credit.balance);
        self.require(
            17,
            credit.overdrafts == 0 && lost.is_some_and(|lost| lost <= credit.in_doubt),
            credit,
        )
    }

    fn permits_keep_to_the_limit(&mut self) -> Verdict {
        let mut permits = self.history.permits.clone();
        // A Redis that forgets a permit gives it out again, until its holder learns of that.
        permits.retain(|permit| {
            self.history
                .rollback
                .as_ref()
                .is_none_or(|lost| permit.end < lost.start || lost.end < permit.start)
        });
        permits.sort_by_key(|permit| permit.start);
        let mut held = Vec::<std::ops::Range<Time>>::new();
        for permit in permits {
            held.retain(|other| other.end > permit.start);
            held.push(permit);
            self.require(9, held.len() <= PERMITS, &held)?;
        }
        Ok(())
    }
}
