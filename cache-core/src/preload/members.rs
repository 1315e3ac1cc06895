//! The items of a set as it was loaded, and their stored form.

use std::any::TypeId;
use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

use foldhash::HashSet;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{Codec, Unreadable, Unshareable, compare_by_eq};

/// What a [`PreloadedSet`](super::PreloadedSet) can hold. Integers get a compact form.
pub trait Member: Eq + Hash + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Eq + Hash + Serialize + DeserializeOwned + Send + Sync + 'static> Member for T {}

pub(crate) enum Members<T> {
    /// Integers that lie close together: one bit for each from `first` on.
    Dense {
        first: u64,
        bits: Box<[u64]>,
        len: usize,
    },
    Sparse(HashSet<u64>),
    /// The word is part of the stored format.
    Other((String, HashSet<T>)),
}

fn is_integer<T: 'static>() -> bool {
    [TypeId::of::<u64>(), TypeId::of::<i64>(), TypeId::of::<u32>(), TypeId::of::<i32>()]
        .contains(&TypeId::of::<T>())
}

/// The value of an integer, or of a borrowed form of one. Those must hash as the integer does.
#[inline]
pub(super) fn integer<Q: Hash + ?Sized>(value: &Q) -> u64 {
    struct Catch(u64);

    impl Hasher for Catch {
        fn write_u64(&mut self, n: u64) {
            self.0 = n;
        }

        fn write_u32(&mut self, n: u32) {
            self.0 = n.into();
        }

        fn write_i32(&mut self, n: i32) {
            self.0 = n as u64;
        }

        fn write(&mut self, _: &[u8]) {}

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut catch = Catch(0);
    value.hash(&mut catch);
    catch.0
}

impl<T: Member> Members<T> {
    pub(super) fn new(items: Vec<T>) -> Self {
        if !is_integer::<T>() {
            return Self::Other(("items".into(), items.into_iter().collect()));
        }
        Self::of_integers(&items.into_iter().map(|item| integer(&item)).collect::<Vec<_>>())
    }

    pub(super) fn of_integers(ids: &[u64]) -> Self {
        let (first, last) =
            ids.iter().fold((u64::MAX, 0), |(first, last), id| (first.min(*id), last.max(*id)));
        Self::within(first, last, ids.len(), ids.iter().copied())
    }

    /// Leaves out any id that is far outside the bounds.
    fn within(first: u64, last: u64, count: usize, ids: impl Iterator<Item = u64>) -> Self {
        let words = last.saturating_sub(first) / 64 + 1;
        // Up to about the size of a hash set.
        if words > 2 * count as u64 {
            let mut sparse = HashSet::with_capacity_and_hasher(count, Default::default());
            sparse.extend(ids);
            return Self::Sparse(sparse);
        }
        let mut bits = vec![0_u64; words as usize];
        for offset in ids.map(|id| id.wrapping_sub(first)) {
            if let Some(word) = bits.get_mut((offset / 64) as usize) {
                *word |= 1 << (offset % 64);
            }
        }
        Self::Dense {
            first,
            len: bits.iter().map(|word| word.count_ones() as usize).sum(),
            bits: bits.into(),
        }
    }

    #[inline]
    pub(super) fn contains<Q: Eq + Hash + ?Sized>(&self, item: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        match self {
            Self::Dense { first, bits, .. } => {
                let offset = integer(item).wrapping_sub(*first);
                usize::try_from(offset / 64)
                    .ok()
                    .and_then(|at| bits.get(at))
                    .is_some_and(|word| word >> (offset % 64) & 1 == 1)
            }
            Self::Sparse(ids) => ids.contains(&integer(item)),
            Self::Other((_, items)) => items.contains(item),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Dense { len, .. } => *len,
            Self::Sparse(ids) => ids.len(),
            Self::Other((_, items)) => items.len(),
        }
    }

    /// The items in no order, if they are integers.
    pub(super) fn integers(&self) -> Option<Vec<u64>> {
        let mut ids = Vec::new();
        match self {
            Self::Other(_) => return None,
            Self::Sparse(sparse) => ids.extend(sparse),
            Self::Dense { first, bits, len } => {
                ids.reserve(*len);
                for (at, mut word) in (0_u64..).zip(bits.iter().copied()) {
                    while word != 0 {
                        ids.push(first + at * 64 + u64::from(word.trailing_zeros()));
                        word &= word - 1;
                    }
                }
            }
        }
        Some(ids)
    }

    /// Integers travel as the gaps between them, which take a byte each where they lie close.
    pub(super) fn encode(&self) -> Result<Vec<u8>, Unshareable> {
        if let Self::Other(items) = self {
            return Self::items_codec().encode(items);
        }
        let mut ids = self.integers().unwrap_or_default();
        ids.sort_unstable();
        let (first, last) = (ids.first().copied().unwrap_or(0), ids.last().copied().unwrap_or(0));
        let (mut gaps, mut previous) = (Vec::with_capacity(ids.len()), first);
        for id in &ids {
            // Writing to a `Vec` cannot fail.
            let _ = rmp::encode::write_uint(&mut gaps, id - std::mem::replace(&mut previous, *id));
        }
        Gaps::codec().encode(&Gaps { first, last, count: ids.len() as u64, gaps })
    }

    fn items_codec() -> Codec {
        let mut codec = Codec::new::<(String, HashSet<T>)>();
        codec.compare = Some(compare_by_eq::<(String, HashSet<T>)>);
        codec
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        if is_integer::<T>() {
            Self::of_gaps(Gaps::codec().decode_as(bytes)?).ok_or(Unreadable::Damaged)
        } else {
            Self::items_codec().decode_as(bytes).map(Self::Other)
        }
    }

    fn of_gaps(Gaps { first, last, count, gaps }: Gaps) -> Option<Self> {
        let (count, mut rest, mut id) =
            (usize::try_from(count).ok().filter(|count| *count <= gaps.len())?, &gaps[..], first);
        let ids = std::iter::from_fn(|| {
            let gap = match rest {
                // In MessagePack, a small number is itself.
                [small @ ..0x80, after @ ..] => {
                    rest = after;
                    u64::from(*small)
                }
                _ => rmp::decode::read_int(&mut rest).ok()?,
            };
            id = id.checked_add(gap)?;
            Some(id)
        });
        Some(Self::within(first, last, count, ids)).filter(|members| members.len() == count)
    }
}

/// Sorted integers, each as the MessagePack of its distance from the one before.
#[derive(Serialize, serde::Deserialize)]
struct Gaps {
    first: u64,
    last: u64,
    count: u64,
    #[serde(with = "serde_bytes")]
    gaps: Vec<u8>,
}

impl Gaps {
    fn codec() -> Codec {
        let mut codec = Codec::new::<Self>();
        codec.is_faithful = true;
        codec
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spread_of_ids_survives_the_trip() {
        let mut rng = fastrand::Rng::with_seed(4);
        for round in 0..300 {
            let span = u64::MAX >> rng.u32(..64);
            let base = [0, u64::MAX - span, rng.u64(..=u64::MAX - span)][round % 3];
            let ids: Vec<u64> = (0..rng.usize(..200)).map(|_| base + rng.u64(..=span)).collect();
            let expected: HashSet<u64> = ids.iter().copied().collect();
            let members =
                Members::<u64>::decode(&Members::new(ids.clone()).encode().unwrap()).unwrap();
            assert_eq!(members.len(), expected.len());
            for probe in ids
                .iter()
                .flat_map(|id| [id.wrapping_sub(1), *id, id.wrapping_add(1)])
                .chain([0, u64::MAX])
            {
                assert_eq!(members.contains(&probe), expected.contains(&probe));
            }
        }
    }

    #[test]
    fn arbitrary_gaps_never_panic_or_allocate_more_than_their_size_accounts_for() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..20_000 {
            let [first, last, count] = [(); 3].map(|()| rng.u64(..) >> rng.u32(..64));
            let gaps = (0..rng.u8(..20)).map(|_| rng.u8(..)).collect();
            let bytes = Gaps::codec().encode(&Gaps { first, last, count, gaps }).unwrap();
            assert!(
                allocation_counter::measure(|| drop(Members::<u64>::decode(&bytes))).bytes_max
                    < 4096
            );
        }
    }

    #[test]
    fn signed_ids_and_other_types_work() {
        let signed = Members::new(vec![-3_i32, 0, 7]);
        assert!(signed.contains(&-3) && signed.contains(&7) && !signed.contains(&3));
        let bytes = Members::new(vec!["a".to_owned()]).encode().unwrap();
        let names = Members::<String>::decode(&bytes).unwrap();
        assert!(names.contains("a") && !names.contains("b"));
        assert!(Members::<u64>::decode(&Members::new(vec![1_u16, 2]).encode().unwrap()).is_err());
    }
}
