use std::collections::HashMap;
use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::index::Index;
use super::*;
use crate::sync::explore;

impl Item for Standing {
    fn standing(&self) -> &Standing {
        self
    }

    fn standing_mut(&mut self) -> &mut Standing {
        self
    }
}

struct Local(Table<Standing>, Order);

impl Local {
    fn new(capacity: u64) -> Self {
        Self(Table::new::<u64>(Arc::default(), Sizes::Known), Order::new(capacity))
    }

    fn get(&self, n: u64) -> Option<u64> {
        let guard = ReadGuard::new();
        self.0
            .get(key(n).borrowed(), &guard)
            .inspect(|(standing, _)| standing.touch())
            .map(|(_, value)| *value)
    }

    fn insert(&mut self, n: u64, value: u64, weight: u32) -> u64 {
        let new = New {
            item: Standing::default(),
            value: Box::new(value),
            cost: Cost { weight, bytes: 1 },
        };
        self.0.insert(&mut self.1, &key(n), new, |_| false, &self.0.guard())
    }

    fn remove(&mut self, n: u64) {
        self.0.remove_at(&mut self.1, &key(n).address(), |_| true, &self.0.guard());
    }
}

/// Odd numbers have an identity, and share their address with the even number before them. Keys come
/// in every width, and some are too long to lie inside their entries.
fn key(n: u64) -> Key {
    Key::encode(
        &(n / 2),
        Some(&|identity| {
            for _ in 0..n % 2 * (n % 40) {
                identity.write_u8(1)
            }
        }),
    )
    .unwrap()
}

#[test]
fn it_holds_the_last_write_and_never_more_than_its_capacity() {
    explore(1, || {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut local, mut written) = (Local::new(500), HashMap::new());
        for step in 0..50_000 {
            // Other keys fall differently in the map, and make it grow and shrink.
            let n = step / 2000 * 300 + rng.u64(..300);
            match rng.u8(..4) {
                0 => {
                    local.remove(n);
                    written.remove(&n);
                    written.remove(&(n ^ 1));
                }
                1 => assert!(local.get(n).is_none_or(|item| Some(&item) == written.get(&n))),
                _ => {
                    let weight = if rng.u8(..) == 0 { rng.u32(400..500) } else { rng.u32(1..10) };
                    local.insert(n, step, weight);
                    written.insert(n, step);
                    assert_eq!(local.get(n), Some(step));
                }
            }
            assert!(local.1.weight() <= 500);
            if step % 1000 == 0 {
                let found = written.keys().filter(|n| local.get(**n).is_some()).count();
                assert_eq!([local.1.len(), local.1.bytes() as usize], [found; 2]);
            }
        }
    });
}

#[test]
fn a_scan_does_not_flush_what_is_read() {
    explore(1, || {
        let mut local = Local::new(100);
        for n in 0..50 {
            local.insert(n, n, 1);
            local.get(n);
        }
        assert_eq!((1000..11_000).map(|n| local.insert(n, n, 1)).sum::<u64>(), 9950);
        assert!((0..50).all(|n| local.get(n) == Some(n)));
    });
}

#[test]
fn an_index_finds_entries_that_all_want_one_slot() {
    // More pass the first slots than those can count, and the last ones wrap around.
    let (index, hash) = (Index::for_len(400), Hash(900));
    let slots: Vec<_> = (0..400).map(|_| index.take(hash)).collect();
    let is_found = |slot| index.search(hash, |other| (other == slot).then_some(())).is_some();
    for (nth, slot) in slots.iter().enumerate() {
        assert!(slots[nth..].iter().all(|slot| is_found(*slot)));
        index.release(hash, *slot);
        assert!(!is_found(*slot));
    }
}

#[test]
fn a_reader_finds_what_stays_while_the_map_grows_splits_and_shrinks() {
    const STAYING: u64 = 64;
    let table = Arc::new(Table::<Standing>::new::<u64>(Arc::default(), Sizes::Known));
    let (key, searches) = (|n: u64| Key::encode(&n, None).unwrap(), Arc::new(AtomicU64::new(0)));
    let write = {
        let (table, searches) = (table.clone(), searches.clone());
        move || {
            let mut order = Order::new(u64::MAX);
            for n in 0..40_000 {
                let new =
                    New { item: Standing::default(), value: Box::new(n), cost: Cost::default() };
                table.insert(&mut order, &key(n), new, |_| false, &table.guard());
                while n == STAYING && searches.fetch_max(1, SeqCst) < 2 {
                    std::thread::yield_now();
                }
            }
            for n in STAYING..40_000 {
                assert!(table.find(key(n).borrowed(), &table.guard()).is_some());
                table.remove(&mut order, &key(n), &table.guard());
                assert!(table.find(key(n).borrowed(), &table.guard()).is_none());
            }
        }
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| explore(1, write));
        while !writer.is_finished() {
            if searches.load(SeqCst) > 0 {
                let (n, guard) = (searches.fetch_add(1, SeqCst) % STAYING, ReadGuard::new());
                assert_eq!(
                    table.find(key(n).borrowed(), &guard).unwrap().value.downcast_ref(),
                    Some(&n)
                );
            }
        }
    });
}

#[test]
fn a_table_that_is_dropped_frees_its_values_once_nobody_is_reading() {
    explore(1, || {
        let (table, value) = (Table::new::<Arc<u8>>(Arc::default(), Sizes::Known), Arc::new(7u8));
        let new = New {
            item: Standing::default(),
            value: Box::new(value.clone()),
            cost: Cost::default(),
        };
        table.insert(&mut Order::new(1), &key(0), new, |_| false, &table.guard());
        let reading = ReadGuard::new();
        let (_, read) = table.get::<Arc<u8>>(key(0).borrowed(), &reading).unwrap();
        drop(table);
        assert_eq!((**read, Arc::strong_count(&value)), (7, 2));
        drop(reading);
        // Other tests may be reading too.
        let began = Instant::now();
        while Arc::strong_count(&value) > 1 && began.elapsed() < Duration::from_secs(60) {
            ReadGuard::new().accelerate_scan();
        }
        assert_eq!(Arc::strong_count(&value), 1);
    });
}
