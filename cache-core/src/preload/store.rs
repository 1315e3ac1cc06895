//! Preloaded data in Redis: requests to `preload.lua`, and the moving of chunks.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt};

use crate::node::{Event, Target};
use crate::redis::Remote;
use crate::redis::script::{PRELOAD, Request};
use crate::{Error, RedisError};

const CHUNK: usize = 512 << 10;
/// 2 GiB in all.
const MAX_CHUNKS: usize = 4096;
pub(super) const LEASE: Duration = Duration::from_secs(5);

pub(super) struct Store {
    pub(super) remote: Arc<Remote>,
    name: Arc<str>,
    key: String,
    version: u32,
}

pub(super) struct State {
    /// The caller's, if it holds the lease.
    pub(super) token: Option<String>,
    pub(super) published: Option<Published>,
    /// Whether a missing snapshot is due to `clear` rather than to Redis losing it.
    pub(super) cleared: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Published {
    pub(super) build: u64,
    chunks: usize,
    pub(super) age: Duration,
}

impl Store {
    pub(super) fn new(remote: &Arc<Remote>, name: &Arc<str>, version: u32) -> Self {
        Self {
            remote: remote.clone(),
            name: name.clone(),
            key: remote.names.of(&Target::Preload(name.clone())),
            version,
        }
    }

    pub(super) fn request(&self, action: &str, caller: &str) -> Request {
        PRELOAD.on(&self.key).arg(self.version).arg(action).arg(caller).millis(LEASE)
    }

    fn announce(&self, action: &str, caller: &str) -> Request {
        self.request(action, caller)
            .arg(&self.remote.names.notices)
            .arg(self.remote.notice(&Event::Built(self.name.clone())))
    }

    pub(super) async fn run(&self, request: Request) -> Result<State, RedisError> {
        if self.remote.outbox.covers(&Target::Preload(self.name.clone())) {
            return Err(RedisError::Unreachable("a clear has not been confirmed yet".into()));
        }
        let (token, snapshot, age, cleared): (String, String, u64, bool) =
            self.remote.link.run(&request).await?;
        let published = snapshot.split_once(' ').and_then(|(build, chunks)| {
            Some(Published {
                build: u64::from_str_radix(build, 16).ok()?,
                chunks: chunks.parse().ok()?,
                age: Duration::from_millis(age),
            })
        });
        Ok(State { token: Some(token).filter(|token| !token.is_empty()), published, cleared })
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
            self.remote.link.run::<Option<Vec<u8>>>(&request).await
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

    pub(super) async fn upload(&self, token: &str, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > CHUNK * MAX_CHUNKS {
            return Err(Error::Value(
                format!("it takes {} bytes, and the limit is 2 GiB", bytes.len()).into(),
            ));
        }
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            self.run(self.request("write", token).arg(index).arg(chunk))
                .await?
                .token
                .ok_or(Error::Superseded)?;
        }
        Ok(())
    }

    pub(super) async fn publish(&self, token: &str, build: u64) -> Result<(), Error> {
        let state = self.run(self.announce("publish", token)).await?;
        state
            .published
            .filter(|published| published.build == build)
            .map(drop)
            .ok_or(Error::Superseded)
    }

    pub(super) fn abandon(&self, build: u64) {
        self.remote.deliver(self.announce("abandon", &format!("{build:016x}")), LEASE);
    }
}
