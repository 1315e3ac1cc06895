//! Runs operations on entries, several to a script when they come faster than Redis answers.
//!
//! A call of a script costs both sides more than an operation does. An operation that finds no
//! other on its way is sent at once by its caller. The others go to a task that sends whatever has
//! gathered, without waiting for earlier replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::{mpsc, oneshot};

use super::client::{Fields, from_script};
use super::script::ENTRY;
use super::{Address, Remote};
use crate::RedisError;

/// Small enough that Redis works on one batch while this side works on another.
const MAX_BATCH: usize = 32;
const MAX_BATCHED_VALUE: usize = 16 << 10;

/// One operation of `entry.lua`.
#[derive(Clone)]
pub(super) struct Op {
    address: Arc<Address>,
    pub(super) head: Vec<u8>,
    pub(super) payload: Vec<u8>,
}

impl Op {
    pub(super) fn new(letter: u8, address: &Arc<Address>) -> Self {
        let op =
            Self { address: address.clone(), head: Vec::with_capacity(160), payload: Vec::new() };
        op.bytes(&[letter]).bytes(&address.version.to_be_bytes())
    }

    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.head.extend_from_slice(bytes);
        self
    }

    pub(super) fn number(self, n: u64) -> Self {
        self.bytes(&(n as f64).to_be_bytes())
    }

    pub(super) fn millis(self, duration: Duration) -> Self {
        self.number(duration.as_millis() as u64)
    }

    pub(super) fn millis_as_text(self, duration: Duration) -> Self {
        self.bytes(itoa::Buffer::new().format(duration.as_millis() as u64).as_bytes()).bytes(&[0])
    }

    /// The others start with a deletion, after which Redis would let a batch write past `maxmemory`.
    fn may_share_a_call(&self) -> bool {
        matches!(self.head[0], b'r' | b'f') && self.payload.len() <= MAX_BATCHED_VALUE
    }
}

/// The `index`th number of a field that the script packed.
pub(super) fn number_at(packed: &[u8], index: usize) -> Option<u64> {
    Some(f64::from_be_bytes(*packed.as_chunks().0.get(index)?) as u64)
}

pub(super) struct Answer {
    pub(super) status: u64,
    /// The time on Redis's clock.
    pub(super) micros: u64,
    pub(super) meta: Option<Vec<u8>>,
    pub(super) value: Option<Vec<u8>>,
    pub(super) lease: Option<Vec<u8>>,
    pub(super) ending: Option<Vec<u8>>,
    pub(super) invalidated: u64,
}

impl Answer {
    fn read(fields: &mut Fields, micros: u64) -> Result<Self, RedisError> {
        let tag = fields.number();
        let (status, count) = (tag % 16, tag / 16);
        let [meta, value, lease, ending] =
            [1, 2, 3, 4].map(|nth| if nth <= count { fields.bytes() } else { None });
        match (status, if count == 5 { fields.number() } else { 0 }) {
            (0, _) => Err(from_script(&String::from_utf8_lossy(&meta.unwrap_or_default()))),
            (_, invalidated) => {
                Ok(Self { status, micros, meta, value, lease, ending, invalidated })
            }
        }
    }
}

pub(super) type Queued = (Op, oneshot::Sender<Result<Answer, RedisError>>);
pub(super) type Queue = mpsc::UnboundedReceiver<Queued>;

pub(super) struct Entries {
    queue: mpsc::UnboundedSender<Queued>,
    /// Operations that are queued or on their way. While there are any, none overtakes the queue.
    outstanding: AtomicUsize,
}

impl Entries {
    pub(super) fn new() -> (Self, Queue) {
        let (queue, receiver) = mpsc::unbounded_channel();
        (Self { queue, outstanding: 0.into() }, receiver)
    }
}

/// Takes its number off `outstanding` when it is dropped.
struct Outstanding<'a>(&'a AtomicUsize, usize);

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

impl Remote {
    pub(super) async fn operate(&self, op: Op) -> Result<Answer, RedisError> {
        let Entries { queue, outstanding } = &self.entries;
        if outstanding.fetch_add(1, SeqCst) == 0 || self.server.is_cluster() {
            let _outstanding = Outstanding(outstanding, 1);
            return Box::pin(self.call([&op].into_iter(), Answer::read)).await;
        }
        let (sender, answer) = oneshot::channel();
        queue.send((op, sender)).map_err(|_| RedisError::ShutDown)?;
        answer.await.unwrap_or(Err(RedisError::ShutDown))
    }

    async fn call<'a, T>(
        &self,
        ops: impl ExactSizeIterator<Item = &'a Op> + Clone,
        read: impl Fn(&mut Fields, u64) -> Result<T, RedisError>,
    ) -> Result<T, RedisError> {
        let (weight, request) =
            (ops.len(), ENTRY.on_all(ops.clone().map(|op| &*op.address.redis_key)));
        let request = &ops
            .fold(request, |request, op| request.arg(&op.head[..]).arg(&op.payload[..]))
            .arg(&self.names.notices);
        let read = &read;
        let send = |mut connection: super::client::Connection| async move {
            let mut fields: Fields = connection.send(request).await?;
            let micros = fields.number();
            read(&mut fields, micros)
        };
        self.link.exchange(weight, send).await
    }

    pub(super) async fn send_batches(self: Arc<Self>, mut queue: Queue) {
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
            let mut rest = gathered.drain(..).peekable();
            while let Some(first) = rest.next() {
                let room = if first.0.may_share_a_call() { MAX_BATCH - 1 } else { 0 };
                let others =
                    std::iter::from_fn(|| rest.next_if(|(op, _)| op.may_share_a_call())).take(room);
                sent.push(self.send_batch(std::iter::once(first).chain(others).collect()));
            }
        }
    }

    async fn send_batch(&self, batch: Vec<Queued>) {
        let outstanding = Outstanding(&self.entries.outstanding, batch.len());
        let read_all = |fields: &mut Fields, micros| {
            let answers: Vec<_> = batch.iter().map(|_| Answer::read(fields, micros)).collect();
            // The link must see an outage, in order to replace its connection.
            let outage = answers.iter().find_map(|answer| {
                answer.as_ref().err().filter(|error| matches!(error, RedisError::Unreachable(_)))
            });
            outage.cloned().map_or(Ok(answers), Err)
        };
        let answers = self.call(batch.iter().map(|(op, _)| op), read_all).await;
        let answers =
            answers.unwrap_or_else(|error| batch.iter().map(|_| Err(error.clone())).collect());
        drop(outstanding);
        for ((_, caller), answer) in batch.into_iter().zip(answers) {
            let _ = caller.send(answer);
        }
    }
}
