//! When a removed entry is freed.
//!
//! Readers take no lock, so an entry must outlast every reader that may have found it. sdd sees to
//! that, but only the thread that lets go of the entry can then free it, as it takes one of its next
//! few hundred guards. That does for a small entry that makes room for another. Since a thread may
//! never come back, all else goes into the [`Trash`], whose thread stays until it has been freed.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
/// Keeps every entry in the process from being freed. Taking one may run the `Drop` of cached values.
pub(crate) use sdd::Guard as ReadGuard;
use tokio::runtime::Handle;

use super::Cost;

/// A thread may hold on to a few hundred entries that are smaller than this, after it has evicted them.
pub(super) const HEAVY: u64 = 4 << 10;

/// With this many bytes, the trash does not wait for the housekeeper.
const FULL: u64 = 256 << 10;

/// With this many, it gets a thread of its own, since those for blocking work may all be busy.
const OVERFLOWING: u64 = 32 << 20;

/// How long to wait for a reader that is stuck. A runtime cannot shut down meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a backend's caches have removed. The housekeeper empties it each second.
#[derive(Default)]
pub(crate) struct Trash {
    items: Mutex<Vec<Box<dyn Send>>>,
    bytes: AtomicU64,
    is_being_emptied: AtomicBool,
}

impl Trash {
    fn add(&self, item: Box<dyn Send>, bytes: u64) {
        let mut items = self.items.lock();
        items.push(item);
        self.bytes.fetch_add(bytes.max(1), SeqCst);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    /// Starts to free what it holds, unless that is under way.
    #[cold]
    pub(crate) fn empty(self: &Arc<Self>) {
        if self.is_empty() {
            return;
        }
        if !self.is_being_emptied.swap(true, SeqCst) {
            let turn = Turn(self.clone());
            in_background(move || {
                let trash = turn.0.clone();
                free(trash.take());
                drop(turn);
                trash.empty_if_full();
            });
        } else if self.bytes.load(SeqCst) >= OVERFLOWING {
            let items = self.take();
            in_new_thread(|| free(items));
        }
    }

    #[inline]
    fn empty_if_full(self: &Arc<Self>) {
        if self.bytes.load(SeqCst) >= FULL {
            self.empty();
        }
    }

    fn take(&self) -> Vec<Box<dyn Send>> {
        let mut items = self.items.lock();
        self.bytes.store(0, SeqCst);
        std::mem::take(&mut items)
    }
}

impl Drop for Trash {
    fn drop(&mut self) {
        let items = self.take();
        if !items.is_empty() {
            in_background(|| free(items));
        }
    }
}

/// The turn to empty the trash. It ends when this is dropped, even by a runtime that never ran it.
struct Turn(Arc<Trash>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.is_being_emptied.store(false, SeqCst);
    }
}

fn in_background(work: impl FnOnce() + Send + 'static) {
    match Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn_blocking(work)),
        Err(_) => in_new_thread(work),
    }
}

/// If no thread can be started, `work` is dropped.
fn in_new_thread(work: impl FnOnce() + Send + 'static) {
    let runtime = Handle::try_current();
    let _ = std::thread::Builder::new().name("cache-trash".into()).spawn(move || {
        // A value's `Drop` may need the runtime.
        let _context = runtime.as_ref().map(Handle::enter);
        work();
    });
}

/// Lets go of `items`, and stays until their readers are done and they have been freed.
fn free(items: Vec<Box<dyn Send>>) {
    /// Each try can wait out one generation of readers, and an entry must outlast a few.
    const TRIES: usize = 32;
    drop(items);
    let is_done = |_| {
        let guard = ReadGuard::new();
        let has_garbage = guard.has_garbage();
        if has_garbage {
            guard.accelerate_scan();
        }
        !has_garbage
    };
    let began = Instant::now();
    while !(0..TRIES).any(is_done) && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The guard of a writer. Taking or dropping it may run the `Drop` of cached values, so it is taken
/// before the lock on the order, and dropped after that.
pub(crate) struct Guard<'a> {
    reading: ReadGuard,
    /// It is dropped second, since nothing is freed while this thread is reading.
    trash: EmptyIfFull<'a>,
    sizes: Sizes,
}

/// Whether a table's entries take no more than they count as.
#[derive(Clone, Copy)]
pub(crate) enum Sizes {
    Known,
    /// Its values may own any amount of memory.
    Unknown,
}

struct EmptyIfFull<'a>(&'a Arc<Trash>);

impl<'a> Guard<'a> {
    #[inline]
    pub(super) fn new(trash: &'a Arc<Trash>, sizes: Sizes) -> Self {
        Self { reading: ReadGuard::new(), trash: EmptyIfFull(trash), sizes }
    }

    /// What an entry counts as once it is removed.
    #[inline]
    pub(super) fn bytes_of(&self, cost: Cost) -> u64 {
        match self.sizes {
            Sizes::Known => cost.bytes.into(),
            Sizes::Unknown => HEAVY.max(cost.bytes.into()),
        }
    }

    /// Drops `item` later, outside any lock.
    pub(crate) fn discard(&self, item: Box<dyn Send>, bytes: u64) {
        self.trash.0.add(item, bytes);
    }
}

impl Deref for Guard<'_> {
    type Target = ReadGuard;

    #[inline]
    fn deref(&self) -> &ReadGuard {
        &self.reading
    }
}

impl Drop for EmptyIfFull<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.empty_if_full();
    }
}
