//! Changes to a policy's numbers, as a config file states them.

use std::time::Duration;

use super::{Policy, Settings, Strategy};
use crate::ConfigError;

/// How to read an option's value, and where it goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Setter {
    Duration(fn(&mut Settings, Duration)),
    Count(fn(&mut Settings, u64)),
    Number(fn(&mut Settings, f64)),
    Flag(fn(&mut Settings, bool)),
}

#[cfg_attr(not(feature = "config"), expect(dead_code))]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Given {
    Duration(Duration),
    Count(u64),
    Number(f64),
    Flag(bool),
}

/// Each option, with the one strategy that it belongs to, if there is one.
const OPTIONS: &[(&str, Option<Strategy>, Setter)] = &[
    ("enabled", None, Setter::Flag(|settings, on| settings.enabled &= on)),
    ("ttl", None, Setter::Duration(|settings, ttl| settings.ttl = ttl)),
    (
        "refresh_after",
        Some(Strategy::Refresh),
        Setter::Duration(|settings, after| settings.refresh_after = Some(after)),
    ),
    (
        "live_below",
        Some(Strategy::Quota),
        Setter::Count(|settings, amount| settings.live_below = amount),
    ),
    (
        "per_second",
        Some(Strategy::Quota),
        Setter::Number(|settings, rate| settings.per_second = rate),
    ),
    (
        "min_ttl",
        Some(Strategy::Quota),
        Setter::Duration(|settings, ttl| settings.min_ttl = Some(ttl)),
    ),
    ("jitter", None, Setter::Number(|settings, share| settings.jitter = share)),
    ("empty_ttl", None, Setter::Duration(|settings, ttl| settings.empty_ttl = Some(ttl))),
    ("stale_if_error", None, Setter::Duration(|settings, time| settings.stale_if_error = time)),
    ("hold_off", None, Setter::Duration(|settings, time| settings.hold_off = time)),
    ("wait", None, Setter::Duration(|settings, time| settings.wait = time)),
    ("lease", None, Setter::Duration(|settings, time| settings.lease = time)),
    ("max_load", None, Setter::Duration(|settings, time| settings.max_load = time)),
    ("capacity", None, Setter::Count(|settings, bound| settings.capacity = Some(bound))),
    ("local_ttl", None, Setter::Duration(|settings, ttl| settings.local_ttl = ttl)),
    ("version", None, Setter::Count(|settings, version| settings.version = version as u32)),
];

/// New values for some of a policy's options.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning(pub(crate) Vec<(&'static str, Given)>);

impl Tuning {
    pub(crate) const OPTIONS: &[(&str, Option<Strategy>, Setter)] = OPTIONS;

    pub(crate) fn options(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(option, _)| *option)
    }

    /// The policy with these values.
    ///
    /// # Errors
    ///
    /// If an option belongs to another strategy, or the result is not valid.
    pub fn apply<V>(&self, mut policy: Policy<V>) -> Result<Policy<V>, ConfigError> {
        let settings = &mut policy.0.settings;
        for (option, owner, setter) in Self::OPTIONS {
            let Some((_, given)) = self.0.iter().find(|(name, _)| name == option) else { continue };
            if owner.is_some_and(|owner| owner != settings.strategy) {
                return Err(ConfigError::invalid(
                    option,
                    format!(
                        "means nothing for the `{}` strategy; remove it",
                        settings.strategy.as_str()
                    ),
                ));
            }
            match (*setter, *given) {
                (Setter::Duration(set), Given::Duration(value)) => set(settings, value),
                (Setter::Count(set), Given::Count(value)) => set(settings, value),
                (Setter::Number(set), Given::Number(value)) => set(settings, value),
                (Setter::Flag(set), Given::Flag(value)) => set(settings, value),
                _ => {}
            }
        }
        policy.validate().map(|()| policy)
    }
}
