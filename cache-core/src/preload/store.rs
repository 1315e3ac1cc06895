//! Preloaded data in Redis: requests to `preload.lua` and `changes.lua`, and the moving of chunks.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt};

use crate::clock::Instant;
use crate::key::Key;
use crate::node::{Event, Target, Topic};
use crate::redis::Remote;
use crate::redis::script::{CHANGES, PRELOAD, Request};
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
    /// The position of the latest change.
    pub(super) head: u64,
}

/// The reply of `preload.lua`.
type Reply = (String, String, u64, u64, u64, u64, u64);

/// How the caller's snapshot stands to the log of changes. The numbers are those of `changes.lua`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Same = 0,
    /// Redis has another build, or none.
    Replaced = 1,
    /// Redis has lost changes that the caller has.
    Lost = 2,
    /// There is neither a snapshot nor a load, so the change was not logged.
    NotLoaded = 3,
}

pub(super) struct Page {
    pub(super) standing: Standing,
    /// After a read, the end of the page and the log's head. After a write, the head before and after it.
    pub(super) positions: (u64, u64),
    pub(super) changes: Vec<Vec<u8>>,
}

pub(super) fn topic_of_changes(name: &str) -> Arc<str> {
    Topic::reserved(Topic::SET, name)
}

#[derive(Clone, Copy)]
pub(super) struct Published {
    pub(super) build: u64,
    chunks: usize,
    pub(super) slot: usize,
    /// The earliest and the latest time at which it may have been published.
    pub(super) born: Instant,
    pub(super) born_by: Instant,
    /// The same time on Redis's clock. A build that only merges changes keeps it.
    pub(super) loaded_at: u64,
    /// The position that the snapshot has, and that of the latest change.
    pub(super) start: u64,
    pub(super) head: u64,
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

    fn check_outbox(&self) -> Result<(), RedisError> {
        match self.remote.outbox.covers([Target::Preload(self.name.clone())]) {
            true => Err(RedisError::Unreachable("a clear has not been confirmed yet".into())),
            false => Ok(()),
        }
    }

    pub(super) async fn run(&self, slot: usize, request: Request) -> Result<State, RedisError> {
        self.check_outbox()?;
        let (clock, rounding) = (&self.remote.node.clock, Duration::from_millis(2));
        let sent = clock.now();
        let (token, snapshot, age, cleared_at, start, head, doubt): Reply =
            self.remote.link.run(&request).await?;
        self.remote.node.doubt(&Target::Preload(self.name.clone()), Duration::from_millis(doubt));
        let age = Duration::from_millis(age);
        let published = snapshot.split_once(' ').and_then(|(build, rest)| {
            let (chunks, loaded_at) = rest.split_once(' ')?;
            Some(Published {
                build: u64::from_str_radix(build, 16).ok()?,
                chunks: chunks.parse().ok()?,
                slot,
                born: sent - age - rounding,
                born_by: clock.now() - age + rounding,
                loaded_at: loaded_at.parse().ok()?,
                start,
                head,
            })
        });
        Ok(State {
            token: Some(token).filter(|token| !token.is_empty()),
            published,
            cleared_at,
            head,
        })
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
            let (token, ..): Reply = self.remote.link.transfer(&write).await?;
            if token.is_empty() {
                return Err(Error::Superseded);
            }
        }
        Ok(())
    }

    /// Publishes a snapshot that was loaded at that time, or zero for now, and has that position.
    pub(super) async fn publish(
        &self,
        slot: usize,
        (token, build): (&str, u64),
        (loaded_at, position): (u64, u64),
    ) -> Result<Published, Error> {
        let request = self.announce(slot, "publish", token).arg(loaded_at).arg(position);
        let state = self.run(slot, request).await?;
        state.published.filter(|published| published.build == build).ok_or(Error::Superseded)
    }

    /// Some of the changes that follow a position.
    pub(super) async fn read_changes(
        &self,
        slot: usize,
        build: u64,
        position: u64,
    ) -> Result<Page, RedisError> {
        self.run_on_log(self.log_request(slot, build).arg(position), true).await
    }

    pub(super) async fn add_change(
        &self,
        slot: usize,
        build: u64,
        change: &[u8],
    ) -> Result<Page, RedisError> {
        let notice = self.remote.notice(&Event::Changed(topic_of_changes(&self.name), Key::any()));
        let request =
            self.log_request(slot, build).arg(change).arg(&self.remote.names.notices).arg(notice);
        self.run_on_log(request, change.len() > CHUNK / 8).await
    }

    fn log_request(&self, slot: usize, build: u64) -> Request {
        CHANGES.on(&self.key).arg(&*self.slots[slot]).arg(format!("{build:016x}"))
    }

    async fn run_on_log(&self, request: Request, may_be_large: bool) -> Result<Page, RedisError> {
        self.check_outbox()?;
        let link = &self.remote.link;
        let (status, from, to, changes): (u8, u64, u64, _) =
            if may_be_large { link.transfer(&request).await? } else { link.run(&request).await? };
        let standing = [Standing::Same, Standing::Lost, Standing::NotLoaded]
            .into_iter()
            .find(|standing| *standing as u8 == status);
        Ok(Page {
            standing: standing.unwrap_or(Standing::Replaced),
            positions: (from, to),
            changes,
        })
    }

    pub(super) fn abandon(&self, slot: usize, build: u64) {
        self.remote.deliver(self.announce(slot, "abandon", &format!("{build:016x}")), LEASE);
    }
}
