//! Invalidations and puts.

use std::any::Any;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::flight::Start;
use super::load::Load;
use super::store::Draft;
use super::{Call, Engine, Kept};
use crate::hub::Write;
use crate::node::{TagId, Target};
use crate::{Error, Invalidation};

impl Engine {
    /// The invalidation of the call's key.
    pub fn invalidation(&self, call: Call) -> Invalidation {
        self.invalidation_of(call.key.map(|key| Target::Entry(self.name.clone(), key.address())))
    }

    /// The invalidation of the whole cache.
    pub fn clearing(&self) -> Invalidation {
        self.invalidation_of(Ok(Target::Tag(TagId::Cache(self.name.clone()))))
    }

    /// The invalidation of a tag, in every cache of this one's backend.
    pub fn tag_invalidation(&self, tag: &str) -> Invalidation {
        Invalidation::of_tag(&self.hub, tag)
    }

    fn invalidation_of(&self, target: Result<Target, Error>) -> Invalidation {
        Invalidation::new(self.hub.clone(), target, self.settings().hold_off, self.fault.clone())
    }

    /// Invalidates the call's key, and keeps `value` for it if the policy would.
    pub fn put(
        self: &Arc<Self>,
        call: Call,
        value: &dyn Any,
    ) -> BoxFuture<'static, Result<(), Error>> {
        let (settings, now) = (self.settings(), self.node.clock.now());
        let draft = self
            .verdict(value)
            .filter(|_| settings.enabled)
            .and_then(|life| Draft::new(self, value, life, now, None));
        let (Ok(key), Some(draft)) = (&call.key, draft) else {
            return Box::pin(self.invalidation(call).finish());
        };
        let unsent = self.hub.invalidate(
            Target::Entry(self.name.clone(), key.address()),
            settings.hold_off,
            Write::Done,
        );
        let lead = {
            let guard = self.table.guard();
            let mut state = self.state.lock();
            self.drop_copy(&mut state, key, &guard);
            self.start_flight(&mut state, key, &call, Start::at(now))
        };
        // A load around a read may have taken the entry's tag since, for a flight that is now void.
        self.node.kill(&Target::Entry(self.name.clone(), key.address()));
        let (engine, mut load) = (self.clone(), Load::new(lead, None, now, now));
        Box::pin(async move {
            let mut confirmation = Ok(());
            if let Some(unsent) = unsent {
                let grant = engine.seize(&unsent, &load.lead.flight).await;
                // While this flight is current, nothing else has been loaded for the key.
                let is_current = engine.state.lock().flights.is_current(&load.lead.flight);
                match grant {
                    Ok(grant) => {
                        unsent.confirm(!is_current);
                        load.grant = grant;
                    }
                    Err(error) => confirmation = Err(Error::Unconfirmed(error)),
                }
                if !is_current {
                    // A later invalidation has overtaken this call, and wins.
                    return confirmation;
                }
            }
            match load.store(draft).await {
                Kept::Unfit(error) => confirmation.and(Err(error)),
                _ => confirmation,
            }
        })
    }
}
