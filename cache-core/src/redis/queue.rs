//! Sends operations of `entry.lua`, several to a call when they come faster than Redis answers.
//!
//! A call of a script costs both sides more than an operation does. An operation that finds no
//! other on its way is sent at once by its caller. The others go to a task that sends whatever has
//! gathered, without waiting for earlier replies.
//!
//! What is on its way is bounded by a window that counts operations and bytes, and in time: once a
//! caller has given up on Redis, new reads fail at once until Redis has caught up with that caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::client::{Fields, Request};
use super::script::ENTRY;
use super::wire::{Action, Answer, BIG, Op};
use super::{Lane, MAX_IN_FLIGHT, Remote};
use crate::RedisError;

/// Small enough that Redis works on one batch while this side works on another.
pub(super) const MAX_BATCH: usize = 32;
const MAX_BATCHED_VALUE: usize = 16 << 10;

/// A payload takes one more place in the window for each this many bytes.
const BYTES_PER_PLACE: usize = 1 << 10;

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
    /// Whether a call may have several keys. A Cluster and some managed services refuse that.
    batches: AtomicBool,
}

impl Queue {
    pub(super) fn new(batches: bool) -> (Self, Receiver) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let queue = Self {
            sender,
            window: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            outstanding: 0.into(),
            queued: 0.into(),
            overdue: 0.into(),
            ended: 0.into(),
            batches: batches.into(),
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
        let mut request = ENTRY.on_all(ops.clone().map(|op| &*op.key));
        for op in ops {
            request = request.arg(&op.head[..]).arg(&op.payload[..]);
        }
        request.arg(&self.names.notices)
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

    /// Sends up to [`MAX_BATCH`] operations, in one call if the server takes that.
    pub(super) async fn call_all(
        &self,
        ops: &[&Op],
        lane: Lane,
    ) -> Vec<Result<Answer, RedisError>> {
        let batches = self.queue.batches.load(Relaxed);
        if batches || ops.len() == 1 {
            match self.call(ops.iter().copied(), lane).await {
                Ok(answers) => return answers,
                Err(RedisError::Refused(_)) if ops.len() > 1 => {}
                Err(error) => return ops.iter().map(|_| Err(error.clone())).collect(),
            }
        }
        let alone =
            |at: usize| async move { self.call([ops[at]].into_iter(), lane).await?.remove(0) };
        let answers = Box::pin(join_all((0..ops.len()).map(alone))).await;
        if batches && answers.iter().all(Result::is_ok) && self.queue.batches.swap(false, Relaxed) {
            tracing::info!(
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
            let batches = self.queue.batches.load(Relaxed);
            let mut rest = gathered.drain(..).peekable();
            while let Some(first) = rest.next() {
                let room = if batches && may_share_a_call(&first.op) { MAX_BATCH - 1 } else { 0 };
                let others = std::iter::from_fn(|| rest.next_if(|next| may_share_a_call(&next.op)))
                    .take(room);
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
