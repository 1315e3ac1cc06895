//! Keys: one canonical form for the local tier, for Redis and for notices.
//!
//! A key's *address* is what serde sees of it. That is the same in every build, so invalidations go
//! by it. Its *identity* is what its `Hash` writes, which tells apart keys that serde cannot.

pub(crate) mod canonical;
mod identity;
mod lookup;
mod parse;
mod secret;
mod short;
#[cfg(test)]
mod tests;
mod text;

use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use serde::Serialize;
use smallvec::SmallVec;

use self::canonical::{EncodeError, Encoder, Sink, kind};
pub use self::identity::{BySerde, Hashed, Identify, Identity, KeyPart, is_plain};
pub use self::lookup::Lookup;
pub use self::secret::Secret;
pub(crate) use self::short::Short;
use crate::Error;
use crate::simple::{Simple, as_simple};

/// A key is built on the stack up to this length, 1 KiB. A longer one becomes its digest.
const MAX_WORDS: usize = 128;

/// Where a key of any length is built.
pub(crate) struct Buffer {
    words: SmallVec<u64, { 2 * MAX_WORDS }>,
    /// How the items of ordered maps stood before they were sorted. It is part of the identity.
    order: Vec<u64>,
}

impl Buffer {
    fn new() -> Self {
        Self { words: SmallVec::new(), order: Vec::new() }
    }
}

impl Sink for Buffer {
    const IS_KEY: bool = true;

    #[inline(always)]
    fn push(&mut self, word: u64) {
        self.words.push(word);
    }

    #[inline]
    fn extend(&mut self, words: &[[u8; 8]]) {
        self.words.extend(words.iter().map(|word| u64::from_le_bytes(*word)));
    }

    fn position(&self) -> usize {
        self.words.len()
    }

    fn sort(&mut self, starts: &[usize], order_is_chance: bool) {
        let Some(&first) = starts.first() else { return };
        let unsorted = SmallVec::<u64, MAX_WORDS>::from(&self.words[first..]);
        let ends = starts[1..].iter().copied().chain([self.words.len()]);
        let items =
            starts.iter().zip(ends).map(|(start, end)| &unsorted[start - first..end - first]);
        let mut items: SmallVec<(&[u64], u64), 32> = items.zip(0..).collect();
        if !items.is_sorted() {
            items.sort_unstable();
            if !order_is_chance {
                self.order.push(first as u64);
                self.order.extend(items.iter().map(|(_, position)| position));
            }
        }
        self.words.truncate(first);
        for (item, _) in items {
            self.words.extend_from_slice_copy(item);
        }
    }
}

/// A borrowed key, with its hash.
#[derive(Clone, Copy)]
pub(crate) struct KeyRef<'a> {
    pub(crate) hash: u64,
    pub(crate) words: &'a [u64],
}

impl<'a> KeyRef<'a> {
    #[inline(never)]
    fn encode<Q: Serialize + ?Sized>(
        parts: &Q,
        identify: Option<Identify<'_>>,
        encoder: &'a mut Encoder<Buffer>,
    ) -> Result<Self, EncodeError> {
        parts.serialize(&mut *encoder)?;
        Ok(Self::finish(encoder, identify))
    }

    fn finish(encoder: &'a mut Encoder<Buffer>, identify: Option<Identify<'_>>) -> Self {
        if encoder.0.words.len() > MAX_WORDS {
            let digest = digest(&encoder.0.words);
            encoder.0.words.clear();
            encoder.bytes(kind::DIGEST, digest.as_bytes());
        }
        let Buffer { words, order } = &mut encoder.0;
        if let Some(identify) = identify {
            let mut identity = Identity::of(identify);
            identity.0.extend_from_slice_copy(order);
            if identity.0.len() > MAX_WORDS {
                identity.0 = Identity::digest(&identity.0).into_iter().collect();
            }
            if !identity.0.is_empty() {
                words.insert(0, canonical::header(kind::IDENTITY, words.len() as u64));
                words.extend_from_slice_copy(&identity.0);
            }
        }
        Self::from_words(words)
    }

    #[inline(always)]
    pub(crate) fn from_words(words: &'a [u64]) -> Self {
        Self::with_seed(words, &SEED)
    }

    #[inline(always)]
    fn with_seed(words: &'a [u64], seed: &Seed) -> Self {
        let mut hasher = seed.0.build_hasher();
        match words {
            [word] => hasher.write_u64(*word),
            // The hasher takes two words for one multiplication, and a call for a slice.
            _ if words.len() <= 12 => {
                let (pairs, rest) = words.as_chunks();
                for [low, high] in pairs {
                    hasher.write_u128(u128::from(*high) << 64 | u128::from(*low));
                }
                rest.iter().for_each(|word| hasher.write_u64(*word));
            }
            _ => u64::hash_slice(words, &mut hasher),
        }
        Self { hash: hasher.finish(), words }
    }

    pub(crate) fn to_key(self) -> Key {
        let words = match self.words {
            [word] => Words::One(*word),
            words => Words::Many(words.into()),
        };
        Key { hash: self.hash, words }
    }
}

