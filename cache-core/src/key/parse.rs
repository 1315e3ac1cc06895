//! A key from the text that an operator types. It is the inverse of `text.rs`.

use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::Serializer;

use super::canonical::{Encoder, kind};
use super::{Buffer, Key, KeyRef};
use crate::Error;

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut encoder = Encoder(Buffer::new());
        match item(text, &mut encoder, 0) {
            Some(rest) if rest.trim().is_empty() => Ok(KeyRef::finish(&mut encoder, None).to_key()),
            _ => Err(Error::Key("write it like `7`, `'text'`, `('acme',3)` or `UserId=7`".into())),
        }
    }
}

/// Encodes the item that `text` starts with, and gives what follows it.
fn item<'a>(text: &'a str, out: &mut Encoder<Buffer>, depth: u8) -> Option<&'a str> {
    let (text, depth) = (text.trim_start(), depth.checked_add(1)?);
    let decoded = |text| percent_decode_str(text).collect::<Vec<u8>>();
    if let Some(quote) = text.chars().next().filter(|first| matches!(first, '\'' | '"')) {
        let (string, rest) = text[1..].split_once(quote)?;
        out.bytes(kind::STR, &decoded(string));
        return Some(rest);
    } else if let Some(rest) = text.strip_prefix('+') {
        out.header(kind::SOME, 0);
        return item(rest, out, depth);
    }
    let (word, rest) = text.split_at(text.find([',', '(', ')', '=']).unwrap_or(text.len()));
    match (word.trim(), rest.chars().next()) {
        (name, Some('=')) => {
            out.bytes(kind::NAME, &decoded(name));
            item(&rest[1..], out, depth)
        }
        (word @ ("" | "map"), Some('(')) => {
            out.header(if word.is_empty() { kind::SEQ } else { kind::MAP }, 0);
            let mut rest = rest[1..].trim_start();
            while !rest.starts_with(')') {
                rest = item(rest, out, depth)?.trim_start();
                rest =
                    rest.strip_prefix(',').or(rest.starts_with(')').then_some(rest))?.trim_start();
            }
            out.header(kind::END, 0);
            Some(&rest[1..])
        }
        (word, _) => scalar(word, out).map(|()| rest),
    }
}

fn scalar(word: &str, out: &mut Encoder<Buffer>) -> Option<()> {
    let hex = |digits: &str| -> Option<Vec<u8>> {
        (0..digits.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok())
            .collect()
    };
    match (word, word.split_at_checked(1)?) {
        ("_", _) => out.serialize_unit().ok(),
        ("none", _) => out.serialize_none().ok(),
        ("true" | "false", _) => out.serialize_bool(word == "true").ok(),
        (_, ("x", digits)) => out.serialize_bytes(&hex(digits)?).ok(),
        (_, ("~", digits)) => hex(digits).map(|digest| out.bytes(kind::DIGEST, &digest)),
        _ => match (word.parse(), word.parse()) {
            (Ok(unsigned), _) => out.serialize_u128(unsigned).ok(),
            (_, Ok(signed)) => out.serialize_i128(signed).ok(),
            _ => out.serialize_f64(word.parse().ok()?).ok(),
        },
    }
}
