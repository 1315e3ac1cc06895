//! Sends operations of `entry.lua`, several to a call when they come faster than Redis answers.
//!
//! A call of a script costs both sides more than an operation does. An operation that finds no
//! other on its way is sent at once by its caller. The others go to a task that sends whatever has
//! gathered, in a call for each master, without waiting for earlier replies.
//!
//! What is on its way is bounded by a window that counts operations and bytes, and in time: once a
//! caller has given up on Redis, new reads fail at once until Redis has caught up with that caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::client::{Fields, Request};
use super::script::ENTRY;
use super::wire::{Action, Answer, BIG, Op};
use super::{Lane, MAX_IN_FLIGHT, Remote};
use crate::RedisError;
use crate::clock::{AtomicInstant, Instant};

/// Small enough that Redis works on one batch while this side works on another.
pub(super) const MAX_BATCH: usize = 32;
const MAX_BATCHED_VALUE: usize = 16 << 10;

/// A payload takes one more place in the window for each this many bytes.
const BYTES_PER_PLACE: usize = 1 << 10;

/// For how long a Cluster that has refused a call with several keys gets none.
const PAUSE_IN_BATCHES: Duration = Duration::from_secs(1);

pub(super) struct Queued {
    op: Op,
    number: u64,
    caller: oneshot::Sender<Result<Answer, RedisError>>,
    _place: OwnedSemaphorePermit,
}

pub(super) type Receiver = mpsc::UnboundedReceiver<Queued>;

pub(super) struct Queue {
    sender: mpsc::UnboundedSender<Queued>,
    window: Arc<Semaphore>,
    /// Operations that are waiting, queued or on their way.
    outstanding: AtomicUsize,
    /// The number of the latest operation that was queued, that was given up on, and that has ended.
    queued: AtomicU64,
    overdue: AtomicU64,
    ended: AtomicU64,
    /// From when a call may have several keys. Some managed services always refuse that, and a Cluster
    /// may while a slot moves.
    batches_from: AtomicInstant,
}

impl Queue {
    pub(super) fn new() -> (Self, Receiver) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let queue = Self {
            sender,
            window: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            outstanding: 0.into(),
            queued: 0.into(),
            overdue: 0.into(),
            ended: 0.into(),
            batches_from: AtomicInstant::new(Instant::LONG_AGO),
        };
        (queue, receiver)
    }

    /// Whether Redis has yet to answer an operation that its caller has given up on.
    pub(super) fn is_behind(&self) -> bool {
        self.overdue.load(Relaxed) > self.ended.load(Relaxed)
    }
}

/// Counts in [`Queue::outstanding`] while it lives.
struct Outstanding<'a>(&'a AtomicUsize);

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The others start with a deletion, after which Redis would let a batch write past `maxmemory`.
fn may_share_a_call(op: &Op) -> bool {
    matches!(op.action, Action::Read | Action::Fill | Action::Token | Action::Get)
        && op.payload.len() <= MAX_BATCHED_VALUE
}

impl Remote {
    /// Waits for about `redis_timeout`, the time in the queue included.
    pub(super) async fn operate(&self, op: Op) -> Result<Answer, RedisError> {
        if op.payload.len() > BIG {
            let mut reply: Fields =
                Box::pin(self.link.transfer(&self.request([&op].into_iter()))).await?;
            let micros = reply.number();
            return Answer::read(&mut reply, micros);
        }
        let (queue, key) = (&self.queue, op.key.clone());
        let is_alone = queue.outstanding.fetch_add(1, Relaxed) == 0;
        let _outstanding = Outstanding(&queue.outstanding);
        if is_alone {
            let call = async { self.call([&op].into_iter(), Lane::Data).await?.remove(0) };
            return Box::pin(self.link.bounded(key.as_bytes(), Lane::Data, call)).await;
        }
        let mut number = 0;
        let wait = async {
            let places = 1 + op.payload.len() / BYTES_PER_PLACE;
            let place = queue.window.clone().acquire_many_owned(places as u32).await;
            let (caller, answer) = oneshot::channel();
            number = queue.queued.fetch_add(1, Relaxed) + 1;
            let queued =
                Queued { op, number, caller, _place: place.map_err(|_| RedisError::ShutDown)? };
            queue.sender.send(queued).map_err(|_| RedisError::ShutDown)?;
            answer.await.unwrap_or(Err(RedisError::ShutDown))
        };
        let answer = self.link.bounded(key.as_bytes(), Lane::Data, wait).await;
        if matches!(answer, Err(RedisError::Timeout)) {
            queue.overdue.fetch_max(number, Relaxed);
        }
        answer
    }

