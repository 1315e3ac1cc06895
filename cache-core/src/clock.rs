//! Monotonic time. Nothing in the crate goes by the wall clock.

use std::ops::{Add, Sub};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A point on a [`Clock`], in nanoseconds. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(u64);

/// Clocks start late, which leaves room for what happened before the process did. Tokio's starts
/// so much earlier than the system's that none of its times is ever [surely ahead](Instant::is_surely_ahead).
const SYSTEM_START: u64 = 1 << 62;
const TOKIO_START: u64 = 1 << 60;

impl Instant {
    pub(crate) const LONG_AGO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub(crate) fn as_nanos(self) -> u64 {
        self.0
    }

    /// Where `time` falls, given that this instant was `now` on the same other clock, in microseconds.
    pub(crate) fn shifted(self, now: u64, time: u64) -> Self {
        self + Duration::from_micros(time.saturating_sub(now))
            - Duration::from_micros(now.saturating_sub(time))
    }

    /// Goes by the kernel's last tick, which is cheap to read. If this is false, only the [`Clock`] can tell.
    #[inline(always)]
    pub(crate) fn is_surely_ahead(self) -> bool {
        // A tick is due every few milliseconds, but may come late.
        const LAG: u64 = 100_000_000;
        system::last_tick().is_some_and(|tick| SYSTEM_START + LAG + tick < self.0)
    }
}

/// It saturates.
#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, later_by: Duration) -> Self {
        Self(self.0.saturating_add(nanos(later_by)))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, earlier_by: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(earlier_by)))
    }
}

impl Sub for Instant {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Debug)]
pub(crate) struct AtomicInstant(AtomicU64);

impl AtomicInstant {
    pub(crate) fn new(at: Instant) -> Self {
        Self(AtomicU64::new(at.0))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Instant {
        Instant(self.0.load(Relaxed))
    }

    pub(crate) fn set(&self, to: Instant) {
        self.0.store(to.0, Relaxed);
    }

    pub(crate) fn advance(&self, to: Instant) {
        self.0.fetch_max(to.0, Relaxed);
    }

    /// Moves to `to` unless the value is past `limit`. Of several racers, one succeeds.
    pub(crate) fn claim(&self, limit: Instant, to: Instant) -> bool {
        self.0.try_update(Relaxed, Relaxed, |at| (at <= limit.0).then_some(to.0)).is_ok()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    System,
    /// Tokio's clock, which a test can pause and advance.
    Tokio {
        start: tokio::time::Instant,
    },
}

impl Clock {
    pub(crate) fn tokio() -> Self {
        Self::Tokio { start: tokio::time::Instant::now() }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        match self {
            Self::System => Instant(SYSTEM_START + system::now()),
            Self::Tokio { start } => tokio_now(start),
        }
    }

    /// Returns once this clock has reached `deadline`.
    pub(crate) async fn sleep_until(&self, deadline: Instant) {
        const LONGEST_NAP: Duration = Duration::from_secs(86_400);
        loop {
            let left = deadline - self.now();
            if left.is_zero() {
                return;
            }
            tokio::time::sleep(left.min(LONGEST_NAP)).await;
        }
    }

    /// The output of `future`, or `None` if `deadline` comes first.
    pub(crate) async fn before<F: Future>(
        &self,
        deadline: Instant,
        future: F,
    ) -> Option<F::Output> {
        tokio::select! {
            biased;
            output = future => Some(output),
            () = self.sleep_until(deadline) => None,
        }
    }
}

/// The output of `future`, or `None` after `timeout`. A stall of this process does not use that up:
/// the last quarter counts only if it ends on time, so a reply that came meanwhile gets to be read.
pub(crate) async fn unless_slower_than<F: Future>(
    timeout: Duration,
    future: F,
) -> Option<F::Output> {
    const MAX_STALLS: usize = 8;
    let (mut future, quarter) = (pin!(future), timeout / 4);
    if let Ok(output) = tokio::time::timeout(3 * quarter, &mut future).await {
        return Some(output);
    }
    for _ in 0..MAX_STALLS {
        let started = tokio::time::Instant::now();
        match tokio::time::timeout(quarter, &mut future).await {
            Ok(output) => return Some(output),
            Err(_) if started.elapsed() < 2 * quarter + Duration::from_millis(2) => break,
            Err(_) => {}
        }
    }
    None
}

#[cold]
fn tokio_now(start: &tokio::time::Instant) -> Instant {
    Instant(TOKIO_START) + start.elapsed()
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::time::{ClockId, clock_gettime};

    #[inline(always)]
    fn read(clock: ClockId) -> u64 {
        let time = clock_gettime(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline(always)]
    pub(super) fn now() -> u64 {
        read(ClockId::Monotonic)
    }

    #[inline(always)]
    pub(super) fn last_tick() -> Option<u64> {
        Some(read(ClockId::MonotonicCoarse))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::sync::LazyLock;
    use std::time::Instant;

    pub(super) fn now() -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        super::nanos(START.elapsed())
    }

    pub(super) fn last_tick() -> Option<u64> {
        None
    }
}
