//! A value in the local tier.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::clock::{AtomicInstant, Clock, Instant, RoughDeadline};
use crate::node::{Node, TagSet};
use crate::observe::Outcome;
use crate::policy::{Lifetime, Settings};
use crate::redis::Stored;
use crate::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// The deadlines of a value, which move with it between tiers and never restart.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub(super) born: Instant,
    pub(super) fresh_until: Instant,
    pub(super) usable_until: Instant,
    pub(super) stand_in_until: Instant,
}

impl Times {
    pub(super) fn starting(born: Instant, life: Lifetime) -> Self {
        Self {
            born,
            fresh_until: born + life.fresh,
            usable_until: born + life.usable,
            stand_in_until: born + life.total(),
        }
    }

    /// The writer's deadlines, or this node's if its policy is stricter.
    pub(super) fn of(stored: &Stored, settings: &Settings) -> Self {
        let usable_until = stored.usable_until.min(stored.born + settings.longest_life());
        let refresh_at = settings.refresh_after.map_or(usable_until, |after| stored.born + after);
        Self {
            born: stored.born,
            fresh_until: stored.fresh_until.min(refresh_at).min(usable_until),
            usable_until,
            stand_in_until: usable_until + stored.if_error.min(settings.stale_if_error),
        }
    }
}

/// What a hit reads comes first, next to the key.
#[repr(C)]
pub(super) struct LocalCopy<V> {
    /// Until then, it is both fresh and trusted.
    pub(super) surely_until: RoughDeadline,
    /// The node's count of dead tags when this copy's were last seen alive.
    pub(super) seen_deaths: AtomicU64,
    pub(super) value: V,
    /// Which [`Call::tagged`](super::Call::tagged) it was tagged by.
    pub(super) tagger: u32,
    pub(super) tags: TagSet,
    pub(super) times: Times,
    /// Past this, Redis must confirm the copy before it is used.
    pub(super) trusted_until: Instant,
    /// Which entry in Redis it is a copy of, if any.
    pub(super) id: Option<NonZeroU64>,
    pub(super) backoff: Backoff,
}

impl<V> LocalCopy<V> {
    pub(super) fn id(&self) -> Option<u64> {
        self.id.map(NonZeroU64::get)
    }

    /// A caller with tags cannot use a copy that lacks them, since their invalidation missed it.
    pub(super) fn serves(&self, tagger: u32) -> bool {
        self.has_tags_of(tagger) && self.tags.is_alive()
    }

    #[inline(always)]
    fn has_tags_of(&self, tagger: u32) -> bool {
        tagger == 0 || tagger == self.tagger
    }

    /// Whether it is a hit. Most of the time, neither its tags nor the exact clock need be read.
    #[inline(always)]
    pub(super) fn is_fresh_for(&self, tagger: u32, node: &Node) -> bool {
        self.has_tags_of(tagger)
            && (self.seen_deaths.load(Relaxed) == node.tags.deaths() || self.check_tags(node))
            && (self.surely_until.is_ahead()
                || node.clock.now() < self.times.fresh_until.min(self.trusted_until))
    }

    #[cold]
    fn check_tags(&self, node: &Node) -> bool {
        let deaths = node.tags.deaths();
        self.tags.is_alive().then(|| self.seen_deaths.store(deaths, Relaxed)).is_some()
    }

    pub(super) fn is_spent(&self, now: Instant) -> bool {
        now >= self.times.stand_in_until || !self.tags.is_alive()
    }
}

impl<V: Clone> LocalCopy<V> {
    pub(super) fn hit(&self, source: Source, now: Instant) -> Hit<V> {
        Hit::new(self.value.clone(), source, self.times, now)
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

    pub(super) fn duplicate(&self) -> Self {
        Self {
            not_before: AtomicInstant::new(self.not_before.get()),
            attempts: self.attempts.load(Relaxed).into(),
        }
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
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hit<V> {
    /// The value.
    pub value: V,
    /// Where it came from.
    pub source: Source,
    /// The time since its load ended.
    pub age: Duration,
    /// Whether it is past its freshness.
    pub stale: bool,
    /// Whether it has a time of being stale but usable, in which to refresh it.
    pub(super) refreshable: bool,
}

impl<V> Hit<V> {
    /// What became of a call that got it.
    pub fn outcome(&self) -> Outcome {
        match self.source {
            Source::Load => Outcome::Wait,
            Source::Local if !self.stale => Outcome::LocalHit,
            Source::Shared if !self.stale => Outcome::SharedHit,
            _ => Outcome::StaleHit,
        }
    }

    pub(super) fn new(value: V, source: Source, times: Times, now: Instant) -> Self {
        Self {
            value,
            source,
            age: now - times.born,
            stale: source != Source::Load && now >= times.fresh_until,
            refreshable: times.fresh_until < times.usable_until,
        }
    }
}
