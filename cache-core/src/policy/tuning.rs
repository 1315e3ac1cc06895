//! Changes to a policy's numbers, as a config file states them.

use std::time::Duration;

use super::{Policy, Settings};
use crate::ConfigError;

#[cfg_attr(not(feature = "config"), expect(dead_code))]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Given {
    Duration(Duration),
    Count(u64),
    Number(f64),
    Flag(bool),
}

/// New values for some of a policy's options.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning(pub(crate) Vec<(&'static str, Given)>);

impl Tuning {
    #[cfg(feature = "config")]
    pub(crate) fn options(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(option, _)| *option)
    }

    /// The policy with these values.
    ///
    /// # Errors
    ///
    /// If an option belongs to another strategy, or the result is not valid.
    pub fn apply<V>(&self, mut policy: Policy<V>) -> Result<Policy<V>, ConfigError> {
        policy.0.recipe.settings = self.apply_to(policy.0.recipe.settings)?;
        Ok(policy)
    }

    pub(crate) fn apply_to(&self, mut settings: Settings) -> Result<Settings, ConfigError> {
        for &(option, given) in &self.0 {
            if let Some(rule) = cache_options::CACHE.iter().find(|rule| rule.name == option) {
                rule.check_strategy(settings.strategy.as_str())
                    .map_err(|problem| ConfigError::invalid(option, problem))?;
            }
            match (option, given) {
                ("enabled", Given::Flag(is_on)) => settings.enabled &= is_on,
                ("ttl", Given::Duration(time)) => settings.ttl = time,
                ("refresh_after", Given::Duration(time)) => settings.refresh_after = Some(time),
                ("live_below", Given::Count(amount)) => settings.live_below = amount,
                ("per_second", Given::Number(rate)) => settings.per_second = rate,
                ("min_ttl", Given::Duration(time)) => settings.min_ttl = Some(time),
                ("jitter", Given::Number(share)) => settings.jitter = share,
                ("verify", Given::Number(share)) => settings.verify = share,
                ("empty_ttl", Given::Duration(time)) => settings.empty_ttl = Some(time),
                ("stale_if_error", Given::Duration(time)) => settings.stale_if_error = time,
                ("hold_off", Given::Duration(time)) => settings.hold_off = time,
                ("wait", Given::Duration(time)) => settings.wait = time,
                ("lease", Given::Duration(time)) => settings.lease = time,
                ("max_load", Given::Duration(time)) => settings.max_load = time,
                ("capacity", Given::Count(bound)) => settings.capacity = Some(bound),
                ("local_ttl", Given::Duration(time)) => settings.local_ttl = time,
                ("version", Given::Count(version)) => settings.version = version as u32,
                _ => return Err(ConfigError::invalid(option, "cannot be set in a file")),
            }
        }
        settings.validate().map(|()| settings)
    }
}
