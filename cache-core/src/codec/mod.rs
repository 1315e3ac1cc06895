//! Values as bytes, in an envelope that detects damage and changes of shape.
//!
//! | Bytes | Content |
//! |---|---|
//! | 1 | the [`Format`] |
//! | 4 | CRC-32 of the rest, little-endian |
//! | 8 | the sum of the value's [`Shape`], little-endian |
//! | rest | the value |
//!
//! A writer reads its bytes back first, and shares them only if they give the value again.

mod audit;
mod shape;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::fmt::{Debug, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::audit::Audit;
use self::shape::{Purpose, Shape};
use crate::key::canonical::{EncodeError, Encoder};
use crate::key::is_plain;

/// A value that is nested more deeply is not shared, rather than a risk to the stack.
const MAX_DEPTH: usize = 128;

/// The first byte of an envelope.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    /// MessagePack from release 0.1, whose shape leaves out the fields that were skipped.
    First = 1,
    MessagePack = 2,
    /// For what only a human-readable format carries, such as an `IpAddr` under `flatten`.
    Json = 3,
}

/// The first byte of an envelope that holds a list of witnesses, and then another envelope.
const WITH_WITNESSES: u8 = 4;

pub(crate) type Boxed = Box<dyn Any + Send + Sync>;

/// Says whether two values of one type are the same.
pub type Comparison = fn(&dyn Any, &dyn Any) -> bool;

/// What the engine needs from serde, for one type.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    as_serialize: fn(&dyn Any) -> Option<&dyn erased_serde::Serialize>,
    deserialize: fn(&mut dyn erased_serde::Deserializer<'_>) -> Result<Boxed, erased_serde::Error>,
    trace: fn(&dyn Any, &mut Encoder<Shape>) -> Result<(), EncodeError>,
    pub(crate) compare: Option<Comparison>,
    /// Whether every value is known to come back, so that none need be read back.
    pub(crate) is_faithful: bool,
}

/// Why a value cannot go to Redis.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unshareable {
    #[error("{0}")]
    Unserializable(String),
    #[error("it does not come back from serde as it went in, since {0}")]
    Altered(String),
}

/// Why bytes gave no value.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Damaged,
    /// They are whole, but were written for another type, or by a later release.
    OtherShape,
}

impl Codec {
    pub(crate) fn new<V: Serialize + DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            as_serialize: |value| Some(value.downcast_ref::<V>()?),
            deserialize: |reader| Ok(Box::new(V::deserialize(reader)?)),
            trace: |value, shape| {
                value.downcast_ref::<V>().map_or(Ok(()), |value| shape.item(value))
            },
            compare: None,
            is_faithful: is_faithful(std::any::type_name::<V>()),
        }
    }

    fn shape(&self, value: &dyn Any, purpose: Purpose) -> Result<Shape, EncodeError> {
        let mut encoder = Encoder(Shape::new(purpose));
        (self.trace)(value, &mut encoder)?;
        Ok(encoder.0)
    }

    /// About how many bytes the value takes in memory.
    pub(crate) fn measure(&self, value: &dyn Any) -> usize {
        self.shape(value, Purpose::Size).map_or(0, |shape| shape.size)
    }

    /// Whether two values have the same contents. Without a comparison, order does not count.
    pub(crate) fn is_same(&self, one: &dyn Any, other: &dyn Any) -> bool {
        let sum = |value| self.shape(value, Purpose::Sum).ok().map(|shape| shape.sum);
        sum(one) == sum(other) && self.compare.is_none_or(|compare| compare(one, other))
    }

    /// Bytes that [`decode`](Self::decode) to this value.
    pub(crate) fn encode(&self, value: &dyn Any) -> Result<Vec<u8>, Unshareable> {
        let shape =
            self.shape(value, if self.is_faithful { Purpose::Sum } else { Purpose::SumAndStructs });
        let shape = shape.map_err(|error| Unshareable::Unserializable(error.to_string()))?;
        let attempt = |format| {
            let bytes = self.write(value, format, &shape).map_err(Unshareable::Unserializable)?;
            if !self.is_faithful {
                self.verify(value, format, &shape, &bytes[HEADER..])
                    .map_err(Unshareable::Altered)?;
            }
            Ok(seal(bytes))
        };
        attempt(Format::MessagePack)
            .or_else(|problem: Unshareable| attempt(Format::Json).or(Err(problem)))
    }

    fn write(&self, value: &dyn Any, format: Format, shape: &Shape) -> Result<Vec<u8>, String> {
        let value = (self.as_serialize)(value).ok_or("it is of another type")?;
        let mut bytes = Vec::with_capacity(256 + shape.size.min(1 << 20));
        bytes.extend([format as u8, 0, 0, 0, 0]);
        bytes.extend(shape.sum.to_le_bytes());
        match format {
            Format::Json => {
                serde_json::to_writer(&mut bytes, value).map_err(|error| error.to_string())?
            }
            _ => rmp_serde::encode::write_named(&mut bytes, value)
                .map_err(|error| error.to_string())?,
        }
        Ok(bytes)
    }

    /// An error never quotes the value, since it is logged.
    fn verify(
        &self,
        value: &dyn Any,
        format: Format,
        shape: &Shape,
        payload: &[u8],
    ) -> Result<(), String> {
        let audit = Audit::new(&shape.structs);
        let twin = loop {
            match (self.read(format, payload, Some(&audit)), audit.take_finding()?) {
                (Some(twin), _) => break twin,
                (None, true) => {}
                (None, false) => return Err("it cannot be deserialized".into()),
            }
        };
        let is_same = self.shape(&*twin, Purpose::Sum).is_ok_and(|its| its.sum == shape.sum)
            && self.compare.is_none_or(|compare| compare(value, &*twin));
        if is_same { Ok(()) } else { Err("a part of it is skipped or changed".into()) }
    }

    fn read(&self, format: Format, payload: &[u8], audit: Option<&Audit<'_>>) -> Option<Boxed> {
        let read = |reader: &mut dyn erased_serde::Deserializer<'_>| match audit {
            Some(audit) => {
                (self.deserialize)(&mut <dyn erased_serde::Deserializer>::erase(audit.wrap(reader)))
            }
            None => (self.deserialize)(reader),
        };
        if format == Format::Json {
            return read(&mut <dyn erased_serde::Deserializer>::erase(
                &mut serde_json::Deserializer::from_slice(payload),
            ))
            .ok();
        }
        let mut reader = rmp_serde::Deserializer::from_read_ref(payload);
        reader.set_max_depth(MAX_DEPTH);
        read(&mut <dyn erased_serde::Deserializer>::erase(&mut reader)).ok()
    }

    pub(crate) fn decode_as<V: 'static>(&self, bytes: &[u8]) -> Result<V, Unreadable> {
        self.decode(bytes)?.downcast().map(|value| *value).map_err(|_| Unreadable::OtherShape)
    }

    /// The value that was encoded, and never another.
    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<Boxed, Unreadable> {
        let (first, rest) = open(bytes)?;
        let format = [Format::First, Format::MessagePack, Format::Json]
            .into_iter()
            .find(|known| *known as u8 == first);
        let (format, (sum, payload)) =
            format.zip(rest.split_first_chunk()).ok_or(Unreadable::OtherShape)?;
        let value = self.read(format, payload, None).ok_or(Unreadable::OtherShape)?;
        match self
            .shape(&*value, if format == Format::First { Purpose::FirstSum } else { Purpose::Sum })
        {
            Ok(shape) if shape.sum == u64::from_le_bytes(*sum) => Ok(value),
            _ => Err(Unreadable::OtherShape),
        }
    }
}

