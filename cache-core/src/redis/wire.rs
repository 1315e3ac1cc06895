//! The arguments and replies of `entry.lua`, and the fields that it packs. No other Rust code knows
//! their layout.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

use super::client::{Fields, from_script};
use crate::RedisError;
use crate::node::Pattern;

/// A larger value stays out of Lua when it is read, and travels on a connection of its own.
pub(super) const BIG: usize = 64 << 10;

/// One part of an entry's hash, with a value and a lease of its own.
#[derive(Clone, Default)]
pub(crate) struct Slot {
    pub(crate) version: u32,
    /// What sets a key's identity, a layer or a shape apart. It is empty, or starts with punctuation.
    pub(crate) suffix: String,
}

impl Slot {
    /// What the names of its fields end with.
    pub(crate) fn name(&self) -> Arc<str> {
        // Each copy holds its slot's name, and most have this one.
        static FIRST: LazyLock<Arc<str>> = LazyLock::new(|| "0".into());
        let mut digits = itoa::Buffer::new();
        match (digits.format(self.version), self.suffix.as_str()) {
            ("0", "") => FIRST.clone(),
            (version, "") => version.into(),
            (version, suffix) => [version, suffix].concat().into(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Action {
    Read = b'r',
    Token = b't',
    Get = b'g',
    Renew = b'n',
    Fill = b'f',
    HandOver = b'h',
    Decline = b'd',
    Fail = b'e',
    Abandon = b'a',
}

/// One operation. Its head is built up in the order in which the script unpacks it.
#[derive(Clone)]
pub(super) struct Op {
    pub(super) action: Action,
    pub(super) key: Arc<str>,
    pub(super) head: Vec<u8>,
    pub(super) payload: Vec<u8>,
}

impl Op {
    pub(super) fn new(action: Action, key: &Arc<str>, slot: &Slot) -> Self {
        let op =
            Self { action, key: key.clone(), head: Vec::with_capacity(192), payload: Vec::new() };
        op.bytes(&[action as u8]).bytes(&slot.version.to_be_bytes()).text(&slot.suffix)
    }

    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.head.extend_from_slice(bytes);
        self
    }

    pub(super) fn text(self, text: &str) -> Self {
        self.bytes(text.as_bytes()).bytes(&[0])
    }

    pub(super) fn id(self, id: u64) -> Self {
        self.bytes(&id.to_be_bytes())
    }

    pub(super) fn number(self, n: u64) -> Self {
        self.bytes(&(n as f64).to_be_bytes())
    }

    pub(super) fn millis(self, duration: Duration) -> Self {
        self.number(duration.as_millis() as u64)
    }

    /// For a duration that the script passes on to Redis.
    pub(super) fn millis_as_text(self, duration: Duration) -> Self {
        self.text(itoa::Buffer::new().format(duration.as_millis() as u64))
    }
}

/// The stamp at the start of a meta or a lease.
pub(super) fn pack_stamp(newest: u64, sum: u64) -> [u8; 16] {
    (u128::from((newest as f64).to_bits()) << 64 | u128::from(sum)).to_be_bytes()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Found,
    Granted,
    Shared,
    Busy,
    Missing,
    Outdated,
    Done,
    NotYours,
}

/// What one operation gave. The script says for each action what its fields are.
pub(super) struct Answer {
    pub(super) status: Status,
    /// The time on Redis's clock.
    pub(super) micros: u64,
    pub(super) fields: [Option<Vec<u8>>; 7],
}

impl Answer {
    pub(super) fn read(reply: &mut Fields, micros: u64) -> Result<Self, RedisError> {
        use Status::*;

        let head = reply.number() as usize;
        let fields = std::array::from_fn(|at| if at < head / 16 { reply.bytes() } else { None });
        let statuses = [Found, Granted, Shared, Busy, Missing, Outdated, Done, NotYours];
        match (head % 16).checked_sub(1).and_then(|at| statuses.get(at)) {
            Some(&status) => Ok(Self { status, micros, fields }),
            None => {
                Err(from_script(&String::from_utf8_lossy(fields[0].as_deref().unwrap_or_default())))
            }
        }
    }
}

fn number(packed: [u8; 8]) -> u64 {
    f64::from_be_bytes(packed) as u64
}

/// An entry's `m` field. Its times are in milliseconds on Redis's clock.
pub(super) struct Meta {
    pub(super) id: u64,
    pub(super) born: u64,
    pub(super) fresh_until: u64,
    pub(super) usable_until: u64,
    pub(super) if_error: Duration,
}

impl Meta {
    pub(super) fn parse(packed: &[u8]) -> Option<Self> {
        let (&[_, _, id, born, fresh, usable, if_error], []) = packed.as_chunks() else {
            return None;
        };
        Some(Self {
            id: u64::from_be_bytes(id),
            born: number(born),
            fresh_until: number(fresh),
            usable_until: number(usable),
            if_error: Duration::from_millis(number(if_error)),
        })
    }
}

/// An entry's `l` field.
#[derive(Clone, Copy, Default)]
pub(super) struct LeaseField {
    pub(super) nonce: u64,
    /// In microseconds on Redis's clock.
    pub(super) issued: u64,
    /// In milliseconds.
    pub(super) expiry: u64,
}

impl LeaseField {
    pub(super) fn parse(packed: &[u8]) -> Option<Self> {
        let (&[_, _, nonce, issued, expiry], []) = packed.as_chunks() else { return None };
        Some(Self {
            nonce: u64::from_be_bytes(nonce),
            issued: number(issued),
            expiry: number(expiry),
        })
    }
}

/// An entry's `e` field.
pub(super) fn parse_id(packed: &[u8]) -> Option<u64> {
    packed.try_into().ok().map(u64::from_be_bytes)
}

/// A `t` field: when the token was made, and a number that stands for it.
pub(super) fn parse_token(text: &[u8]) -> Option<(u64, u64)> {
    let (made, nonce) = str::from_utf8(text).ok()?.split_once(' ')?;
    let (made, nonce): (u64, u64) = (made.parse().ok()?, u64::from_str_radix(nonce, 16).ok()?);
    // A late copy of a request can make a token again with the same nonce, but not the same time.
    Some((made, nonce.wrapping_add(made)))
}

/// A pattern as it stands in a line of the `p` field.
pub(super) fn pack_pattern(pattern: &Pattern) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    utf8_percent_encode(&pattern.0, ESCAPED).to_string()
}

/// A `p` field: each pattern, with its token as [`parse_token`] gives it.
pub(super) fn parse_patterns(text: &[u8]) -> Option<Vec<(Pattern, (u64, u64))>> {
    const TOKEN_LEN: usize = 33;
    let parse = |line: &[u8]| {
        let (token, pattern) = line.split_at_checked(TOKEN_LEN)?;
        let pattern = percent_decode(pattern.get(1..).unwrap_or_default()).decode_utf8_lossy();
        Some((Pattern(pattern.into()), parse_token(token)?))
    };
    text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(parse).collect()
}

/// An `at` or a `u` field, in microseconds and rounded up. A missing one is zero.
pub(super) fn parse_time(text: Option<&[u8]>) -> u64 {
    let Some(text) = text.and_then(|text| str::from_utf8(text).ok()) else { return 0 };
    let rounding = if text.contains('.') { 1.0 } else { 1000.0 };
    text.parse::<f64>().map_or(0, |millis| (millis * 1000.0 + rounding) as u64)
}
