//! What makes an unnamed layer the same layer on every node, and no other.
//!
//! Two routers may both have `/config`, and two clients may add their keys inside the cache. So an
//! unnamed layer is known by its program, by where in the source it was made, and by how many layers
//! that are still in use were made there before it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::panic::Location;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use cache_core::Backend;
use cache_core::adapter::{Console, Partition, digest};

use crate::binding::Binding;

#[derive(Debug)]
pub(crate) struct Place {
    source: &'static Location<'static>,
    binding: Binding,
    /// Tells it from every other in the process.
    id: u64,
}

#[derive(Default)]
struct Made {
    /// In the order of their making.
    places: Vec<Weak<Place>>,
    /// Which has had each node's, route's and rank's entries.
    owners: BTreeMap<(String, String, usize), u64>,
}

static MADE: Mutex<BTreeMap<&'static Location<'static>, Made>> = Mutex::new(BTreeMap::new());

static PROGRAM: LazyLock<Option<String>> =
    LazyLock::new(|| Some(std::env::current_exe().ok()?.file_name()?.to_str()?.into()));

pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one(0)
}

impl Place {
    pub(crate) fn new(source: &'static Location<'static>, binding: &Binding) -> Arc<Self> {
        let place = Arc::new(Self { source, binding: binding.clone(), id: random_id() });
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        let places = &mut made.entry(source).or_default().places;
        if places.len() == places.capacity() {
            places.retain(|place| place.strong_count() > 0);
        }
        places.push(Arc::downgrade(&place));
        place
    }

    /// For a layer that is made from this one.
    pub(crate) fn again(&self, binding: &Binding) -> Arc<Self> {
        Self::new(self.source, binding)
    }

    /// The share of a cache that is this layer's.
    pub(crate) fn partition(&self, backend: &Backend, cache: &str) -> Partition {
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        let Made { places, owners } = made.entry(self.source).or_default();
        let twins: Vec<_> = places
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|place| place.binding.may_be(backend))
            .collect();
        let rank = twins.iter().take_while(|place| place.id != self.id).count();
        // Clients are made in any order, as for each tenant in a map. Only routers have a fixed one.
        let is_ranked = twins.len() == 1 || !cache.ends_with(":*");
        // One that takes the rank of a dropped layer may be another on other nodes, so it shares with none.
        let is_first =
            *owners.entry((Console(backend.clone()).node(), cache.into(), rank)).or_insert(self.id)
                == self.id;
        let source = (&*PROGRAM, self.source.file(), self.source.line(), self.source.column());
        Partition {
            id: digest(&(source, rank, (!(is_first && is_ranked)).then_some(self.id)), None)
                .unwrap_or_default(),
            adopts: is_first && is_ranked,
        }
    }
}
