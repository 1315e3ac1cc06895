//! One thing that a value was made from, in the state in which it was read.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Tag, TagId, Tags, Target};

#[derive(Clone)]
pub(crate) struct Witness {
    /// It dies when this node learns that the thing has changed.
    pub(crate) tag: Arc<Tag>,
    /// Without one, only this node can tell whether it has.
    pub(crate) proof: Option<Proof>,
}

/// What Redis holds for as long as the thing is unchanged. The names are part of the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Proof {
    Token(u64),
    Entry { slot: Arc<str>, first_id: u64 },
    Snapshot { slot: Arc<str>, build: u64, position: u64 },
}

impl Witness {
    /// A tag, under the token that this node knows it by.
    pub(crate) fn of_tag(tag: &Arc<Tag>) -> Self {
        Self { tag: tag.clone(), proof: tag.token().map(|token| Proof::Token(token.sum)) }
    }

    /// The stored form: a list of pairs of a target and a proof, in MessagePack.
    pub(crate) fn encode_all(witnesses: &[Self]) -> Option<Vec<u8>> {
        let pairs =
            witnesses.iter().map(|witness| Some((&witness.tag.target, witness.proof.as_ref()?)));
        rmp_serde::to_vec(&pairs.collect::<Option<Vec<_>>>()?).ok()
    }

    /// The witnesses get this node's tags as they are now, so they must be checked with Redis afterwards.
    pub(crate) fn decode_all(bytes: &[u8], tags: &Tags) -> Option<Vec<Self>> {
        let pairs: Vec<(Target, Proof)> =
            if bytes.is_empty() { Vec::new() } else { rmp_serde::from_slice(bytes).ok()? };
        Some(
            pairs
                .into_iter()
                .map(|(target, proof)| Self { tag: tags.get(&target), proof: Some(proof) })
                .collect(),
        )
    }

    /// How an operator sees it. The tag of a whole cache comes with each of its entries, and is left out.
    pub(crate) fn describe(&self) -> Option<String> {
        let text = |key: &crate::key::Key| {
            if *key == crate::key::Key::any() { "*".into() } else { key.full_text() }
        };
        match &self.tag.target {
            Target::Entry(cache, key) => Some(format!("{cache}#{}", text(key))),
            Target::Tag(TagId::Named(tag)) => Some(format!("tag {}", text(tag))),
            Target::Preload(name) => Some(name.to_string()),
            Target::Tag(_) => None,
        }
    }
}
