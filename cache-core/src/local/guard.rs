//! When a removed entry is freed.
//!
//! Readers take no lock, so an entry outlasts its removal until every reader of that time is done.
//! Only the thread that removed it can then free it, which it does as it takes one of its next few
//! hundred guards. It may never take another, so it does not leave much to that.

use std::cell::Cell;
use std::ops::Deref;
use std::time::{Duration, Instant};

/// Keeps what is read from being freed.
pub(crate) use sdd::Guard as ReadGuard;

/// Each try can wait out one generation of readers, and an entry must outlast a few.
const TRIES: usize = 32;

/// Longer than a busy machine keeps a thread waiting, as a rule.
const PATIENCE: Duration = Duration::from_millis(20);

/// The guard of a writer. Taking or dropping it may run the `Drop` of any cached value, so it is
/// taken before the lock on the order, and dropped after that.
pub(crate) struct Guard {
    reading: ReadGuard,
    /// It comes second, since nothing is freed while this thread is reading.
    flush: Flush,
}

struct Flush(Cell<bool>);

/// Calls [`flush`] when it is dropped.
pub(super) struct FlushOnDrop;

impl Guard {
    #[inline]
    pub(super) fn new() -> Self {
        Self { reading: ReadGuard::new(), flush: Flush(Cell::new(false)) }
    }

    /// Frees what this thread has removed as soon as this is dropped, unless a reader has stalled.
    pub(super) fn flush_on_drop(&self) {
        self.flush.0.set(true);
    }
}

impl Deref for Guard {
    type Target = ReadGuard;

    #[inline]
    fn deref(&self) -> &ReadGuard {
        &self.reading
    }
}

impl Drop for Flush {
    #[inline]
    fn drop(&mut self) {
        if self.0.get() {
            flush();
        }
    }
}

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

/// Frees what this thread has removed, and says whether that was all of it.
pub(crate) fn flush() -> bool {
    (0..TRIES).any(|_| {
        let guard = ReadGuard::new();
        let is_done = !guard.has_garbage();
        if !is_done {
            guard.accelerate_scan();
        }
        is_done
    })
}

/// Like [`flush`], but waits a little for a reader whose thread is not running. It is for a task
/// that has removed much, and that may go on in another thread.
pub(super) fn flush_patiently() -> bool {
    let began = Instant::now();
    while !flush() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(PATIENCE / 100);
    }
    true
}
