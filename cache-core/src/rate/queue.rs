//! The callers on this node who wait for an answer from one rate.
//!
//! One task asks for them all, with one request in flight, so a busy rate is cheap. If Redis has no
//! room, it promises the node the next room that there will be, and so nodes take turns. That goes
//! to whoever is first in the queue by then, so a caller who gives up seldom wastes it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::script::{self, Override};
use super::{Demand, Grant, Rates, Terms};
use crate::clock::Instant;
use crate::{LimitError, RedisError};

/// Room is promised at most this far ahead, so that a change of the limit soon takes effect.
const HORIZON: Duration = Duration::from_secs(1);

pub(super) type Answer = Result<(), LimitError>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct QueueId {
    pub(super) key: Arc<str>,
    pub(super) terms: Terms,
    pub(super) in_fleet: bool,
}

#[derive(Default)]
pub(super) struct Queues(Mutex<HashMap<QueueId, Queue, foldhash::fast::RandomState>>);

struct Queue {
    waiters: VecDeque<Waiter>,
    /// When there is room again. Redis counted from some time between the request and the reply.
    room: Range<Instant>,
}

struct Waiter {
    asked: Instant,
    deadline: Instant,
    answer: oneshot::Sender<Answer>,
}

fn exceeded(retry_after: Duration) -> Answer {
    Err(LimitError::RateExceeded { retry_after })
}

impl Queue {
    fn demand(&mut self, now: Instant) -> Demand {
        self.waiters.retain(|waiter| !waiter.answer.is_closed());
        let mut demand = Demand::default();
        for waiter in &self.waiters {
            demand.all += 1;
            demand.patient += u32::from(waiter.deadline > now);
            demand.patience = demand.patience.max(waiter.deadline - now).min(HORIZON);
        }
        demand
    }

    /// Admissions that were counted at `time` are not for later callers, since they run out too soon for them.
    fn admit(&mut self, mut count: u32, time: Instant) {
        while count > 0
            && let Some(waiter) = self.waiters.pop_front_if(|waiter| waiter.asked <= time)
        {
            count -= u32::from(waiter.answer.send(Ok(())).is_ok());
        }
    }

    /// Refuses those who cannot wait until there is room.
    fn close_until(&mut self, room: Range<Instant>, now: Instant) {
        self.room = room;
        for waiter in std::mem::take(&mut self.waiters) {
            if waiter.deadline < self.room.start {
                let retry_after = (self.room.end - now).max(cache_options::SHORTEST);
                let _ = waiter.answer.send(exceeded(retry_after));
            } else {
                self.waiters.push_back(waiter);
            }
        }
    }
}

impl Queues {
    /// How many callers wait, for each key.
    pub(super) fn visit(&self, mut visit: impl FnMut(&str, usize)) {
        self.0.lock().iter().for_each(|(id, queue)| visit(&id.key, queue.waiters.len()));
    }
}

impl Rates {
    /// The answer for a caller who can wait for `timeout`, or the place to wait for it.
    pub(super) fn ask(
        self: &Arc<Self>,
        id: QueueId,
        timeout: Duration,
    ) -> Result<Answer, oneshot::Receiver<Answer>> {
        let mut queues = self.queues.0.lock();
        let is_first = !queues.contains_key(&id);
        if is_first && !id.in_fleet {
            let grant =
                self.windows.admit(&id.key, id.terms, Demand { all: 1, ..Demand::default() });
            if grant.admitted > 0 {
                return Ok(Ok(()));
            } else if grant.room_in > timeout {
                return Ok(exceeded(grant.room_in));
            }
        }
        let queue = queues.entry(id.clone()).or_insert_with(|| Queue {
            waiters: VecDeque::new(),
            room: Instant::LONG_AGO..Instant::LONG_AGO,
        });
        let now = self.hub.node.clock.now();
        if now + timeout < queue.room.start {
            return Ok(exceeded(queue.room.end - now));
        }
        let (answer, answered) = oneshot::channel();
        queue.waiters.push_back(Waiter { asked: now, deadline: now + timeout, answer });
        drop(queues);
        if is_first {
            let remote = self.hub.remote.as_ref().filter(|_| id.in_fleet);
            let task = Sender { rates: self.clone(), id, is_done: false }.serve();
            match remote {
                Some(remote) => remote.spawn_daemon(task),
                None => drop(tokio::spawn(task)),
            }
        }
        Err(answered)
    }
}

/// The task that speaks for a [`Queue`].
struct Sender {
    rates: Arc<Rates>,
    id: QueueId,
    is_done: bool,
}

impl Sender {
    async fn serve(mut self) {
        let clock = self.rates.hub.node.clock.clone();
        while let Some(demand) = self.next_demand(clock.now()) {
            let sent = clock.now();
            let grant = match self.request(demand).await {
                Ok(grant) => grant,
                Err(error) => {
                    for waiter in self.change(|queue| std::mem::take(&mut queue.waiters)) {
                        let _ = waiter.answer.send(Err(error.clone().into()));
                    }
                    continue;
                }
            };
            let (received, is_full) = (clock.now(), !grant.room_in.is_zero());
            let after = |delay| sent + delay..received + delay;
            if grant.admitted > 0 && !grant.wait.is_zero() {
                self.change(|queue| queue.close_until(after(grant.wait), received));
                clock.sleep_until(received + grant.wait).await;
            }
            let has_waiters = self.change(|queue| {
                queue.admit(grant.admitted, sent + grant.wait);
                if is_full {
                    queue.close_until(after(grant.room_in), clock.now());
                }
                !queue.waiters.is_empty()
            });
            // Under a limit of zero Redis promises nothing, however long the callers can wait.
            let is_closed = grant.admitted == 0 && grant.room_in <= demand.patience;
            let promised_ahead =
                if self.id.in_fleet && !is_closed { HORIZON } else { Duration::ZERO };
            let pause = grant.room_in.saturating_sub(promised_ahead).min(HORIZON);
            if has_waiters && !pause.is_zero() {
                clock.sleep_until(received + pause).await;
            } else if has_waiters || !is_full {
                // Callers who were just answered may be about to ask again.
                tokio::task::yield_now().await;
            }
        }
    }

    /// Removes the queue if it is empty.
    fn next_demand(&mut self, now: Instant) -> Option<Demand> {
        let mut queues = self.rates.queues.0.lock();
        let demand = queues.get_mut(&self.id)?.demand(now);
        self.is_done = demand.all == 0;
        if self.is_done {
            queues.remove(&self.id);
        }
        (!self.is_done).then_some(demand)
    }

    async fn request(&self, demand: Demand) -> Result<Grant, RedisError> {
        let QueueId { key, terms, in_fleet } = &self.id;
        match self.rates.hub.remote.as_ref().filter(|_| *in_fleet) {
            Some(remote) => Ok(script::run(remote, key, *terms, demand, Override::Keep).await?.0),
            None => Ok(self.rates.windows.admit(key, *terms, demand)),
        }
    }

    fn change<R: Default>(&self, change: impl FnOnce(&mut Queue) -> R) -> R {
        self.rates.queues.0.lock().get_mut(&self.id).map(change).unwrap_or_default()
    }
}

/// If the backend or the runtime stops, nobody is left waiting for an answer.
impl Drop for Sender {
    fn drop(&mut self) {
        if !self.is_done {
            self.rates.queues.0.lock().remove(&self.id);
        }
    }
}
