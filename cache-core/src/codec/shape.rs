//! What one pass over a value's `Serialize` tells: its shape and its size.

use crate::key::canonical::{Note, Sink};

/// A longer string counts in the sum by its CRC, which is faster.
const LONG: usize = 256;

/// Of a longer sequence, only about so many items are measured.
const SAMPLES: usize = 128;

/// What a string takes besides its text: its pointer and lengths, and what the allocator adds.
const ALLOCATION: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Size,
    /// The sum as release 0.1 made it.
    FirstSum,
    Sum,
    SumAndStructs,
}

/// The name of a struct, and those of the fields that it writes or says that it skips.
pub(super) type Struct = (&'static str, Vec<&'static str>);

pub(crate) struct Shape {
    purpose: Purpose,
    /// A sum over all that serde sees of the value, in any order.
    ///
    /// It tells apart what MessagePack does not: `Some(None)` from `None`, one variant of an untagged
    /// enum from another, and a field that is `None` from one that the writer did not have.
    pub(super) sum: u64,
    pub(super) size: usize,
    /// The product of the rates at which the sequences around the next item are sampled.
    scale: usize,
    last_item: usize,
    /// Each kind of struct in the value, once.
    pub(super) structs: Vec<Struct>,
    /// The fields so far of the structs that are open, and where each one's start.
    fields: Vec<&'static str>,
    open: Vec<(&'static str, usize)>,
}

impl Shape {
    pub(super) fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            sum: 0,
            size: 0,
            scale: 1,
            last_item: 0,
            structs: Vec::new(),
            fields: Vec::new(),
            open: Vec::new(),
        }
    }

    fn sums_all(&self) -> bool {
        matches!(self.purpose, Purpose::Sum | Purpose::SumAndStructs)
    }

    fn note_structure(&mut self, note: Note) {
        match note {
            Note::SkippedField(name) => self.push(crc32fast::hash(name.as_bytes()).into()),
            // Under `flatten`, serde does not tell of a field that it skips. The struct's size may.
            Note::OpenMap => self.push(self.last_item as u64),
            _ => {}
        }
        match note {
            _ if self.purpose != Purpose::SumAndStructs => {}
            Note::Struct(name) => self.open.push((name, self.fields.len())),
            Note::Field(name) | Note::SkippedField(name) => self.fields.push(name),
            Note::StructEnd => {
                let Some((name, start)) = self.open.pop() else { return };
                let fields = &self.fields[start..];
                if !self.structs.iter().any(|known| known.0 == name && known.1 == fields) {
                    self.structs.push((name, fields.to_vec()));
                }
                self.fields.truncate(start);
            }
            _ => {}
        }
    }
}

impl Sink for Shape {
    const IS_KEY: bool = false;

    #[inline]
    fn push(&mut self, word: u64) {
        let wide = u128::from(word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        self.sum = self.sum.wrapping_add(wide as u64 ^ (wide >> 64) as u64);
    }

    fn takes_whole(&mut self, bytes: &[u8]) -> bool {
        let is_long = bytes.len() > LONG && self.sums_all();
        if is_long {
            self.push(crc32fast::hash(bytes).into());
        }
        is_long || self.purpose == Purpose::Size
    }

    #[inline]
    fn note(&mut self, note: Note) {
        match note {
            Note::Item(size) => self.last_item = size,
            Note::Heap(size) => {
                self.size = self.size.saturating_add((size + ALLOCATION).saturating_mul(self.scale))
            }
            Note::Number(size) => self.size = self.size.saturating_add(size * self.scale),
            Note::SampleEnd(rate) => self.scale /= rate,
            _ if self.sums_all() => self.note_structure(note),
            _ => {}
        }
    }

    fn sample(&mut self, len: usize) -> usize {
        let rate = if self.purpose == Purpose::Size { (len / SAMPLES).max(1) } else { 1 };
        self.scale = self.scale.saturating_mul(rate);
        rate
    }
}
