//! The key of a hit. Most fit a fixed buffer, which is cheaper to write than one that can grow.

use serde::Serialize;

use super::canonical::{Encoder, Sink};
use super::{Buffer, Identify, Identity, KeyRef, Seed, kind};

const WORDS: usize = 32;

pub(crate) struct Short(Encoder<Words>);

struct Words {
    words: [u64; WORDS],
    /// More than `WORDS` once the key does not fit. The words then mean nothing.
    len: usize,
}

impl Sink for Words {
    const IS_KEY: bool = true;

    /// `len` is read once and written last, so that it can stay in a register from word to word.
    #[inline(always)]
    fn push(&mut self, word: u64) {
        let at = self.len;
        self.words[at % WORDS] = word;
        self.len = at + 1;
    }

    #[inline(always)]
    fn extend(&mut self, words: &[[u8; 8]]) {
        let at = self.len;
        if let [word] = words {
            self.words[at % WORDS] = u64::from_le_bytes(*word);
        } else if let Some(room) = self.words.get_mut(at..at + words.len()) {
            room.iter_mut().zip(words).for_each(|(slot, word)| *slot = u64::from_le_bytes(*word));
        }
        self.len = at + words.len();
    }

    /// Maps and sets are left to the long buffer.
    fn sort(&mut self, _: &[usize], _: bool) {
        self.len += WORDS + 1;
    }
}

impl Short {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        // The first word is kept free for the header of an identity.
        Self(Encoder(Words { words: [0; WORDS], len: 1 }))
    }

    /// The key's canonical form, here or else in `long`. `None` if it cannot be serialized.
    #[inline(always)]
    pub(crate) fn encode<'a, Q: Serialize + ?Sized>(
        &'a mut self,
        key: &Q,
        identify: Option<Identify<'_>>,
        seed: &Seed,
        long: &'a mut Option<Encoder<Buffer>>,
    ) -> Option<KeyRef<'a>> {
        key.serialize(&mut self.0).ok()?;
        let start = identify.map_or(1, |identify| self.0.0.add_identity(identify));
        match self.0.0.words.get(start..self.0.0.len) {
            Some(words) => Some(KeyRef::with_seed(words, seed)),
            None => KeyRef::encode(key, identify, long.insert(Encoder(Buffer::new()))).ok(),
        }
    }
}

impl Words {
    /// Says where the key now starts.
    fn add_identity(&mut self, identify: Identify<'_>) -> usize {
        // It is large, so it is made in place.
        let mut identity = Identity(smallvec::SmallVec::new());
        identify(&mut identity);
        self.words[0] = super::canonical::header(kind::IDENTITY, self.len as u64 - 1);
        let at = self.len;
        self.len += identity.0.len();
        if let Some(room) = self.words.get_mut(at..self.len) {
            room.copy_from_slice(&identity.0);
        }
        usize::from(identity.0.is_empty())
    }
}
