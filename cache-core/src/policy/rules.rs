//! A policy's closures, without the type of its values.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::{Lifetime, Settings};
use crate::codec::Comparison;

/// It gives `None` for a value of another type.
pub(super) type Closure<T> = Option<Arc<dyn Fn(&dyn Any) -> Option<T> + Send + Sync>>;

pub(super) fn erase<V: 'static, T>(
    rule: impl Fn(&V) -> Option<T> + Send + Sync + 'static,
) -> Closure<T> {
    Some(Arc::new(move |value| rule(value.downcast_ref()?)))
}

#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub(super) empty: Closure<bool>,
    pub(super) amount: Closure<f64>,
    pub(super) lifetime: Closure<Duration>,
    /// Replaces every other rule on lifetimes.
    pub(super) exact: Closure<Lifetime>,
    pub(super) weigher: Closure<usize>,
    pub(crate) tags_from: Closure<Vec<String>>,
    /// It is given an error.
    pub(crate) stale_if: Closure<bool>,
    pub(crate) compare: Option<Comparison>,
    /// What `verify` goes by, for values that have parts which differ on every load.
    pub(crate) same: Option<Comparison>,
}

/// A policy as the engine has it.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(crate) settings: Settings,
    pub(crate) rules: Rules,
}

impl Rules {
    pub(crate) fn is_exact(&self) -> bool {
        self.exact.is_some()
    }

    pub(crate) fn has_weigher(&self) -> bool {
        self.weigher.is_some()
    }

    #[inline]
    pub(crate) fn weigh(&self, value: &dyn Any) -> Option<usize> {
        Some(self.weigher.as_ref()?(value)?.max(1))
    }

    pub(crate) fn capacity(&self, settings: &Settings) -> u64 {
        settings.capacity.unwrap_or(if self.has_weigher() { 64 << 20 } else { 100_000 })
    }
}
