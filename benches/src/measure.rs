//! Ways to time an operation, and the keys to give it.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, LazyLock};
use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::runtime::Runtime;

pub const HOUR: Duration = Duration::from_secs(3600);

/// One worker, since Redis or wrk needs a core too.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(future)
}

/// What the closures of a row share.
pub fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Draws from `0..distinct`, each key about as often as the inverse of its rank.
pub fn skewed(distinct: u64, draws: usize) -> impl Iterator<Item = u64> {
    let mut rng = fastrand::Rng::with_seed(distinct);
    (0..draws).map(move |_| (((distinct + 1) as f64).powf(rng.f64()) as u64 - 1).min(distinct - 1))
}

/// A sequence of keys, and the threads that go through it.
#[derive(Clone, Copy)]
pub struct Workload {
    distinct: u64,
    draws: &'static [u64],
    threads: usize,
}

impl Workload {
    pub fn new(distinct: u64, threads: usize) -> Self {
        let draws = (4 * distinct as usize).max(1 << 16).next_power_of_two();
        Self { distinct, draws: skewed(distinct, draws).collect::<Vec<_>>().leak(), threads }
    }

    /// Calls `operation` once for every key. Each measurement is then the mean time of a call.
    pub fn time<F: IntoFuture, O: Fn(u64) -> F + Sync>(
        self,
        operation: O,
    ) -> impl FnMut() -> f64 + use<F, O> {
        block_on(
            futures::stream::iter(0..self.distinct)
                .for_each_concurrent(64, async |key| drop(operation(key).await)),
        );
        let mut rng = fastrand::Rng::with_seed(1);
        move || {
            let (start, operation) = (&Barrier::new(self.threads), &operation);
            let run = async move |mut at: usize| {
                start.wait();
                let (began, mut calls) = (Instant::now(), 0);
                while began.elapsed() < Duration::from_millis(30) {
                    for _ in 0..256 {
                        at = (at + 1) & (self.draws.len() - 1);
                        black_box(operation(self.draws[at]).await);
                    }
                    calls += 256;
                }
                began.elapsed().as_nanos() as f64 / f64::from(calls)
            };
            std::thread::scope(|scope| {
                let starts = (0..self.threads).map(|_| rng.usize(..self.draws.len()));
                let threads: Vec<_> =
                    starts.map(|at| scope.spawn(move || block_on(run(at)))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).sum::<f64>()
                    / self.threads as f64
            })
        }
    }
}

/// Runs `operation` in `tasks` tasks, each time with a new number. Each measurement is the time
/// that passed for each call.
pub fn in_tasks<F, O>(tasks: usize, operation: O) -> impl FnMut() -> f64
where
    F: IntoFuture<IntoFuture: Send>,
    O: Fn(u64) -> F + Send + Sync + 'static,
{
    let (operation, calls) = (Arc::new(operation), Arc::new(AtomicU64::new(0)));
    move || {
        let (began, before) = (Instant::now(), calls.load(Relaxed));
        let task = |_| {
            let (operation, calls) = (operation.clone(), calls.clone());
            RUNTIME.spawn(async move {
                while began.elapsed() < Duration::from_millis(150) {
                    let call = operation(calls.fetch_add(1, Relaxed)).into_future();
                    black_box(call.await);
                }
            })
        };
        block_on(futures::future::try_join_all((0..tasks).map(task))).unwrap();
        began.elapsed().as_nanos() as f64 / (calls.load(Relaxed) - before) as f64
    }
}

pub async fn elapsed(work: impl Future) -> f64 {
    let began = Instant::now();
    black_box(work.await);
    began.elapsed().as_nanos() as f64
}

pub fn plural(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}
