//! Keeps a loaded value: for how long, on what it depends, and in which tiers.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::copy::{Backoff, Basis, Details, Times, Trust};
use super::flight::Outcome;
use super::load::Load;
use super::shared::{Fill, Grant, stored_trust};
use super::watch::Watch;
use super::{Engine, Hit, Soon, Source};
use crate::Error;
use crate::clock::{AtomicInstant, Instant};
use crate::codec::{Unshareable, with_witnesses};
use crate::context::{Deadlines, Reads};
use crate::key::Key;
use crate::node::{Caveats, Proof, TAG_MEMORY, Tag, TagId, Target, Witness};
use crate::observe::Count;
use crate::policy::Lifetime;
use crate::value::Erased;

/// While a write may still land, a value lasts this long from the start of its load.
const LIFE_IN_DOUBT: Duration = Duration::from_secs(1);

/// A value with more tags of its own is not kept.
pub(super) const MAX_LATE_TAGS: usize = 10_000;

/// What became of a loaded value.
#[derive(Clone, Debug)]
pub enum Kept {
    /// It is in the cache.
    Yes,
    /// The policy declined it, or it was invalidated meanwhile.
    No,
    /// The load read this cache, whose value was declined or has run out.
    NotAfterReading(Arc<str>),
    /// It cannot be serialized, or is too large.
    Unfit(Error),
}

/// A value on its way into the cache.
pub(super) struct Draft {
    value: Erased,
    life: Lifetime,
    /// When its load ended.
    now: Instant,
    /// What it may not outlive, whatever its lifetime.
    limit: Deadlines,
    /// Whether it is subject to `hold_off`, as a `put` is not.
    is_loaded: bool,
    is_held_off: bool,
    caveats: Caveats,
    /// What its load read, unless that was nothing.
    reads: Option<Box<Reads>>,
    watch: Option<Box<Watch>>,
}

impl Draft {
    #[inline]
    pub(super) fn new(
        engine: &Engine,
        value: &dyn Any,
        life: Lifetime,
        now: Instant,
        mut reads: Option<Box<Reads>>,
    ) -> Option<Self> {
        if let Some(tags) = engine.rules.tags_from.as_ref().and_then(|tags_from| tags_from(value)) {
            reads
                .get_or_insert_default()
                .late_tags
                .extend(tags.iter().map(|tag| Key::of_text(tag)));
        }
        if reads.as_ref().is_some_and(|reads| reads.late_tags.len() > MAX_LATE_TAGS) {
            engine.note_unencodable(&Error::Value(
                format!("it has more than {MAX_LATE_TAGS} tags").into(),
            ));
            return None;
        }
        let limit = reads.as_ref().map_or(Deadlines::NONE, |reads| reads.deadlines);
        let caveats = reads
            .as_ref()
            .map_or(Caveats::NONE, |reads| reads.caveats.beyond(engine.settings().local_ttl));
        let value = (engine.functions.copy)(value)?;
        Some(Self {
            value,
            life,
            now,
            limit,
            is_loaded: false,
            is_held_off: false,
            caveats,
            reads,
            watch: None,
        })
    }

    #[inline]
    pub(super) fn loaded_for(self, watch: Option<Box<Watch>>) -> Self {
        Self { is_loaded: true, watch, ..self }
    }

    /// Takes in what is known of the writes to one thing that the value depends on.
    fn heed(&mut self, load: &Load, invalidated: Instant, doubt_until: Instant) {
        let hold_off = load.lead.engine.settings().hold_off;
        self.is_held_off |=
            self.is_loaded && !hold_off.is_zero() && load.started < invalidated + hold_off;
        if load.started < doubt_until {
            self.limit = self.limit.min(Deadlines::both(load.started + LIFE_IN_DOUBT));
            self.caveats.is_in_doubt = true;
        }
    }

    fn witnesses(&self) -> &[Witness] {
        self.reads.as_ref().map_or(&[], |reads| &reads.witnesses)
    }

