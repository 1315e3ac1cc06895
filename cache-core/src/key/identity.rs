//! What tells two keys apart where serde does not: `skip`, `untagged` and `serialize_with` all lose
//! something that `Hash` keeps.

use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Deref, Range, RangeInclusive};
use std::sync::Arc;

use serde::Serialize;
use smallvec::SmallVec;

use super::canonical::short_word;

/// Records all that a key's `Hash` writes.
pub struct Identity(pub(super) SmallVec<u64, 96>);

/// Writes a key's identity.
pub type Identify<'a> = &'a dyn Fn(&mut Identity);

impl Identity {
    #[inline]
    pub(super) fn of(identify: Identify<'_>) -> Self {
        let mut identity = Self(SmallVec::new());
        identify(&mut identity);
        identity
    }

    pub(super) fn digest(words: &[u64]) -> [u64; 4] {
        let digest = super::digest(words);
        std::array::from_fn(|at| u64::from_le_bytes(digest.as_bytes().as_chunks().0[at]))
    }

    /// Adds a part whose type differs between calls, and so counts too.
    pub fn add_generic<T: KeyPart<M> + ?Sized, M>(&mut self, part: &T) {
        let name = std::any::type_name::<T>().trim_start_matches('&');
        if !is_plain(name) {
            name.hash(self);
            part.identify(self);
        }
    }

    /// Adds the items of a collection whose order is chance.
    fn add_unordered<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        identify: impl Fn(&T, &mut Self),
        address: impl Fn(&T) -> Option<[u8; 32]>,
    ) {
        // Each identity is tied to its item's address, or two items could swap theirs unseen.
        let digest = |item: T| {
            (address(&item), Self::digest(&Self::of(&|identity| identify(&item, identity)).0))
        };
        let mut digests: Vec<_> = items.map(digest).collect();
        digests.sort_unstable();
        self.write_usize(digests.len());
        self.0.extend(digests.into_iter().flat_map(|(_, identity)| identity));
    }
}

macro_rules! one_word {
    ($($method:ident($integer:ty))*) => {$(
        #[inline]
        fn $method(&mut self, n: $integer) {
            self.0.push(n as u64);
        }
    )*};
}

impl Hasher for Identity {
    one_word! {
        write_u8(u8) write_u16(u16) write_u32(u32) write_u64(u64) write_usize(usize)
        write_i8(i8) write_i16(i16) write_i32(i32) write_i64(i64) write_isize(isize)
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        let (words, tail) = bytes.as_chunks();
        self.0.push(bytes.len() as u64);
        for word in words {
            self.0.push(u64::from_le_bytes(*word));
        }
        if !tail.is_empty() {
            self.0.push(short_word(tail).swap_bytes() >> (64 - 8 * tail.len()));
        }
    }

    fn finish(&self) -> u64 {
        Self::digest(&self.0)[0]
    }
}

/// Whether serde sees all of any value of the type that has this name, so that it needs no identity.
pub fn is_plain(type_name: &str) -> bool {
    const PRIMITIVES: &str =
        "u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64 bool char str";
    const FROM_STD: &str = "String Vec VecDeque Option Box Arc Rc Cow Range RangeInclusive Duration \
        BTreeMap BTreeSet HashMap HashSet BinaryHeap RandomState";
    let is_in = |list: &str, word: &str| list.split_ascii_whitespace().any(|known| known == word);
    let paths = type_name.split(|c: char| !(c.is_alphanumeric() || matches!(c, '_' | ':' | '\'')));
    paths.filter(|path| path.starts_with(|c: char| c.is_alphabetic() || c == '_')).all(
        |path| match (path.split_once("::"), path.rsplit_once("::")) {
            (Some(("core" | "alloc" | "std", _)), Some((_, name))) => is_in(FROM_STD, name),
            (Some(("cache_core", _)), Some((_, name))) => matches!(name, "Part" | "Secret"),
            (Some(_), _) => path == "uuid::Uuid",
            (None, _) => is_in(PRIMITIVES, path),
        },
    )
}

/// What a key, or a part of one, must be besides `Serialize`.
///
/// It holds for every type that is `Hash`, and for std's floats, maps and sets and what contains
/// them. `Marker` is always inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a key, as it is not `Hash`",
    label = "this is part of the key",
    note = "add `#[derive(Hash)]`, so that what serde leaves out of it still tells calls apart",
    note = "or wrap it in `cache_core::BySerde`, if serde sees all that matters of it"
)]
pub trait KeyPart<Marker> {
    #[doc(hidden)]
    fn identify(&self, identity: &mut Identity);
}

/// The markers of [`KeyPart`], which keep its two implementations apart.
pub struct Hashed;
pub struct Walked<M>(PhantomData<M>);

