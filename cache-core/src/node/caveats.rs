//! What a value inherits from those that it was made from, besides witnesses and deadlines.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The order of the fields is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Caveats {
    /// The shortest `local_ttl` among them, in milliseconds, or else `u32::MAX`.
    local_ttl: u32,
    /// Whether a write to one of them could still land when it was loaded.
    pub(crate) is_in_doubt: bool,
}

impl Caveats {
    pub(crate) const NONE: Self = Self { local_ttl: u32::MAX, is_in_doubt: false };

    pub(crate) fn of_local_ttl(local_ttl: Duration) -> Self {
        Self { local_ttl: local_ttl.as_millis().try_into().unwrap_or(u32::MAX), ..Self::NONE }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            local_ttl: self.local_ttl.min(other.local_ttl),
            is_in_doubt: self.is_in_doubt || other.is_in_doubt,
        }
    }

    pub(crate) fn local_ttl(self) -> Option<Duration> {
        (self.local_ttl != u32::MAX).then(|| Duration::from_millis(self.local_ttl.into()))
    }

    /// Leaves out what a cache with this `local_ttl` sees to anyway.
    pub(crate) fn beyond(self, local_ttl: Duration) -> Self {
        if self.local_ttl < Self::of_local_ttl(local_ttl).local_ttl {
            self
        } else {
            Self { local_ttl: u32::MAX, ..self }
        }
    }
}
