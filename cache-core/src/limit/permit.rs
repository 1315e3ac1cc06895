//! A permit, and what an operator sees of it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Ledgers;
use super::claim::{Claim, Status};

/// The right to do one piece of limited work. It is renewed in the background, and given back
/// when it is dropped.
#[must_use = "a permit is given back as soon as it is dropped"]
pub struct Permit {
    pub(super) ledgers: Arc<Ledgers>,
    pub(super) claim: Arc<Claim>,
    pub(super) in_fleet: bool,
    pub(super) counted: Option<super::Counted>,
}

impl Permit {
    /// What [`Limiter::revoke`](super::Limiter::revoke) knows it by.
    pub fn id(&self) -> PermitId {
        self.claim.id
    }

    /// Whether it was revoked, passed `max_hold`, or went a whole lease without a renewal. Another
    /// caller may then have its place.
    pub fn is_lost(&self) -> bool {
        !matches!(self.claim.status(self.ledgers.hub.node.clock.now()), Status::Held { .. })
    }

    /// Returns when the permit [is lost](Self::is_lost). Race it with work that should stop then.
    pub async fn lost(&self) {
        self.claim.lost(&self.ledgers.hub.node.clock).await;
    }

    /// Gives it back as a drop does, and also waits until Redis knows, so that another node can
    /// take it next. If Redis is away, this returns after two timeouts and the release is retried.
    pub async fn release(self) {
        let fleet = self.ledgers.fleet.clone().filter(|_| self.in_fleet);
        let limit = self.claim.limit.clone();
        drop(self);
        if let Some(fleet) = fleet {
            fleet.caught_up(&limit).await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if matches!(self.claim.status(self.ledgers.hub.node.clock.now()), Status::Lost) {
            tracing::warn!(
                permit = %self.id(),
                max_hold = ?self.claim.terms.max_hold,
                "work outlasted its permit, which passed `max_hold`, was revoked or could not be renewed"
            );
        }
        match &self.ledgers.fleet {
            Some(fleet) if self.in_fleet => fleet.release(&self.claim),
            _ => self.ledgers.local.release(&self.claim),
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("id", &self.id()).field("label", &self.claim.label).finish()
    }
}

/// Names one permit in the fleet. As text, it is 16 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PermitId(pub(super) u64);

impl fmt::Display for PermitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for PermitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PermitId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

impl serde::Serialize for PermitId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A permit that is in use somewhere in the fleet.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// What [`Limiter::revoke`](super::Limiter::revoke) takes.
    pub id: PermitId,
    /// The id of the node that has it, as the admin page shows it. `None` without Redis.
    pub node: Option<String>,
    /// Its [label](super::Limiter::label), which may be empty.
    pub label: String,
    /// When it was asked for, by the wall clock of the node that asked. Nothing depends on it.
    pub requested_at: SystemTime,
    /// How long it lasts if it is not renewed.
    pub expires_in: Duration,
}

/// How busy a limit is, in the whole fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The limit in force: the operator's if there is one, or else the code's.
    pub limit: u32,
    /// The code's limit.
    pub limit_in_code: u32,
    /// Whether an operator has set one.
    pub is_overridden: bool,
    /// Permits that are held.
    pub in_use: usize,
    /// Callers who wait for one.
    pub queued: usize,
}
