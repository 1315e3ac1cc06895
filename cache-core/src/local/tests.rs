use std::collections::HashMap;
use std::hash::Hasher;

use super::*;
use crate::sync::explore;

struct Local(Table<u64>, Order);

impl Local {
    fn new(capacity: u64) -> Self {
        Self(Table::new(&Budget::new()), Order::new(capacity))
    }

    fn get(&self, n: u64) -> Option<u64> {
        self.0.read(key(n).borrowed(), &self.0.guard()).copied()
    }

    fn insert(&mut self, n: u64, item: u64, weight: u32) -> u64 {
        self.0.insert(
            &mut self.1,
            (&key(n), item, Cost { weight, bytes: 1 }),
            |_| false,
            &self.0.guard(),
        )
    }

    fn remove(&mut self, n: u64) {
        self.0.remove_at(&mut self.1, &key(n).address(), |_| true, &self.0.guard());
    }
}

/// Odd numbers have an identity, and share their address with the even number before them. Some
/// identities are too long for the key to lie inside its entry.
fn key(n: u64) -> Key {
    Key::encode(
        &(n / 2),
        Some(&|identity| {
            for _ in 0..n % 2 * (n % 16) {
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
            // Other keys fall differently in the map, and make it move to new tables.
            let n = step / 2000 * 300 + rng.u64(..300);
            match rng.u8(..4) {
                0 => {
                    local.remove(n);
                    written.remove(&n);
                    written.remove(&(n ^ 1));
                }
                1 => assert!(local.get(n).is_none_or(|item| Some(&item) == written.get(&n))),
                _ => {
                    let weight = if rng.u8(..) == 0 { rng.u32(400..600) } else { rng.u32(1..10) };
                    local.insert(n, step, weight);
                    written.insert(n, step);
                    assert_eq!(local.get(n), (weight <= 500).then_some(step));
                }
            }
            let Local(table, order) = &local;
            assert!(order.weight() <= 500);
            assert_eq!(
                [order.len() + order.removed(), order.bytes() as usize],
                [table.map.len(); 2]
            );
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
fn removed_entries_never_outnumber_the_others_by_much() {
    explore(1, || {
        let mut local = Local::new(1_000_000);
        for n in 0..10_000 {
            local.insert(n, n, 1);
            if n >= 100 {
                local.remove(n);
            }
        }
        assert!(local.1.len() == 100 && local.0.map.len() <= 265);
    });
}

#[test]
fn a_table_that_is_dropped_frees_its_own_items_and_none_that_is_being_read() {
    explore(1, || {
        let (budget, items) = (Budget::new(), [Arc::new(0), Arc::new(1)]);
        let [(kept, mut order), (dropped, _)] = items.each_ref().map(|item| {
            let (table, mut order) = (Table::new(&budget), Order::new(10));
            let cost = Cost { weight: 1, bytes: 1 };
            table.insert(&mut order, (&key(0), item.clone(), cost), |_| false, &table.guard());
            (table, order)
        });
        let reading = kept.guard();
        kept.insert(&mut order, (&key(0), Arc::new(2), Cost::default()), |_| false, &reading);
        drop(dropped);
        assert_eq!(Arc::strong_count(&items[0]), 2);
        drop(reading);
        assert_eq!(items.each_ref().map(Arc::strong_count), [1, 1]);
        assert_eq!(Table::<Arc<i32>>::new(&budget).map.len(), 0);
    });
}