    /// Its deadlines, and whether it has any life left. One that has none is good only for callers
    /// who came before it ran out, or before its load began.
    #[inline]
    fn times(&self, started: Instant) -> (Times, bool) {
        let (now, life) = (self.now, self.life);
        // Only a cache that refreshes can serve what was made from a stale value.
        let end = if life.fresh < life.usable { self.limit.usable } else { self.limit.fresh };
        if self.is_held_off || end <= now {
            return (Times::plain(now, end.max(started).min(now)), false);
        }
        let usable_until = end.min(now + life.usable);
        let fresh_until = self.limit.fresh.min(now + life.fresh).min(usable_until);
        let if_error = if self.caveats.is_in_doubt { Duration::ZERO } else { life.if_error };
        (
            Times { born: now, fresh_until, usable_until, stand_in_until: usable_until + if_error },
            true,
        )
    }
}

impl Load {
    /// Keeps the value where it may, and gives it to those who wait.
    #[inline]
    pub(super) fn store(mut self, mut draft: Draft) -> Soon<Kept> {
        let late_tags = self.bound_locally(&mut draft);
        let bytes = match self.encode(draft.value.as_any()) {
            Ok(bytes) => bytes,
            Err(error) => {
                self.lead.engine.note_unencodable(&error);
                if let Some(watch) = draft.watch {
                    watch.declined(&self.lead.engine.name);
                }
                return self.decline(Kept::Unfit(error));
            }
        };
        match self.grant.take() {
            Some(grant) => Soon::later(self.store_in_redis(draft, *grant, late_tags, bytes)),
            None => {
                let trust = if self.lead.engine.hub.remote.is_some() {
                    Trust::Unchecked
                } else {
                    Trust::Alone
                };
                self.add_late_tags(
                    &mut draft,
                    late_tags.into_iter().map(|tag| Witness { tag, proof: None }),
                );
                let checked = self.started;
                Soon::ready(self.finish(draft, Some(trust), checked))
            }
        }
    }

    /// Bounds the value by all that this node knows itself, and gives the tags that the load has named.
    #[inline]
    fn bound_locally(&self, draft: &mut Draft) -> Vec<Arc<Tag>> {
        let (engine, node) = (&self.lead.engine, &self.lead.engine.node);
        let settings = engine.settings();
        if settings.counts_from_reading() {
            draft.limit = draft.limit.min(Deadlines::both(self.started + draft.life.usable));
        }
        let mut late_tags = Vec::new();
        if let Some(reads) = &mut draft.reads {
            late_tags.extend(
                reads.late_tags.drain().map(|tag| node.tags.get(&Target::Tag(TagId::Named(tag)))),
            );
            if reads.witnesses.iter().any(|witness| witness.tag.node != node.id) {
                // This node cannot tell whether another backend still hears its notices.
                let until = reads.trusted_until.min(self.started + settings.local_ttl);
                draft.limit = draft.limit.min(Deadlines::both(until));
            }
        }
        // Redis knows better when something was invalidated, if it was asked.
        let holds_off = !settings.hold_off.is_zero() && self.grant.is_none();
        if holds_off || node.has_doubts_after(self.started) {
            for target in self
                .lead
                .flight
                .targets(&engine.name)
                .chain(late_tags.iter().map(|tag| tag.target.clone()))
            {
                let invalidated = match &target {
                    _ if !holds_off => Instant::LONG_AGO,
                    Target::Entry(_, key) => engine.invalidated.last(key.hash).0,
                    tag => node.last_invalidation(tag).0,
                };
                draft.heed(self, invalidated, node.doubt_until(&target));
            }
        }
        late_tags
    }

    /// A tag that is named late was not held while the load ran. If this node has seen it
    /// invalidated since then, the value gets a dead one in its place.
    #[inline]
    fn add_late_tags(&self, draft: &mut Draft, witnesses: impl Iterator<Item = Witness>) {
        let (node, Some(reads)) = (&self.lead.engine.node, &mut draft.reads) else { return };
        let is_forgotten = draft.now - self.started >= TAG_MEMORY;
        for mut witness in witnesses {
            if is_forgotten || node.last_invalidation(&witness.tag.target).1 > self.invalidations {
                witness.tag = witness.tag.dead_twin();
            }
            reads.add_witness(witness, node);
        }
    }

