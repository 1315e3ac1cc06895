//! Maps that share a collector, which frees a removed entry once no reader can be looking at it.
//!
//! A thread holds on to a few dozen removed entries for each collector, so many caches share one.
//! But when papaya 0.2.5 drops a map, it frees all that its collector has, even what readers of
//! other maps are still looking at. So a map that is no longer needed is emptied and kept in its
//! pool, and the maps of a pool are dropped together once none is in use.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::map::Map;

/// How many maps a pool makes. One cache that lives on keeps no more than these from being freed.
const MAX_MAPS: usize = 64;

#[derive(Default)]
pub(super) struct Pool {
    collector: Arc<seize::Collector>,
    spare: Mutex<Vec<Box<dyn Any + Send>>>,
    made: AtomicUsize,
}

/// The pool that a backend's next cache takes its map from.
#[derive(Default)]
pub(super) struct CurrentPool(Mutex<Arc<Pool>>);

impl CurrentPool {
    /// The caller must keep the pool until it has given the map back.
    pub(super) fn take<T: Send + Sync + 'static>(&self) -> (Map<T>, Arc<Pool>) {
        let mut pool = self.0.lock();
        if let Some(map) = pool.take_spare() {
            return (map, pool.clone());
        }
        let full = (pool.made.load(Relaxed) == MAX_MAPS).then(|| std::mem::take(&mut *pool));
        pool.made.fetch_add(1, Relaxed);
        let taken = (Map::new(&pool.collector), pool.clone());
        // Dropping a pool frees values, whose `Drop` may make a cache.
        drop(pool);
        drop(full);
        taken
    }
}

impl Pool {
    fn take_spare<T: 'static>(&self) -> Option<Map<T>> {
        let mut spare = self.spare.lock();
        let at = spare.iter().rposition(|map| map.is::<Map<T>>())?;
        spare.swap_remove(at).downcast().ok().map(|map| *map)
    }

    pub(super) fn give_back<T: Send + Sync + 'static>(&self, map: &mut Map<T>) {
        // If an item's `Drop` panics, the map must not be dropped either.
        let map = ManuallyDrop::new(std::mem::replace(map, Map::new(&Arc::default())));
        map.clear();
        self.spare.lock().push(Box::new(ManuallyDrop::into_inner(map)));
    }
}
