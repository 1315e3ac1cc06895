//! Strategies, as pure functions from a loaded value to its lifetime.

mod rules;
mod settings;
mod traits;
mod tuning;
mod verdict;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use self::rules::erase;
pub(crate) use self::rules::{Recipe, Rules};
pub use self::settings::Strategy;
pub(crate) use self::settings::{Settings, check_duration};
pub use self::traits::{Amount, Empty};
pub(crate) use self::tuning::Given;
pub use self::tuning::Tuning;
pub use self::verdict::Lifetime;
use crate::ConfigError;

/// Tags that no longer borrow from the value that they were made from.
pub fn owned_tags(tags: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
    tags.into_iter().map(|tag| tag.as_ref().into()).collect()
}

/// Decides which results of type `V` a cache keeps, and for how long.
///
/// ```
/// use std::time::Duration;
/// use cache_core::Policy;
///
/// let minute = Duration::from_secs(60);
/// let names = Policy::<String>::ttl(minute).stale_if_error(10 * minute);
/// let credit = Policy::quota(|left: &i64| *left).live_below(10).ttl(2 * minute);
/// ```
///
/// Durations go up to ten years. A cache with an invalid policy logs an error and keeps nothing;
/// [`Backend::try_cache`](crate::Backend::try_cache) returns the error instead.
#[must_use]
pub struct Policy<V>(Options<V>);

/// Holds [`Policy`]'s `ttl` option, whose name the `Policy::ttl` constructor has taken.
pub struct Options<V> {
    recipe: Recipe,
    value: PhantomData<fn(&V)>,
}

impl<V> Options<V> {
    /// The longest time that a result is kept.
    pub fn ttl(&self, ttl: Duration) -> Policy<V> {
        Policy::of(self.recipe.clone()).set(|settings| settings.ttl = ttl)
    }
}

impl<V> Policy<V> {
    /// A strategy with all its defaults. `quota` keeps nothing until it has an
    /// [`amount`](Self::amount), and `negative` only `None` until it has an [`empty`](Self::empty).
    pub fn new(strategy: Strategy) -> Self {
        Self::of(Recipe { settings: Settings::new(strategy), rules: Rules::default() })
    }

    fn of(recipe: Recipe) -> Self {
        Self(Options { recipe, value: PhantomData })
    }

    /// Keeps a result for `ttl`.
    pub fn ttl(ttl: Duration) -> Self {
        Self::new(Strategy::Ttl).ttl(ttl)
    }

    /// Keeps a result for `ttl`. The first read past `refresh_after` starts one reload in the
    /// fleet, and readers get the old value meanwhile.
    pub fn refresh(refresh_after: Duration, ttl: Duration) -> Self {
        Self::new(Strategy::Refresh).refresh_after(refresh_after).ttl(ttl)
    }