/// A key of one word, as most ids are.
#[derive(Clone, Copy)]
pub(crate) struct OneWord {
    pub(crate) hash: u64,
    pub(crate) word: u64,
}

impl OneWord {
    /// The key of an integer that fits a header, found without a buffer.
    #[inline(always)]
    pub(crate) fn of<Q: Serialize + ?Sized>(key: &Q, seed: &Seed) -> Option<Self> {
        let Simple::Natural(n @ ..canonical::SMALL) = as_simple(key)? else { return None };
        let word = canonical::header(kind::UINT, n);
        Some(Self { hash: KeyRef::with_seed(&[word], seed).hash, word })
    }

    #[inline(always)]
    pub(crate) fn to_key(self) -> Key {
        Key { hash: self.hash, words: Words::One(self.word) }
    }
}

fn digest(words: &[u64]) -> blake3::Hash {
    let bytes: SmallVec<[u8; 8], MAX_WORDS> = words.iter().map(|word| word.to_le_bytes()).collect();
    blake3::hash(bytes.as_flattened())
}

/// The words of a key: its address, or a header, its address and its identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Words {
    One(u64),
    Many(Arc<[u64]>),
}

impl Words {
    #[inline(always)]
    pub(crate) fn as_slice(&self) -> &[u64] {
        match self {
            Self::One(word) => std::slice::from_ref(word),
            Self::Many(words) => words,
        }
    }
}

/// A key's address, and its identity if it has one.
#[inline]
pub(crate) fn split(words: &[u64]) -> (&[u64], Option<&[u64]>) {
    if let [header, rest @ ..] = words
        && *header as u8 == kind::IDENTITY
        && let Some((address, identity)) = rest.split_at_checked((header >> 8) as usize)
    {
        return (address, Some(identity));
    }
    (words, None)
}

/// An owned key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) hash: u64,
    pub(crate) words: Words,
}

impl Key {
    #[inline]
    pub(crate) fn encode<Q: Serialize + ?Sized>(
        parts: &Q,
        identify: Option<Identify<'_>>,
    ) -> Result<Self, Error> {
        match OneWord::of(parts, &SEED) {
            Some(word) if identify.is_none() => Ok(word.to_key()),
            _ => Self::encode_long(parts, identify),
        }
    }

    #[inline(never)]
    fn encode_long<Q: Serialize + ?Sized>(
        parts: &Q,
        identify: Option<Identify<'_>>,
    ) -> Result<Self, Error> {
        match KeyRef::encode(parts, identify, &mut Encoder(Buffer::new())) {
            Ok(key) => Ok(key.to_key()),
            Err(error) => Err(Error::Key(error.to_string().into())),
        }
    }

    pub(crate) fn of_text(text: &str) -> Self {
        let mut encoder = Encoder(Buffer::new());
        encoder.bytes(kind::STR, text.as_bytes());
        KeyRef::finish(&mut encoder, None).to_key()
    }

    /// A key that nothing serializes to. It stands for every key.
    pub(crate) fn any() -> Self {
        KeyRef::from_words(&[kind::END.into()]).to_key()
    }

    #[inline(always)]
    pub(crate) fn borrowed(&self) -> KeyRef<'_> {
        KeyRef { hash: self.hash, words: self.words.as_slice() }
    }

    pub(crate) fn address_words(&self) -> &[u64] {
        split(self.words.as_slice()).0
    }

    /// The key without its identity.
    pub(crate) fn address(&self) -> Self {
        match split(self.words.as_slice()) {
            (address, Some(_)) => KeyRef::from_words(address).to_key(),
            (_, None) => self.clone(),
        }
    }

    #[inline]
    pub(crate) fn address_hash(&self) -> u64 {
        #[inline(never)]
        fn hash(address: &[u64]) -> u64 {
            KeyRef::from_words(address).hash
        }

        match split(self.words.as_slice()) {
            (address, Some(_)) => hash(address),
            (_, None) => self.hash,
        }
    }

    pub(crate) fn identity(&self) -> Option<blake3::Hash> {
        split(self.words.as_slice()).1.map(digest)
    }
}

/// A cryptographic digest of a value's address and identity.
pub(crate) fn digest_of<Q: Serialize + ?Sized>(
    value: &Q,
    identify: Option<Identify<'_>>,
) -> Option<[u8; 32]> {
    Some(digest(KeyRef::encode(value, identify, &mut Encoder(Buffer::new())).ok()?.words).into())
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Seeded for each process, so these hashes never leave it.
static SEED: LazyLock<Seed> = LazyLock::new(|| Seed(Default::default()));

/// The process's seed. A hit goes by a copy, which spares it the check that the `static` is set.
#[derive(Clone)]
pub(crate) struct Seed(foldhash::fast::RandomState);

impl Seed {
    pub(crate) fn of_process() -> Self {
        SEED.clone()
    }
}

pub(crate) fn local_hash(value: impl Hash) -> u64 {
    SEED.0.hash_one(value)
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
        self.address_words().serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Key {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(KeyRef::from_words(&Vec::deserialize(deserializer)?).to_key())
    }
}
