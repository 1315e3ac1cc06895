//! What a cached read knows of the code around it: the load that it is a part of, and whether it
//! was asked to be fresh.
//!
//! That is set for the length of each poll, as a task-local is. Outside any load, a hit pays one
//! look at a thread-local byte.

mod carry;
mod reads;

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::carry::Carried;
pub(crate) use self::reads::{Deadlines, Read, Reads};
use crate::key::Key;

/// How the reads of the future that is being polled behave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mode(u8);

impl Mode {
    pub(crate) const PLAIN: Self = Self(0);
    /// They are dependencies of the innermost load.
    pub(crate) const TRACKED: Self = Self(1);
    /// They are checked with Redis.
    pub(crate) const FRESH: Self = Self(2);
    /// They are a part of a refresh, to which a stale value is of no use.
    pub(crate) const REFRESHING: Self = Self(4);

    #[inline(always)]
    pub(crate) fn current() -> Self {
        MODE.with(Cell::get)
    }

    #[inline(always)]
    pub(crate) fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[inline(always)]
    pub(crate) fn with(self, flag: Self, is_on: bool) -> Self {
        Self(if is_on { self.0 | flag.0 } else { self.0 & !flag.0 })
    }

    /// The mode with which reads add nothing to the load around them.
    pub(crate) fn untracked(self) -> Self {
        self.with(Self::TRACKED, false).with(Self::REFRESHING, false)
    }

    #[inline]
    pub(crate) fn during<R>(self, poll: impl FnOnce() -> R) -> R {
        struct Restore(Mode);

        impl Drop for Restore {
            fn drop(&mut self) {
                MODE.with(|mode| mode.set(self.0));
            }
        }

        let _restore = Restore(MODE.with(|mode| mode.replace(self)));
        poll()
    }
}

/// Where a load's reads are gathered.
pub(crate) type Collector = Arc<Mutex<Reads>>;

/// A cache's address in memory, and a number that no other load of that cache has.
pub(crate) type LoadId = (usize, u64);

/// One load.
#[derive(Default)]
pub(crate) struct Frame {
    pub(crate) id: LoadId,
    /// Made when the load first reads something, which most never do.
    pub(crate) collector: Option<Collector>,
}

crate::sync::thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::PLAIN) };
    /// The loads that are being polled, each inside the one before.
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

impl Frame {
    /// Polls this load's future.
    #[inline]
    pub(crate) fn during<R>(&mut self, mode: Mode, poll: impl FnOnce() -> R) -> R {
        struct Leave<'a>(&'a mut Frame);

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.collector = FRAMES.with(|frames| frames.borrow_mut().pop()?.collector);
            }
        }

        FRAMES.with(|frames| {
            frames.borrow_mut().push(Self { id: self.id, collector: self.collector.take() })
        });
        let _leave = Leave(self);
        mode.during(poll)
    }
}

/// Whether the caller runs inside this load, and so would wait for itself.
pub(crate) fn is_inside(load: LoadId) -> bool {
    FRAMES.with(|frames| frames.borrow().iter().any(|frame| frame.id == load))
}

/// The collector of the innermost load.
pub(crate) fn collector() -> Option<Collector> {
    FRAMES.with(|frames| {
        Some(frames.borrow_mut().last_mut()?.collector.get_or_insert_default().clone())
    })
}

/// The same, unless the caller's reads are left out of it.
pub(crate) fn tracking_collector() -> Option<Collector> {
    Mode::current().has(Mode::TRACKED).then(collector).flatten()
}

/// Tells the load around the caller that this cache would not keep what it gave.
pub(crate) fn note_declined(cache: &Arc<str>) {
    if let Some(collector) = tracking_collector() {
        collector.lock().declined_by.get_or_insert_with(|| cache.clone());
    }
}

/// Tags the value that is being loaded, and all that is made from it. Outside a load, and a cached
/// handler is one, it does nothing.
///
/// It is for a tag that only the load can know. If the tag has been invalidated since the load
/// began, the value is not kept.
///
/// ```
/// # async fn best_seller_from_database() -> u64 { 7 }
/// #[cache_core::cached]
/// async fn best_seller() -> u64 {
///     let id = best_seller_from_database().await;
///     cache_core::tag(format!("item:{id}"));
///     id
/// }
/// ```
pub fn tag(tag: impl AsRef<str>) {
    if let Some(collector) = collector() {
        collector.lock().late_tags.insert(Key::of_text(tag.as_ref()));
    }
}

async fn with_mode<F: Future>(future: F, change: fn(Mode) -> Mode) -> F::Output {
    let mut future = pin!(future);
    std::future::poll_fn(|cx| change(Mode::current()).during(|| future.as_mut().poll(cx))).await
}

/// Runs `future` so that the cached values that it reads do not bound the load around it.
///
/// ```
/// # #[cache_core::cached(ttl = "1s")] async fn access_token() -> String { String::new() }
/// #[cache_core::cached(ttl = "1h")]
/// async fn exchange_rate() -> f64 {
///     let token = cache_core::untracked(access_token()).await;
///     // Asks the provider, whose answer does not depend on which token was used.
/// #   1.0
/// }
/// ```
pub fn untracked<F: Future>(future: F) -> impl Future<Output = F::Output> {
    with_mode(future, Mode::untracked)
}

/// Runs `future` as a part of the load in which this is called, even in another task.
///
/// The load must wait for the task. Outside a load, it changes nothing.
///
/// ```
/// # #[cache_core::cached] async fn price(id: u64) -> u64 { id }
/// #[cache_core::cached]
/// async fn total() -> Result<u64, tokio::task::JoinError> {
///     let first = tokio::spawn(cache_core::tracked(price(1)));
///     Ok(price(2).await + first.await?)
/// }
/// ```
pub fn tracked<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mode = Mode::current();
    let mut frame =
        collector().map(|collector| Frame { id: LoadId::default(), collector: Some(collector) });
    async move {
        let mut future = pin!(future);
        let poll = |cx: &mut std::task::Context<'_>| match &mut frame {
            Some(frame) => frame.during(
                mode.with(Mode::FRESH, mode.has(Mode::FRESH) || Mode::current().has(Mode::FRESH)),
                || future.as_mut().poll(cx),
            ),
            None => future.as_mut().poll(cx),
        };
        std::future::poll_fn(poll).await
    }
}

/// Runs `future` so that each cached read in it is checked with Redis first.
///
/// It then sees every invalidation that has returned on any node, without waiting for its notice.
/// If Redis cannot be asked, the read goes to the origin. Without Redis, it changes nothing.
///
/// ```
/// # #[cache_core::cached] async fn profile(id: u64) -> String { String::new() }
/// # async fn after_saving() {
/// let saved = cache_core::fresh(profile(7)).await;
/// # }
/// ```
pub fn fresh<F: Future>(future: F) -> impl Future<Output = F::Output> {
    with_mode(future, |mode| mode.with(Mode::FRESH, true))
}
