//! What the cache knows of its keys, for a person who is debugging it.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Continue};
use std::sync::atomic::Ordering::Relaxed;

use super::flight::FlightRef;
use super::marks::Mark;
use super::{Call, Engine, LocalCopy};
use crate::clock::Instant;
use crate::fleet::{Entry, Matches, Question};
use crate::key::Key;
use crate::local;
use crate::node::{Target, Witness};
use crate::{Error, Inspection, Loader, Tier};

impl Engine {
    /// Looks at the call's key in both tiers, without loading it or counting a read.
    pub async fn inspect(&self, call: Call) -> Result<Inspection, Error> {
        self.describe_key(call, true).await
    }

    /// For an operator, who knows the key's address alone. A local copy knows its identity and its tags.
    pub(super) async fn inspect_address(&self, address: Key) -> Result<Inspection, Error> {
        let (call, knows_tags) = {
            let guard = self.table.guard();
            let copy = self.table.at(&self.state.lock().order, &address, &guard).pop();
            let key = copy.map_or(address, |copy| copy.key());
            let mut call = Call::of(Ok(key));
            let tags = copy.and_then(|copy| copy.item.details.as_ref()?.tags.as_deref());
            call.tags.extend(tags.into_iter().flatten().filter_map(|tag| tag.name().cloned()));
            (call, copy.is_some() || !self.has_tags.load(Relaxed))
        };
        self.describe_key(call, knows_tags).await
    }

    /// Finds the copies that have a key which is sought, or that depend on such a key or tag.
    pub(super) fn find_copies(&self, question: &Question, matches: &mut Matches) {
        let now = self.node.clock.now();
        for address in &self.addresses_sought(question) {
            let guard = self.table.guard();
            let copies = self.table.at(&self.state.lock().order, address, &guard);
            for copy in copies {
                if !copy.is_spent(now)
                    && let Some(subject) =
                        question.subject(&Target::Entry(self.name.clone(), address.clone()))
                {
                    matches.add(subject, || self.entry_of(&copy.key(), &copy, now));
                }
            }
        }
        self.visit_copies(|copy| {
            let Some(details) = &copy.details else { return Continue(()) };
            // A copy can have a tag of its own, and the same from what it read.
            let subjects: BTreeSet<_> =
                details.all_tags().filter_map(|tag| question.subject(&tag.target)).collect();
            for subject in subjects.into_iter().filter(|_| !copy.is_spent(now)) {
                matches.add(subject, || self.entry_of(&copy.key(), &copy, now));
            }
            Continue(())
        });
    }

    /// The question's keys, and the long keys here whose digests are among them.
    fn addresses_sought(&self, question: &Question) -> Vec<Key> {
        let mut addresses =
            if question.covers(&self.name) { question.keys.clone() } else { Vec::new() };
        if addresses.iter().any(Key::is_digest) {
            self.visit_copies(|copy| {
                let address = copy.key().address();
                if !addresses.contains(&address)
                    && question.keys.iter().any(|sought| sought.stands_for(&address))
                {
                    addresses.push(address);
                }
                Continue(())
            });
        }
        addresses
    }

    pub(super) fn visit_copies(
        &self,
        visit: impl FnMut(local::Entry<'_, LocalCopy>) -> ControlFlow<()>,
    ) {
        self.table.visit(visit, |step| step(&mut self.state.lock().order));
    }

    fn entry_of(&self, key: &Key, copy: &LocalCopy, now: Instant) -> Entry {
        let mut depends_on = BTreeSet::new();
        if let Some(details) = &copy.details {
            let tags = details.tags.as_deref().unwrap_or_default();
            depends_on.extend(tags.iter().filter_map(|tag| Witness::of_tag(tag).describe()));
            depends_on.extend(details.witnesses.iter().filter_map(Witness::describe));
        }
        let times = copy.times();
        Entry {
            cache: self.name.to_string(),
            key: key.full_text(),
            age: Some(now - times.born),
            fresh_for: Some(times.fresh_until - now),
            ttl: Some(times.usable_until - now),
            depends_on: depends_on.into_iter().take(Entry::MAX_DEPENDENCIES).collect(),
            ..Entry::default()
        }
    }

    async fn describe_key(&self, call: Call, knows_tags: bool) -> Result<Inspection, Error> {
        let (key, now) = (call.key.clone()?, self.node.clock.now());
        let (flight, local, is_loading, passing) = {
            let guard = self.table.guard();
            let is_trusted = |copy: &local::Entry<'_, LocalCopy>| {
                let (until, is_unbroken) =
                    copy.trusted_until(&self.node, self.settings().local_ttl);
                copy.serves(call.tagger) && is_unbroken && now < until
            };
            let local = self.table.find(key.borrowed(), &guard).filter(is_trusted).map(|copy| {
                (
                    Tier::Local,
                    copy.times(),
                    copy.details.as_ref().map_or(Vec::new(), |details| details.witnesses.clone()),
                )
            });
            let (tags, mut state) = (self.named_tags(&call), self.state.lock());
            let is_loading = state.flights.current(&key).is_some_and(|flight| !flight.is_void());
            let passing = state.marks.get(&key, now) == Some(Mark::Declined);
            // No flight has this id, so nothing can be written through it.
            (
                FlightRef {
                    key,
                    id: u64::MAX,
                    tagger: call.tagger,
                    cache: self.cache_tag(&mut state),
                    tags,
                },
                local,
                is_loading,
                passing,
            )
        };
        let sighting = self.sight(&flight, knows_tags).await?;
        let found =
            local.or(sighting.entry.map(|(times, witnesses)| (Tier::Shared, times, witnesses)));
        let mut inspection = Inspection { passing, ..Inspection::default() };
        inspection.loading = match (sighting.is_loading_elsewhere, is_loading) {
            (true, _) => Some(Loader::AnotherNode),
            (false, true) => Some(Loader::ThisNode),
            (false, false) => None,
        };
        if let Some((tier, times, mut witnesses)) =
            found.filter(|(_, times, _)| now < times.usable_until)
        {
            witnesses.extend(flight.named_tags().iter().map(Witness::of_tag));
            let depends_on: BTreeSet<_> = witnesses.iter().filter_map(Witness::describe).collect();
            inspection = Inspection {
                tier: Some(tier),
                age: Some(now - times.born),
                fresh_for: Some(times.fresh_until - now),
                ttl: Some(times.usable_until - now),
                unverified: !knows_tags,
                depends_on: depends_on.into_iter().collect(),
                ..inspection
            };
        }
        Ok(inspection)
    }
}
