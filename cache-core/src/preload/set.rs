//! A large set that every node answers from memory.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};

use super::members::{Member, Members};
use super::{Contents, Preload, Schedule, off_thread};
use crate::clock::{Clock, Instant};
use crate::{ConfigError, Error, LoadError, NotLoaded, Stats};

/// More ranges than this would never finish.
const MAX_RANGES: u64 = 10_000_000;

/// Builds have consecutive numbers, and this keeps the versions of one far from the next.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

async fn contents<T: Member>(items: Vec<T>) -> Result<Arc<Contents<T>>, Error> {
    let contents = off_thread(move || Contents::new(Members::new(items))).await;
    contents.ok_or(Error::Value("its `Hash` panicked".into()))
}

/// A set that one node loads, and that every node then holds in memory.
///
/// ```
/// use cache_core::{Backend, PreloadedSet};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # async fn test_user_ids(ids: std::ops::RangeInclusive<u64>) -> std::io::Result<Vec<u64>> { Ok(ids.step_by(2).collect()) }
/// let testers: PreloadedSet<u64> = Backend::memory().preloaded_set("testers");
/// testers.load_ranges(0..=100_000, test_user_ids).await?;
/// assert!(testers.contains(&42).await?);
/// # Ok(()) }
/// ```
///
/// Clones are cheap. Each option gives a new handle to the same set.
pub struct PreloadedSet<T> {
    preload: Arc<Preload<Arc<Contents<T>>>>,
    range_size: u64,
    parallelism: usize,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

/// How far [`PreloadedSet::load_ranges`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Ranges that have been loaded.
    pub done: u64,
    /// Ranges in all.
    pub total: u64,
    /// Items that they gave.
    pub items: usize,
}

impl<T: Member> PreloadedSet<T> {
    pub(crate) fn new(preload: Arc<Preload<Arc<Contents<T>>>>) -> Self {
        Self { preload, range_size: 5000, parallelism: 8, on_progress: None }
    }

    /// How many ids each range of [`load_ranges`](Self::load_ranges) spans. Default: 5,000.
    #[must_use]
    pub fn range_size(&self, range_size: u64) -> Self {
        Self { range_size, ..self.clone() }
    }

    /// How many ranges load at a time. Default: 8.
    #[must_use]
    pub fn parallelism(&self, parallelism: usize) -> Self {
        Self { parallelism, ..self.clone() }
    }

