//! Preloaded data in Redis: requests to `preload.lua`, and the moving of chunks.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt};

use crate::clock::Instant;
use crate::node::{Event, Target};
use crate::redis::Remote;
use crate::redis::script::{PRELOAD, Request};
use crate::{Error, RedisError};

const CHUNK: usize = 512 << 10;
/// 2 GiB in all.
const MAX_CHUNKS: usize = 4096;
/// Two shapes of the data can each have a snapshot.
pub(super) const SLOTS: usize = 2;
pub(super) const LEASE: Duration = Duration::from_secs(5);

pub(super) struct Store {
    pub(super) remote: Arc<Remote>,
    name: Arc<str>,
    key: String,
    pub(super) slots: [Arc<str>; SLOTS],
}

pub(super) struct State {
    /// The caller's, if it holds the lease.
    pub(super) token: Option<String>,
    pub(super) published: Option<Published>,
    /// The time on Redis's clock of the last clear, or zero.
    pub(super) cleared_at: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Published {
    pub(super) build: u64,
    chunks: usize,
    pub(super) slot: usize,
    /// The earliest and the latest time at which it may have been published.
    pub(super) born: Instant,
    pub(super) born_by: Instant,
}

impl Store {
    pub(super) fn new(remote: &Arc<Remote>, name: &Arc<str>, version: u32) -> Self {
        Self {
            remote: remote.clone(),
            name: name.clone(),
            key: remote.names.of(&Target::Preload(name.clone())),
            slots: [version.to_string().into(), format!("{version}~1").into()],
        }
    }

    pub(super) fn request(&self, slot: usize, action: &str, caller: &str) -> Request {
        PRELOAD.on(&self.key).arg(&*self.slots[slot]).arg(action).arg(caller).millis(LEASE)
    }

    fn announce(&self, slot: usize, action: &str, caller: &str) -> Request {
        self.request(slot, action, caller)
            .arg(&self.remote.names.notices)
            .arg(self.remote.notice(&Event::Built(self.name.clone())))
    }

    pub(super) async fn run(&self, slot: usize, request: Request) -> Result<State, RedisError> {
        if self.remote.outbox.covers([Target::Preload(self.name.clone())]) {
            return Err(RedisError::Unreachable("a clear has not been confirmed yet".into()));
        }
        let (clock, rounding) = (&self.remote.node.clock, Duration::from_millis(2));
        let sent = clock.now();
        let (token, snapshot, age, cleared_at): (String, String, u64, u64) =
            self.remote.link.run(&request).await?;
        let age = Duration::from_millis(age);
        let published = snapshot.split_once(' ').and_then(|(build, chunks)| {
            Some(Published {
                build: u64::from_str_radix(build, 16).ok()?,
                chunks: chunks.parse().ok()?,
                slot,
                born: sent - age - rounding,
                born_by: clock.now() - age + rounding,
            })
        });
        Ok(State { token: Some(token).filter(|token| !token.is_empty()), published, cleared_at })
    }

    /// What each slot holds, and the time of the last clear.
    pub(super) async fn check(&self) -> Result<([Option<Published>; SLOTS], u64), RedisError> {
        let check = |slot| self.run(slot, self.request(slot, "check", ""));
        let (first, second) = tokio::try_join!(check(0), check(1))?;
        Ok(([first.published, second.published], first.cleared_at.min(second.cleared_at)))
    }

    /// The snapshot's bytes, or `None` if a chunk is gone.
    pub(super) async fn download(
        &self,
        published: Published,
    ) -> Result<Option<Vec<Vec<u8>>>, RedisError> {
        let read = |index: usize| async move {
            let request = Request::command("HGET")
                .arg(&self.key)
                .arg(format!("{:016x}:{index}", published.build));
            self.remote.link.transfer::<Option<Vec<u8>>>(&request).await
        };
        // Two at a time keep the wire busy, and leave room for other requests between them.
        let mut replies =
            stream::iter(0..published.chunks.min(MAX_CHUNKS)).map(read).buffered(2).boxed();
        let mut chunks = Vec::new();
        while let Some(reply) = replies.next().await {
            let Some(chunk) = reply? else { return Ok(None) };
            chunks.push(chunk);
        }
        Ok(Some(chunks))
    }

    pub(super) async fn upload(&self, slot: usize, token: &str, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > CHUNK * MAX_CHUNKS {
            return Err(Error::Value(
                format!("it takes {} bytes, and the limit is 2 GiB", bytes.len()).into(),
            ));
        }
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            let write = self.request(slot, "write", token).arg(index).arg(chunk);
            let (token, ..): (String, String, u64, u64) = self.remote.link.transfer(&write).await?;
            if token.is_empty() {
                return Err(Error::Superseded);
            }
        }
        Ok(())
    }

    pub(super) async fn publish(
        &self,
        slot: usize,
        token: &str,
        build: u64,
        age: Duration,
    ) -> Result<(), Error> {
        let state = self.run(slot, self.announce(slot, "publish", token).millis(age)).await?;
        state
            .published
            .filter(|published| published.build == build)
            .map(drop)
            .ok_or(Error::Superseded)
    }

    pub(super) fn abandon(&self, slot: usize, build: u64) {
        self.remote.deliver(self.announce(slot, "abandon", &format!("{build:016x}")), LEASE);
    }
}
