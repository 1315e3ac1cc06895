//! Monotonic time. Nothing in the crate reads the wall clock.

use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A point on a [`Clock`], in nanoseconds. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(u64);

impl Instant {
    pub(crate) const LONG_AGO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// Clocks start here, which leaves room for what happened before the process did.
    const START: Self = Self(1 << 60);
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Instant {
    type Output = Self;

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

    pub(crate) fn get(&self) -> Instant {
        Instant(self.0.load(Relaxed))
    }

    pub(crate) fn advance(&self, to: Instant) {
        self.0.fetch_max(to.0, Relaxed);
    }

    /// Moves to `to` unless the value is past `limit`. Of several racers, one succeeds.
    pub(crate) fn claim(&self, limit: Instant, to: Instant) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |at| (at <= limit.0).then_some(to.0)).is_ok()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    /// The processor's counter, which costs a third of `std::time::Instant`.
    Counter { counter: quanta::Clock, start: u64 },
    /// Tokio's clock, which a test can pause and advance.
    Tokio { start: tokio::time::Instant },
}

impl Clock {
    pub(crate) fn counter() -> Self {
        let counter = quanta::Clock::new();
        Self::Counter { start: counter.raw(), counter }
    }

    pub(crate) fn tokio() -> Self {
        Self::Tokio { start: tokio::time::Instant::now() }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        match self {
            Self::Counter { counter, start } => {
                Instant(Instant::START.0 + counter.delta_as_nanos(*start, counter.raw()))
            }
            Self::Tokio { start } => tokio_now(start),
        }
    }

    /// An earlier deadline, which is cheaper to check.
    pub(crate) fn rough(&self, deadline: Instant) -> RoughDeadline {
        // The kernel's ticks may come late, and at a slightly different rate.
        const LAG: u64 = 100_000_000;
        let (coarse, left) = (coarse_nanos(), nanos(deadline - self.now()));
        let early = match self {
            Self::Counter { .. } => coarse.saturating_add(left - left / 256).saturating_sub(LAG),
            Self::Tokio { .. } => 0,
        };
        RoughDeadline(NonZeroU64::MIN.saturating_add(early))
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

/// It is never zero, which lets an `Option` of a copy be told from its first word.
#[derive(Clone, Copy)]
pub(crate) struct RoughDeadline(NonZeroU64);

impl RoughDeadline {
    /// If this is false, only the [`Clock`] can tell.
    #[inline(always)]
    pub(crate) fn is_ahead(self) -> bool {
        coarse_nanos() < self.0.get()
    }
}

/// The time of the kernel's last tick, which costs half as much as the processor's counter.
#[cfg(target_os = "linux")]
#[inline(always)]
fn coarse_nanos() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// No deadline is ever after this.
#[cfg(not(target_os = "linux"))]
fn coarse_nanos() -> u64 {
    u64::MAX
}

#[cold]
fn tokio_now(start: &tokio::time::Instant) -> Instant {
    Instant::START + start.elapsed()
}
