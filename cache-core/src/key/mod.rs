//! Keys: one canonical form for the local tier, for Redis and for notices.

pub(crate) mod canonical;
mod lookup;
mod parse;
mod secret;
mod short;
#[cfg(test)]
mod tests;
mod text;

use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use serde::Serialize;
use smallvec::SmallVec;

use self::canonical::{EncodeError, Encoder, Sink, kind};
pub use self::lookup::Lookup;
pub use self::secret::Secret;
pub(crate) use self::short::Short;
use crate::Error;
use crate::glance::{Glance, glance};

/// A key is built on the stack up to this length, 1 KiB. A longer one becomes its digest.
const MAX_WORDS: usize = 128;

pub(crate) type Buffer = SmallVec<[u64; MAX_WORDS]>;

impl Sink for Buffer {
    const IS_KEY: bool = true;

    #[inline(always)]
    fn push(&mut self, word: u64) {
        SmallVec::push(self, word);
    }

    #[inline]
    fn extend(&mut self, words: &[[u8; 8]]) {
        Extend::extend(self, words.iter().map(|word| u64::from_le_bytes(*word)));
    }

    fn position(&self) -> usize {
        self.len()
    }

    fn sort(&mut self, starts: &[usize]) {
        let Some(&first) = starts.first() else { return };
        let unsorted = Buffer::from_slice(&self[first..]);
        let ends = starts[1..].iter().copied().chain([self.len()]);
        let mut items: SmallVec<[&[u64]; 32]> = starts
            .iter()
            .zip(ends)
            .map(|(start, end)| &unsorted[start - first..end - first])
            .collect();
        items.sort_unstable();
        self.truncate(first);
        for item in items {
            self.extend_from_slice(item);
        }
    }
}

/// A borrowed key, with its hash.
#[derive(Clone, Copy)]
pub(crate) struct KeyRef<'a> {
    hash: u64,
    words: &'a [u64],
}

impl<'a> KeyRef<'a> {
    /// Lends the canonical form of `parts` to `then`.
    #[inline(always)]
    pub(crate) fn encode<Q: Serialize + ?Sized, R>(
        parts: &Q,
        then: impl FnOnce(KeyRef<'_>) -> R,
    ) -> Result<R, EncodeError> {
        let mut encoder = Encoder(Buffer::new());
        parts.serialize(&mut encoder)?;
        Ok(then(KeyRef::finish(&mut encoder)))
    }

    #[inline(always)]
    fn finish(encoder: &'a mut Encoder<Buffer>) -> Self {
        if encoder.0.len() > MAX_WORDS {
            shorten(encoder);
        }
        Self::from_words(&encoder.0)
    }

    pub(crate) fn digest(self) -> [u8; 32] {
        digest(self.words).into()
    }

    #[inline(always)]
    pub(crate) fn from_words(words: &'a [u64]) -> Self {
        let mut hasher = SEED.build_hasher();
        u64::hash_slice(words, &mut hasher);
        Self { hash: hasher.finish(), words }
    }

    /// The key as a plain value, if it is one word, as most ids are.
    #[inline(always)]
    pub(crate) fn as_word(self) -> Option<Word> {
        let &[word] = self.words else { return None };
        Some(Word { hash: self.hash, word: NonZeroU64::new(!word)? })
    }

    pub(crate) fn to_key(self) -> Key {
        Key { hash: self.hash, words: SmallVec::from_slice(self.words) }
    }
}

impl PartialEq for KeyRef<'_> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        if self.words.len() > 8 {
            return self.words == other.words;
        }
        // For a few words, this loop beats the call to `memcmp`.
        self.words.len() == other.words.len()
            && self.words.iter().zip(other.words).all(|(a, b)| a == b)
    }
}

impl Hash for KeyRef<'_> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// A key of one word.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Word {
    hash: u64,
    /// The complement, since no header has every bit set.
    pub(crate) word: NonZeroU64,
}

impl Word {
    /// The key of an integer that fits a header, found without a buffer.
    #[inline(always)]
    pub(crate) fn of<Q: Serialize + ?Sized>(key: &Q) -> Option<Self> {
        let Glance::Natural(n @ ..canonical::SMALL) = glance(key)? else { return None };
        KeyRef::from_words(&[canonical::header(kind::UINT, n)]).as_word()
    }
}

impl Hash for Word {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

#[cold]
fn shorten(encoder: &mut Encoder<Buffer>) {
    let digest = digest(&encoder.0);
    encoder.0.clear();
    encoder.bytes(kind::DIGEST, digest.as_bytes());
}

fn digest(words: &[u64]) -> blake3::Hash {
    let bytes: SmallVec<[[u8; 8]; MAX_WORDS]> =
        words.iter().map(|word| word.to_le_bytes()).collect();
    blake3::hash(bytes.as_flattened())
}

/// An owned key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    hash: u64,
    words: SmallVec<[u64; 8]>,
}

impl Key {
    pub(crate) fn encode<Q: Serialize + ?Sized>(parts: &Q) -> Result<Self, Error> {
        KeyRef::encode(parts, |key| key.to_key())
            .map_err(|error| Error::Key(error.to_string().into()))
    }

    pub(crate) fn of_text(text: &str) -> Self {
        let mut encoder = Encoder(Buffer::new());
        encoder.bytes(kind::STR, text.as_bytes());
        KeyRef::finish(&mut encoder).to_key()
    }

    #[inline(always)]
    pub(crate) fn borrowed(&self) -> KeyRef<'_> {
        KeyRef { hash: self.hash, words: &self.words }
    }

    #[inline(always)]
    pub(crate) fn hash(&self) -> u64 {
        self.hash
    }

    pub(crate) fn words(&self) -> &[u64] {
        &self.words
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Seeded for each process, so these hashes never leave it.
static SEED: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);

pub(crate) fn local_hash(value: impl Hash) -> u64 {
    SEED.hash_one(value)
}

/// The hasher for maps whose keys carry their hash.
pub(crate) type Prehashed = BuildHasherDefault<PassThrough>;

#[derive(Default)]
pub(crate) struct PassThrough(u64);

impl Hasher for PassThrough {
    #[inline(always)]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = local_hash((self.0, bytes));
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// A notice names a key by its words.
impl Serialize for Key {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.words().serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Key {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(KeyRef::from_words(&Vec::deserialize(deserializer)?).to_key())
    }
}
