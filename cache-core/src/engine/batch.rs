//! Many keys at once, with one run of the loader for all that are missing.
//!
//! A batch loads the keys that it can have at once before it waits for any other, or two batches
//! could wait for each other. The loader runs again only for keys that others then give up.

use std::any::Any;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::sync::Semaphore;
use tokio::task::coop::unconstrained;

use super::read::{Next, Reader};
use super::shared::MAX_IN_FLIGHT;
use super::{Call, Engine, Hit, Refresh, Step, Ticket};
use crate::value::Erased;

/// How many keys talk to Redis at once. Each one's timeout starts when its turn comes.
const AT_ONCE: usize = MAX_IN_FLIGHT / 4;

/// Each key of a round depends on all that its loader read and named, so the work is their product.
const MAX_DEPENDENCIES: usize = 250_000;

pub(crate) struct Batch {
    engine: Arc<Engine>,
    /// By the position of their calls.
    pub(crate) values: Vec<Option<Erased>>,
    /// If it is given, stale keys are listed here for a refresh in the background.
    pub(crate) stale: Option<Vec<(usize, Box<Refresh>)>>,
    turns: Vec<(usize, Ticket)>,
    waiting: FuturesUnordered<BoxFuture<'static, (usize, Option<Step>)>>,
}

impl Batch {
    /// Gets each key its value or its turn, as far as that needs no wait for another's load.
    pub(crate) fn start(
        engine: &Arc<Engine>,
        calls: Vec<Call>,
        refreshes_later: bool,
    ) -> BoxFuture<'static, Self> {
        let values = calls.iter().map(|_| None).collect();
        let mut batch = Self {
            engine: engine.clone(),
            values,
            stale: refreshes_later.then(Vec::new),
            turns: Vec::new(),
            waiting: FuturesUnordered::new(),
        };
        Box::pin(async move {
            let engine = batch.engine.clone();
            // Tokio's budget would make each poll of the set poll every key in it for nothing.
            let first = |(at, call)| {
                unconstrained(
                    Self::first_look(&engine, call, refreshes_later).map(move |found| (at, found)),
                )
            };
            let mut looks = stream::iter(calls.into_iter().enumerate())
                .map(first)
                .buffer_unordered(AT_ONCE)
                .boxed();
            let mut request_limit = None;
            while let Some((at, found)) = looks.next().await {
                match found {
                    Ok(step) => batch.note(at, Some(step)),
                    Err(mut reader) => {
                        let engine = engine.clone();
                        let limit =
                            request_limit.get_or_insert_with(|| Arc::new(Semaphore::new(AT_ONCE)));
                        reader.request_limit = Some(limit.clone());
                        reader.waiter.poll_factor += (batch.waiting.len() / AT_ONCE) as u32;
                        batch.waiting.push(Box::pin(unconstrained(async move {
                            reader.may_wait = true;
                            (at, Self::resolve(&engine, &mut reader, refreshes_later).await)
                        })));
                    }
                }
                tokio::task::coop::consume_budget().await;
            }
            batch
        })
    }

    async fn first_look(
        engine: &Arc<Engine>,
        call: Call,
        refreshes_later: bool,
    ) -> Result<Step, Box<Reader>> {
        let mut reader = match Reader::new(engine, call) {
            Ok(reader) => reader,
            Err(reason) => return Ok(engine.counted(Step::Load(Ticket::uncached(engine)), reason)),
        };
        reader.may_wait = false;
        Self::resolve(engine, &mut reader, refreshes_later).await.ok_or_else(|| Box::new(reader))
    }

    async fn resolve(
        engine: &Arc<Engine>,
        reader: &mut Reader,
        refreshes_later: bool,
    ) -> Option<Step> {
        let step = reader.run(engine, Next::Retry).await?;
        Some(match reader.finish(engine, step) {
            Step::Stale(stale, refresh) if !refreshes_later => {
                match Box::pin(refresh.acquire()).await {
                    Ok(ticket) => Step::Load(ticket),
                    Err(newer) => Step::Hit(newer.unwrap_or(stale)),
                }
            }
            step => step,
        })
    }

    fn note(&mut self, at: usize, step: Option<Step>) {
        match step {
            Some(Step::Hit(hit)) => self.values[at] = Some(hit.value),
            Some(Step::Stale(hit, refresh)) => {
                self.values[at] = Some(hit.value);
                self.stale.get_or_insert_default().push((at, refresh));
            }
            Some(Step::Load(ticket)) => self.turns.push((at, ticket)),
            // A batch never agrees to time out.
            Some(Step::TimedOut) | None => self.turns.push((at, Ticket::uncached(&self.engine))),
        }
    }

    /// Takes in the waits that have ended. They must go on while the loader runs, since other
    /// callers on this node may have joined them.
    pub(crate) fn poll_waits(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some((at, step))) = self.waiting.poll_next_unpin(cx) {
            self.note(at, step);
        }
    }

    /// The next keys to load, unless every key has its value.
    pub(crate) async fn next_round(&mut self) -> Option<Round> {
        while self.turns.is_empty() {
            let (at, step) = self.waiting.next().await?;
            self.note(at, step);
            if !self.turns.is_empty() {
                // Keys that one batch gave up come free together, so let their notices arrive.
                tokio::task::yield_now().await;
                std::future::poll_fn(|cx| {
                    self.poll_waits(cx);
                    Poll::Ready(())
                })
                .await;
            }
        }
        Some(Round::new(std::mem::take(&mut self.turns)))
    }
}

