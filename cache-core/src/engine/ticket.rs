//! A caller's turn to load.

use std::any::Any;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Sleep;

use super::flight::{FlightRef, Lead};
use super::load::Load;
use super::marks::Mark;
use super::shared::Grant;
use super::store::Draft;
use super::verify::Check;
use super::watch::Watch;
use super::{Call, Engine, Hit, Kept, Soon};
use crate::clock::Instant;
use crate::context::{self, Frame, Mode, Reads};
use crate::key::Key;
use crate::observe::Count;

/// The turn to run the loader. Run it through [`run`](Self::run), and end with [`fill`](Self::fill),
/// [`decline`](Self::decline), [`withhold`](Self::withhold) or [`fail`](Self::fail). If the ticket is
/// dropped instead, a waiter takes over.
#[must_use]
pub struct Ticket(pub(super) Box<Turn>);

/// It is large, and a ticket is moved many times.
pub(super) struct Turn {
    role: Role,
    /// Where the loader's own cached reads are gathered.
    pub(super) frame: Frame,
    /// The load around this one.
    watch: Option<Box<Watch>>,
    started: Instant,
    pub(super) ended: Instant,
    span: Option<tracing::Span>,
    /// Runs out at `max_load`. It is made only if the loader has to wait.
    overdue: Option<Pin<Box<Sleep>>>,
}

enum Role {
    Lead(Load),
    /// Nobody waits for the result, and it is not kept. It sets or clears the key's mark.
    Pass(Arc<Engine>, Key),
    /// The result may not be kept, nor anything that is made from it.
    Uncached(Arc<Engine>),
    /// It is as if there were no cache: what the loader reads goes to the load around it.
    Bypass(Arc<Engine>),
    /// The result is compared with a hit.
    Verify(Box<Check>),
}

impl Role {
    #[inline]
    fn engine(&self) -> &Arc<Engine> {
        match self {
            Self::Lead(load) => &load.lead.engine,
            Self::Pass(engine, _) | Self::Uncached(engine) | Self::Bypass(engine) => engine,
            Self::Verify(check) => &check.engine,
        }
    }
}

impl Ticket {
    #[inline]
    fn new(role: Role, load: u64, started: Instant) -> Self {
        let mut ticket = Self(Box::new(Turn {
            role,
            frame: Frame::default(),
            watch: None,
            started,
            ended: started,
            span: None,
            overdue: None,
        }));
        ticket.0.frame.id = (Arc::as_ptr(ticket.engine()).addr(), load);
        ticket.engine().stats.bump(Count::Load);
        ticket
    }

    #[inline]
    pub(super) fn lead(
        lead: Lead,
        grant: Option<Box<Grant>>,
        began: Instant,
        now: Instant,
    ) -> Self {
        let id = lead.flight.id;
        Self::new(Role::Lead(Load::new(lead, grant, began, now)), id, now)
    }

    /// For a flight that is older than its load.
    pub(super) fn after_asking(lead: Lead, grant: Option<Box<Grant>>, began: Instant) -> Self {
        let now = lead.engine.node.clock.now();
        if let Some(record) = lead.engine.state.lock().flights.get(&lead.flight) {
            (record.last_load, record.is_asking) = (now, false);
        }
        Self::lead(lead, grant, began, now)
    }

    pub(super) fn pass(engine: &Arc<Engine>, key: &Key) -> Self {
        Self::new(Role::Pass(engine.clone(), key.clone()), u64::MAX, engine.node.clock.now())
    }

    pub(super) fn uncached(engine: &Arc<Engine>) -> Self {
        Self::new(Role::Uncached(engine.clone()), u64::MAX, engine.node.clock.now())
    }

    pub(super) fn bypass(engine: &Arc<Engine>) -> Self {
        Self::new(Role::Bypass(engine.clone()), u64::MAX, engine.node.clock.now())
    }

    pub(super) fn verify(check: Check) -> Self {
        let now = check.engine.node.clock.now();
        Self::new(Role::Verify(check.into()), u64::MAX, now)
    }

    /// The hit that its result is to be compared with.
    #[inline]
    pub(super) fn checked(&self) -> Option<&Hit> {
        if let Role::Verify(check) = &self.0.role { Some(&check.hit) } else { None }
    }

    /// Whether its result is only to be compared with a hit, for `verify`.
    pub fn is_check(&self) -> bool {
        self.checked().is_some()
    }

    pub(super) fn report_to(&mut self, watch: Box<Watch>) {
        self.0.watch = Some(watch);
    }

