//! A value in the local tier, and what it stands on.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{AtomicInstant, Clock, Instant};
use crate::key::local_hash;
use crate::local::{Item, Standing};
use crate::node::{Caveats, DeathCounter, Group, Node, Proof, Tag, TagId, Target, Witness};
use crate::observe::Outcome;
use crate::sync::atomic::{AtomicU8, AtomicU32, Ordering::*};
use crate::value::{Erased, Value};

/// The deadlines of a value, which move with it between tiers and never restart.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub(super) born: Instant,
    pub(super) fresh_until: Instant,
    pub(super) usable_until: Instant,
    pub(super) stand_in_until: Instant,
}

impl Times {
    /// Of a value that is fresh for all its life.
    pub(super) fn plain(born: Instant, until: Instant) -> Self {
        Self { born, fresh_until: until, usable_until: until, stand_in_until: until }
    }

    pub(super) fn is_plain(&self) -> bool {
        self.fresh_until == self.stand_in_until
    }
}

/// Why a node may go on believing a value.
#[derive(Clone)]
pub(super) enum Trust {
    /// There is no Redis, and so no other node.
    Alone,
    /// Redis can confirm it by this id. That is needed only where heartbeats do not vouch for it.
    Stored { id: u64, proof: Proof },
    /// It could not go to Redis. It lasts for as long as heartbeats vouch for it.
    Private,
    /// It was loaded while Redis failed, and lasts for `local_ttl`.
    Unchecked,
}

/// The named tags of a key.
pub(super) type Tags = Option<Arc<[Arc<Tag>]>>;

pub(super) fn are_alive(tags: &Tags) -> bool {
    tags.as_deref().is_none_or(|tags| tags.iter().all(|tag| tag.is_alive()))
}

/// What most values in a single process do without.
pub(super) struct Details {
    pub(super) times: Times,
    /// Which [`Call::tagged`](super::Call::tagged) it was tagged by.
    pub(super) tagger: u32,
    pub(super) tags: Tags,
    pub(super) witnesses: Vec<Witness>,
    pub(super) caveats: Caveats,
    pub(super) trust: Trust,
    /// When it was last known to be current.
    pub(super) checked: AtomicInstant,
    pub(super) backoff: Backoff,
}

impl Details {
    pub(super) fn id(&self) -> Option<u64> {
        if let Trust::Stored { id, .. } = self.trust { Some(id) } else { None }
    }

    /// Its named tags, and those of its witnesses.
    pub(super) fn all_tags(&self) -> impl Iterator<Item = &Arc<Tag>> {
        let witnessed = self.witnesses.iter().map(|witness| &witness.tag);
        self.tags.as_deref().unwrap_or_default().iter().chain(witnessed)
    }

    pub(super) fn witnesses_are_alive(&self) -> bool {
        self.witnesses.iter().all(|witness| witness.tag.is_alive())
    }

    /// Whether it may lose its trust before [`least_trust`] says.
    fn has_less_trust(&self) -> bool {
        matches!(self.trust, Trust::Unchecked) || self.caveats.local_ttl().is_some()
    }

    /// Until when it may be served without Redis, and whether it has been heard of without a gap. After
    /// a gap it is served only if Redis cannot be asked.
    pub(super) fn trusted_until(&self, node: &Node, local_ttl: Duration) -> (Instant, bool) {
        let local_ttl =
            self.caveats.local_ttl().map_or(local_ttl, |inherited| inherited.min(local_ttl));
        let checked = self.checked.get();
        let (heard_until, is_unbroken) = match self.trust {
            Trust::Alone => return (Instant::NEVER, true),
            _ => node.hearing.vouch(checked),
        };
        if matches!(self.trust, Trust::Unchecked) {
            return (checked + local_ttl, is_unbroken);
        }
        // Up to a quarter is cut off, so that a node that is cut off does not load everything at once.
        let cut = (local_ttl / 1024) * u32::from(local_hash(self.times.born.as_nanos()) as u8);
        (heard_until + (local_ttl - cut), is_unbroken)
    }
}

/// It is later than any clock, and adding a time to it cannot overflow.
pub(super) const ENDLESS_TRUST: u64 = 1 << 63;

/// For how many nanoseconds after a heartbeat every copy is trusted, whatever is cut off for it.
pub(super) fn least_trust(local_ttl: Duration) -> u64 {
    (local_ttl * 3 / 4).as_nanos().min(ENDLESS_TRUST.into()) as u64
}

