//! What receives the words: a key that is being built, or a check of a value.

/// Where the words go.
pub(crate) trait Sink {
    /// Whether it builds a key, for which order matters and the width of numbers does not.
    const IS_KEY: bool;

    fn push(&mut self, word: u64);

    #[inline(always)]
    fn extend(&mut self, words: &[[u8; 8]]) {
        words.iter().for_each(|word| self.push(u64::from_le_bytes(*word)));
    }

    /// How many words it has.
    fn position(&self) -> usize {
        0
    }

    /// Sorts the items that begin at `starts`. The last one runs to the end.
    fn sort(&mut self, _starts: &[usize], _order_is_chance: bool) {}

    /// May take a string or some bytes whole, in place of their words.
    #[inline(always)]
    fn takes_whole(&mut self, _bytes: &[u8]) -> bool {
        false
    }

    #[inline(always)]
    fn note(&mut self, _: Note) {}

    /// Lets it see only every nth item of a sequence of this length, each standing for n.
    #[inline(always)]
    fn sample(&mut self, _len: usize) -> usize {
        1
    }
}

/// What a [`Sink`] for values learns besides the words.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// The next item takes this many bytes in place.
    Item(usize),
    /// A number, a flag or a `None` takes about this many.
    Number(usize),
    /// A string or some bytes take this many on the heap.
    Heap(usize),
    /// A struct starts. A variant has no name here, since a deserializer is not told it.
    Struct(&'static str),
    Field(&'static str),
    /// `skip_serializing_if` has left out this field.
    SkippedField(&'static str),
    StructEnd,
    /// A map of unknown length starts, as for a struct with `flatten`.
    OpenMap,
    /// The sequence that was sampled at this rate has ended.
    SampleEnd(usize),
}