    fn request<'a>(&self, ops: impl ExactSizeIterator<Item = &'a Op> + Clone) -> Request {
        let keys = ops.clone().map(|op| &*op.key);
        let declared = if self.link.server.is_cluster() { 1 } else { ops.len() };
        let mut request = ENTRY.on_all(keys.clone().take(declared));
        for op in ops {
            request = request.arg(&op.head[..]).arg(&op.payload[..]);
        }
        keys.skip(declared).fold(request, Request::arg).arg(&self.names.notices)
    }

    /// One call of the script, with an answer for each operation.
    async fn call<'a>(
        &self,
        ops: impl ExactSizeIterator<Item = &'a Op> + Clone,
        lane: Lane,
    ) -> Result<Vec<Result<Answer, RedisError>>, RedisError> {
        let count = ops.len();
        let read = |mut reply: Fields| {
            let micros = reply.number();
            let answers: Vec<_> = (0..count).map(|_| Answer::read(&mut reply, micros)).collect();
            // The link must see an outage, in order to replace its connection.
            for answer in &answers {
                if let Err(outage @ RedisError::Unreachable(_)) = answer {
                    return Err(outage.clone());
                }
            }
            Ok(answers)
        };
        self.link.send(&self.request(ops), lane, read).await
    }

    fn may_batch(&self) -> bool {
        self.queue.batches_from.get() <= self.node.clock.now()
    }

    /// Sends up to [`MAX_BATCH`] operations, in one call if the server takes that.
    pub(super) async fn call_all(
        &self,
        ops: &[&Op],
        lane: Lane,
    ) -> Vec<Result<Answer, RedisError>> {
        // Renewals come for any master.
        let is_cluster = self.link.server.is_cluster();
        let is_one_call =
            ops.len() == 1 || self.may_batch() && !(is_cluster && lane == Lane::Control);
        let mut answers = Vec::new();
        if is_one_call {
            match self.call(ops.iter().copied(), lane).await {
                Ok(all) => answers = all,
                Err(RedisError::Refused(_)) if ops.len() > 1 => {}
                Err(error) => return ops.iter().map(|_| Err(error.clone())).collect(),
            }
        }
        if is_cluster && ops.len() > 1 {
            answers.truncate(answers.iter().take_while(|answer| answer.is_ok()).count());
        }
        if answers.len() == ops.len() {
            return answers;
        }
        let alone =
            |at: usize| async move { self.call([ops[at]].into_iter(), lane).await?.remove(0) };
        answers.extend(Box::pin(join_all((answers.len()..ops.len()).map(alone))).await);
        if is_one_call && answers.iter().all(Result::is_ok) {
            let until =
                if is_cluster { self.node.clock.now() + PAUSE_IN_BATCHES } else { Instant::NEVER };
            self.queue.batches_from.advance(until);
            tracing::debug!(
                "Redis refuses a script with several keys, so each gets a call of its own"
            );
        }
        answers
    }

    pub(super) async fn send_batches(self: Arc<Self>, mut queue: Receiver) {
        let (mut sent, mut gathered) = (FuturesUnordered::new(), Vec::new());
        loop {
            tokio::select! {
                biased;
                Some(()) = sent.next() => continue,
                Some(first) = queue.recv() => gathered.push(first),
                else => return,
            }
            // The tasks that are ready to run may be about to add theirs.
            tokio::task::yield_now().await;
            gathered.extend(std::iter::from_fn(|| queue.try_recv().ok()));
            let mut by_shard: Vec<_> = gathered
                .drain(..)
                .map(|queued| (self.link.shard_of(&queued.op.key), queued))
                .collect();
            by_shard.sort_by_key(|(shard, _)| *shard);
            let (may_batch, mut rest) = (self.may_batch(), by_shard.into_iter().peekable());
            while let Some((shard, first)) = rest.next() {
                let room = if may_batch && may_share_a_call(&first.op) { MAX_BATCH - 1 } else { 0 };
                let fits = |(its_shard, next): &(usize, Queued)| {
                    *its_shard == shard && may_share_a_call(&next.op)
                };
                let others = std::iter::from_fn(|| Some(rest.next_if(fits)?.1)).take(room);
                sent.push(self.send_batch(std::iter::once(first).chain(others).collect()));
            }
        }
    }

    async fn send_batch(&self, mut batch: Vec<Queued>) {
        let last = batch.iter().map(|queued| queued.number).max().unwrap_or(0);
        // Whoever was cancelled or gave up has no use for an answer, and gives back its lease itself.
        batch.retain(|queued| !queued.caller.is_closed());
        let ops: Vec<_> = batch.iter().map(|queued| &queued.op).collect();
        let answers =
            if ops.is_empty() { Vec::new() } else { self.call_all(&ops, Lane::Data).await };
        self.queue.ended.fetch_max(last, Relaxed);
        for (queued, answer) in batch.into_iter().zip(answers) {
            let _ = queued.caller.send(answer);
        }
    }
}
