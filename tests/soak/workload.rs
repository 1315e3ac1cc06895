//! Several nodes run random operations against a real Redis, each through a proxy that misbehaves.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cache_core::{Backend, Cache, Policy};
use cache_tests::{Fate, Lane, Proxy, RedisServer};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::history::*;
use crate::ms;

const CLIENTS: usize = 5;
const TAGS: u64 = 4;
const LEASE: Duration = ms(300);

struct Recorder {
    began: Instant,
    history: Mutex<History>,
    stormy: AtomicBool,
    done: AtomicBool,
}

impl Recorder {
    fn now(&self) -> Time {
        self.began.elapsed()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }
}

pub async fn round(seed: u64) -> History {
    let (redis, mut rng) = (RedisServer::start(), Rng::with_seed(seed));
    let (mut proxies, mut nodes) = (Vec::new(), Vec::new());
    for at in 0..NODES {
        proxies.push(Proxy::start(redis.address()).await);
        nodes.push(Backend::connect(&proxies[at].url(), "soak").await.unwrap());
    }
    let recorder = Arc::new(Recorder {
        began: Instant::now(),
        history: Mutex::default(),
        stormy: false.into(),
        done: false.into(),
    });
    let mut tasks = vec![tokio::spawn(monitor(recorder.clone(), nodes.clone()))];
    for at in 0..NODES * CLIENTS {
        tasks.push(tokio::spawn(Client::new(&recorder, &nodes, at % NODES).run(rng.fork())));
    }

    sleep(ms(1000)).await;
    recorder.stormy.store(true, SeqCst);
    let storms = proxies.iter().map(|proxy| timeout(ms(2000), storm(proxy, rng.fork())));
    futures::future::join_all(storms).await;
    proxies.iter().for_each(Proxy::heal);
    recorder.stormy.store(false, SeqCst);
    sleep(ms(1500)).await;

    recorder.done.store(true, SeqCst);
    let ended = timeout(ms(30_000), futures::future::try_join_all(tasks)).await;
    ended.unwrap_or_else(|_| panic!("SEED={seed}: an operation hangs")).unwrap();
    let mut history = std::mem::take(&mut *recorder.history());
    history
        .invalidations
        .values_mut()
        .for_each(|all| all.sort_by_key(|invalidation| invalidation.during.start));
    history
}

async fn storm(proxy: &Proxy, mut rng: Rng) {
    loop {
        let lane =
            rng.choice([Lane::Requests, Lane::Replies, Lane::Notices, Lane::Notices]).unwrap();
        match rng.u8(..8) {
            0..3 => proxy.pause(lane),
            3 => proxy.cut(lane),
            4 => proxy.isolate(),
            _ => {
                let mut rng = rng.fork();
                proxy.rule(move |command| match rng.u16(..400) {
                    _ if !command.is_script() => Fate::Pass,
                    0 => Fate::CutBefore,
                    1 => Fate::CutAfter,
                    2..10 => Fate::Refuse,
                    10..20 => Fate::Delay(ms(rng.u64(..20))),
                    20..50 => Fate::Repeat(ms(rng.u64(..200))),
                    _ => Fate::Pass,
                });
            }
        }
        sleep(ms(rng.u64(50..500))).await;
        proxy.heal();
        proxy.take_log();
        sleep(ms(rng.u64(..150))).await;
    }
}

async fn monitor(recorder: Arc<Recorder>, nodes: Vec<Backend>) {
    let mut last = Time::ZERO;
    while !recorder.done.load(SeqCst) {
        sleep(ms(2)).await;
        let (now, mut history) = (recorder.now(), recorder.history());
        let mut troubled = recorder.stormy.load(SeqCst) || now - last > ms(50);
        for (at, health) in nodes.iter().map(Backend::health).enumerate() {
            troubled |= !health.is_healthy();
            history.drained[at].extend((health.pending_invalidations == 0).then(|| recorder.now()));
        }
        history.troubled.extend([last, now].into_iter().filter(|_| troubled));
        last = now;
    }
}

struct Client {
    recorder: Arc<Recorder>,
    node: usize,
    backend: Backend,
    caches: [Cache<u64, Option<Operation>>; 4],
}

/// One run of a loader, which is recorded however it ends.
struct Loading {
    recorder: Arc<Recorder>,
    operation: Operation,
    entries: Vec<Entry>,
    node: usize,
    called: Time,
    began: Time,
    ending: Ending,
}

impl Drop for Loading {
    fn drop(&mut self) {
        let Self { node, called, began, ending, .. } = *self;
        let (now, mut history) = (self.recorder.now(), self.recorder.history());
        for entry in &self.entries {
            let during = if ending == Ending::Put { now..now } else { began..now };
            history
                .loads
                .entry(*entry)
                .or_default()
                .insert(self.operation, Load { node, called, during, ending });
        }
    }
}

impl Client {
    fn new(recorder: &Arc<Recorder>, nodes: &[Backend], node: usize) -> Self {
        let backend = nodes[node].clone();
        let caches = Kind::ALL.map(|kind| {
            let (name, policy) = (format!("{kind:?}"), Policy::ttl(kind.ttl()).lease(LEASE));
            let cache = match kind {
                Kind::Steady => return backend.cache(&name, policy),
                Kind::Plain => backend.cache(&name, policy.local_ttl(LOCAL_TTL)),
                Kind::Local => backend.local_cache(&name, policy.local_ttl(LOCAL_TTL)),
                Kind::Refresh => backend.cache(
                    &name,
                    Policy::refresh(ms(30), kind.ttl()).lease(LEASE).local_ttl(LOCAL_TTL),
                ),
            };
            cache.tags(|key: &u64| [(key % TAGS).to_string()])
        });
        Self { recorder: recorder.clone(), node, backend, caches }
    }

