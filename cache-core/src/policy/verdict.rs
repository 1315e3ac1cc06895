//! The one decision that a strategy makes: how long to keep a result, if at all.

use std::any::Any;
use std::time::Duration;

use cache_options::SHORTEST;

use super::{Rules, Settings, Strategy};
use crate::clock::nanos;

/// How long a value lives, from the end of its load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// It is served as it is for this long.
    pub fresh: Duration,
    /// Past `fresh` and until this, it is served while a refresh runs.
    pub usable: Duration,
    /// For this long past `usable`, it may stand in for a failed load.
    pub if_error: Duration,
}

impl Lifetime {
    pub(crate) const NONE: Self =
        Self { fresh: Duration::ZERO, usable: Duration::ZERO, if_error: Duration::ZERO };

    pub(crate) fn total(self) -> Duration {
        self.usable + self.if_error
    }
}

impl Rules {
    /// `None` declines the value. `luck`, from 0 to 1, says how much of the jitter to apply.
    pub(crate) fn verdict(
        &self,
        settings: &Settings,
        value: &dyn Any,
        is_none: bool,
        luck: f64,
    ) -> Option<Lifetime> {
        if let Some(exact) = &self.exact {
            let life = exact(value)?;
            let usable = life.usable.min(settings.ttl);
            let life = Lifetime {
                fresh: life.fresh.min(usable),
                usable,
                if_error: life.if_error.min(settings.stale_if_error),
            };
            return (life.total() >= SHORTEST).then_some(life);
        }
        let empty = is_none || self.empty.as_ref().is_some_and(|empty| empty(value) == Some(true));
        let mut longest = match settings.strategy {
            Strategy::Negative if !empty => return None,
            _ if empty => settings.ttl_of_empties(),
            Strategy::Quota => {
                let amount =
                    self.amount.as_ref()?(value).filter(|n| *n >= settings.live_below as f64)?;
                let earned = Duration::try_from_secs_f64(amount / settings.per_second);
                earned.unwrap_or(settings.ttl).clamp(settings.floor(), settings.ttl)
            }
            _ => settings.ttl,
        };
        if let Some(lifetime) = &self.lifetime {
            longest = longest.min(lifetime(value)?);
        }
        let least = nanos(settings.floor()).max(nanos(SHORTEST));
        let shortened = |full: Duration| {
            let full = nanos(full);
            let cut = (full as f64 * settings.jitter * luck) as u64;
            Duration::from_nanos(full.saturating_sub(cut).max(least).min(full))
        };
        let usable = shortened(longest);
        let fresh = settings.refresh_after.map_or(usable, |after| shortened(after).min(usable));
        (usable >= SHORTEST).then_some(Lifetime {
            fresh,
            usable,
            if_error: settings.stale_if_error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    fn secs(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    fn life<V: Any>(policy: &Policy<V>, value: V, luck: f64) -> Option<Duration> {
        let recipe = &policy.0.recipe;
        recipe.rules.verdict(&recipe.settings, &value, false, luck).map(|life| life.usable)
    }

    #[test]
    fn a_quota_lives_in_proportion_to_its_amount() {
        let quota = Policy::quota(|n: &i64| *n);
        for (amount, expected) in [
            (-1, None),
            (99, None),
            (100, Some(1)),
            (500, Some(5)),
            (6000, Some(60)),
            (i64::MAX, Some(1200)),
        ] {
            assert_eq!(life(&quota, amount, 0.0), expected.map(secs), "{amount}");
        }
        let float = Policy::quota(|n: &f64| *n);
        assert_eq!(life(&float, f64::NAN, 0.0), None);
        assert_eq!(life(&float, f64::INFINITY, 0.0), Some(secs(1200)));
    }

    #[test]
    fn jitter_only_shortens_and_respects_min_ttl() {
        assert_eq!(life(&Policy::ttl(secs(100)), (), 1.0), Some(secs(90)));
        assert_eq!(life(&Policy::quota(|n: &u32| *n).min_ttl(secs(5)), 520, 1.0), Some(secs(5)));
    }

    #[test]
    fn empty_values_live_for_a_minute_at_most_except_under_negative() {
        assert_eq!(life(&Policy::ttl(secs(300)).empty(|n| *n == 0), 0, 0.0), Some(secs(60)));
        assert_eq!(life(&Policy::ttl(secs(30)).empty(|n| *n == 0), 0, 0.0), Some(secs(30)));
        assert_eq!(
            life(&Policy::ttl(secs(30)).empty(|n| *n == 0).empty_ttl(secs(0)), 0, 0.0),
            None
        );
        let negative = Policy::negative(|n| *n == 0);
        assert_eq!((life(&negative, 0, 0.0), life(&negative, 1, 0.0)), (Some(secs(600)), None));
    }

    #[test]
    fn a_closure_sets_the_lifetime_within_ttl() {
        let policy = Policy::ttl(secs(100)).lifetime(|n: &u64| (*n != 1).then(|| secs(*n)));
        let lives = [0, 1, 50, u64::MAX].map(|n| life(&policy, n, 0.0));
        assert_eq!(lives, [None, None, Some(secs(50)), Some(secs(100))]);
    }
}
