//! How much each cache and limit did in some span of time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::MAX_NAME;
use crate::Stats;
use crate::rate::RateReport;

/// How many caches and limits one span has figures for.
pub(super) const MAX_SERIES: usize = 2000;

/// The kinds of series, which start their names. These and the order of the figures are stored.
const CACHE: &str = "cache/";
const LIMIT: &str = "limit/";
const RATE: &str = "rate/";

pub(super) type Series = BTreeMap<String, Vec<u64>>;

/// What was done in a span of time. Whatever did nothing is left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub(super) span: Duration,
    pub(super) series: Series,
}

/// A cache's counts, for each second.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CacheActivity {
    /// Hits, misses and passes.
    pub calls: f64,
    /// As in [`Stats::hits`].
    pub hits: f64,
    /// As in [`Stats::loads`].
    pub loads: f64,
    /// Failed loads and requests to Redis, and values that could not be read or written.
    pub errors: f64,
    /// Hits that were compared with the origin.
    pub verified: f64,
    /// Those that differed from it.
    pub diverged: f64,
}

impl std::iter::Sum for CacheActivity {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            calls: a.calls + b.calls,
            hits: a.hits + b.hits,
            loads: a.loads + b.loads,
            errors: a.errors + b.errors,
            verified: a.verified + b.verified,
            diverged: a.diverged + b.diverged,
        })
    }
}

/// A concurrency limit's use, over all its keys.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LimitActivity {
    /// The average number of permits that were held, from a look each second.
    pub held: f64,
    /// Refusals, for each second.
    pub refused: f64,
}

/// A rate limit's answers over all its keys, for each second.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RateActivity {
    /// Callers who were admitted.
    pub admitted: f64,
    /// Callers who were not.
    pub refused: f64,
}

impl Activity {
    /// The caches that were used, by name.
    pub fn caches(&self) -> impl Iterator<Item = (&str, CacheActivity)> {
        self.per_second(CACHE).map(|(name, [calls, hits, loads, errors, verified, diverged])| {
            (name, CacheActivity { calls, hits, loads, errors, verified, diverged })
        })
    }

    /// The concurrency limits that were used, by name.
    pub fn limits(&self) -> impl Iterator<Item = (&str, LimitActivity)> {
        self.per_second(LIMIT).map(|(name, [refused, held_millis])| {
            (name, LimitActivity { held: held_millis / 1000.0, refused })
        })
    }

    /// The rate limits that were used, by name.
    pub fn rates(&self) -> impl Iterator<Item = (&str, RateActivity)> {
        self.per_second(RATE)
            .map(|(name, [admitted, refused])| (name, RateActivity { admitted, refused }))
    }

    fn per_second<const N: usize>(&self, kind: &str) -> impl Iterator<Item = (&str, [f64; N])> {
        let seconds = self.span.as_secs_f64().max(1.0);
        self.series.iter().filter_map(move |(name, figures)| {
            let rate = |at| figures.get(at).map_or(0.0, |figure| *figure as f64 / seconds);
            Some((name.strip_prefix(kind)?, std::array::from_fn(rate)))
        })
    }

    pub(crate) fn add_cache(&mut self, name: &str, stats: &Stats) {
        let calls = stats.hits + stats.misses + stats.passes;
        let errors = stats.load_errors + stats.redis_errors + stats.unreadable + stats.unencodable;
        self.add(
            &format!("{CACHE}{name}"),
            &[calls, stats.hits, stats.loads, errors, stats.verified, stats.diverged],
        );
    }

    /// `held` is the time for which its permits were held, all added up.
    pub(crate) fn add_limit(&mut self, name: &str, refused: u64, held: Duration) {
        self.add(&format!("{LIMIT}{name}"), &[refused, held.as_millis() as u64]);
    }

    pub(crate) fn add_rate(&mut self, rate: &RateReport) {
        self.add(&format!("{RATE}{}", rate.name), &[rate.admitted, rate.refused]);
    }

    fn add(&mut self, name: &str, figures: &[u64]) {
        if let Some(sums) = self.series.get_mut(name) {
            for (sum, figure) in sums.iter_mut().zip(figures) {
                *sum = sum.saturating_add(*figure);
            }
        } else if figures.iter().any(|figure| *figure > 0) && name.len() <= MAX_NAME {
            self.series.insert(name.into(), figures.into());
        }
    }

    /// Adds another span to this one.
    pub(super) fn extend(&mut self, other: &Self) {
        self.span += other.span;
        for (name, figures) in &other.series {
            if self.series.len() < MAX_SERIES || self.series.contains_key(name) {
                self.add(name, figures);
            }
        }
    }

    /// By how much these totals have grown from `earlier` ones. They fall when one of a name's caches is
    /// dropped, and what the others have done meanwhile is then not known.
    pub(super) fn since(&self, earlier: &Self) -> Self {
        let mut growth = Self::default();
        for (name, totals) in &self.series {
            let before =
                earlier.series.get(name).into_iter().flatten().chain(std::iter::repeat(&0));
            let grown: Option<Vec<_>> =
                totals.iter().zip(before).map(|(now, before)| now.checked_sub(*before)).collect();
            growth.add(name, &grown.unwrap_or_default());
        }
        growth
    }
}