    async fn run(self, mut rng: Rng) {
        while !self.recorder.done.load(SeqCst) {
            let operation = {
                let mut history = self.recorder.history();
                history.operations += 1;
                history.operations
            };
            let (kind, key) = (rng.choice(Kind::ALL).unwrap(), rng.u64(..KEYS));
            // One operation in twenty is cancelled, unless it is quick.
            let patience = if rng.u8(..20) == 0 { ms(rng.u64(..3)) } else { ms(60_000) };
            match rng.u16(..1000) {
                0..60 if kind != Kind::Steady => {
                    self.write(operation, (kind, key), patience, &mut rng).await
                }
                60..80 => self.hold_permit(patience, &mut rng).await,
                80..130 => {
                    self.read(
                        operation,
                        kind,
                        (0..4).map(|_| rng.u64(..KEYS)).collect(),
                        patience,
                        &mut rng,
                    )
                    .await
                }
                _ => self.read(operation, kind, vec![key], patience, &mut rng).await,
            }
            if rng.u8(..8) == 0 { sleep(ms(1)).await } else { tokio::task::yield_now().await }
        }
    }

    fn loading(
        &self,
        operation: Operation,
        called: Time,
    ) -> impl Fn(Vec<Entry>, Ending) -> Loading + use<> {
        let (recorder, node) = (self.recorder.clone(), self.node);
        move |entries, ending| Loading {
            recorder: recorder.clone(),
            operation,
            entries,
            node,
            called,
            began: recorder.now(),
            ending,
        }
    }

    async fn read(
        &self,
        operation: Operation,
        kind: Kind,
        keys: Vec<u64>,
        patience: Duration,
        rng: &mut Rng,
    ) {
        let (start, cache) = (self.recorder.now(), &self.caches[kind as usize]);
        let (loading, delay, fails) =
            (self.loading(operation, start), ms(rng.u64(..8)), rng.u8(..20) == 0);
        let load = move |keys: Vec<u64>| {
            let mut loading =
                loading(keys.iter().map(|key| (kind, *key)).collect(), Ending::Cancelled);
            async move {
                let loading = &mut loading;
                sleep(delay).await;
                loading.ending = if fails { Ending::Error } else { Ending::Value };
                if fails {
                    Err(operation)
                } else {
                    Ok(keys.into_iter().map(|key| (key, operation)).collect::<HashMap<_, _>>())
                }
            }
        };
        let read = async {
            let [key] = keys[..] else { return cache.get_many_or_load(&keys, load).await };
            let value = cache
                .get_or_refresh(&key, move || async move {
                    Ok::<_, Operation>(load(vec![key]).await?.remove(&key))
                })
                .await?;
            Ok(value.map(|value| (key, value)).into_iter().collect())
        };
        let Ok(found) = timeout(patience, read).await else { return };
        self.recorder.history().reads.extend(keys.iter().map(|key| {
            // No operation has the number zero, so a value that is missing is a violation.
            let result = found
                .as_ref()
                .map(|found| found.get(key).copied().unwrap_or(0))
                .map_err(|error| *error);
            Read { operation, node: self.node, entry: (kind, *key), start, result }
        }));
    }

    async fn write(
        &self,
        operation: Operation,
        entry @ (kind, key): Entry,
        patience: Duration,
        rng: &mut Rng,
    ) {
        let (start, cache) = (self.recorder.now(), &self.caches[kind as usize]);
        let (outcome, covered) = match rng.u8(..40) {
            0 => {
                (timeout(patience, cache.clear()).await, (0..KEYS).map(|key| (kind, key)).collect())
            }
            1..4 => {
                let keys = (key % TAGS..KEYS).step_by(TAGS as usize);
                let covered = keys
                    .flat_map(|key| {
                        [Kind::Plain, Kind::Refresh, Kind::Local].map(|kind| (kind, key))
                    })
                    .collect();
                (
                    timeout(patience, self.backend.invalidate_tag(&(key % TAGS).to_string())).await,
                    covered,
                )
            }
            4..16 => {
                let _loading = self.loading(operation, start)(vec![entry], Ending::Put);
                (timeout(patience, cache.put(&key, Some(operation))).await, vec![entry])
            }
            _ => (timeout(patience, cache.invalidate(&key)).await, vec![entry]),
        };
        let invalidation = Invalidation {
            node: self.node,
            during: start..self.recorder.now(),
            confirmed: matches!(outcome, Ok(Ok(()))),
        };
        let mut history = self.recorder.history();
        covered.into_iter().for_each(|entry| {
            history.invalidations.entry(entry).or_default().push(invalidation.clone())
        });
    }

    async fn hold_permit(&self, patience: Duration, rng: &mut Rng) {
        let limiter = self.backend.limiter("partner", PERMITS as u32).lease(LEASE);
        let Ok(Ok(permit)) = timeout(patience, limiter.acquire(ms(rng.u64(..10)))).await else {
            return;
        };
        let granted = self.recorder.now();
        // Some work outlasts a lease.
        sleep(if rng.u8(..50) == 0 { ms(rng.u64(..600)) } else { ms(rng.u64(..5)) }).await;
        let looked = self.recorder.now();
        if !permit.is_lost() {
            self.recorder.history().permits.push(granted..looked);
        }
    }
}