/// All that is known of a value besides itself.
#[derive(Clone)]
pub(super) struct Basis {
    pub(super) cache: Arc<Tag>,
    pub(super) times: Times,
    pub(super) details: Option<Arc<Details>>,
}

/// What the local tier holds beside a value. What a hit reads comes last, next to that: with a word
/// each for the value and the key, it is half a cache line.
#[repr(C)]
pub(crate) struct LocalCopy {
    cache: Arc<Tag>,
    pub(super) born: Instant,
    pub(super) details: Option<Arc<Details>>,
    /// As in its details, or zero.
    tagger: u32,
    standing: Standing,
    /// The count of dead tags that it goes by, and what that was when `good_until` was last found to hold.
    counter: DeathCounter,
    seen_deaths: AtomicU32,
    /// Until then it is fresh, and trusted as long as the node hears its heartbeats. For a copy with
    /// details, [`is_fresh`](Self::is_fresh) sets it.
    good_until: AtomicInstant,
}

impl Item for LocalCopy {
    #[inline(always)]
    fn standing(&self) -> &Standing {
        &self.standing
    }

    fn standing_mut(&mut self) -> &mut Standing {
        &mut self.standing
    }
}

impl LocalCopy {
    /// The caller must check that it is not [spent](Self::is_spent) afterwards.
    #[inline]
    pub(super) fn new(Basis { cache, times, details }: Basis, node: &Node, group: Group) -> Self {
        let mut counter = DeathCounter::of_group(group);
        if let Some(details) = &details {
            let mut tags = details.all_tags();
            if let (Some(name), None) = (tags.next().and_then(|tag| tag.name()), tags.next()) {
                counter = DeathCounter::of_tag(name);
            }
            details.all_tags().for_each(|tag| tag.count_in(group, counter));
        }
        cache.count_in(group, counter);
        let good_until = AtomicInstant::new(if details.is_none() {
            times.fresh_until
        } else {
            Instant::LONG_AGO
        });
        Self {
            good_until,
            counter,
            standing: Standing::default(),
            seen_deaths: node.tags.deaths.get(counter).into(),
            tagger: details.as_ref().map_or(0, |details| details.tagger),
            details,
            born: times.born,
            cache,
        }
    }

    #[inline]
    pub(super) fn times(&self) -> Times {
        match &self.details {
            Some(details) => details.times,
            None => Times::plain(self.born, self.good_until.get()),
        }
    }

    pub(super) fn basis(&self) -> Basis {
        Basis { cache: self.cache.clone(), times: self.times(), details: self.details.clone() }
    }

    /// A caller with tags cannot use a copy that lacks them, since their invalidation missed it.
    #[inline(always)]
    pub(super) fn has_tags_of(&self, tagger: u32) -> bool {
        tagger == 0 || tagger == self.tagger
    }

    /// Whether nothing that it depends on has been invalidated.
    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        self.cache.is_alive()
            && self
                .details
                .as_ref()
                .is_none_or(|details| are_alive(&details.tags) && details.witnesses_are_alive())
    }

    pub(super) fn serves(&self, tagger: u32) -> bool {
        self.has_tags_of(tagger) && self.is_alive()
    }

    #[inline]
    pub(super) fn is_spent(&self, now: Instant) -> bool {
        now >= self.times().stand_in_until || !self.is_alive()
    }

    pub(super) fn trusted_until(&self, node: &Node, local_ttl: Duration) -> (Instant, bool) {
        self.details
            .as_ref()
            .map_or((Instant::NEVER, true), |details| details.trusted_until(node, local_ttl))
    }

    /// The test of a hit, which reads neither the tags, the details nor the exact clock. `trust` is
    /// from [`least_trust`].
    #[inline(always)]
    pub(super) fn is_surely_fresh(&self, node: &Node, group: Group, trust: u64) -> bool {
        // Most copies go by their group's count, which can be read while the copy is still on its way.
        let mut deaths = node.tags.deaths.get(DeathCounter::of_group(group));
        if self.counter != DeathCounter::of_group(group) {
            deaths = node.tags.deaths.get(self.counter);
        }
        let trusted_until = Instant::from_nanos(node.hearing.heard_until().as_nanos() + trust);
        self.seen_deaths.load(Acquire) == deaths
            && self.good_until.get().min(trusted_until).is_surely_ahead()
    }

    /// The full test, which the next hits are spared if it holds.
    #[cold]
    pub(super) fn is_fresh(&self, node: &Node, local_ttl: Duration) -> bool {
        let deaths = node.tags.deaths.get(self.counter);
        let (trusted_until, is_unbroken) = self.trusted_until(node, local_ttl);
        let mut until = self.times().fresh_until;
        let deadline = until.min(trusted_until);
        let is_in_time = deadline.is_surely_ahead() || node.clock.now() < deadline;
        let is_fresh = is_unbroken && is_in_time && self.is_alive();
        if self.details.as_ref().is_some_and(|details| details.has_less_trust()) {
            until = until.min(trusted_until);
        }
        // The tags of another backend die without this node's count going up.
        let is_foreign = |details: &Arc<Details>| {
            details.witnesses.iter().any(|witness| witness.tag.node != node.id)
        };
        if is_fresh
            && (self.good_until.get() == until || !self.details.as_ref().is_some_and(is_foreign))
        {
            self.good_until.set(until);
            self.seen_deaths.store(deaths, Release);
        }
        is_fresh
    }
}

