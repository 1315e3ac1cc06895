//! The order of eviction: S3-FIFO.
//!
//! A new entry starts in a small queue, and moves to the main one only if it is read there, so a
//! scan cannot flush what is hot. An entry that returns soon after its eviction is found among the
//! ghosts, and skips the small queue. Reads only bump a counter in the entry, and never come here.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Budget;
use super::index::Hash;

/// An entry's index in [`Order::links`], which it keeps for as long as it is in the map.
pub(super) type Place = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Small,
    Main,
}

/// The first links are the heads of the queues, each of which is a ring.
const HEADS: usize = 2;

/// What an entry counts as against the cache's `capacity`, and against the backend's `max_memory`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) weight: u32,
    pub(crate) bytes: u32,
}

#[derive(Clone, Copy, Default)]
struct Link {
    older: Place,
    newer: Place,
    hash: Hash,
}

/// The writers' side of a [`Table`](super::Table). Whoever has this may change the table.
pub(crate) struct Order {
    links: Vec<Link>,
    /// The first unused link, which leads to the next by `newer`; or zero.
    unused: Place,
    /// For each queue.
    lens: [usize; HEADS],
    weights: [u64; HEADS],
    pub(super) bytes: u64,
    /// How much of `bytes` the backend's budget has been told of.
    reported: u64,
    pub(crate) capacity: u64,
    /// The hashes of entries that left the small queue unread, or were invalidated in the main one.
    /// A newer one may overwrite an older.
    ghosts: Vec<u32>,
    /// The entries whose keys have an identity, by the hash of their address.
    pub(super) identified: BTreeSet<(u64, Place)>,
}

impl Order {
    pub(crate) fn new(capacity: u64) -> Self {
        let head = |at: usize| Link { older: at as Place, newer: at as Place, ..Link::default() };
        Self {
            links: (0..HEADS).map(head).collect(),
            unused: 0,
            lens: [0; HEADS],
            weights: [0; HEADS],
            bytes: 0,
            reported: 0,
            capacity,
            ghosts: Vec::new(),
            identified: BTreeSet::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.lens[0] + self.lens[1]
    }

    pub(crate) fn weight(&self) -> u64 {
        self.weights[0] + self.weights[1]
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn hash(&self, place: Place) -> Hash {
        self.links[place as usize].hash
    }

    /// Some of the places, used or not, counting from zero.
    pub(super) fn places(&self, nth: Range<usize>) -> Range<Place> {
        let place = |nth: usize| (HEADS + nth).min(self.links.len()) as Place;
        place(nth.start)..place(nth.end)
    }

    /// A place that is in no queue yet.
    #[inline]
    pub(super) fn allocate(&mut self, hash: Hash) -> Place {
        let place = match self.unused {
            0 => {
                self.links.push(Link::default());
                self.links.len() as Place - 1
            }
            place => place,
        };
        self.unused =
            std::mem::replace(&mut self.links[place as usize], Link { hash, ..Link::default() })
                .newer;
        place
    }

    /// Frees a place that is in no queue.
    #[inline]
    pub(super) fn free(&mut self, place: Place) {
        self.links[place as usize].newer = std::mem::replace(&mut self.unused, place);
    }

    #[inline]
    pub(super) fn push(&mut self, queue: Queue, place: Place, cost: Cost) {
        let head = queue as usize;
        let newest = std::mem::replace(&mut self.links[head].older, place);
        self.links[newest as usize].newer = place;
        let link = &mut self.links[place as usize];
        (link.older, link.newer) = (newest, head as Place);
        self.lens[head] += 1;
        self.weights[head] += u64::from(cost.weight);
        self.bytes += u64::from(cost.bytes);
    }

    #[inline]
    pub(super) fn unlink(&mut self, queue: Queue, place: Place, cost: Cost) {
        let Link { older, newer, .. } = self.links[place as usize];
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
        self.lens[queue as usize] -= 1;
        self.weights[queue as usize] -= u64::from(cost.weight);
        self.bytes -= u64::from(cost.bytes);
    }

    #[inline]
    pub(super) fn oldest(&self, queue: Queue) -> Option<Place> {
        Some(self.links[queue as usize].newer).filter(|place| *place as usize >= HEADS)
    }

    /// The queue that must give up an entry.
    #[inline]
    pub(super) fn crowded(&self) -> Queue {
        let [small, main] = self.weights;
        if small > (small + main) / 16 || main == 0 { Queue::Small } else { Queue::Main }
    }

    fn ghost_index(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.ghosts.len() as u64) >> 32) as usize
    }

    #[inline]
    pub(super) fn add_ghost(&mut self, Hash(hash): Hash) {
        // There are about as many ghosts as entries.
        let wanted = self.len().max(16);
        if !(wanted / 2..=2 * wanted).contains(&self.ghosts.len()) {
            self.ghosts = vec![0; wanted];
        }
        let index = self.ghost_index(hash);
        self.ghosts[index] = hash;
    }

    #[inline]
    pub(super) fn take_ghost(&mut self, Hash(hash): Hash) -> bool {
        let index = self.ghost_index(hash);
        self.ghosts.get_mut(index).filter(|ghost| **ghost == hash).map(|ghost| *ghost = 0).is_some()
    }

    /// Tells the budget what has changed since the last time.
    #[inline]
    pub(crate) fn report(&mut self, budget: &Budget) {
        budget.charge(std::mem::replace(&mut self.reported, self.bytes), self.bytes);
    }

    /// Gives back the memory of an order that has no entries left.
    pub(super) fn shrink(&mut self) {
        if self.lens == [0; HEADS] && self.links.len() > HEADS {
            *self = Self { reported: self.reported, ..Self::new(self.capacity) };
        }
    }
}
