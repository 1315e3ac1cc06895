//! A concurrency limit for the whole fleet.

mod claim;
mod fleet;
mod local;
mod permit;
mod script;
mod tally;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use self::claim::{Claim, Status, Terms};
use self::fleet::FleetLedger;
use self::local::LocalLedger;
pub use self::permit::{Holder, Permit, PermitId, Usage};
use self::script::{Op, Reply};
pub(crate) use self::tally::LimitTerms;
use self::tally::{Counted, Tallies, Tally};
use crate::clock::unless_slower_than;
use crate::hub::Hub;
use crate::key::Key;
use crate::policy::check_duration;
use crate::redis::Names;
use crate::{Error, RedisError};

/// A longer label is cut to this many bytes.
const MAX_LABEL: usize = 256;

/// Why no permit was given, or why a limit could not be read or changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LimitError {
    /// Every permit is in use.
    #[error("the concurrency limit is reached")]
    Full,
    /// Every permit is in use, and the queue is full too.
    #[error("the concurrency limit is reached, and its queue is full")]
    QueueFull,
    /// No permit came free in time.
    #[error("timed out waiting for a permit")]
    Timeout,
    /// The rate limit is reached.
    #[error("the rate limit is reached; retry after {retry_after:?}")]
    RateExceeded {
        /// How long it is until the limit has room again.
        retry_after: Duration,
    },
    /// Redis failed, and the limiter has no fallback.
    #[error("the limit cannot be checked: {0}")]
    Unavailable(#[from] RedisError),
    /// A setting is wrong, or the key cannot be serialized.
    #[error(transparent)]
    Invalid(#[from] Error),
}

/// Who holds what, for every limit of one backend.
pub(crate) struct Ledgers {
    hub: Arc<Hub>,
    local: LocalLedger,
    fleet: Option<Arc<FleetLedger>>,
    pub(crate) tallies: Tallies,
}

impl Ledgers {
    pub(crate) fn new(hub: &Arc<Hub>) -> Self {
        Self {
            local: LocalLedger::new(hub.node.clock.clone()),
            fleet: hub.remote.as_ref().map(FleetLedger::new),
            tallies: Tallies::default(),
            hub: hub.clone(),
        }
    }

    fn new_tally(&self, name: &str, terms: Terms) -> Arc<Tally> {
        let names = self.hub.remote.as_ref().map_or(Names::NONE, |remote| &remote.names);
        Tally::new(name, names.key("limit", name, None), terms)
    }

    pub(crate) fn release_all(&self) {
        self.fleet.iter().for_each(|fleet| fleet.release_all());
    }
}

/// Lets a fixed number of callers in the whole fleet work at a time.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), cache_core::LimitError> {
/// let partner = cache_core::Backend::memory().limiter("partner", 3);
/// let permit = partner.label("order 7").try_acquire().await?;
/// assert_eq!(partner.in_use().await?, 1);
/// drop(permit);
/// # Ok(()) }
/// ```
///
/// Clones are cheap. Each option gives a new handle to the same limit.
#[derive(Clone)]
#[must_use]
pub struct Limiter {
    ledgers: Arc<Ledgers>,
    tally: Arc<Tally>,
    key: Result<Arc<str>, Error>,
    terms: Terms,
    fallback: Option<u32>,
    label: Arc<str>,
}

impl Limiter {
    pub(crate) fn named(ledgers: &Arc<Ledgers>, name: &str, max: u32) -> Self {
        let terms = Terms {
            max,
            max_queue: 1000,
            lease: Duration::from_secs(5),
            max_hold: Duration::from_secs(600),
        };
        let tally = ledgers.tallies.find(name).unwrap_or_else(|| {
            ledgers.hub.keep_house();
            ledgers.tallies.add(ledgers.new_tally(name, terms))
        });
        Self::new(ledgers, tally, terms)
    }

    fn new(ledgers: &Arc<Ledgers>, tally: Arc<Tally>, terms: Terms) -> Self {
        Self {
            ledgers: ledgers.clone(),
            key: Ok(tally.key.clone()),
            tally,
            terms,
            fallback: None,
            label: Arc::default(),
        }
    }

    /// A separate limit of the same size for this key, such as a tenant.
    pub fn for_key(&self, key: impl Serialize) -> Self {
        let key = self
            .key
            .clone()
            .and_then(|parent| Ok(format!("{parent}#{}", Key::encode(&key, None)?).into()));
        Self { key, ..self.clone() }
    }

    /// What [`holders`](Self::holders) shows for this handle's permits. It is cut at 256 bytes.
    pub fn label(&self, label: impl AsRef<str>) -> Self {
        let label = label.as_ref();
        Self { label: label[..label.floor_char_boundary(MAX_LABEL)].into(), ..self.clone() }
    }

    /// How long the permit of a node that died stays taken. Default: 5 seconds.
    pub fn lease(&self, lease: Duration) -> Self {
        Self { terms: Terms { lease, ..self.terms }, ..self.clone() }
    }

    /// How long a permit lasts at most, so that hung work frees its place. Default: 10 minutes.
    pub fn max_hold(&self, max_hold: Duration) -> Self {
        Self { terms: Terms { max_hold, ..self.terms }, ..self.clone() }
    }

    /// How many callers in the fleet may wait in [`acquire`](Self::acquire). Default: 1,000.
    pub fn max_queue(&self, max_queue: u32) -> Self {
        Self { terms: Terms { max_queue, ..self.terms }, ..self.clone() }
    }

    /// While Redis fails, gives out up to this many permits on each node instead of none. Redis
    /// does not count them, so the fleet can exceed its limit until they end.
    pub fn fallback(&self, per_node: u32) -> Self {
        Self { fallback: Some(per_node), ..self.clone() }
    }

    /// A permit, if one is free and nobody waits for it.
    ///
    /// # Errors
    ///
    /// [`LimitError::Full`] if not, and [`LimitError::Unavailable`] if Redis fails.
    pub async fn try_acquire(&self) -> Result<Permit, LimitError> {
        self.acquire(Duration::ZERO).await
    }

    /// A permit, waiting up to `timeout` for one. Callers are served first come, first served,
    /// whichever node they are on.
    ///
    /// # Errors
    ///
    /// [`LimitError::Timeout`], [`LimitError::QueueFull`], or [`LimitError::Unavailable`].
    pub async fn acquire(&self, timeout: Duration) -> Result<Permit, LimitError> {
        let (key, clock) = (self.checked_key()?, &self.ledgers.hub.node.clock);
        *self.tally.terms.lock() = self.terms;
        let (deadline, mut terms, mut fleet) =
            (clock.now() + timeout, self.terms, self.ledgers.fleet.as_ref());
        loop {
            let claim = Claim::new(
                PermitId(self.ledgers.hub.node.nonce()),
                key.clone(),
                self.label.clone(),
                terms,
                !timeout.is_zero(),
            );
            // From here on, a drop gives back whatever the claim has got.
            let mut permit = Permit {
                ledgers: self.ledgers.clone(),
                claim,
                in_fleet: fleet.is_some(),
                counted: None,
            };
            match fleet {
                Some(fleet) => fleet.ask(&permit.claim),
                None => self.ledgers.local.ask(&permit.claim),
            }
            let refusal = loop {
                let changed = permit.claim.changed.notified();
                match permit.claim.status(clock.now()) {
                    Status::Held { .. } | Status::Lost => break None,
                    Status::Refused(error) => break Some(error),
                    Status::Asked => {
                        // The task that asks has a timeout too, but its runtime may not be running.
                        let patience =
                            fleet.map_or(Duration::ZERO, |fleet| 3 * fleet.remote.link.timeout);
                        if unless_slower_than(patience, changed).await.is_none() {
                            break Some(LimitError::Unavailable(RedisError::Timeout));
                        }
                    }
                    Status::Queued if clock.now() >= deadline => break Some(LimitError::Timeout),

                    Status::Queued => {
                        permit.counted.get_or_insert_with(|| {
                            Counted::new(&self.tally, |tally| &tally.queued)
                        });
                        let local =
                            fleet.is_none().then(|| self.ledgers.local.next_expiry(&permit.claim));
                        clock
                            .before(local.map_or(deadline, |expiry| expiry.min(deadline)), changed)
                            .await;
                    }
                }
            };
            match (refusal, self.fallback) {
                (None, _) => {
                    permit.counted = Some(Counted::new(&self.tally, |tally| &tally.held));
                    return Ok(permit);
                }
                (Some(LimitError::Unavailable(_)), Some(per_node)) => {
                    (fleet, terms.max) = (None, per_node)
                }
                (Some(error), _) => {
                    self.tally.refused.fetch_add(1, Relaxed);
                    tracing::debug!(limit = &*self.tally.name, reason = %error, "no permit");
                    return Err(error);
                }
            }
        }
    }

    /// How many permits are held in the fleet.
    pub async fn in_use(&self) -> Result<usize, LimitError> {
        Ok(self.usage().await?.in_use)
    }

    /// The limit in force, and how many hold or wait for a permit.
    pub async fn usage(&self) -> Result<Usage, LimitError> {
        Ok(match self.run(None).await? {
            Some(reply) => reply.usage,
            None => self.ledgers.local.usage(self.checked_key()?, self.terms.max),
        })
    }

    /// Who holds the permits, oldest request first.
    pub async fn holders(&self) -> Result<Vec<Holder>, LimitError> {
        let mut holders = match self.run(Some((Op::List, Vec::new()))).await? {
            Some(reply) => reply.holders.into_iter().map(|(holder, _)| holder).collect(),
            None => self.ledgers.local.holders(self.checked_key()?),
        };
        holders.sort_unstable_by_key(|holder: &Holder| (holder.requested_at, holder.id));
        Ok(holders)
    }

    /// Frees a permit, and says whether it was held. Its holder learns of it from
    /// [`Permit::lost`], and is not stopped otherwise.
    pub async fn revoke(&self, id: PermitId) -> Result<bool, LimitError> {
        let Some(list) = self.run(Some((Op::List, Vec::new()))).await? else {
            return Ok(self.ledgers.local.revoke(self.checked_key()?, id));
        };
        let Some((_, name)) = list.holders.into_iter().find(|(holder, _)| holder.id == id) else {
            return Ok(false);
        };
        Ok(self.run(Some((Op::Revoke, name))).await?.is_some_and(|reply| reply.answers == b"L"))
    }

    /// Overrides the limit on every node until [`reset_limit`](Self::reset_limit). Permits that are
    /// held stay held. Each [key](Self::for_key) is a limit of its own, and is not affected.
    pub async fn set_limit(&self, max: u32) -> Result<(), LimitError> {
        self.override_limit(Some(max)).await
    }

    /// Goes back to the limit in the code.
    pub async fn reset_limit(&self) -> Result<(), LimitError> {
        self.override_limit(None).await
    }

    async fn override_limit(&self, max: Option<u32>) -> Result<(), LimitError> {
        let op = max.map_or((Op::ResetMax, Vec::new()), |max| (Op::SetMax, max.to_string().into()));
        if self.run(Some(op)).await?.is_none() {
            self.ledgers.local.set_max(self.checked_key()?, max);
        }
        Ok(())
    }

    /// Runs an operator's operation, unless there is no Redis.
    async fn run(&self, op: Option<(Op, Vec<u8>)>) -> Result<Option<Reply>, LimitError> {
        let Some(fleet) = &self.ledgers.fleet else { return Ok(None) };
        let key = self.checked_key()?;
        fleet.caught_up(key).await;
        Ok(Some(script::run(&fleet.remote, key, self.terms, op.as_slice()).await?))
    }

    fn checked_key(&self) -> Result<&Arc<str>, Error> {
        check_duration(&cache_options::LIMIT_LEASE, self.terms.lease)?;
        check_duration(&cache_options::MAX_HOLD, self.terms.max_hold)?;
        self.key.as_ref().map_err(Error::clone)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("key", &self.key)
            .field("terms", &self.terms)
            .finish_non_exhaustive()
    }
}