/// Spaces out the refreshes of one stale copy.
pub(super) struct Backoff {
    not_before: AtomicInstant,
    attempts: AtomicU8,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { not_before: AtomicInstant::new(Instant::LONG_AGO), attempts: AtomicU8::new(0) }
    }

    /// From a second up to half a minute, and short enough for several tries before expiry.
    fn pause(&self, times: Times) -> Duration {
        let first = Duration::from_secs(1).min((times.usable_until - times.fresh_until) / 8);
        first * (1 << self.attempts.load(Relaxed).min(5))
    }

    /// Whether a refresh may start. It counts as having failed unless the copy is replaced.
    pub(super) fn try_start(&self, times: Times, now: Instant) -> bool {
        self.not_before.get() <= now && self.not_before.claim(now, now + self.pause(times))
    }

    pub(super) fn failed(&self, times: Times, now: Instant) {
        self.not_before.advance(now + self.pause(times));
        self.attempts.store(self.attempts.load(Relaxed).saturating_add(1), Relaxed);
    }
}

/// How long ago a value was loaded. Asking reads the clock.
#[derive(Clone, Copy, Debug)]
pub struct Age<'a>(pub(super) &'a Clock, pub(super) &'a Instant);

impl Age<'_> {
    /// The age now.
    #[inline]
    pub fn get(self) -> Duration {
        self.0.now() - *self.1
    }
}

/// Where a caller's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This process.
    Local,
    /// Redis.
    Shared,
    /// Another caller's load, which this one waited for.
    Load,
    /// An expired value, in place of a load that failed or timed out.
    StandIn,
}

/// A value that the caller did not load.
#[non_exhaustive]
pub struct Hit<V = Erased> {
    /// The value.
    pub value: V,
    /// Where it came from.
    pub source: Source,
    /// The time since its load ended.
    pub age: Duration,
    /// Whether it is past its freshness.
    pub stale: bool,
    pub(super) basis: Basis,
}

impl Hit {
    pub(super) fn new(value: Erased, source: Source, basis: Basis, now: Instant) -> Self {
        let stale = source != Source::Load && now >= basis.times.fresh_until;
        Self { value, source, age: now - basis.times.born, stale, basis }
    }

    /// The same with a clone of its value, if that is a `V`.
    pub fn typed<V: Value>(&self) -> Option<Hit<V>> {
        Some(self.with_value(self.value.get::<V>()?.clone()))
    }

    pub(super) fn with_value<V>(&self, value: V) -> Hit<V> {
        Hit {
            value,
            source: self.source,
            age: self.age,
            stale: self.stale,
            basis: self.basis.clone(),
        }
    }
}

impl<V> Hit<V> {
    /// Whether its load read another cache. It may then have expired with what it read, which its
    /// origin cannot tell.
    pub fn is_made_from_caches(&self) -> bool {
        let mut witnesses = self.basis.details.iter().flat_map(|details| &details.witnesses);
        witnesses.any(|witness| !matches!(witness.tag.target, Target::Tag(TagId::Named(_))))
    }

    /// What became of a call that got it.
    pub fn outcome(&self) -> Outcome {
        match self.source {
            Source::Load => Outcome::Wait,
            Source::Local if !self.stale => Outcome::LocalHit,
            Source::Shared if !self.stale => Outcome::SharedHit,
            _ => Outcome::StaleHit,
        }
    }
}

impl<V> std::fmt::Debug for Hit<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hit")
            .field("source", &self.source)
            .field("age", &self.age)
            .finish_non_exhaustive()
    }
}
