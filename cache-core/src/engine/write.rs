//! Invalidations and puts.

use std::sync::Arc;

use super::consult::Grant;
use super::load::Load;
use super::{Call, Engine, Value};
use crate::node::{TagId, Target};
use crate::redis::Lease;
use crate::{Error, Invalidation};

impl<V: Value> Engine<V> {
    /// The invalidation of the call's key.
    pub fn invalidation(&self, call: Call) -> Invalidation {
        self.invalidation_of(call.key.map(|key| Target::Entry(self.name.clone(), key)))
    }

    /// The invalidation of the whole cache.
    pub fn clearing(&self) -> Invalidation {
        self.invalidation_of(Ok(Target::Tag(TagId::Cache(self.name.clone()))))
    }

    /// The invalidation of a tag, in every cache of this one's backend.
    pub fn tag_invalidation(&self, tag: &str) -> Invalidation {
        self.hub.tag_invalidation(tag)
    }

    fn invalidation_of(&self, target: Result<Target, Error>) -> Invalidation {
        Invalidation::new(
            self.hub.clone(),
            target,
            self.policy.load().settings().hold_off,
            self.fault.clone(),
        )
    }

    /// Invalidates the call's key, and keeps `value` for it if the policy would.
    pub async fn put(self: &Arc<Self>, call: Call, value: V) -> Result<(), Error> {
        let policy = self.policy.load_full();
        let (Ok(key), Some(life)) =
            (&call.key, self.verdict(&policy, &value).filter(|_| policy.settings().enabled))
        else {
            return self.invalidation(call).finish().await;
        };
        let unsent = self
            .hub
            .invalidate(Target::Entry(self.name.clone(), key.clone()), policy.settings().hold_off);
        let lead = self.commandeer(key, &call);
        let (flight, started) = (&lead.flight, self.clock.now());
        let mut grant = Grant::ALONE;
        let mut confirmation = Ok(());
        if let Some((unsent, remote)) = unsent.zip(self.hub.remote.as_ref()) {
            confirmation = async {
                if self.codec.is_some() {
                    let stamp = self.stamp(remote, flight, false).await?;
                    grant.lease =
                        Some(Lease::seize(&unsent, self.address(remote, flight), stamp).await?);
                    grant.stamp = Some(stamp);
                } else {
                    unsent.transmit().await?;
                    grant.stamp = self.stamp(remote, flight, false).await.ok();
                }
                // While this flight is current, nothing else has been loaded for the key.
                unsent.confirm(!self.flights.is_current(flight));
                Ok(())
            }
            .await;
        }
        let stored = Box::new(Load { grant, lead, began: started, started, held_off: false })
            .store(&value, life)
            .await;
        confirmation.map_err(Error::Unconfirmed).and(stored.map(drop))
    }
}
