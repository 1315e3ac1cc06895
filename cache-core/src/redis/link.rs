//! Sends each request to the master that has its key, and bounds how long its caller waits.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::client::{Connection, FromRedisValue, Request, Server, slot_of};
use super::shard::{Connections, Lane, Shard, State};
use super::{Endpoint, SlotRange};
use crate::RedisError;
use crate::clock::{Clock, unless_slower_than};
use crate::observe::time_redis_request;

const MAX_REDIRECTS: usize = 5;

/// How many large values may be on their way at once.
const MAX_TRANSFERS: usize = 4;

pub(crate) struct Link {
    pub(super) server: Server,
    routes: ArcSwap<Routes>,
    /// Held while the routes are changed.
    changing: Mutex<()>,
    /// Rings when a shard has been added.
    pub(super) grown: Notify,
    /// Rings when the routes may be out of date.
    pub(super) doubted: Notify,
    transfers: Semaphore,
    clock: Clock,
    pub(crate) timeout: Duration,
}

/// Anything but a Cluster is one shard. So is a Cluster until it is first reached.
#[derive(Clone)]
struct Routes {
    shards: Vec<Arc<Shard>>,
    /// In the order of their slots.
    ranges: Arc<[SlotRange]>,
}

impl Link {
    pub(super) fn new(server: Server, timeout: Duration, clock: Clock) -> Self {
        Self {
            server,
            routes: ArcSwap::from_pointee(Routes {
                shards: vec![Shard::new(None)],
                ranges: [].into(),
            }),
            changing: Mutex::default(),
            grown: Notify::new(),
            doubted: Notify::new(),
            transfers: Semaphore::new(MAX_TRANSFERS),
            clock,
            timeout,
        }
    }

    pub(super) fn shards(&self) -> Vec<Arc<Shard>> {
        self.routes.load().shards.clone()
    }

    fn with_shard<R>(&self, key: &[u8], read: impl FnOnce(&Arc<Shard>) -> R) -> R {
        let routes = self.routes.load();
        if routes.ranges.is_empty() {
            return read(&routes.shards[0]);
        }
        let slot = slot_of(key);
        let range =
            routes.ranges.get(routes.ranges.partition_point(|range| *range.slots.end() < slot));
        let master = range.map(|range| &range.master);
        // Any master redirects a request for a slot that it does not have.
        read(
            routes
                .shards
                .iter()
                .find(|shard| shard.endpoint.as_ref() == master)
                .unwrap_or(&routes.shards[0]),
        )
    }

    /// The same number for the keys of one master.
    pub(super) fn shard_of(&self, key: &str) -> usize {
        self.with_shard(key.as_bytes(), |shard| Arc::as_ptr(shard).addr())
    }

    /// The slots that a master has, in order. Outside a Cluster, there is only slot zero.
    pub(super) fn slots_of(&self, shard: &Shard) -> Vec<RangeInclusive<u16>> {
        if !self.server.is_cluster() {
            return std::iter::once(0..=0).collect();
        }
        let routes = self.routes.load();
        let own =
            routes.ranges.iter().filter(|range| Some(&range.master) == shard.endpoint.as_ref());
        own.map(|range| range.slots.clone()).collect()
    }

