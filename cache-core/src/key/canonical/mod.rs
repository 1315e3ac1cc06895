//! The canonical form of a `Serialize` value: a sequence of `u64` words.
//!
//! Each item starts with a header, whose low byte is a [`kind`] and whose other bytes hold a
//! small number or a length. Every item says where it ends, which makes the form injective.
//! Integers lose their width, and maps and hash sets their order, so equal values encode alike.
//! Whole words are faster to write, hash and compare than bytes.

mod encoder;
mod sink;

pub(super) use self::encoder::short_word;
pub(crate) use self::encoder::{EncodeError, Encoder};
pub(crate) use self::sink::{Note, Sink};

/// The low byte of a header. These numbers are part of the stored format.
pub(super) mod kind {
    /// The header holds the number.
    pub const UINT: u8 = 0;
    /// The header holds the complement of the number.
    pub const NEGATIVE: u8 = 1;
    /// Two words follow, low then high.
    pub const WIDE_UINT: u8 = 2;
    pub const WIDE_NEGATIVE: u8 = 3;
    /// The bits of an `f64` follow.
    pub const FLOAT: u8 = 4;
    pub const BOOL: u8 = 5;
    /// The header holds a length in bytes, which follow in little-endian words padded with zeros.
    pub const STR: u8 = 6;
    pub const BYTES: u8 = 7;
    /// The name of a type, variant or field, laid out as a string.
    pub const NAME: u8 = 8;
    pub const DIGEST: u8 = 9;
    pub const UNIT: u8 = 10;
    pub const NONE: u8 = 11;
    pub const SOME: u8 = 12;
    /// Items follow until `END`.
    pub const SEQ: u8 = 13;
    pub const MAP: u8 = 14;
    pub const END: u8 = 15;
    /// Starts a key that has an identity, and holds the length of its address. It is never stored.
    pub const IDENTITY: u8 = 16;
}

/// A header holds the numbers below this.
pub(super) const SMALL: u64 = 1 << 56;

#[inline(always)]
pub(super) fn header(kind: u8, small: u64) -> u64 {
    small << 8 | u64::from(kind)
}