    /// The cache that it is a turn in.
    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        self.0.role.engine()
    }

    pub(super) fn flight(&self) -> Option<&FlightRef> {
        if let Role::Lead(load) = &self.0.role { Some(&load.lead.flight) } else { None }
    }

    /// Whether the result will be neither kept nor shared, whatever it is.
    #[inline]
    pub fn is_pass(&self) -> bool {
        !matches!(self.0.role, Role::Lead(_))
    }

    /// Whether the key has a value that is still usable.
    pub fn is_refresh(&self) -> bool {
        matches!(&self.0.role, Role::Lead(load) if load.lead.is_refresh)
    }

    /// Whether the result makes no difference to the cache, so that nobody need look at it.
    pub fn is_uncached(&self) -> bool {
        matches!(self.0.role, Role::Uncached(_) | Role::Bypass(_))
    }

    /// Whether it is the turn to load this call's key. A refresh asks again in the background,
    /// where a key that is made from a task-local may come out as another.
    pub fn is_for(&self, call: &Call) -> bool {
        self.key().is_some() && self.key() == call.key()
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.flight().map(|flight| &flight.key)
    }

    /// The value that would stand in if the load failed now, for a loader that can revalidate it.
    pub fn expired(&self) -> Option<Hit> {
        if let Role::Lead(load) = &self.0.role { load.stand_in() } else { None }
    }

    /// Polls the loader, which loads this many `keys`, in its span and with its reads tracked.
    #[inline]
    pub(super) fn poll_loader(
        &mut self,
        keys: usize,
        poll: &mut dyn FnMut() -> Poll<()>,
    ) -> Poll<()> {
        let refresh = self.is_refresh();
        let Turn { role, frame, span, started, ended, .. } = &mut *self.0;
        let engine = role.engine();
        let span = span.get_or_insert_with(|| {
            tracing::info_span!("cache_load", cache = &*engine.name, keys, refresh)
        });
        let _entered = span.enter();
        ready!(match role {
            Role::Bypass(_) => poll(),
            _ if engine.coded.is_independent => frame.during(Mode::current().untracked(), poll),
            _ => {
                let mode = Mode::current().with(Mode::TRACKED, true);
                frame.during(
                    mode.with(Mode::REFRESHING, refresh || mode.has(Mode::REFRESHING)),
                    poll,
                )
            }
        });
        *ended = engine.node.clock.now();
        engine.load_timer.record(*ended, *started);
        Poll::Ready(())
    }

    /// Is ready once, when a load that an expired value could stand in for has passed `max_load`.
    pub(super) fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Role::Lead(load) = &self.0.role else { return Poll::Pending };
        if self.0.overdue.is_none() {
            self.0.overdue = load.time_left().map(|left| Box::pin(tokio::time::sleep(left)));
        }
        let Some(timer) = &mut self.0.overdue else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        *timer = Box::pin(tokio::time::sleep(cache_options::LONGEST));
        Poll::Ready(())
    }

    /// Notes that the caller gets this expired value in place of a load that hangs.
    pub(super) fn settle_for(&self, stand_in: Hit) -> Hit {
        self.engine().stats.bump(Count::StandIn);
        if let Some(watch) = &self.0.watch {
            watch.saw(self.engine(), &stand_in.basis);
        }
        stand_in
    }

    /// Polls the loader. Fails with a value that `suits` the caller, if the load has passed `max_load`.
    #[inline]
    pub(super) fn poll_load(
        &mut self,
        cx: &mut Context<'_>,
        poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
        suits: &dyn Fn(&Hit) -> bool,
    ) -> Poll<Result<(), Hit>> {
        if self.poll_loader(1, &mut || poll(cx)).is_ready() {
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_overdue(cx));
        self.expired()
            .filter(suits)
            .map_or(Poll::Pending, |hit| Poll::Ready(Err(self.settle_for(hit))))
    }

    /// Runs the loader.
    ///
    /// # Errors
    ///
    /// With a value to return instead, if the load passes `max_load` and `suiting` accepts one that may stand in.
    pub async fn run<F: Future, T>(
        &mut self,
        load: F,
        suiting: &(dyn Fn(&Hit) -> Option<T> + Sync),
    ) -> Result<F::Output, T> {
        let mut load = pin!(load);
        std::future::poll_fn(|cx| {
            let mut output = None;
            let poll = self.poll_load(
                cx,
                &mut |cx| load.as_mut().poll(cx).map(|done| output = Some(done)),
                &|hit| suiting(hit).is_some(),
            );
            let result =
                ready!(poll).map_or_else(|hit| suiting(&hit).map(Err), |()| output.map(Ok));
            result.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `work`, which is all that is to be done with the ticket. If this is dropped before the
    /// end, a caller who waits for the load takes `work` on, and it is not started again.
    pub fn hand_on<T: 'static>(
        self,
        work: impl FnOnce(Self) -> BoxFuture<'static, T>,
    ) -> impl Future<Output = T> + Send {
        let flight = self.flight().map(|flight| (self.engine().clone(), flight.clone()));
        Heritable { work: Some(work(self)), flight }
    }

    /// What the load has read. A batch's tickets share that, and so does a task that outlives the load.
    #[inline]
    fn take_reads(&mut self) -> Option<Box<Reads>> {
        let collector = self.0.frame.collector.take()?;
        Some(Box::new(
            Arc::try_unwrap(collector)
                .map_or_else(|shared| shared.lock().clone(), parking_lot::Mutex::into_inner),
        ))
    }

    /// Hands over the loaded value.
    #[inline]
    pub fn fill(mut self, value: &dyn Any) -> Soon<Kept> {
        if self.is_uncached() {
            return self.refuse(Kept::No);
        } else if let Role::Verify(check) = self.0.role {
            check.conclude(Some(value), self.0.watch.as_deref());
            return Soon::ready(Kept::No);
        }
        let mut reads = self.take_reads();
        if let Some(cache) = reads.as_mut().and_then(|reads| reads.declined_by.take()) {
            return self.refuse(Kept::NotAfterReading(cache));
        }
        let engine = self.engine();
        let Some(life) = engine.verdict(value) else { return self.refuse(Kept::No) };
        if let Role::Pass(engine, key) = &self.0.role {
            let mut state = engine.state.lock();
            state.marks.remove(key);
            // The origin works again, so later callers can wait for the flight.
            state.flights.current(key).into_iter().for_each(|flight| flight.failure_streak = 0);
            drop(state);
            self.tell_outer(&Kept::No);
            return Soon::ready(Kept::No);
        }
        match Draft::new(engine, value, life, self.0.ended, reads) {
            Some(draft) if let Role::Lead(load) = self.0.role => {
                load.store(draft.loaded_for(self.0.watch))
            }
            _ => self.refuse(Kept::No),
        }
    }

    /// The load succeeded with something that must not be kept or shared, and that replaces the entry.
    pub fn decline(self) -> Soon<Kept> {
        self.refuse(Kept::No)
    }

    fn refuse(self, kept: Kept) -> Soon<Kept> {
        self.tell_outer(&kept);
        match self.0.role {
            Role::Lead(load) => return load.decline(kept),
            Role::Pass(engine, key) => {
                let guard = engine.table.guard();
                let mut state = engine.state.lock();
                // A copy that came while this load ran is newer than its result.
                if engine
                    .table
                    .find(key.borrowed(), &guard)
                    .is_none_or(|copy| copy.born < self.0.started)
                {
                    engine.drop_copy(&mut state, &key, &guard);
                    state.marks.set(&key, Mark::Declined, self.0.ended);
                }
            }
            Role::Verify(check) => check.conclude(None, None),
            Role::Uncached(_) | Role::Bypass(_) => {}
        }
        Soon::ready(kept)
    }

    /// Nothing that is made from a result which was not kept may be kept either.
    fn tell_outer(&self, kept: &Kept) {
        let cache =
            if let Kept::NotAfterReading(inner) = kept { inner } else { &self.engine().name };
        match (&self.0.role, &self.0.watch) {
            (Role::Bypass(_), _) => {}
            (_, Some(watch)) => watch.declined(cache),
            // A call whose key is of no use has no entry to watch.
            (Role::Uncached(_), None) => context::note_declined(cache),
            _ => {}
        }
    }

    /// The load succeeded with something that is the caller's alone. The entry stays as it is, and
    /// those who wait load for themselves.
    pub fn withhold(self) {
        self.tell_outer(&Kept::No);
        if let Role::Lead(load) = self.0.role {
            load.withhold();
        }
    }

    /// The load failed. Gives a value to return instead, if one `may_stand_in`. If none may, the
    /// error shows the entry to be wrong, and it is removed.
    pub fn fail(self, may_stand_in: bool) -> Option<Hit> {
        let engine = self.engine().clone();
        let stand_in = match self.0.role {
            Role::Lead(load) => load.fail(may_stand_in),
            role => {
                engine.stats.bump(Count::LoadError);
                // The call was a hit, and a check must not make it fail.
                if let Role::Verify(check) = role { Some(check.hit) } else { None }
            }
        }?;
        if let Some(watch) = self.0.watch {
            watch.saw(&engine, &stand_in.basis);
        }
        Some(stand_in)
    }
}

/// A load that its flight's waiters inherit if it is dropped.
struct Heritable<T: 'static> {
    work: Option<BoxFuture<'static, T>>,
    flight: Option<(Arc<Engine>, FlightRef)>,
}

impl<T> Future for Heritable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // It is out of its place while it runs, so that one that panics is not handed on.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let poll = work.as_mut().poll(cx);
        self.work = poll.is_pending().then_some(work);
        poll
    }
}

impl<T> Drop for Heritable<T> {
    fn drop(&mut self) {
        let Some((work, (engine, flight))) = self.work.take().zip(self.flight.as_ref()) else {
            return;
        };
        let waiters =
            engine.state.lock().flights.get(flight).and_then(|record| record.waiters.clone());
        if let Some(waiters) = waiters {
            // A panic in it is not the waiter's own. It ends the flight, as it would have anyway.
            waiters.bequeath(Box::pin(std::panic::AssertUnwindSafe(work).catch_unwind().map(drop)));
        }
    }
}

impl Engine {
    #[inline]
    pub(super) fn verdict(&self, value: &dyn Any) -> Option<crate::policy::Lifetime> {
        let luck = if self.hub.for_tests { 0.0 } else { fastrand::f64() };
        self.rules.verdict(&self.settings(), value, (self.functions.is_none)(value), luck)
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ticket").field("is_pass", &self.is_pass()).finish_non_exhaustive()
    }
}