    /// Asks a Cluster which master has which slots, and retires the masters that are none any more.
    pub(super) async fn learn_routes(&self) -> Result<(), RedisError> {
        let known = self.routes.load_full();
        let servers =
            known.ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.master]));
        let servers: std::collections::HashSet<_> = servers.cloned().collect();
        let mut ranges = self.server.slots(servers.into_iter().collect()).await?;
        ranges.sort_unstable_by_key(|range| *range.slots.start());

        let _changing = self.changing.lock();
        let routes = self.routes.load_full();
        if *routes.ranges == *ranges {
            return Ok(());
        }
        let has_slots = |shard: &Arc<Shard>| {
            ranges.iter().any(|range| Some(&range.master) == shard.endpoint.as_ref())
        };
        let (mut shards, retired): (Vec<_>, Vec<_>) =
            routes.shards.iter().cloned().partition(has_slots);
        for range in &ranges {
            shard_at(&mut shards, &range.master);
        }
        self.routes.store(Arc::new(Routes { shards, ranges: ranges.into() }));
        for shard in retired {
            shard.retired.cancel();
            shard.set(State::Down(RedisError::Unreachable(
                "the server is no longer a master".into(),
            )));
        }
        self.grown.notify_one();
        Ok(())
    }

    /// The shard that a `MOVED` or an `ASK` names, and whether it was an `ASK`.
    fn redirect(&self, refusal: &str, from: &Endpoint) -> Option<(Arc<Shard>, bool)> {
        let (kind @ ("MOVED" | "ASK"), rest) = refusal.split_once(' ')? else { return None };
        let (host, port) = rest.split_once(' ')?.1.rsplit_once(':')?;
        let endpoint = from.neighbour(host, port.parse().ok()?);
        let _changing = self.changing.lock();
        let mut routes = Routes::clone(&self.routes.load());
        let shard = shard_at(&mut routes.shards, &endpoint);
        self.routes.store(Arc::new(routes));
        self.grown.notify_one();
        if kind == "MOVED" {
            self.doubted.notify_one();
        }
        Some((shard, kind == "ASK"))
    }

    /// Sends an invalidation, a renewal or the like, and waits for about `redis_timeout`.
    pub(crate) async fn run<T: FromRedisValue>(&self, request: &Request) -> Result<T, RedisError> {
        self.bounded(request.first_key(), Lane::Control, self.send(request, Lane::Control, Ok))
            .await
    }

    /// Gives up on `work` after `redis_timeout`. That opens the breaker only if the master has been
    /// silent, and not if the time went by in a queue or in a stall of this process.
    pub(super) async fn bounded<T>(
        &self,
        key: &[u8],
        lane: Lane,
        work: impl Future<Output = Result<T, RedisError>>,
    ) -> Result<T, RedisError> {
        if let Some(outcome) = unless_slower_than(self.timeout, work).await {
            return outcome;
        }
        let shard = self.with_shard(key, Arc::clone);
        match futures::FutureExt::now_or_never(shard.connections()) {
            Some(Ok(up))
                if (if lane == Lane::Data { &up.data } else { &up.control }).is_silent() =>
            {
                shard.replace(Some(&up), State::Down(RedisError::Timeout));
            }
            None => shard.replace(None, State::Down(RedisError::Timeout)),
            Some(_) => {}
        }
        Err(RedisError::Timeout)
    }

    /// Moves a large value, for as long as bytes keep moving.
    pub(crate) async fn transfer<T: FromRedisValue>(
        &self,
        request: &Request,
    ) -> Result<T, RedisError> {
        let shard = self.with_shard(request.first_key(), Arc::clone);
        let progress = || {
            let up = futures::FutureExt::now_or_never(shard.connections())?.ok()?;
            Some(up.bulk.try_lock().ok()?.as_ref()?.progress())
        };
        let mut transfer = pin!(async {
            let _turn = self.transfers.acquire().await;
            self.send(request, Lane::Bulk, Ok).await
        });
        // The end of an upload is in the kernel's hands, where it shows no progress.
        let (mut seen, mut idle_rounds) = (progress(), 0);
        while idle_rounds < 4 {
            if let Some(outcome) = unless_slower_than(self.timeout, &mut transfer).await {
                return outcome;
            }
            let before = std::mem::replace(&mut seen, progress());
            idle_rounds = if seen == before { idle_rounds + 1 } else { 0 };
        }
        Err(RedisError::Timeout)
    }

    /// Follows redirects. Every script is safe to run twice, so a request whose connection breaks is
    /// sent once more on a new one. An error from `read` counts as one from Redis.
    pub(super) async fn send<R: FromRedisValue, T>(
        &self,
        request: &Request,
        lane: Lane,
        read: impl Fn(R) -> Result<T, RedisError>,
    ) -> Result<T, RedisError> {
        let mut shard = self.with_shard(request.first_key(), Arc::clone);
        let (mut asking, mut redirects, mut may_retry) = (false, 0, true);
        loop {
            let up = shard.connections().await?;
            let connection = match lane {
                Lane::Control => up.control.clone(),
                Lane::Data => up.data.clone(),
                Lane::Bulk => Box::pin(self.bulk_connection(&up)).await?,
            };
            let record_time = time_redis_request(&self.clock);
            let reply = connection.send(request, asking).await.and_then(&read);
            record_time();
            match &reply {
                Err(RedisError::Refused(refusal))
                    if redirects < MAX_REDIRECTS && self.server.is_cluster() =>
                {
                    let Some(next) = self.redirect(refusal, &up.endpoint) else { return reply };
                    ((shard, asking), redirects) = (next, redirects + 1);
                }
                Err(error @ RedisError::Unreachable(_)) => {
                    let next =
                        if may_retry { State::Reconnecting } else { State::Down(error.clone()) };
                    match lane {
                        Lane::Bulk => connection.close(error.clone()),
                        _ => shard.replace(Some(&up), next),
                    }
                    if !std::mem::take(&mut may_retry) {
                        return reply;
                    }
                }
                Err(RedisError::Timeout) if lane != Lane::Bulk => {
                    shard.replace(Some(&up), State::Down(RedisError::Timeout));
                    return reply;
                }
                _ => return reply,
            }
        }
    }

    async fn bulk_connection(&self, up: &Connections) -> Result<Arc<Connection>, RedisError> {
        let mut bulk = up.bulk.lock().await;
        if let Some(open) = bulk.as_ref().filter(|connection| connection.failure().is_none()) {
            return Ok(open.clone());
        }
        let connection = self.server.connect(&up.endpoint, Lane::Bulk, self.timeout).await?;
        Ok(bulk.insert(Arc::new(connection)).clone())
    }

    /// Why the breaker of the master that has this key is open, if it is.
    pub(crate) fn outage_at(&self, key: &str) -> Option<RedisError> {
        self.with_shard(key.as_bytes(), |shard| shard.outage())
    }

    /// Why a breaker is open, if any is.
    pub(crate) fn outage(&self) -> Option<RedisError> {
        self.routes.load().shards.iter().find_map(|shard| shard.outage())
    }
}

/// The shard with this address, which is added if there is none.
fn shard_at(shards: &mut Vec<Arc<Shard>>, endpoint: &Endpoint) -> Arc<Shard> {
    if let Some(known) = shards.iter().find(|shard| shard.endpoint.as_ref() == Some(endpoint)) {
        return known.clone();
    }
    let shard = Shard::new(Some(endpoint.clone()));
    shards.push(shard.clone());
    shard
}
