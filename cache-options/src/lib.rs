//! The one table of options. The macros, `Policy`, `Limiter`, the config file and `Routes` all take
//! their rules from it. It is a crate so that the macros can; applications have no use for it.

use std::time::Duration;

/// The shortest duration that is not zero. Redis counts in milliseconds.
pub const SHORTEST: Duration = Duration::from_millis(1);

/// The longest duration that any option takes.
pub const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Under `refresh`, how long a value is fresh unless `refresh_after` is given.
pub const DEFAULT_REFRESH_AFTER: Duration = Duration::from_secs(300);

/// Every strategy.
pub const ALL: &[&str] = &["ttl", "refresh", "quota", "lock", "negative", "preload"];

/// The strategies that have keys.
pub const KEYED: &[&str] = &["ttl", "refresh", "quota", "lock", "negative"];

/// What an option takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A duration of at least this.
    Duration(Duration),
    /// A whole number of at most this.
    Count(u64),
    /// Any number.
    Number,
    /// A closure, which only code can give.
    Closure,
}

/// One option.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// Its name, which is also that of its method.
    pub name: &'static str,
    /// What it takes.
    pub kind: Kind,
    /// The strategies that it means something for.
    pub strategies: &'static [&'static str],
}

const fn rule(name: &'static str, kind: Kind, strategies: &'static [&'static str]) -> Rule {
    Rule { name, kind, strategies }
}

const POSITIVE: Kind = Kind::Duration(SHORTEST);
const MAY_BE_ZERO: Kind = Kind::Duration(Duration::ZERO);

/// The options of a cache.
pub const CACHE: &[Rule] = &[
    rule("ttl", POSITIVE, KEYED),
    rule("refresh_after", POSITIVE, &["refresh", "preload"]),
    rule("amount", Kind::Closure, &["quota"]),
    rule("live_below", Kind::Count(u64::MAX), &["quota"]),
    rule("per_second", Kind::Number, &["quota"]),
    rule("min_ttl", MAY_BE_ZERO, &["quota"]),
    rule("empty", Kind::Closure, KEYED),
    rule("empty_ttl", MAY_BE_ZERO, &["ttl", "refresh", "quota", "lock"]),
    rule("lifetime", Kind::Closure, KEYED),
    rule("tags_from", Kind::Closure, KEYED),
    rule("jitter", Kind::Number, KEYED),
    rule("verify", Kind::Number, KEYED),
    rule("stale_if_error", MAY_BE_ZERO, KEYED),
    rule("hold_off", MAY_BE_ZERO, KEYED),
    rule("wait", POSITIVE, KEYED),
    rule("lease", POSITIVE, KEYED),
    rule("max_load", POSITIVE, KEYED),
    rule("capacity", Kind::Count(u64::MAX), KEYED),
    rule("weigher", Kind::Closure, KEYED),
    rule("local_ttl", MAY_BE_ZERO, ALL),
    rule("version", Kind::Count(u32::MAX as u64), ALL),
];

/// How long the permit of a node that died stays taken. A shorter one could not be renewed in time.
pub const LIMIT_LEASE: Rule = rule("lease", Kind::Duration(Duration::from_millis(10)), &[]);

/// How long a permit lasts at most.
pub const MAX_HOLD: Rule = rule("max_hold", POSITIVE, &[]);

/// The time that a rate's limit is for.
pub const RATE_PERIOD: Rule = rule("period", POSITIVE, &[]);

/// How long Redis may take.
pub const REDIS_TIMEOUT: Rule = rule("redis_timeout", POSITIVE, &[]);

// Each check fails with words that follow the option's name.
impl Rule {
    /// Whether the option means something for this strategy.
    pub fn check_strategy(&self, strategy: &str) -> Result<(), String> {
        let fix = match self.strategies {
            strategies if strategies.contains(&strategy) => return Ok(()),
            [one] | [one, "preload"] => format!("remove it, or use `strategy = \"{one}\"`"),
            _ => "remove it".to_owned(),
        };
        Err(format!("means nothing for the `{strategy}` strategy; {fix}"))
    }

    /// Whether a duration is in the option's range. Only `lock` can do without waiting.
    pub fn check_duration(&self, value: Duration, strategy: &str) -> Result<(), String> {
        let least = match self.kind {
            Kind::Duration(least) if (self.name, strategy) != ("wait", "lock") => least,
            _ => Duration::ZERO,
        };
        match (least..=LONGEST).contains(&value) {
            true => Ok(()),
            false => Err(format!("is {value:?}, but must be from {least:?} to 10 years")),
        }
    }

    /// Whether a duration agrees with the cache's `ttl`.
    pub fn check_against_ttl(&self, value: Duration, ttl: Duration) -> Result<(), String> {
        match self.name {
            "refresh_after" if value >= ttl => {
                Err(format!("is {value:?}, but must be less than `ttl`, {ttl:?}"))
            }
            "min_ttl" if value > ttl => {
                Err(format!("is {value:?}, but cannot be more than `ttl`, {ttl:?}"))
            }
            _ => Ok(()),
        }
    }

    /// Whether a number is in the option's range.
    pub fn check_number(&self, value: f64) -> Result<(), String> {
        match self.name {
            "jitter" if !(0.0..1.0).contains(&value) => {
                Err(format!("is {value}, but must be at least 0 and less than 1"))
            }
            "verify" if !(0.0..=1.0).contains(&value) => {
                Err(format!("is {value}, but must be from 0 to 1"))
            }
            "per_second" if !(value.is_finite() && value > 0.0) => {
                Err(format!("is {value}, but must be more than 0"))
            }
            _ => Ok(()),
        }
    }
}

/// Reads a rate such as `50/s` or `1000/5m`, given a way to read durations. Fails with words that
/// follow the option's name.
pub fn parse_rate(
    text: &str,
    parse_duration: impl Fn(&str) -> Option<Duration>,
) -> Result<(u32, Duration), String> {
    let parse = || {
        let (limit, period) = text.split_once('/')?;
        // The period's number may be left out. `M` would be months, and nobody means that.
        let period = period.trim();
        let number =
            if period.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "1" };
        let period =
            parse_duration(&format!("{number}{period}")).filter(|_| !period.contains('M'))?;
        Some((limit.trim().parse().ok()?, period))
    };
    let (limit, period) = parse().ok_or(
        "must be a count and a period in lower case, such as \"50/s\", \"600/m\" or \"10/250ms\"",
    )?;
    RATE_PERIOD
        .check_duration(period, "")
        .map_err(|problem| format!("has a period that {problem}"))?;
    Ok((limit, period))
}

/// The `ttl` of a strategy, unless one is given.
pub fn default_ttl(strategy: &str) -> Duration {
    Duration::from_mins(match strategy {
        "negative" => 10,
        "refresh" | "quota" => 20,
        "lock" => 60,
        _ => 5,
    })
}
