//! The numbers of a policy, their defaults and their limits.

use std::collections::BTreeMap;
use std::time::Duration;

use cache_options::Rule;

use crate::ConfigError;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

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
    pub(crate) is_independent: bool,
    pub(crate) ttl: Duration,
    pub(crate) refresh_after: Option<Duration>,
    pub(crate) live_below: u64,
    pub(crate) per_second: f64,
    pub(crate) min_ttl: Option<Duration>,
    pub(crate) jitter: f64,
    pub(crate) verify: f64,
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
            is_independent: false,
            ttl: cache_options::default_ttl(strategy.as_str()),
            refresh_after: (strategy == Strategy::Refresh)
                .then_some(cache_options::DEFAULT_REFRESH_AFTER),
            live_below: 100,
            per_second: 100.0,
            min_ttl: None,
            jitter: 0.1,
            verify: 0.0,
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
            Strategy::Quota => self.min_ttl.unwrap_or_default().min(self.ttl),
            _ => Duration::ZERO,
        }
    }

    /// Whether a lifetime counts from the start of the load, as spending does from the reading of a balance.
    #[inline]
    pub(crate) fn counts_from_reading(&self) -> bool {
        self.strategy == Strategy::Quota && self.floor().is_zero()
    }

    pub(crate) fn ttl_of_empties(&self) -> Duration {
        match self.strategy {
            Strategy::Negative => self.ttl,
            _ => self.empty_ttl.unwrap_or(self.ttl.min(MINUTE)),
        }
    }

    /// How old a remembered token may be. Trust counts from its reading, so it cannot be much.
    pub(crate) fn token_age(&self) -> Duration {
        self.local_ttl / 2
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
            ("verify", self.verify.to_string()),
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
        let strategy = self.strategy.as_str();
        let check = |rule: &Rule| {
            let duration = match rule.name {
                "ttl" => Some(self.ttl),
                "refresh_after" => self.refresh_after,
                "min_ttl" => self.min_ttl,
                "empty_ttl" => self.empty_ttl,
                "stale_if_error" => Some(self.stale_if_error),
                "hold_off" => Some(self.hold_off),
                "wait" => Some(self.wait),
                "lease" => Some(self.lease),
                "max_load" => Some(self.max_load),
                "local_ttl" => Some(self.local_ttl),
                "jitter" => return rule.check_number(self.jitter),
                "verify" => return rule.check_number(self.verify),
                "per_second" => return rule.check_number(self.per_second),
                _ => None,
            };
            let Some(duration) = duration else { return Ok(()) };
            rule.check_strategy(strategy)?;
            rule.check_duration(duration, strategy)?;
            rule.check_against_ttl(duration, self.ttl)
        };
        cache_options::CACHE.iter().try_for_each(|rule| {
            check(rule).map_err(|problem| ConfigError::invalid(rule.name, problem))
        })
    }
}

/// Checks an option that no strategy bears on.
pub(crate) fn check_duration(rule: &Rule, value: Duration) -> Result<(), ConfigError> {
    rule.check_duration(value, "").map_err(|problem| ConfigError::invalid(rule.name, problem))
}
