//! A rate limit for the whole fleet.

mod queue;
mod report;
mod script;
mod window;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use self::queue::{Answer, QueueId, Queues};
use self::report::Tally;
pub use self::report::{RateReport, RateUsage};
use self::script::Override;
use self::window::Windows;
use crate::clock::unless_slower_than;
use crate::hub::Hub;
use crate::key::Key;
use crate::policy::check_duration;
use crate::{Error, LimitError, Limiter, Permit, RedisError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Terms {
    limit: u32,
    period: Duration,
}

/// What the callers on one node ask of a rate.
#[derive(Clone, Copy, Default)]
struct Demand {
    all: u32,
    /// How many of them can wait, and the longest that any can.
    patient: u32,
    patience: Duration,
}

struct Grant {
    admitted: u32,
    /// How long those who are admitted must wait first.
    wait: Duration,
    /// The time until there is room for another.
    room_in: Duration,
}

/// Every rate of one backend.
pub(crate) struct Rates {
    hub: Arc<Hub>,
    windows: Windows,
    queues: Queues,
    tallies: papaya::HashMap<Box<str>, Arc<Tally>, foldhash::fast::RandomState>,
}

impl Rates {
    pub(crate) fn new(hub: &Arc<Hub>) -> Arc<Self> {
        Arc::new(Self {
            hub: hub.clone(),
            windows: Windows::new(hub.node.clock.clone()),
            queues: Queues::default(),
            tallies: Default::default(),
        })
    }

    pub(crate) fn sweep(&self) {
        self.windows.sweep();
    }
}

/// Admits a fixed number of callers in the whole fleet in any window of a period.
///
/// ```
/// use std::time::Duration;
/// use cache_core::{Backend, LimitError};
///
/// # #[tokio::main] async fn main() -> Result<(), LimitError> {
/// let partner = Backend::memory().rate_limiter("partner", 1, Duration::from_secs(60));
/// partner.try_acquire().await?;
/// let Err(LimitError::RateExceeded { retry_after }) = partner.try_acquire().await else { panic!() };
/// assert!(retry_after <= Duration::from_secs(60));
/// # Ok(()) }
/// ```
///
/// Clones are cheap. Each option gives a new handle to the same rate.
#[derive(Clone)]
#[must_use]
pub struct RateLimiter {
    rates: Arc<Rates>,
    tally: Arc<Tally>,
    key: Result<Arc<str>, Error>,
    terms: Terms,
    fallback: Option<u32>,
}

impl RateLimiter {
    pub(crate) fn new(rates: &Arc<Rates>, name: &str, limit: u32, period: Duration) -> Self {
        rates.hub.keep_house();
        let terms = Terms { limit, period };
        Self::of_tally(rates, rates.tally(name, terms), terms)
    }

    fn of_tally(rates: &Arc<Rates>, tally: Arc<Tally>, terms: Terms) -> Self {
        // Admissions are forgotten by the period, so two periods cannot share their record.
        let key = check_duration(&cache_options::RATE_PERIOD, terms.period)
            .map(|()| format!("{}#{}", tally.key, terms.period.as_micros()).into());
        Self { rates: rates.clone(), key: key.map_err(Error::Config), tally, terms, fallback: None }
    }

    /// A separate rate of the same size for this key, such as a tenant.
    pub fn for_key(&self, key: impl Serialize) -> Self {
        self.narrowed(Key::encode(&key, None))
    }

    fn narrowed(&self, key: Result<Key, Error>) -> Self {
        let key = self.key.clone().and_then(|parent| Ok(format!("{parent}#{}", key?).into()));
        Self { key, ..self.clone() }
    }

    /// While Redis fails, admits up to this many in each period on each node, instead of none.
    /// Redis does not count them, so the fleet can exceed its limit.
    pub fn fallback(&self, per_node: u32) -> Self {
        Self { fallback: Some(per_node), ..self.clone() }
    }

    /// Admits the caller if there is room, and nobody waits for it.
    ///
    /// # Errors
    ///
    /// [`LimitError::RateExceeded`] if not, which says when to retry, and
    /// [`LimitError::Unavailable`] if Redis fails.
    pub async fn try_acquire(&self) -> Result<(), LimitError> {
        self.acquire(Duration::ZERO).await
    }

    /// Waits up to `timeout` for its turn. A node serves its callers in order, and nodes take turns.
    ///
    /// # Errors
    ///
    /// As [`try_acquire`](Self::try_acquire), as soon as it is clear that the turn would come too late.
    pub async fn acquire(&self, timeout: Duration) -> Result<(), LimitError> {
        let (key, in_fleet) = (self.key.clone()?, self.rates.hub.remote.is_some());
        let id = QueueId { key, terms: self.terms, in_fleet };
        let answer = match self.fallback.filter(|_| in_fleet) {
            None => self.ask(id, timeout).await,
            Some(limit) => {
                let clock = &self.rates.hub.node.clock;
                let deadline = clock.now() + timeout;
                match self.ask(id.clone(), timeout).await {
                    Err(LimitError::Unavailable(_)) => {
                        let terms = Terms { limit, ..self.terms };
                        self.ask(QueueId { terms, in_fleet: false, ..id }, deadline - clock.now())
                            .await
                    }
                    answer => answer,
                }
            }
        };
        let count = if answer.is_ok() { &self.tally.admitted } else { &self.tally.refused };
        count.fetch_add(1, Relaxed);
        answer
    }

    async fn ask(&self, id: QueueId, timeout: Duration) -> Answer {
        let remote = self.rates.hub.remote.as_ref().filter(|_| id.in_fleet);
        if let Some(outage) = remote.and_then(|remote| remote.link.outage_at(&id.key)) {
            return Err(outage.into());
        }
        let answered = match self.rates.ask(id, timeout) {
            Ok(answer) => return answer,
            Err(answered) => answered,
        };
        let answer = match remote {
            // The task that asks has a timeout too, but its runtime may not be running.
            Some(remote) => {
                let patience = timeout.min(cache_options::LONGEST) + 3 * remote.link.timeout;
                unless_slower_than(patience, answered).await.ok_or(RedisError::Timeout)?
            }
            None => answered.await,
        };
        answer.unwrap_or(Err(RedisError::ShutDown.into()))
    }

    /// The limit in force, and how much of it is used.
    pub async fn usage(&self) -> Result<RateUsage, LimitError> {
        self.operate(Override::Keep).await
    }

    /// Overrides the limit on every node until [`reset_limit`](Self::reset_limit). The period stays.
    /// Each [key](Self::for_key) is a rate of its own, and is not affected.
    pub async fn set_limit(&self, limit: u32) -> Result<(), LimitError> {
        self.operate(Override::Set(limit)).await.map(drop)
    }

    /// Goes back to the limit in the code.
    pub async fn reset_limit(&self) -> Result<(), LimitError> {
        self.operate(Override::Clear).await.map(drop)
    }

    async fn operate(&self, change: Override) -> Result<RateUsage, LimitError> {
        let (key, windows) = (self.key.clone()?, &self.rates.windows);
        if let Some(remote) = &self.rates.hub.remote {
            return Ok(script::run(remote, &key, self.terms, Demand::default(), change).await?.1);
        }
        match change {
            Override::Keep => {}
            Override::Set(limit) => windows.set_limit(&key, Some(limit)),
            Override::Clear => windows.set_limit(&key, None),
        }
        Ok(windows.usage(&key, self.terms))
    }
}

impl Limiter {
    /// A permit, and then a turn at `rate`, within one `timeout`. In that order, callers who have
    /// waited for permits cannot all start at once.
    pub async fn acquire_at(
        &self,
        rate: &RateLimiter,
        timeout: Duration,
    ) -> Result<Permit, LimitError> {
        let clock = &rate.rates.hub.node.clock;
        let deadline = clock.now() + timeout;
        let permit = self.acquire(timeout).await?;
        rate.acquire(deadline - clock.now()).await?;
        Ok(permit)
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter")
            .field("key", &self.key)
            .field("terms", &self.terms)
            .finish_non_exhaustive()
    }
}
