//! Flights and invalidations on one node, under many of shuttle's schedules.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use shuttle::future::{block_on, yield_now};
use shuttle::rand::Rng;
use shuttle::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::sync::explore;
use crate::{Backend, Cache, Policy};

const SCHEDULES: usize = 1000;

struct World {
    backend: Backend,
    cache: Cache<u8, u64>,
    row: AtomicU64,
    loads: AtomicU64,
}

impl World {
    async fn load(&self, result: Result<(), ()>) -> Result<u64, ()> {
        let row = self.row.load(SeqCst);
        self.loads.fetch_add(1, SeqCst);
        yield_now().await;
        result.map(|()| row)
    }

    fn read(&self) -> u64 {
        block_on(self.cache.get_or_load(&1, || self.load(Ok(())))).unwrap()
    }
}

/// Runs each of `threads` side by side, and then `after`. No timer ever fires, so a caller that is
/// stranded shows as a deadlock.
fn race<const N: usize>(threads: [fn(&World); N], after: fn(&World)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let _timers = runtime.enter();
    explore(SCHEDULES, move || {
        // Hits take their fast path only on the system's clock.
        let backend = Backend::memory();
        // A copy with one tag learns of its death in another way than one with several.
        let tags = &["tag", "other"][..shuttle::rand::thread_rng().gen_range(1..=2)];
        let cache = backend.cache("rows", Policy::ttl(Duration::from_secs(60))).tags(move |_| tags);
        let world = Arc::new(World { backend, cache, row: 0.into(), loads: 0.into() });
        let handles = threads.map(|thread| {
            let world = world.clone();
            shuttle::thread::spawn(move || thread(&world))
        });
        handles.into_iter().for_each(|handle| handle.join().unwrap());
        after(&world);
    });
}

fn reader(world: &World) {
    world.read();
}

fn sees_the_write(world: &World) {
    assert_eq!(world.read(), 1);
}

macro_rules! wins {
    ($($name:ident: |$world:ident| $invalidation:expr,)*) => {$(
        #[test]
        fn $name() {
            fn writer($world: &World) {
                $world.row.store(1, SeqCst);
                block_on($invalidation).unwrap();
                sees_the_write($world);
            }
            fn writer_after_a_hit(world: &World) {
                assert_eq!([world.read(), world.read()], [0, 0]);
                writer(world);
            }
            race([reader, reader, writer], sees_the_write);
            race([reader, writer_after_a_hit], sees_the_write);
        }
    )*};
}

wins! {
    an_invalidation_wins: |world| world.cache.invalidate(&1),
    a_tag_wins: |world| world.backend.invalidate_tag("tag"),
    a_clear_wins: |world| world.cache.clear(),
    a_put_wins: |world| world.cache.put(&1, 1),
}

#[test]
fn concurrent_misses_share_one_load() {
    race([reader; 3], |world| assert_eq!(world.loads.load(SeqCst), 1));
}

#[test]
fn a_cancelled_load_strands_nobody() {
    let quitter = |world: &World| {
        world.cache.get_or_load(&1, || world.load(Ok(()))).now_or_never();
    };
    race([quitter, reader, reader], |world| assert!(world.loads.load(SeqCst) <= 2));
}

#[test]
fn an_error_is_not_shared() {
    let unlucky = |world: &World| {
        let _ = block_on(world.cache.get_or_load(&1, || world.load(Err(()))));
    };
    race([unlucky, reader, reader], |world| assert!(world.loads.load(SeqCst) <= 2));
}
