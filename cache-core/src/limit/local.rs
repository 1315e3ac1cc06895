//! Limits that count only this process: without Redis, and as the fallback in an outage.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::claim::{Claim, Terms};
use super::{Holder, LimitError, PermitId, Usage};
use crate::clock::{Clock, Instant};

pub(super) struct LocalLedger {
    clock: Clock,
    limits: Mutex<HashMap<Arc<str>, Limit>>,
}

#[derive(Default)]
struct Limit {
    operator_max: Option<u32>,
    /// By the end of `max_hold`.
    holders: BTreeMap<(Instant, PermitId), Arc<Claim>>,
    ends: HashMap<PermitId, Instant>,
    /// A node's ids count up, so this is first come, first served.
    queue: BTreeMap<PermitId, Arc<Claim>>,
}

impl Limit {
    fn has_room_for(&self, claim: &Claim) -> bool {
        self.holders.len() < self.operator_max.unwrap_or(claim.terms.max) as usize
    }

    fn grant(&mut self, claim: Arc<Claim>, now: Instant) {
        let end = now + claim.terms.max_hold;
        claim.hold(now, end);
        self.ends.insert(claim.id, end);
        self.holders.insert((end, claim.id), claim);
    }

    fn take_back(&mut self, id: PermitId) -> Option<Arc<Claim>> {
        self.holders.remove(&(self.ends.remove(&id)?, id))
    }

    /// Drops what has expired, and hands free permits to those who wait.
    fn settle(&mut self, now: Instant) {
        while let Some((&(end, id), _)) = self.holders.first_key_value()
            && end <= now
        {
            self.take_back(id);
        }
        while self.queue.first_key_value().is_some_and(|(_, next)| self.has_room_for(next))
            && let Some((_, next)) = self.queue.pop_first()
        {
            self.grant(next, now);
        }
    }
}

impl LocalLedger {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, limits: Mutex::default() }
    }

    fn with<R>(&self, key: &Arc<str>, change: impl FnOnce(&mut Limit, Instant) -> R) -> R {
        let mut limits = self.limits.lock();
        let (limit, now) = (limits.entry(key.clone()).or_default(), self.clock.now());
        limit.settle(now);
        let result = change(limit, now);
        limit.settle(now);
        if limit.holders.is_empty() && limit.queue.is_empty() && limit.operator_max.is_none() {
            limits.remove(key);
        }
        result
    }

    pub(super) fn ask(&self, claim: &Arc<Claim>) {
        self.with(&claim.limit, |limit, now| {
            if limit.queue.is_empty() && limit.has_room_for(claim) {
                limit.grant(claim.clone(), now);
            } else if !claim.may_queue {
                claim.end(LimitError::Full);
            } else if limit.queue.len() >= claim.terms.max_queue as usize {
                claim.end(LimitError::QueueFull);
            } else {
                claim.queue();
                limit.queue.insert(claim.id, claim.clone());
            }
        });
    }

    /// When a waiter should look again, as nothing else notices that `max_hold` has run out.
    pub(super) fn next_expiry(&self, claim: &Claim) -> Instant {
        self.with(&claim.limit, |limit, now| {
            limit.holders.first_key_value().map_or(now + claim.terms.max_hold, |((end, _), _)| *end)
        })
    }

    pub(super) fn release(&self, claim: &Claim) {
        self.with(&claim.limit, |limit, _| {
            limit.take_back(claim.id).or_else(|| limit.queue.remove(&claim.id))
        });
    }

    pub(super) fn revoke(&self, key: &Arc<str>, id: PermitId) -> bool {
        self.with(key, |limit, _| {
            limit.take_back(id).inspect(|claim| claim.end(LimitError::Full)).is_some()
        })
    }

    pub(super) fn visit(&self, visit: &mut impl FnMut(&str, Terms)) {
        let limits = self.limits.lock();
        for claim in limits
            .values()
            .filter_map(|limit| limit.holders.values().chain(limit.queue.values()).next())
        {
            visit(&claim.limit, claim.terms);
        }
    }

    pub(super) fn set_max(&self, key: &Arc<str>, max: Option<u32>) {
        self.with(key, |limit, _| limit.operator_max = max);
    }

    pub(super) fn usage(&self, key: &Arc<str>, max: u32) -> Usage {
        self.with(key, |limit, _| Usage {
            limit: limit.operator_max.unwrap_or(max),
            limit_in_code: max,
            is_overridden: limit.operator_max.is_some(),
            in_use: limit.holders.len(),
            queued: limit.queue.len(),
        })
    }

    pub(super) fn holders(&self, key: &Arc<str>) -> Vec<Holder> {
        self.with(key, |limit, now| {
            let describe = |((end, _), claim): (&(Instant, PermitId), &Arc<Claim>)| Holder {
                id: claim.id,
                node: None,
                label: claim.label.to_string(),
                requested_at: claim.requested_at,
                expires_in: *end - now,
            };
            limit.holders.iter().map(describe).collect()
        })
    }
}
