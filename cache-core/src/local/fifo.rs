//! The order of eviction: S3-FIFO.
//!
//! A new entry starts in a small queue, and moves to the main one only if it is read there, so a
//! scan cannot flush what is hot. An entry that returns soon after its eviction skips the small
//! queue. Reads only bump a counter in the entry, and never come here.

use std::collections::{HashSet, VecDeque};

use crate::key::Prehashed;

/// Names an entry in a queue. The number tells it from a later entry with the same key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Seat {
    pub(super) hash: u64,
    pub(super) number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Small,
    Main,
}

/// The seats of vacant slots stay in the queues until they reach the front or are swept.
#[derive(Default)]
pub(super) struct Fifo {
    seats: [VecDeque<Seat>; 2],
    weights: [u64; 2],
    len: usize,
    pub(super) vacant: usize,
    issued: u64,
    ghosts: HashSet<u64, Prehashed>,
    ghost_order: VecDeque<u64>,
}

impl Fifo {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn weight(&self) -> u64 {
        self.weights[0] + self.weights[1]
    }

    pub(super) fn admit(&mut self, hash: u64) -> (Seat, Queue) {
        self.issued += 1;
        let seat = Seat { hash, number: self.issued };
        let queue = if self.ghosts.remove(&hash) { Queue::Main } else { Queue::Small };
        self.push(queue, seat);
        (seat, queue)
    }

    pub(super) fn charge(&mut self, queue: Queue, weight: u64) {
        self.weights[queue as usize] += weight;
        self.len += 1;
    }

    pub(super) fn refund(&mut self, queue: Queue, weight: u64) {
        self.weights[queue as usize] -= weight;
        self.len -= 1;
    }

    pub(super) fn push(&mut self, queue: Queue, seat: Seat) {
        self.seats[queue as usize].push_back(seat);
    }

    pub(super) fn front(&self, queue: Queue) -> Option<Seat> {
        self.seats[queue as usize].front().copied()
    }

    pub(super) fn pop(&mut self, queue: Queue) -> Option<Seat> {
        self.seats[queue as usize].pop_front()
    }

    /// The queue that must give up an entry.
    pub(super) fn crowded(&self, capacity: u64) -> Queue {
        let [small, main] = self.weights;
        if small > capacity / 16 || main == 0 { Queue::Small } else { Queue::Main }
    }

    /// Remembers an entry that left the small queue unread.
    pub(super) fn haunt(&mut self, hash: u64) {
        self.ghosts.insert(hash);
        self.ghost_order.push_back(hash);
        while self.ghost_order.len() > self.len.max(16)
            && let Some(oldest) = self.ghost_order.pop_front()
        {
            self.ghosts.remove(&oldest);
        }
    }

    /// Drops the seats of vacant slots, once they outnumber the others.
    pub(super) fn sweep(&mut self, occupied: impl Fn(Seat) -> bool) {
        if self.vacant > self.len + 64 {
            self.vacant = 0;
            for seats in &mut self.seats {
                seats.retain(|seat| occupied(*seat));
            }
        }
    }
}
