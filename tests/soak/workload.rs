//! Several nodes run random operations against a real Redis, while things go wrong.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cache_core::adapter::invalidate_pattern;
use cache_core::{Backend, Budget, Cache, Policy};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::bank::Bank;
use crate::faults::Servers;
use crate::history::*;
use crate::ms;

const TAGS: u64 = 4;
const LEASE: Duration = ms(300);

/// Half of the tags match `0:{n}`, and the others `1:{n}`.
fn tag_of(key: u64) -> String {
    format!("{}:{}", key % 2, key % TAGS)
}

struct Recorder {
    began: Instant,
    history: Mutex<History>,
    bank: Arc<Bank>,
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

pub async fn round(seed: u64, is_cluster: bool) -> History {
    let ((mut servers, nodes), mut rng) = (Servers::start(is_cluster).await, Rng::with_seed(seed));
    let warm: Vec<_> =
        nodes.iter().map(|node| node.cache("warm", Policy::ttl(ms(600_000)))).collect();
    for (cache, key) in warm.iter().flat_map(|cache| (0..KEYS).map(move |key| (cache, key))) {
        // On a busy machine, a first load may have to do without Redis.
        while cache.get_or_load(&key, async || Err(())).await.is_err() {
            let _ = cache.put(&key, key).await;
        }
    }
    let recorder = Arc::new(Recorder {
        began: Instant::now(),
        history: Mutex::default(),
        bank: Bank::new(rng.fork()).into(),
        stormy: false.into(),
        done: false.into(),
    });
    let mut tasks = vec![tokio::spawn(monitor(recorder.clone(), nodes.clone()))];
    tasks.extend(warm.into_iter().map(|cache| tokio::spawn(stay_warm(recorder.clone(), cache))));
    let budgets: Vec<_> =
        nodes.iter().map(|node| node.budget("credits", recorder.bank.clone())).collect();
    for at in 0..NODES * crate::setting("SOAK_CLIENTS").unwrap_or(5) as usize {
        let client = Client::new(&recorder, &nodes, at % NODES, budgets[at % NODES].clone());
        tasks.push(tokio::spawn(client.run(rng.fork())));
    }

    sleep(ms(1000)).await;
    recorder.stormy.store(true, SeqCst);
    let rollback = servers.storm(rng.fork(), || recorder.now()).await;
    recorder.stormy.store(false, SeqCst);
    sleep(ms(if rollback.is_some() { 2500 } else { 1500 })).await;
    recorder.history().rollback = rollback;

    recorder.done.store(true, SeqCst);
    let ended = timeout(ms(30_000), futures::future::try_join_all(tasks)).await;
    ended.unwrap_or_else(|_| panic!("SEED={seed}: an operation hangs")).unwrap();
    futures::future::join_all(nodes.iter().map(Backend::shutdown)).await;
    let mut history = std::mem::take(&mut *recorder.history());
    history.credit.balance = recorder.bank.balance();
    history.credit.in_doubt = budgets.iter().map(|budget| budget.stats().in_doubt).sum();
    history
        .invalidations
        .values_mut()
        .for_each(|all| all.sort_by_key(|invalidation| invalidation.during.start));
    history
}

/// Reads keys that never change, over and over.
async fn stay_warm(recorder: Arc<Recorder>, cache: Cache<u64, u64>) {
    let mut starts = [Time::ZERO; KEYS as usize];
    while !recorder.done.load(SeqCst) {
        for key in 0..KEYS {
            let (start, local_hits) = (recorder.now(), cache.stats().local_hits);
            let loaded = cache.get_or_load(&key, async || Err(())).await.is_err();
            let was_local = cache.stats().local_hits > local_hits;
            recorder.history().warm_reads.push(WarmRead {
                previous: std::mem::replace(&mut starts[key as usize], start),
                during: start..recorder.now(),
                was_local,
                loaded,
            });
        }
        sleep(ms(20)).await;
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
    credits: Budget<(), Arc<Bank>>,
    caches: [Cache<u64, Option<Operation>>; 5],
    /// Each is loaded from the one before, and the first from one of `caches`.
    outer: [Cache<(u8, u64), Option<Operation>>; 2],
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
    fn new(
        recorder: &Arc<Recorder>,
        nodes: &[Backend],
        node: usize,
        credits: Budget<(), Arc<Bank>>,
    ) -> Self {
        let backend = nodes[node].clone();
        let caches = Kind::ALL.map(|kind| {
            let (name, policy) = (format!("{kind:?}"), Policy::ttl(kind.ttl()).lease(LEASE));
            let cache = match kind {
                Kind::Steady => return backend.cache(&name, policy),
                Kind::Late => return backend.cache(&name, policy.local_ttl(LOCAL_TTL)),
                Kind::Plain => backend.cache(&name, policy.local_ttl(LOCAL_TTL)),
                Kind::Local => backend.local_cache(&name, policy.local_ttl(LOCAL_TTL)),
                Kind::Refresh => backend.cache(
                    &name,
                    Policy::refresh(ms(30), kind.ttl()).lease(LEASE).local_ttl(LOCAL_TTL),
                ),
            };
            cache.tags(|key: &u64| [tag_of(*key)])
        });
        let outer = ["middle", "outer"].map(|name| {
            backend.cache(name, Policy::ttl(ms(60_000)).lease(LEASE).local_ttl(LOCAL_TTL))
        });
        Self { recorder: recorder.clone(), node, backend, credits, caches, outer }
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
                130..150 => drop(
                    timeout(patience, self.outer[rng.usize(..2)].invalidate(&(kind as u8, key)))
                        .await,
                ),
                60..80 => self.hold_permit(patience, &mut rng).await,
                150..170 => self.pass_rate(patience, &mut rng).await,
                170..220 => self.spend(patience, &mut rng).await,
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
                if kind == Kind::Late {
                    keys.iter().for_each(|key| cache_core::tag(tag_of(*key)));
                }
                loading.ending = if fails { Ending::Error } else { Ending::Value };
                if fails {
                    Err(operation)
                } else {
                    Ok(keys.into_iter().map(|key| (key, operation)).collect::<HashMap<_, _>>())
                }
            }
        };
        let (is_nested, pause) = (keys.len() == 1 && rng.u8(..3) == 0, ms(rng.u64(..3)));
        let read = async {
            let [key] = keys[..] else { return cache.get_many_or_load(&keys, load).await };
            let (cache, [middle, outer], outer_key) =
                (cache.clone(), self.outer.clone(), (kind as u8, key));
            let inner = async move || {
                cache
                    .get_or_refresh(&key, async move || {
                        Ok::<_, Operation>(load(vec![key]).await?.remove(&key))
                    })
                    .await
            };
            let value = if is_nested {
                let slowly = async move || (inner().await, sleep(pause).await).0;
                outer
                    .get_or_refresh(&outer_key, async move || {
                        middle.get_or_load(&outer_key, slowly).await
                    })
                    .await?
            } else {
                inner().await?
            };
            Ok(value.map(|value| (key, value)).into_iter().collect())
        };
        let Ok(found) = timeout(patience, read).await else {
            let (now, mut history) = (self.recorder.now(), self.recorder.history());
            for key in &keys {
                history.cancelled_reads.entry((kind, *key)).or_default().push(now);
            }
            return;
        };
        self.recorder.history().reads.extend(keys.iter().map(|key| {
            // No operation has the number zero, so a value that is missing is a violation.
            let result = found
                .as_ref()
                .map(|found| found.get(key).copied().unwrap_or(0))
                .map_err(|error| *error);
            Read { operation, node: self.node, entry: (kind, *key), start, result, is_nested }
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
        let tagged_alike = |step: u64| -> Vec<Entry> {
            let kinds = [Kind::Plain, Kind::Refresh, Kind::Local, Kind::Late];
            let keys = (key % step..KEYS).step_by(step as usize);
            keys.flat_map(|key| kinds.map(|kind| (kind, key))).collect()
        };
        let (outcome, covered) = match rng.u8(..40) {
            0 => {
                (timeout(patience, cache.clear()).await, (0..KEYS).map(|key| (kind, key)).collect())
            }
            1..4 => {
                let tag = tag_of(key);
                (timeout(patience, self.backend.invalidate_tag(&tag)).await, tagged_alike(TAGS))
            }
            39 => {
                let pattern = format!("{}:{{n}}", key % 2);
                (
                    timeout(patience, invalidate_pattern(&self.backend, &pattern)).await,
                    tagged_alike(2),
                )
            }
            4..16 if kind != Kind::Late => {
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

    async fn pass_rate(&self, patience: Duration, rng: &mut Rng) {
        let rate = self.backend.rate_limiter("partner", RATE.0 as u32, RATE.1);
        let (asked, wait) = (self.recorder.now(), ms(rng.u64(..3) * 5));
        if let Ok(Ok(())) = timeout(patience, rate.acquire(wait)).await {
            self.recorder.history().admissions.push(asked..self.recorder.now());
        }
    }

    /// Top-ups are a little less than what is asked for, so the balance often runs out.
    async fn spend(&self, patience: Duration, rng: &mut Rng) {
        if rng.u8(..100) == 0 {
            let amount = rng.u64(..1000);
            self.recorder.history().credit.paid_in += amount;
            return self.recorder.bank.top_up(amount);
        }
        let Ok(Ok(hold)) = timeout(patience, self.credits.reserve(&(), rng.u64(..30))).await else {
            return;
        };
        let cost = rng.u64(..=hold.amount());
        hold.settle(cost);
        let credit = &mut self.recorder.history().credit;
        credit.spent += cost;
        credit.overdrafts += u64::from(credit.spent > credit.paid_in);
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
