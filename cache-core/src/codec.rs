//! Values as bytes: named MessagePack in an envelope that detects damage and changes of shape.
//!
//! | Bytes | Content |
//! |---|---|
//! | 1 | [`FORMAT`] |
//! | 4 | CRC-32 of the rest, little-endian |
//! | 8 | the value's [`shape`], little-endian |
//! | rest | MessagePack |

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::glance::{Glance, glance};
use crate::key::canonical::{EncodeError, Encoder, Sink};

const FORMAT: u8 = 1;
/// A value that is nested more deeply is a miss, rather than a risk to the stack.
const MAX_DEPTH: usize = 128;

/// What the engine needs from serde, without its bounds.
pub(crate) struct Codec<V> {
    pub(crate) encode: fn(&V) -> Result<Vec<u8>, Error>,
    pub(crate) decode: fn(&[u8]) -> Option<V>,
    pub(crate) is_none: fn(&V) -> bool,
}

impl<V> Clone for Codec<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Codec<V> {}

impl<V: Serialize + DeserializeOwned> Codec<V> {
    pub(crate) fn new() -> Self {
        Self { encode, decode, is_none }
    }
}

pub(crate) fn encode<V: Serialize>(value: &V) -> Result<Vec<u8>, Error> {
    let unfit = |error: &dyn std::error::Error| Error::Value(error.to_string().into());
    let mut bytes = Vec::with_capacity(256);
    bytes.extend([FORMAT, 0, 0, 0, 0]);
    bytes.extend(shape(value).map_err(|error| unfit(&error))?.to_le_bytes());
    rmp_serde::encode::write_named(&mut bytes, value).map_err(|error| unfit(&error))?;
    let crc = crc32fast::hash(&bytes[5..]);
    bytes[1..5].copy_from_slice(&crc.to_le_bytes());
    Ok(bytes)
}

/// The value that was encoded, or `None`; never another value.
pub(crate) fn decode<V: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<V> {
    let (crc, rest) = bytes.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    if crc32fast::hash(rest) != u32::from_le_bytes(*crc) {
        return None;
    }
    let (written, payload) = rest.split_first_chunk()?;
    let mut reader = rmp_serde::Deserializer::from_read_ref(payload);
    reader.set_max_depth(MAX_DEPTH);
    let value = V::deserialize(&mut reader).ok()?;
    (shape(&value).ok()? == u64::from_le_bytes(*written)).then_some(value)
}

/// A sum over all that serde sees of a value, in any order.
///
/// It tells apart what MessagePack does not: `Some(None)` from `None`, one variant of an untagged
/// enum from another, and a field that is `None` from one that the writer did not have.
fn shape<V: Serialize>(value: &V) -> Result<u64, EncodeError> {
    struct Sum(u64);

    impl Sink for Sum {
        const IS_KEY: bool = false;

        #[inline(always)]
        fn push(&mut self, word: u64) {
            let wide = u128::from(word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
            self.0 = self.0.wrapping_add(wide as u64 ^ (wide >> 64) as u64);
        }
    }

    let mut encoder = Encoder(Sum(0));
    value.serialize(&mut encoder)?;
    Ok(encoder.0.0)
}

/// Whether `value` is a `None`, through any `Arc` or `Box`.
fn is_none<V: Serialize>(value: &V) -> bool {
    glance(value) == Some(Glance::None)
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};
    use std::sync::Arc;

    use serde::Deserialize;

    use super::*;

    fn reread<A: Serialize, B: Serialize + DeserializeOwned>(value: &A) -> Option<B> {
        decode(&encode(value).unwrap())
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Old {
        id: u32,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        id: u32,
        email: Option<String>,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Renamed {
        no: Option<u32>,
    }

    #[test]
    fn another_shape_is_a_miss() {
        assert_eq!(reread::<_, New>(&Old { id: 1 }), None);
        assert_eq!(reread::<_, Old>(&New { id: 1, email: None }), None);
        assert_eq!(reread::<_, Renamed>(&Old { id: 1 }), None);
        assert_eq!(reread::<_, Option<Option<u8>>>(&Some(None::<u8>)), None);
    }

    #[test]
    fn collections_without_order_come_back() {
        let value: HashMap<u32, HashSet<u32>> = (0..50).map(|n| (n, (0..n).collect())).collect();
        assert_eq!(reread(&value), Some(value));
    }

    #[test]
    fn any_flipped_bit_or_cut_is_a_miss() {
        let bytes = encode(&New { id: 7, email: Some("a@example.com".into()) }).unwrap();
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode::<New>(&damaged), None);
            assert_eq!(decode::<New>(&bytes[..bit / 8]), None);
        }
    }

    #[test]
    fn arbitrary_bytes_under_a_valid_checksum_never_panic_or_allocate_much() {
        #[derive(Serialize, Deserialize)]
        #[serde(untagged)]
        enum Loose {
            Known(New),
            Other(serde_json::Value),
        }

        let mut rng = fastrand::Rng::with_seed(6);
        // The markers of lists, maps, strings and extensions of up to 4 GiB.
        let byte = |rng: &mut fastrand::Rng| {
            [rng.u8(..), 0xdd, 0xdf, 0xdb, 0xc6, 0xc9, 0x91, 0x81, 0xff][rng.usize(..9)]
        };
        let mut payloads: Vec<Vec<u8>> =
            (0..3000).map(|_| (0..rng.u8(..40)).map(|_| byte(&mut rng)).collect()).collect();
        payloads.extend([vec![0x91; 1 << 20], [0xdd, 0xff, 0xff, 0xff, 0xff].repeat(5000)]);
        for payload in payloads {
            let rest = [&[0; 8][..], &payload].concat();
            let bytes = [&[FORMAT][..], &crc32fast::hash(&rest).to_le_bytes(), &rest].concat();
            let used = allocation_counter::measure(|| {
                assert!(
                    decode::<Loose>(&bytes).is_none()
                        && decode::<(String, Vec<u64>)>(&bytes).is_none()
                );
                assert!(decode::<HashMap<String, Vec<String>>>(&bytes).is_none());
            });
            // Serde reserves at most 1 MiB for a length that it is told.
            assert!(used.bytes_max <= (MAX_DEPTH as u64 + 2) << 20, "{}", used.bytes_max);
        }
    }

    #[test]
    fn only_none_is_none() {
        assert!(is_none(&None::<u8>) && is_none(&Arc::new(None::<u8>)));
        assert!(!is_none(&Some(None::<u8>)) && !is_none(&()) && !is_none(&0) && !is_none(&[0; 0]));
    }
}
