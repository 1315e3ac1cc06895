use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;

use super::{Key, Secret};

fn key(parts: impl Serialize) -> Key {
    let key = Key::encode(&parts, None).unwrap();
    assert_eq!(
        super::Short::new().encode(&parts, None, &super::SEED, &mut None).unwrap().to_key(),
        key
    );
    assert!(super::OneWord::of(&parts, &super::SEED).is_none_or(|word| word.to_key() == key));
    key
}

#[derive(Serialize)]
struct UserId(u64);

#[derive(Serialize)]
struct OrgId(u64);

#[derive(Serialize)]
struct Filter {
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
enum Tree {
    Unit,
    Flag(bool),
    Number(i128),
    Text(String),
    Maybe(Option<Box<Tree>>),
    List(Vec<Tree>),
    Map(BTreeMap<Tree, Tree>),
}

impl Tree {
    fn random(rng: &mut fastrand::Rng, depth: u32) -> Self {
        let child = |rng: &mut fastrand::Rng| Self::random(rng, depth - 1);
        match rng.u8(..if depth == 0 { 4 } else { 7 }) {
            0 => Self::Unit,
            1 => Self::Flag(rng.bool()),
            2 => Self::Number(rng.i128(..) >> rng.choice([0, 63, 71, 72, 124]).unwrap()),
            3 => Self::Text(
                (0..rng.usize(..11))
                    .map(|_| rng.choice(['a', '\0', '\'', ',', '%', ')', '{']).unwrap())
                    .collect(),
            ),
            4 => Self::Maybe(rng.bool().then(|| Box::new(child(rng)))),
            5 => Self::List((0..rng.usize(..4)).map(|_| child(rng)).collect()),
            _ => Self::Map((0..rng.usize(..4)).map(|_| (child(rng), child(rng))).collect()),
        }
    }
}

#[test]
fn different_values_have_different_words_and_texts() {
    let mut rng = fastrand::Rng::with_seed(1);
    let trees: BTreeSet<Tree> = (0..30_000).map(|_| Tree::random(&mut rng, 3)).collect();
    let keys: HashSet<Key> = trees.iter().map(key).collect();
    let texts: HashSet<String> = keys.iter().map(Key::to_string).collect();
    assert!(keys.iter().all(|key| key.full_text().parse::<Key>().unwrap() == *key));
    assert!(trees.len() > 10_000);
    assert_eq!((keys.len(), texts.len()), (trees.len(), trees.len()));
    assert!(texts.iter().all(|text| text.len() <= 160 && !text.contains(['{', '}', ' '])));
}

#[test]
fn order_and_integer_width_do_not_matter() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let pairs: Vec<(u8, i16)> = (0..rng.u8(..100)).map(|n| (n, rng.i16(..))).collect();
        let hashed: HashMap<u8, i16> = pairs.iter().copied().collect();
        let sorted: BTreeMap<i64, i128> =
            pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        assert_eq!(key(&hashed), key(&sorted));

        let one: HashSet<_> = pairs.iter().collect();
        let other: HashSet<_> = pairs.iter().rev().collect();
        assert_eq!(key((1, vec![&one])), key((1, vec![&other])));
    }
}

#[test]
fn a_hash_set_has_no_order_behind_an_iterator() {
    struct AsTexts(std::collections::HashSet<u8>);

    impl Serialize for AsTexts {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(self.0.iter().map(u8::to_string))
        }
    }

    assert_eq!(key(AsTexts((0..50).collect())), key(AsTexts((0..50).collect())));
}

#[test]
fn look_alikes_stay_apart() {
    let keys = [
        key(("ab", "c")),
        key(("a", "bc")),
        key(("a:b", "c")),
        key(("a", "b:c")),
        key(None::<&str>),
        key("None"),
        key("none"),
        key(Some(None::<u8>)),
        key(""),
        key(()),
        key([0_u8; 0]),
        key("{}"),
        key("%7B%7D"),
        key(1),
        key("1"),
        key(1.0),
        key([1]),
        key(vec![1, 2]),
        key(vec![2, 1]),
        key(UserId(1)),
        key(OrgId(1)),
        key(Filter { min: Some(1), max: None }),
        key(Filter { min: None, max: Some(1) }),
        key("a".repeat(5000)),
        key("a".repeat(5001)),
    ];
    let texts: HashSet<String> = keys.iter().map(Key::to_string).collect();
    assert!(keys.iter().all(|key| key.full_text().parse::<Key>().unwrap() == *key));
    assert_eq!(texts.len(), keys.len());
    assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
}

/// Nodes of different releases must agree on these, or they miss each other's invalidations.
#[test]
fn the_stored_forms_are_pinned() {
    let map = HashMap::from([("b", -2), ("a", 1)]);
    assert_eq!(key(&map).address_words(), [0x0e, 0x106, 0x61, 0x100, 0x106, 0x62, 0x101, 0x0f]);
    assert_eq!(key(&map).to_string(), "map('a',1,'b',-2)");
    assert_eq!(
        key(("a b", Some(u64::MAX), UserId(7))).to_string(),
        "('a%20b',+18446744073709551615,UserId=7)"
    );
    assert_eq!(
        key(Secret("")).to_string(),
        "xaf1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"
    );
    assert_eq!(key("a".repeat(200)).to_string().len(), 65);
}

#[test]
fn an_operator_may_add_spaces_and_any_text_is_a_key_or_an_error() {
    assert_eq!(" ( \"a b\" , UserId = 7 ) ".parse::<Key>().unwrap(), key(("a b", UserId(7))));
    for bad in ["", "acme", "(1", "1)", "1 2", "'a", "x1", "xé", &"(".repeat(100_000)] {
        assert!(bad.parse::<Key>().is_err(), "{bad}");
    }
    let mut rng = fastrand::Rng::with_seed(5);
    let pieces = ["(", ")", "map", ",", "'", "=", "+", "x", "~", "1", "é", "%", " ", "_"];
    let texts = (0..50_000)
        .map(|_| (0..rng.u8(..8)).map(|_| rng.choice(pieces).unwrap()).collect::<String>());
    let shown: Vec<_> =
        texts.filter_map(|text| Some(text.parse::<Key>().ok()?.to_string())).collect();
    assert!(shown.len() > 100);
}

#[test]
fn a_hit_finds_the_same_key_on_either_side_of_its_buffer() {
    for len in 0..600 {
        let parts = ("x".repeat(len), 7, "y".repeat(len % 20));
        let identify = |identity: &mut super::Identity| std::hash::Hash::hash(&parts.2, identity);
        for identify in [None, Some(&identify as super::Identify<'_>)] {
            let (mut short, mut long) = (super::Short::new(), None);
            let of_hit = short.encode(&parts, identify, &super::SEED, &mut long).unwrap();
            assert_eq!(of_hit.to_key(), Key::encode(&parts, identify).unwrap(), "{len}");
        }
    }
}