    /// Called after each range.
    #[must_use]
    pub fn on_progress(&self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self.clone() }
    }

    /// Replaces the set on every node with what `load` gives for each part of `ids`.
    ///
    /// # Errors
    ///
    /// If a range fails, if Redis does, if a later load overtakes this one, or if there would be
    /// more than ten million ranges. The set then stays as it was.
    pub async fn load_ranges<E, F>(
        &self,
        ids: RangeInclusive<u64>,
        mut load: impl FnMut(RangeInclusive<u64>) -> F,
    ) -> Result<(), LoadError<E>>
    where
        F: Future<Output = Result<Vec<T>, E>>,
    {
        let (first, last, size) = (*ids.start(), *ids.end(), self.range_size);
        let total = self.count_ranges(&ids).map_err(Error::Config)?;
        let mut ranges = (0..total)
            .map(|n| first + n * size)
            .map(|start| start..=start.saturating_add(size - 1).min(last));
        let gather = async {
            let (mut loading, mut items) = (FuturesUnordered::new(), Vec::new());
            for done in 1..=total {
                while loading.len() < self.parallelism
                    && let Some(range) = ranges.next()
                {
                    loading.push(load(range));
                }
                items.extend(loading.next().await.transpose()?.into_iter().flatten());
                if let Some(report) = &self.on_progress {
                    report(Progress { done, total, items: items.len() });
                }
                tokio::task::coop::consume_budget().await;
            }
            Ok(items)
        };
        self.load(gather).await
    }

    fn count_ranges(&self, ids: &RangeInclusive<u64>) -> Result<u64, ConfigError> {
        match (self.range_size, self.parallelism) {
            (0, _) => Err(ConfigError::invalid("range_size", "must be at least 1")),
            (_, 0) => Err(ConfigError::invalid("parallelism", "must be at least 1")),
            _ if ids.is_empty() => Ok(0),
            (size, _) => Some(((ids.end() - ids.start()) / size).saturating_add(1))
                .filter(|total| *total <= MAX_RANGES)
                .ok_or_else(|| ConfigError::invalid("range_size", format!("is {size}, which splits {ids:?} into more than {MAX_RANGES} ranges; raise it"))),
        }
    }

    /// Replaces the set on every node with these items. If they come from a query, use
    /// [`load`](Self::load), which keeps the changes that are made while that runs.
    pub async fn replace(&self, items: impl IntoIterator<Item = T>) -> Result<(), Error> {
        let items = Vec::from_iter(items);
        self.load(async { Ok(items) })
            .await
            .map_err(|(LoadError::Origin(error) | LoadError::Backend(error))| error)
    }

    /// Adds items on every node. Only the change travels, and a reload that is running keeps it.
    /// Write to your database first, since a reload that starts later replaces the whole set.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let blocked = cache_core::Backend::memory().preloaded_set::<u64>("blocked");
    /// blocked.replace([9]).await?;
    /// blocked.insert([7, 8]).await?;
    /// blocked.remove([9]).await?;
    /// assert_eq!(blocked.snapshot().await?.len(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the set is neither loaded nor loading, or for more than a million items. If Redis fails,
    /// the change may or may not have been made, and it is safe to repeat.
    pub async fn insert(&self, items: impl IntoIterator<Item = T>) -> Result<(), Error> {
        self.preload.change(Contents::change(true, items)).await
    }

    /// Takes items out on every node, as [`insert`](Self::insert) adds them.
    pub async fn remove(&self, items: impl IntoIterator<Item = T>) -> Result<(), Error> {
        self.preload.change(Contents::change(false, items)).await
    }

    /// Replaces the set with what `load` gives whenever it is `period` old, and at once if it is not
    /// loaded. Call it on every node: one of them loads each time, and another takes over if it dies.
    /// A failure is logged, and retried after a pause that grows from a second to a minute.
    ///
    /// ```
    /// # async fn blocked_ids() -> std::io::Result<Vec<u64>> { Ok(vec![7]) }
    /// # #[tokio::main] async fn main() {
    /// let blocked = cache_core::Backend::memory().preloaded_set::<u64>("blocked");
    /// let _schedule = blocked.reload_every(std::time::Duration::from_secs(600), blocked_ids);
    /// # }
    /// ```
    pub fn reload_every<I, E, F>(
        &self,
        period: Duration,
        mut load: impl FnMut() -> F + Send + 'static,
    ) -> Schedule
    where
        F: Future<Output = Result<I, E>> + Send + 'static,
        I: IntoIterator<Item = T>,
        E: fmt::Debug,
    {
        let name = self.preload.name.clone();
        self.preload.schedule(period, move || {
            let (name, load) = (name.clone(), load());
            async move {
                let log = |error: &dyn fmt::Debug| {
                    tracing::error!(cache = &*name, ?error, "a scheduled reload failed")
                };
                let items = load.await.map(Vec::from_iter).map_err(|error| log(&error))?;
                contents(items).await.map_err(|error| log(&error))
            }
        })
    }

    /// Replaces the set on every node with what `items` gives. An [`insert`](Self::insert) or a
    /// [`remove`](Self::remove) that is made meanwhile is kept.
    ///
    /// # Errors
    ///
    /// If `items` or Redis fails, or a later load wins. The previous snapshot then stays.
    pub async fn load<I: IntoIterator<Item = T>, E>(
        &self,
        items: impl Future<Output = Result<I, E>>,
    ) -> Result<(), LoadError<E>> {
        let members = async {
            let items = items.await.map(Vec::from_iter).map_err(LoadError::Origin)?;
            Ok(contents(items).await?)
        };
        self.preload.reload(members).await.map_err(|error| match error {
            LoadError::Origin(inner) => inner,
            LoadError::Backend(error) => error.into(),
        })
    }

    /// Whether the item is in this node's snapshot. Only a node that has none asks Redis.
    ///
    /// # Errors
    ///
    /// If there is no snapshot to be had, which is not the same as an empty one.
    #[inline]
    pub async fn contains<Q: Eq + Hash + ?Sized>(&self, item: &Q) -> Result<bool, NotLoaded>
    where
        T: Borrow<Q>,
    {
        match self.preload.read(|members| members.contains(item)) {
            Some(found) if !self.preload.must_ask_redis() => Ok(found),
            _ => Ok(Box::pin(self.snapshot()).await?.contains(item)),
        }
    }

    /// The newest snapshot, or this node's if Redis fails. It never changes afterwards, and
    /// answers faster than [`contains`](Self::contains).
    pub async fn snapshot(&self) -> Result<Snapshot<T>, NotLoaded> {
        self.preload.sync().await;
        let loaded = self.preload.witnessed().ok_or(NotLoaded)?;
        Ok(Snapshot {
            members: Arc::clone(&loaded.value),
            version: loaded.version ^ (loaded.position ^ loaded.start).wrapping_mul(SPREAD),
            born: loaded.born,
            clock: self.preload.hub.node.clock.clone(),
        })
    }

    /// Makes the set not loaded, on every node.
    pub async fn clear(&self) -> Result<(), Error> {
        self.preload.clear().await
    }

    /// What the set has done on this node.
    pub fn stats(&self) -> Stats {
        self.preload.stats()
    }
}

impl<T> Clone for PreloadedSet<T> {
    fn clone(&self) -> Self {
        Self { preload: self.preload.clone(), on_progress: self.on_progress.clone(), ..*self }
    }
}

impl<T> fmt::Debug for PreloadedSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreloadedSet").field("name", &self.preload.name).finish_non_exhaustive()
    }
}

/// One version of a [`PreloadedSet`].
pub struct Snapshot<T> {
    members: Arc<Contents<T>>,
    version: u64,
    born: Instant,
    clock: Clock,
}

impl<T: Member> Snapshot<T> {
    /// Whether the item is in it.
    #[inline]
    pub fn contains<Q: Eq + Hash + ?Sized>(&self, item: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        self.members.contains(item)
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same on every node, and different after every load and change. Versions have no order.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The time since it was loaded.
    pub fn age(&self) -> Duration {
        self.clock.now() - self.born
    }
}

impl<T> Clone for Snapshot<T> {
    fn clone(&self) -> Self {
        Self { members: self.members.clone(), clock: self.clock.clone(), ..*self }
    }
}

impl<T: Member> fmt::Debug for Snapshot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("len", &self.len())
            .field("version", &self.version)
            .finish()
    }
}
