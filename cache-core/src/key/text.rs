//! A key as it reads in Redis: `7`, `('acme',3)`, `UserId=7`.

use std::fmt::{self, Display, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::canonical::kind;
use super::{Key, digest};

/// A longer text is replaced by the key's digest.
const MAX_LEN: usize = 160;

/// What a string may not show as it is. That includes braces, which Cluster reads.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b':')
    .remove(b'/')
    .remove(b'@')
    .remove(b'=');
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');

impl Key {
    /// The text, however long it is.
    pub(crate) fn full_text(&self) -> String {
        let mut text = String::new();
        let _ = write_words(self.address_words(), &mut text);
        text
    }

    /// The string that it was made of, unless it is another kind of key.
    pub(crate) fn as_text(&self) -> Option<String> {
        let mut words = self.address_words().iter().copied();
        let header = words.next().filter(|header| *header as u8 == kind::STR)?;
        String::from_utf8(bytes(&mut words, header >> 8)).ok()
    }

    /// Whether this is a digest, which is how Redis names a long key.
    pub(crate) fn is_digest(&self) -> bool {
        self.address_words().first().is_some_and(|header| *header as u8 == kind::DIGEST)
    }

    /// Whether this is the address `other`, or the digest that Redis has for it.
    pub(crate) fn stands_for(&self, other: &Self) -> bool {
        self == other || self.is_digest() && self.to_string() == other.to_string()
    }

    /// Appends a text that no other key has.
    pub(crate) fn write_text(&self, out: &mut String) {
        let start = out.len();
        if write_words(self.address_words(), out).is_err() || out.len() - start > MAX_LEN {
            out.truncate(start);
            out.push('~');
            out.push_str(&digest(self.address_words()).to_hex());
        }
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write_text(&mut text);
        f.write_str(&text)
    }
}

fn write_words(words: &[u64], out: &mut String) -> fmt::Result {
    let mut words = words.iter().copied();
    let mut after_item = false;
    while let Some(header) = words.next() {
        let (kind, small) = (header as u8, header >> 8);
        if after_item && kind != kind::END {
            out.push(',');
        }
        after_item = !matches!(kind, kind::NAME | kind::SOME | kind::SEQ | kind::MAP);
        match kind {
            kind::UINT => out.push_str(itoa::Buffer::new().format(small)),
            kind::NEGATIVE => write!(out, "{}", !i128::from(small))?,
            kind::WIDE_UINT => write!(out, "{}", wide(&mut words)?)?,
            kind::WIDE_NEGATIVE => write!(out, "{}", !(wide(&mut words)? as i128))?,
            kind::FLOAT => write!(out, "{:?}", f64::from_bits(words.next().ok_or(fmt::Error)?))?,
            kind::BOOL => write!(out, "{}", small != 0)?,
            kind::STR => write!(out, "'{}'", percent_encode(&bytes(&mut words, small), ESCAPED))?,
            kind::NAME => {
                write!(out, "{}=", percent_encode(&bytes(&mut words, small), ESCAPED_IN_NAMES))?
            }
            kind::BYTES | kind::DIGEST => {
                out.push(if kind == kind::BYTES { 'x' } else { '~' });
                bytes(&mut words, small).iter().try_for_each(|byte| write!(out, "{byte:02x}"))?;
            }
            kind::UNIT => out.push('_'),
            kind::NONE => out.push_str("none"),
            kind::SOME => out.push('+'),
            kind::SEQ => out.push('('),
            kind::MAP => out.push_str("map("),
            kind::END => out.push(')'),
            _ => return Err(fmt::Error),
        }
    }
    Ok(())
}

fn wide(words: &mut impl Iterator<Item = u64>) -> Result<u128, fmt::Error> {
    let (low, high) = words.next().zip(words.next()).ok_or(fmt::Error)?;
    Ok(u128::from(high) << 64 | u128::from(low))
}

fn bytes(words: &mut impl Iterator<Item = u64>, len: u64) -> Vec<u8> {
    let len = len as usize;
    let mut bytes: Vec<u8> = words.take(len.div_ceil(8)).flat_map(u64::to_le_bytes).collect();
    bytes.truncate(len);
    bytes
}