    /// Keeps a result for as long as its amount should last: amount / [`per_second`](Self::per_second)
    /// seconds, from [`min_ttl`](Self::min_ttl) up to `ttl` (20 minutes).
    pub fn quota<N: Amount>(amount: impl Fn(&V) -> N + Send + Sync + 'static) -> Self
    where
        V: 'static,
    {
        Self::new(Strategy::Quota).amount(amount)
    }

    /// Keeps a result for `ttl`, and runs one load at a time. The other callers
    /// [`wait`](Self::wait), and then get [`WaitTimeout`](crate::WaitTimeout).
    pub fn lock(ttl: Duration) -> Self {
        Self::new(Strategy::Lock).ttl(ttl)
    }

    /// Keeps only `None` and the results that `empty` accepts, for `ttl` (10 minutes).
    pub fn negative(empty: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self
    where
        V: 'static,
    {
        Self::new(Strategy::Negative).empty(empty)
    }

    /// Under `refresh`, how long a result is fresh. It must be less than `ttl`. Default: 5 minutes.
    pub fn refresh_after(self, after: Duration) -> Self {
        self.set(|settings| settings.refresh_after = Some(after))
    }

    /// Under `quota`, where the amount is.
    pub fn amount<N: Amount>(mut self, amount: impl Fn(&V) -> N + Send + Sync + 'static) -> Self
    where
        V: 'static,
    {
        self.0.recipe.rules.amount = erase(move |value| amount(value).amount());
        self
    }

    /// Under `quota`, the amount below which every call reads the origin. Default: 100.
    pub fn live_below(self, amount: u64) -> Self {
        self.set(|settings| settings.live_below = amount)
    }

    /// Under `quota`, how much of the amount may be used in a second. Default: 100.
    pub fn per_second(self, rate: impl Amount) -> Self {
        self.set(|settings| settings.per_second = rate.amount().unwrap_or(f64::NAN))
    }

    /// Under `quota`, the shortest lifetime. Default: zero. With more than
    /// [`live_below`](Self::live_below) / [`per_second`](Self::per_second), a balance can be overspent.
    pub fn min_ttl(self, least: Duration) -> Self {
        self.set(|settings| settings.min_ttl = Some(least))
    }

    /// Which values are empty, besides `None`.
    pub fn empty(mut self, empty: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self
    where
        V: 'static,
    {
        self.0.recipe.rules.empty = erase(move |value| Some(empty(value)));
        self
    }

    /// How long an empty value is kept; zero keeps none. Default: the lesser of `ttl` and a minute.
    pub fn empty_ttl(self, ttl: Duration) -> Self {
        self.set(|settings| settings.empty_ttl = Some(ttl))
    }

    /// A strategy of your own: each value lives as long as `lifetime` says, and no longer than it
    /// would otherwise. `None` or zero declines the value.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # struct Token { expires: SystemTime }
    /// let tokens = cache_core::Policy::ttl(Duration::from_secs(3600))
    ///     .lifetime(|token: &Token| token.expires.duration_since(SystemTime::now()).ok());
    /// ```
    pub fn lifetime<D: Into<Option<Duration>>>(
        mut self,
        lifetime: impl Fn(&V) -> D + Send + Sync + 'static,
    ) -> Self
    where
        V: 'static,
    {
        self.0.recipe.rules.lifetime = erase(move |value| lifetime(value).into());
        self
    }

    /// The largest share of a lifetime that is cut off at random, so that entries made together do
    /// not expire together. Default: 0.1.
    pub fn jitter(self, share: f64) -> Self {
        self.set(|settings| settings.jitter = share)
    }

    /// How long past its expiry a value may stand in for a load that failed or timed out.
    /// Default: not at all.
    pub fn stale_if_error(self, window: Duration) -> Self {
        self.set(|settings| settings.stale_if_error = window)
    }

    /// Which errors of the loader [`stale_if_error`](Self::stale_if_error) applies to. Any other
    /// removes the entry. `E` must be the loader's error type. Default: all.
    pub fn stale_if<E: 'static>(
        mut self,
        is_transient: impl Fn(&E) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.0.recipe.rules.stale_if = erase(move |error| Some(is_transient(error)));
        self
    }

    /// Gives each value tags that only it can tell, as [`tag`](crate::tag) does.
    pub fn tags_from<T>(mut self, tags: impl Fn(&V) -> T + Send + Sync + 'static) -> Self
    where
        V: 'static,
        T: IntoIterator<Item: AsRef<str>>,
    {
        self.0.recipe.rules.tags_from = erase(move |value| Some(owned_tags(tags(value))));
        self
    }

    /// What the loader reads from other caches does not bound its result.
    pub fn independent(self) -> Self {
        self.set(|settings| settings.is_independent = true)
    }

    /// Shares a value through Redis only if it comes back from serde equal, which finds a field
    /// under `#[serde(skip)]`. `#[cached]` does this by itself.
    pub fn check_equality(mut self) -> Self
    where
        V: PartialEq + 'static,
    {
        self.0.recipe.rules.compare = Some(crate::codec::compare_by_eq::<V>);
        self
    }

    /// This share of local hits, from 0 to 1, also loads and compares. The caller waits for that
    /// load, and gets its value. A difference drops the entry on every node. Unless an invalidation
    /// explains it within a second, it is logged and counted in [`Stats::diverged`](crate::Stats).
    /// Default: 0.
    pub fn verify(self, share: f64) -> Self {
        self.set(|settings| settings.verify = share)
    }

    /// A load that starts within this time after an invalidation is not kept, which covers a
    /// lagging replica. Default: a minute under `negative`, otherwise zero.
    pub fn hold_off(self, window: Duration) -> Self {
        self.set(|settings| settings.hold_off = window)
    }

    /// How long a caller waits for another's load. Then it times out under `lock`, and otherwise
    /// starts one more load for its node. Default: 500 ms under `lock`, otherwise 10 seconds.
    pub fn wait(self, longest: Duration) -> Self {
        self.set(|settings| settings.wait = longest)
    }

    /// How long a key stays blocked after the node that was loading it dies. Default: 5 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        self.set(|settings| settings.lease = lease)
    }

    /// How long a load keeps its lease, which bounds how long a hung query blocks a key.
    /// Default: a minute.
    pub fn max_load(self, longest: Duration) -> Self {
        self.set(|settings| settings.max_load = longest)
    }

    /// The bound of the local tier, in entries or in the [`weigher`](Self::weigher)'s unit.
    /// Default: 100,000 entries, or 64 MiB with a weigher.
    pub fn capacity(self, capacity: u64) -> Self {
        self.set(|settings| settings.capacity = Some(capacity))
    }

    /// Counts each value towards `capacity` by its size, usually in bytes.
    pub fn weigher(mut self, weigher: impl Fn(&V) -> usize + Send + Sync + 'static) -> Self
    where
        V: 'static,
    {
        self.0.recipe.rules.weigher = erase(move |value| Some(weigher(value)));
        self
    }

    /// With Redis, how long a node that hears nothing from it goes on serving its copies.
    /// Default: 30 seconds.
    pub fn local_ttl(self, longest: Duration) -> Self {
        self.set(|settings| settings.local_ttl = longest)
    }

    /// Raise it when a value's meaning changes. Versions do not read each other's entries, and an
    /// invalidation clears them all. Default: 0.
    pub fn version(self, version: u32) -> Self {
        self.set(|settings| settings.version = version)
    }

    /// Which strategy this is.
    pub fn strategy(&self) -> Strategy {
        self.0.recipe.settings.strategy
    }

    /// Checks that the options are in range and agree with each other.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.0.recipe.settings.validate()
    }

    pub(crate) fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.0.recipe.settings);
        self
    }

    pub(crate) fn exact(
        mut self,
        rule: impl Fn(&V) -> Option<Lifetime> + Send + Sync + 'static,
    ) -> Self
    where
        V: 'static,
    {
        self.0.recipe.rules.exact = erase(rule);
        self
    }

    /// What `verify` compares by, for an adapter whose values have parts that differ on every load.
    #[doc(hidden)]
    pub fn same_if(mut self, same: crate::codec::Comparison) -> Self {
        self.0.recipe.rules.same = Some(same);
        self
    }

    pub(crate) fn has_weigher(&self) -> bool {
        self.0.recipe.rules.weigher.is_some()
    }

    pub(crate) fn into_recipe(self) -> Recipe {
        self.0.recipe
    }
}

impl<V> Deref for Policy<V> {
    type Target = Options<V>;

    fn deref(&self) -> &Options<V> {
        &self.0
    }
}

impl<V> Clone for Policy<V> {
    fn clone(&self) -> Self {
        Self::of(self.0.recipe.clone())
    }
}

impl<V> fmt::Debug for Policy<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.0.recipe.settings).finish()
    }
}
