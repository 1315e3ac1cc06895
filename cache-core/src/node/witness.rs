//! One thing that a value was made from, in the state in which it was read.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Caveats, Tag, TagId, Tags, Target};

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

    /// The stored form, in MessagePack: a list of pairs of a target and a proof, and then the caveats
    /// if there are any. It is empty if there is neither.
    pub(crate) fn encode_all(witnesses: &[Self], caveats: Caveats) -> Option<Vec<u8>> {
        let caveats = Some(caveats).filter(|caveats| *caveats != Caveats::NONE);
        if witnesses.is_empty() && caveats.is_none() {
            return Some(Vec::new());
        }
        let pairs =
            witnesses.iter().map(|witness| Some((&witness.tag.target, witness.proof.as_ref()?)));
        let mut bytes = rmp_serde::to_vec(&pairs.collect::<Option<Vec<_>>>()?).ok()?;
        if let Some(caveats) = caveats {
            rmp_serde::encode::write(&mut bytes, &caveats).ok()?;
        }
        Some(bytes)
    }

    /// The witnesses get this node's tags as they are now, so they must be checked with Redis afterwards.
    pub(crate) fn decode_all(mut bytes: &[u8], tags: &Tags) -> Option<(Vec<Self>, Caveats)> {
        let pairs: Vec<(Target, Proof)> =
            if bytes.is_empty() { Vec::new() } else { rmp_serde::from_read(&mut bytes).ok()? };
        let caveats =
            if bytes.is_empty() { Caveats::NONE } else { rmp_serde::from_slice(bytes).ok()? };
        let witness = |(target, proof)| Self { tag: tags.get(&target), proof: Some(proof) };
        Some((pairs.into_iter().map(witness).collect(), caveats))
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sync::explore;

    #[test]
    fn the_stored_form_stays_as_it_is() {
        explore(1, || {
            let tags = Tags::new(0);
            let witnesses = [Witness {
                tag: tags.get(&Target::Preload("p".into())),
                proof: Some(Proof::Token(7)),
            }];
            let (list, second) = (
                &b"\x91\x92\x81\xa7Preload\xa1p\x81\xa5Token\x07"[..],
                Caveats::of_local_ttl(Duration::from_secs(1)),
            );
            for (caveats, bytes) in
                [(Caveats::NONE, list.to_vec()), (second, [list, b"\x92\xcd\x03\xe8\xc2"].concat())]
            {
                assert_eq!(Witness::encode_all(&witnesses, caveats).unwrap(), bytes);
                let (read, its_caveats) = Witness::decode_all(&bytes, &tags).unwrap();
                assert_eq!((&read[0].proof, its_caveats), (&witnesses[0].proof, caveats));
                // A node that knows no caveats reads the list alone.
                assert!(rmp_serde::from_slice::<Vec<(Target, Proof)>>(&bytes).is_ok());
            }
        });
    }
}
