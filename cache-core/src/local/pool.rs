//! The maps of one backend's caches, which share a collector.
//!
//! A thread holds on to a few dozen removed entries for each collector, so there is only one. But
//! when papaya 0.2.5 drops a map, it frees all that its collector has, even what readers of other
//! maps are still looking at. So no map is dropped before the last cache is. It is emptied and reused.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use super::map::Map;

#[derive(Default)]
pub(super) struct Pool {
    /// Frees the entries of every cache, once no reader can be looking at them.
    collector: Arc<seize::Collector>,
    spare: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Pool {
    /// The caller must keep the pool until it has given the map back.
    pub(super) fn take<T: Send + Sync + 'static>(&self) -> Map<T> {
        let mut spare = self.spare.lock();
        let at = spare.iter().rposition(|map| map.is::<Map<T>>());
        let map = at.and_then(|at| spare.swap_remove(at).downcast().ok());
        map.map_or_else(|| Map::new(&self.collector), |map| *map)
    }

    pub(super) fn give_back<T: Send + Sync + 'static>(&self, map: &mut Map<T>) {
        // If an item's `Drop` panics, the map must not be dropped either.
        let map = std::mem::ManuallyDrop::new(std::mem::replace(map, Map::new(&Arc::default())));
        map.clear();
        self.spare.lock().push(Box::new(std::mem::ManuallyDrop::into_inner(map)));
    }
}
