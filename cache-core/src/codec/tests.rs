use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;

use super::*;

trait Portable: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<V: Serialize + DeserializeOwned + Send + Sync + 'static> Portable for V {}

fn encode<V: Portable>(value: &V) -> Result<Vec<u8>, Unshareable> {
    Codec::new::<V>().encode(value)
}

fn decode<V: Portable>(bytes: &[u8]) -> Option<V> {
    Some(*Codec::new::<V>().decode(bytes).ok()?.downcast().unwrap())
}

fn reread<A: Portable, B: Portable>(value: &A) -> Option<B> {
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
    assert!(matches!(encode(&Some(None::<u8>)), Err(Unshareable::Altered(_))));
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
        let bytes =
            [&[Format::MessagePack as u8][..], &crc32fast::hash(&rest).to_le_bytes(), &rest]
                .concat();
        let used = allocation_counter::measure(|| {
            assert!(
                decode::<Loose>(&bytes).is_none() && decode::<(String, Vec<u64>)>(&bytes).is_none()
            );
            assert!(decode::<HashMap<String, Vec<String>>>(&bytes).is_none());
        });
        // Serde reserves at most 1 MiB for a length that it is told.
        assert!(used.bytes_max <= (MAX_DEPTH as u64 + 2) << 20, "{}", used.bytes_max);
    }
}

#[test]
fn only_none_is_none() {
    fn is_none<V: Serialize>(value: &V) -> bool {
        crate::simple::as_simple(value) == Some(crate::simple::Simple::None)
    }

    assert!(is_none(&None::<u8>) && is_none(&Arc::new(None::<u8>)));
    assert!(!is_none(&Some(None::<u8>)) && !is_none(&()) && !is_none(&0) && !is_none(&[0; 0]));
}

#[test]
fn a_size_is_about_what_the_value_holds() {
    fn size<V: Portable>(value: V) -> usize {
        Codec::new::<V>().measure(&value)
    }

    for size in
        [size(vec![0_u8; 100_000]), size("x".repeat(100_000)), size(vec![vec![0_u64; 500]; 25])]
    {
        assert!((95_000..105_000).contains(&size), "{size}");
    }
}