    /// The value's bytes, if Redis needs them and can have them. A backend for tests makes them too.
    #[inline]
    fn encode(&self, value: &dyn Any) -> Result<Option<Vec<u8>>, Error> {
        let engine = &self.lead.engine;
        let is_needed =
            engine.hub.for_tests || self.grant.as_ref().is_some_and(|grant| grant.lease.is_some());
        let Some(codec) = is_needed.then(|| engine.checking_codec()).flatten() else {
            return Ok(None);
        };
        match (codec.encode(value), engine.hub.max_value_size) {
            (Ok(bytes), limit) if bytes.len() <= limit => Ok(Some(bytes)),
            (Ok(bytes), limit) => Err(Error::Value(
                format!("it takes {} bytes, and `max_value_size` is {limit}", bytes.len()).into(),
            )),
            (Err(problem @ Unshareable::Altered(_)), _) if !engine.hub.for_tests => {
                engine.stats.bump(Count::Unencodable);
                engine.log_once(&engine.logged_unshareable, || {
                    tracing::error!(cache = &*engine.name, %problem, "a value stays in this process; further ones are only counted");
                });
                Ok(None)
            }
            (Err(problem), _) => Err(Error::Value(problem.to_string().into())),
        }
    }

    async fn store_in_redis(
        self,
        mut draft: Draft,
        grant: Grant,
        late_tags: Vec<Arc<Tag>>,
        bytes: Option<Vec<u8>>,
    ) -> Kept {
        let (engine, mut checked) = (self.lead.engine.clone(), grant.stamp.checked);
        if draft.now - self.started > engine.settings().max_load {
            tracing::warn!(
                cache = &*engine.name,
                "a load took longer than `max_load`, so its result may not be kept"
            );
        }
        draft.heed(&self, grant.stamp.invalidated, grant.stamp.doubt_until);
        if !late_tags.is_empty() {
            let tokens = match Box::pin(engine.late_tokens(&late_tags, &grant, self.started)).await
            {
                Ok(tokens) => tokens,
                Err(error) => {
                    engine.note_redis_error(&error);
                    for Tag { target, .. } in late_tags.iter().map(Arc::as_ref) {
                        draft.heed(
                            &self,
                            engine.node.last_invalidation(target).0,
                            engine.node.doubt_until(target),
                        );
                    }
                    self.add_late_tags(
                        &mut draft,
                        late_tags.into_iter().map(|tag| Witness { tag, proof: None }),
                    );
                    return self.finish(draft, Some(Trust::Unchecked), checked);
                }
            };
            for (tag, (token, is_invalidated)) in late_tags.into_iter().zip(tokens) {
                draft.heed(&self, token.invalidated, token.doubt_until);
                checked = checked.min(token.checked);
                let tag = if is_invalidated { tag.dead_twin() } else { tag };
                self.add_late_tags(
                    &mut draft,
                    [Witness { tag, proof: Some(Proof::Token(token.sum)) }].into_iter(),
                );
            }
        }
        let trust = self.fill(&draft, grant, bytes).await;
        self.finish(draft, trust, checked)
    }

    /// Hands the value to Redis if it can go there. Gives `None` if it must not be kept.
    async fn fill(&self, draft: &Draft, grant: Grant, bytes: Option<Vec<u8>>) -> Option<Trust> {
        let (engine, witnesses) = (&self.lead.engine, draft.witnesses());
        if !witnesses.iter().all(|witness| witness.tag.is_alive()) {
            return None;
        }
        let is_ours = witnesses.iter().all(|witness| witness.tag.node == engine.node.id);
        let listed = Witness::encode_all(witnesses, draft.caveats).filter(|_| is_ours);
        let (lease, listed, bytes) = match (grant.lease, listed, bytes) {
            _ if draft.reads.as_ref().is_some_and(|reads| reads.is_unchecked) => {
                return Some(Trust::Unchecked);
            }
            (Some(lease), Some(listed), Some(bytes)) => (lease, listed, bytes),
            (None, Some(_), _) => {
                return Some(Trust::Stored {
                    id: grant.stamp.sum,
                    proof: Proof::Token(grant.own_token),
                });
            }
            _ => return Some(Trust::Private),
        };
        let (times, is_kept) = draft.times(self.started);
        let fill = Fill {
            bytes: if listed.is_empty() { bytes } else { with_witnesses(&listed, &bytes) },
            age: if is_kept { Duration::ZERO } else { draft.now - times.usable_until },
            life: is_kept.then(|| Lifetime {
                fresh: times.fresh_until - draft.now,
                usable: times.usable_until - draft.now,
                if_error: times.stand_in_until - times.usable_until,
            }),
        };
        let (address, id) = (lease.address().clone(), lease.id());
        match lease.fill(fill).await {
            Ok(first_id) => Some(stored_trust(&address, id, first_id?)),
            Err(error) => {
                engine.note_redis_error(&error);
                Some(Trust::Unchecked)
            }
        }
    }

