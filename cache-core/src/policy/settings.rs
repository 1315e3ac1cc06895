//! The numbers of a policy, their defaults and their limits.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ConfigError;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// The longest duration that any setting takes.
pub(crate) const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
/// Redis counts in milliseconds.
pub(crate) const SHORTEST: Duration = Duration::from_millis(1);

/// Which recipe a [`Policy`](super::Policy) follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Keeps a result for a fixed time.
    Ttl,
    /// Serves a stale result while one caller reloads it.
    Refresh,
    /// Keeps a result for a time in proportion to an amount in it.
    Quota,
    /// Runs one load at a time, and bounds the others' wait.
    Lock,
    /// Keeps only empty results.
    Negative,
}

impl Strategy {
    /// The name that `#[cached(strategy = "..")]` knows it by.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ttl => "ttl",
            Self::Refresh => "refresh",
            Self::Quota => "quota",
            Self::Lock => "lock",
            Self::Negative => "negative",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub(crate) strategy: Strategy,
    pub(crate) enabled: bool,
    pub(crate) ttl: Duration,
    pub(crate) refresh_after: Option<Duration>,
    pub(crate) live_below: u64,
    pub(crate) per_second: f64,
    pub(crate) min_ttl: Option<Duration>,
    pub(crate) jitter: f64,
    pub(crate) empty_ttl: Option<Duration>,
    pub(crate) stale_if_error: Duration,
    pub(crate) hold_off: Duration,
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_load: Duration,
    pub(crate) capacity: Option<u64>,
    pub(crate) local_ttl: Duration,
    pub(crate) version: u32,
}

impl Settings {
    pub(crate) fn new(strategy: Strategy) -> Self {
        Self {
            strategy,
            enabled: true,
            ttl: match strategy {
                Strategy::Ttl => 5 * MINUTE,
                Strategy::Negative => 10 * MINUTE,
                Strategy::Refresh | Strategy::Quota => 20 * MINUTE,
                Strategy::Lock => 60 * MINUTE,
            },
            refresh_after: (strategy == Strategy::Refresh).then_some(5 * MINUTE),
            live_below: 100,
            per_second: 100.0,
            min_ttl: None,
            jitter: 0.1,
            empty_ttl: None,
            stale_if_error: Duration::ZERO,
            hold_off: if strategy == Strategy::Negative { MINUTE } else { Duration::ZERO },
            wait: if strategy == Strategy::Lock { SECOND / 2 } else { 10 * SECOND },
            lease: 5 * SECOND,
            max_load: MINUTE,
            capacity: None,
            local_ttl: 30 * SECOND,
            version: 0,
        }
    }

    pub(crate) fn is_lock(&self) -> bool {
        self.strategy == Strategy::Lock
    }

    /// The shortest life of a quota, and zero for anything else.
    pub(crate) fn floor(&self) -> Duration {
        match self.strategy {
            Strategy::Quota => self.min_ttl.unwrap_or(5 * SECOND).min(self.ttl),
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn ttl_of_empties(&self) -> Duration {
        match self.strategy {
            Strategy::Negative => self.ttl,
            _ => self.empty_ttl.unwrap_or(self.ttl.min(MINUTE)),
        }
    }

    /// How old a remembered token may be. Trust counts from its reading, so it cannot be much.
    pub(crate) fn token_age(&self) -> Duration {
        self.local_ttl / 10
    }

    pub(crate) fn longest_life(&self) -> Duration {
        self.ttl.max(self.ttl_of_empties())
    }

    /// The options that matter to the strategy, as a config file would state them.
    pub(crate) fn describe(&self) -> BTreeMap<&'static str, String> {
        let durations = [
            ("ttl", Some(self.ttl)),
            ("refresh_after", self.refresh_after),
            ("min_ttl", (self.strategy == Strategy::Quota).then(|| self.floor())),
            ("empty_ttl", Some(self.ttl_of_empties())),
            ("stale_if_error", Some(self.stale_if_error)),
            ("hold_off", Some(self.hold_off)),
            ("wait", Some(self.wait)),
            ("lease", Some(self.lease)),
            ("max_load", Some(self.max_load)),
            ("local_ttl", Some(self.local_ttl)),
        ];
        let quota = [
            ("live_below", self.live_below.to_string()),
            ("per_second", self.per_second.to_string()),
        ];
        let others = [
            ("enabled", self.enabled.to_string()),
            ("jitter", self.jitter.to_string()),
            ("version", self.version.to_string()),
        ];
        (durations
            .into_iter()
            .filter_map(|(option, value)| Some((option, format!("{}s", value?.as_secs_f64())))))
        .chain(quota.into_iter().filter(|_| self.strategy == Strategy::Quota))
        .chain(others)
        .collect()
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let zero = Duration::ZERO;
        for (option, value, least) in [
            ("ttl", Some(self.ttl), SHORTEST),
            ("refresh_after", self.refresh_after, SHORTEST),
            ("lease", Some(self.lease), SHORTEST),
            ("max_load", Some(self.max_load), SHORTEST),
            ("wait", Some(self.wait), if self.is_lock() { zero } else { SHORTEST }),
            ("min_ttl", self.min_ttl, zero),
            ("empty_ttl", self.empty_ttl, zero),
            ("stale_if_error", Some(self.stale_if_error), zero),
            ("hold_off", Some(self.hold_off), zero),
            ("local_ttl", Some(self.local_ttl), zero),
        ] {
            value.map_or(Ok(()), |value| check_duration(option, value, least))?;
        }
        let ttl = self.ttl;
        let (option, problem) = match (self.refresh_after, self.min_ttl) {
            (Some(_), _) if self.strategy != Strategy::Refresh => {
                ("refresh_after", "belongs to the `refresh` strategy".into())
            }
            (Some(after), _) if after >= ttl => {
                ("refresh_after", format!("is {after:?}, but must be less than `ttl`, {ttl:?}"))
            }
            (_, Some(least)) if least > ttl => {
                ("min_ttl", format!("is {least:?}, but cannot be more than `ttl`, {ttl:?}"))
            }
            _ if !(0.0..1.0).contains(&self.jitter) => {
                ("jitter", format!("is {}, but must be at least 0 and less than 1", self.jitter))
            }
            _ if !(self.per_second.is_finite() && self.per_second > 0.0) => {
                ("per_second", format!("is {}, but must be more than 0", self.per_second))
            }
            _ => return Ok(()),
        };
        Err(ConfigError::Invalid { option, problem })
    }
}

pub(crate) fn check_duration(
    option: &'static str,
    value: Duration,
    least: Duration,
) -> Result<(), ConfigError> {
    if (least..=LONGEST).contains(&value) {
        Ok(())
    } else {
        Err(ConfigError::invalid(
            option,
            format!("is {value:?}, but must be from {least:?} to 10 years"),
        ))
    }
}