/// One run of the loader.
pub(crate) struct Round {
    pub(crate) positions: Vec<usize>,
    tickets: Vec<Ticket>,
    /// Which of them stands for all while the loader runs.
    speaker: usize,
}

impl Round {
    pub(crate) fn new(mut turns: Vec<(usize, Ticket)>) -> Self {
        turns.sort_unstable_by_key(|(at, _)| *at);
        let (positions, tickets): (Vec<_>, Vec<Ticket>) = turns.into_iter().unzip();
        let speaker = tickets
            .iter()
            .position(Ticket::is_refresh)
            .or(tickets.iter().position(|ticket| !ticket.is_pass()))
            .unwrap_or(0);
        if let Some(ticket) = tickets.get(speaker) {
            // A read of any of the keys from inside the loader must not wait for it.
            let mut state = ticket.engine().state.lock();
            for flight in tickets.iter().filter_map(Ticket::flight) {
                if let Some(record) = state.flights.get(flight) {
                    record.load = ticket.0.frame.id.1;
                }
            }
        }
        Self { positions, tickets, speaker }
    }

    /// Polls the loader. Fails with an expired value for each key, if the load has passed `max_load`.
    pub(crate) fn poll_load(
        &mut self,
        cx: &mut Context<'_>,
        poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Poll<Result<(), Vec<Erased>>> {
        let keys = self.tickets.len();
        let Some(speaker) = self.tickets.get_mut(self.speaker) else {
            return Poll::Ready(Err(Vec::new()));
        };
        if speaker.poll_loader(keys, &mut || poll(cx)).is_ready() {
            return Poll::Ready(Ok(()));
        }
        ready!(speaker.poll_overdue(cx));
        let Some(stand_ins) = self.tickets.iter().map(Ticket::expired).collect::<Option<Vec<_>>>()
        else {
            return Poll::Pending;
        };
        Poll::Ready(Err(self
            .tickets
            .iter()
            .zip(stand_ins)
            .map(|(ticket, hit)| ticket.settle_for(hit).value)
            .collect()))
    }

    /// Hands over a value for each key. Each depends on all that the loader has read.
    pub(crate) fn fill<'a>(
        self,
        value: &(dyn Fn(usize) -> &'a (dyn Any + Sync) + Sync),
    ) -> BoxFuture<'static, ()> {
        self.bound_reads();
        let shared = self
            .tickets
            .get(self.speaker)
            .map(|speaker| (speaker.0.frame.collector.clone(), speaker.0.ended));
        let fill = |(nth, mut ticket): (usize, Ticket)| {
            if let Some((collector, ended)) = &shared {
                (ticket.0.frame.collector, ticket.0.ended) = (collector.clone(), *ended);
            }
            unconstrained(ticket.fill(value(nth)))
        };
        let fills: Vec<_> = self.tickets.into_iter().enumerate().map(fill).collect();
        Box::pin(stream::iter(fills).for_each_concurrent(AT_ONCE, |filling| filling.map(drop)))
    }

    fn bound_reads(&self) {
        let Some(speaker) = self.tickets.get(self.speaker) else { return };
        let Some(mut reads) = speaker.0.frame.collector.as_ref().map(|reads| reads.lock()) else {
            return;
        };
        let (engine, most) = (speaker.engine(), (MAX_DEPENDENCIES / self.tickets.len()).max(8));
        if reads.witnesses.len() > most {
            reads.widen(&engine.node);
        }
        if reads.late_tags.len() > most {
            (reads.late_tags, reads.declined_by) = (Default::default(), Some(engine.name.clone()));
            engine.note_unencodable(&crate::Error::Value(
                "its batch names too many tags; use `tags_from`".into(),
            ));
        }
    }

    /// Gives an expired value for each key, if every key has one that may stand in.
    pub(crate) fn fail(self, may_stand_in: bool) -> Option<Vec<Erased>> {
        let stand_ins: Vec<Option<Hit>> =
            self.tickets.into_iter().map(|ticket| ticket.fail(may_stand_in)).collect();
        stand_ins.into_iter().map(|hit| Some(hit?.value)).collect()
    }
}