/// `Some(None)` and `Some(())` come back as `None`. Anything else that is plain comes back whole.
fn is_faithful(type_name: &str) -> bool {
    is_plain(type_name) && type_name.matches("Option").count() + type_name.matches("()").count() < 2
}

const HEADER: usize = 13;

/// Fills in the checksum.
fn seal(mut bytes: Vec<u8>) -> Vec<u8> {
    let crc = crc32fast::hash(&bytes[5..]);
    bytes[1..5].copy_from_slice(&crc.to_le_bytes());
    bytes
}

/// The first byte, and what the checksum covers.
fn open(bytes: &[u8]) -> Result<(u8, &[u8]), Unreadable> {
    match bytes.split_first_chunk::<5>() {
        Some((&[first, a, b, c, d], rest))
            if crc32fast::hash(rest) == u32::from_le_bytes([a, b, c, d]) =>
        {
            Ok((first, rest))
        }
        _ => Err(Unreadable::Damaged),
    }
}

/// Puts the bytes of a value's witnesses, and their length in four more, in front of the value's.
pub(crate) fn with_witnesses(witnesses: &[u8], value: &[u8]) -> Vec<u8> {
    seal(
        [
            &[WITH_WITNESSES, 0, 0, 0, 0][..],
            &(witnesses.len() as u32).to_le_bytes(),
            witnesses,
            value,
        ]
        .concat(),
    )
}

/// The inverse of [`with_witnesses`]. The first part is empty for a value that has none.
pub(crate) fn split_witnesses(bytes: &[u8]) -> Result<(&[u8], &[u8]), Unreadable> {
    if bytes.first() != Some(&WITH_WITNESSES) {
        return Ok((&[], bytes));
    }
    let (length, rest) = open(bytes)?.1.split_first_chunk().ok_or(Unreadable::Damaged)?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or(Unreadable::Damaged)
}

/// Compares by `PartialEq`. That says nothing of a value that is unequal to itself, as NaN is.
#[allow(clippy::eq_op)]
pub fn compare_by_eq<V: PartialEq + 'static>(value: &dyn Any, twin: &dyn Any) -> bool {
    let (value, twin) = (value.downcast_ref::<V>(), twin.downcast_ref::<V>());
    value == twin || value != value
}

/// Compares what `Debug` shows, for a type without `PartialEq`.
pub fn compare_by_debug<V: Debug + 'static>(value: &dyn Any, twin: &dyn Any) -> bool {
    count_bytes(&value.downcast_ref::<V>()) == count_bytes(&twin.downcast_ref::<V>())
}

/// How often each byte is in a value's `Debug` text. That does not depend on the order of a hash map.
fn count_bytes(value: &dyn Debug) -> [usize; 256] {
    struct Counts([usize; 256]);

    impl Write for Counts {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            text.bytes().for_each(|byte| self.0[usize::from(byte)] += 1);
            Ok(())
        }
    }

    let mut counts = Counts([0; 256]);
    let _ = write!(counts, "{value:?}");
    counts.0
}