    /// Keeps a copy if there is reason to `trust` it, and ends the flight.
    #[inline]
    fn finish(mut self, draft: Draft, trust: Option<Trust>, mut checked: Instant) -> Kept {
        let (mut times, has_life) = draft.times(self.started);
        let Draft { value, now, reads, watch, is_held_off, caveats, .. } = draft;
        let (witnesses, bounded_by) = reads.map_or((Vec::new(), None), |reads| {
            checked = checked.min(reads.checked);
            (reads.witnesses, reads.bounded_by)
        });
        let is_alive = witnesses.iter().all(|witness| witness.tag.is_alive());
        let (result, kept) = match (&trust, bounded_by) {
            _ if !is_alive => ("read_invalidated", Kept::No),
            (None, _) => ("lease_lost", Kept::No),
            _ if has_life => ("kept", Kept::Yes),
            _ if is_held_off => ("held_off", Kept::No),
            (_, Some(cache)) => ("read_expired", Kept::NotAfterReading(cache)),
            (_, None) => ("expired", Kept::No),
        };
        self.trace(result, &kept);
        let is_kept = matches!(kept, Kept::Yes);
        if !is_kept {
            times = Times::plain(now, times.usable_until.min(now));
        }

        let (flight, trust) = (&self.lead.flight, trust.unwrap_or(Trust::Private));
        let is_plain = matches!(trust, Trust::Alone)
            && times.is_plain()
            && flight.tagger == 0
            && witnesses.is_empty()
            && caveats == Caveats::NONE;
        let details = (!is_plain).then(|| {
            let backoff = Backoff::new();
            if times.fresh_until <= now && self.lead.is_refresh {
                // It was made from a value that could not be refreshed either.
                backoff.failed(times, now);
            }
            let (tagger, tags, checked) =
                (flight.tagger, flight.tags.clone(), AtomicInstant::new(checked));
            Arc::new(Details { times, tagger, tags, witnesses, caveats, trust, checked, backoff })
        });
        if let Some(details) = details.as_ref().filter(|_| is_kept) {
            self.lead.engine.extend_keys(flight, details);
        }
        let basis = Basis { cache: flight.cache.clone(), times, details };
        if let Some(watch) = watch {
            watch.saw(&self.lead.engine, &basis);
        }
        self.end_with(value, basis, is_kept, now);
        kept
    }

    /// The value goes into the local tier, and the waiters get a clone of it.
    #[inline]
    fn end_with(&mut self, value: Erased, basis: Basis, is_kept: bool, now: Instant) {
        let (engine, flight) = (&*self.lead.engine, &self.lead.flight);
        let cost = engine.cost(&flight.key, &value, &basis);
        let (copy, guard) = (engine.copy_of(value, basis, cost), engine.table.guard());
        let mut state = engine.state.lock();
        let mut for_waiters = None;
        if state.flights.get(flight).is_some_and(|record| record.waiters.is_some()) {
            // The user's `Clone` must not run under the lock.
            drop(state);
            for_waiters = (engine.functions.copy)(&*copy.value)
                .map(|value| Hit::new(value, Source::Load, copy.item.basis(), now));
            state = engine.state.lock();
        }
        self.lead.on_drop = None;
        let Some(record) = state.flights.remove(flight) else { return drop(state) };
        if is_kept && !record.is_void() {
            state.marks.remove(&flight.key);
            engine.keep(&mut state, &flight.key, copy, now, &guard);
        }
        drop(state);
        if let Some(waiters) = record.waiters {
            waiters.tell(for_waiters.map_or(Outcome::Abandoned, |hit: Hit| Outcome::Value(hit)));
        }
        drop(guard);
        engine.after_keeping();
    }
}