#[diagnostic::do_not_recommend]
impl<T: Hash + ?Sized> KeyPart<Hashed> for T {
    #[inline]
    fn identify(&self, identity: &mut Identity) {
        self.hash(identity);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Unhashed<M> + ?Sized, M> KeyPart<Walked<M>> for T {
    fn identify(&self, identity: &mut Identity) {
        self.walk(identity);
    }
}

/// A type from std that is not `Hash`, as it is or because of what it holds.
pub trait Unhashed<Marker> {
    fn walk(&self, identity: &mut Identity);
}

macro_rules! unhashed {
    ($([$($generics:tt)*] $marker:ty, $type:ty => |$this:pat_param, $identity:pat_param| $walk:expr;)*) => {$(
        impl<$($generics)*> Unhashed<$marker> for $type {
            fn walk(&self, $identity: &mut Identity) {
                let $this = self;
                $walk
            }
        }
    )*};
}

fn address(item: &impl Serialize) -> Option<[u8; 32]> {
    super::digest_of(item, None)
}

unhashed! {
    [] (), f32 => |_, _| ();
    [] (), f64 => |_, _| ();
    [T: Unhashed<M> + ?Sized, M] M, &T => |this, identity| T::walk(this, identity);
    [T: Unhashed<M> + ?Sized, M] M, Box<T> => |this, identity| T::walk(this, identity);
    [T: Unhashed<M> + ?Sized, M] M, Arc<T> => |this, identity| T::walk(this, identity);
    [T: Unhashed<M>, M] M, Option<T> => |this, identity| this.iter().for_each(|item| item.walk(identity));
    [T: Unhashed<M>, M] M, [T] => |this, identity| this.iter().for_each(|item| item.walk(identity));
    [T: Unhashed<M>, M, const N: usize] M, [T; N] => |this, identity| this[..].walk(identity);
    [T: Unhashed<M>, M] M, Vec<T> => |this, identity| this[..].walk(identity);
    [T: Unhashed<M>, M] M, VecDeque<T> => |this, identity| this.iter().for_each(|item| item.walk(identity));
    [T: Unhashed<M>, M] M, Range<T> => |this, identity| [&this.start, &this.end].walk(identity);
    [T: Unhashed<M>, M] M, RangeInclusive<T> => |this, identity| [this.start(), this.end()].walk(identity);
    [K: Hash, V: Unhashed<M>, M] M, BTreeMap<K, V> => |this, identity| for (key, value) in this {
        key.hash(identity);
        value.walk(identity);
    };
    [T: Hash + Serialize, S] (), HashSet<T, S> => |this, identity| identity.add_unordered(this.iter(), Hash::hash, address);
    [T: Hash + Serialize] (), BinaryHeap<T> => |this, identity| identity.add_unordered(this.iter(), Hash::hash, address);
    [K: Hash + Serialize, V: KeyPart<M> + Serialize, S, M] M, HashMap<K, V, S> => |this, identity| {
        let identify = |(key, value): &(&K, &V), identity: &mut Identity| {
            key.hash(identity);
            V::identify(value, identity);
        };
        identity.add_unordered(this.iter(), identify, address);
    };
}

/// A tuple has one implementation for each place that its first part without `Hash` can have.
macro_rules! tuples {
    ([$($hashed:ident)*]) => {};
    ([$($hashed:ident)*] $first:ident $marker:ident $($later:ident $its:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($hashed: Hash,)* $first: Unhashed<$marker>, $marker, $($later: KeyPart<$its>, $its,)*>
            Unhashed<($marker, $($its,)*)> for ($($hashed,)* $first, $($later,)*)
        {
            fn walk(&self, identity: &mut Identity) {
                let ($($hashed,)* $first, $($later,)*) = self;
                $($hashed.hash(identity);)*
                $first.walk(identity);
                $($later.identify(identity);)*
            }
        }

        tuples!([$($hashed)* $first] $($later $its)*);
    };
}

tuples!([] A MA);
tuples!([] A MA B MB);
tuples!([] A MA B MB C MC);
tuples!([] A MA B MB C MC D MD);
tuples!([] A MA B MB C MC D MD E ME);
tuples!([] A MA B MB C MC D MD E ME F MF);

/// A key part that is not `Hash`, and of which serde sees all that matters.
///
/// Two values that serialize alike are then one key. So this is wrong for a type with `skip`,
/// `untagged` or anything else that hides a difference.
///
/// ```
/// use cache_core::{BySerde, cached};
///
/// #[derive(serde::Serialize)]
/// struct Area { latitude: f64, longitude: f64 }
///
/// #[cached(key = (BySerde(area) as BySerde<&Area>))]
/// async fn shops_near(area: &Area) -> Vec<u64> {
///     // Asks the database.
/// #   Vec::new()
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct BySerde<T>(pub T);

impl<T> Hash for BySerde<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl<T> Deref for BySerde<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
