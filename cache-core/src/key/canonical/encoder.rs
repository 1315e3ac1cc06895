//! The serializer that writes the canonical form.

use std::fmt::Display;
use std::io::Write as _;

use serde::ser::{self, Serialize};
use smallvec::SmallVec;

use super::{Note, SMALL, Sink, header, kind};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct EncodeError(Box<str>);

impl ser::Error for EncodeError {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

type Done = Result<(), EncodeError>;

pub(crate) struct Encoder<S>(pub(crate) S);

impl<S: Sink> Encoder<S> {
    #[inline(always)]
    pub(in crate::key) fn header(&mut self, kind: u8, small: u64) {
        self.0.push(header(kind, small));
    }

    #[inline(always)]
    fn magnitude(&mut self, narrow: u8, wide: u8, n: u128) {
        if n < SMALL.into() {
            self.header(narrow, n as u64);
        } else {
            self.header(wide, 0);
            self.0.push(n as u64);
            self.0.push((n >> 64) as u64);
        }
    }

    #[inline(always)]
    pub(in crate::key) fn bytes(&mut self, kind: u8, bytes: &[u8]) {
        self.header(kind, bytes.len() as u64);
        if kind != kind::NAME {
            self.0.note(Note::Heap(bytes.len()));
        }
        if self.0.takes_whole(bytes) {
            return;
        }
        let (words, tail) = bytes.as_chunks::<8>();
        self.0.extend(words);
        if !tail.is_empty() {
            self.0.push(match bytes.last_chunk::<8>() {
                Some(last) => u64::from_le_bytes(*last) >> (64 - 8 * tail.len()),
                None => short_word(tail),
            });
        }
    }

    /// An untagged enum can decode as another variant that differs only in an integer's width.
    #[inline(always)]
    fn width(&mut self, bytes: usize, signed: bool) {
        if !S::IS_KEY {
            self.0.note(Note::Number(bytes));
            self.header(kind::UNIT, 2 * bytes as u64 + u64::from(signed));
        }
    }

    /// The name of a type keeps `UserId(1)` apart from `OrgId(1)`.
    #[inline(always)]
    fn name(&mut self, name: &str) {
        self.bytes(kind::NAME, name.as_bytes());
    }

    #[inline(always)]
    fn open(&mut self, kind: u8) -> Result<&mut Self, EncodeError> {
        self.header(kind, 0);
        Ok(self)
    }

    #[inline(always)]
    fn close(&mut self) -> Done {
        self.header(kind::END, 0);
        Ok(())
    }

    fn unordered(&mut self, kind: u8, order_is_chance: bool) -> Unordered<'_, S> {
        self.header(kind, 0);
        Unordered { encoder: self, starts: SmallVec::new(), order_is_chance }
    }

    #[inline(always)]
    pub(crate) fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.0.note(Note::Item(size_of_val(value)));
        value.serialize(self)
    }
}

/// One to seven bytes, padded with zeros. Reads that overlap take the place of a loop.
#[inline(always)]
pub(in crate::key) fn short_word(bytes: &[u8]) -> u64 {
    let at = |index: usize| u64::from(bytes[index]) << (8 * index);
    match bytes.first_chunk().zip(bytes.last_chunk()) {
        Some((first, last)) => {
            u64::from(u32::from_le_bytes(*first))
                | u64::from(u32::from_le_bytes(*last)) << (8 * (bytes.len() - 4))
        }
        None => at(0) | at(bytes.len() / 2) | at(bytes.len() - 1),
    }
}

/// Serde presents a hash set as a plain sequence, and a hash map like an ordered one. Only the name
/// of the type gives them away, or of its iterator, which a `serialize_with` may have adapted.
fn has_no_order<Collection>() -> bool {
    let is_adapter = |path: &&str| {
        path.starts_with("core::iter::")
            && ["::Map", "::Cloned", "::Copied", "::Filter"].iter().any(|name| path.ends_with(name))
    };
    let mut paths = std::any::type_name::<Collection>().split('<');
    paths.find(|path| !is_adapter(path)).is_some_and(|outer| {
        // A map's keys and its values may be two lists that belong together.
        outer
            .strip_prefix("std::collections::hash::")
            .is_some_and(|name| name.starts_with("set::") || name.ends_with("Iter"))
            || ["HashSet", "HashMap", "BinaryHeap"].iter().any(|name| outer.ends_with(name))
    })
}

macro_rules! widen {
    ($($method:ident($narrow:ty) => $wide:ident,)*) => {$(
        #[inline(always)]
        fn $method(self, n: $narrow) -> Done {
            self.width(size_of::<$narrow>(), <$narrow>::MIN != <$narrow>::default());
            self.$wide(n.into())
        }
    )*};
}

impl<'a, S: Sink> ser::Serializer for &'a mut Encoder<S> {
    type Ok = ();
    type Error = EncodeError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;
    type SerializeMap = Unordered<'a, S>;

    widen! {
        serialize_u8(u8) => serialize_u128,
        serialize_u16(u16) => serialize_u128,
        serialize_u32(u32) => serialize_u128,
        serialize_u64(u64) => serialize_u128,
        serialize_i8(i8) => serialize_i128,
        serialize_i16(i16) => serialize_i128,
        serialize_i32(i32) => serialize_i128,
        serialize_i64(i64) => serialize_i128,
        serialize_f32(f32) => serialize_f64,
    }

    #[inline(always)]
    fn serialize_u128(self, n: u128) -> Done {
        self.magnitude(kind::UINT, kind::WIDE_UINT, n);
        Ok(())
    }

    #[inline(always)]
    fn serialize_i128(self, n: i128) -> Done {
        match u128::try_from(n) {
            Ok(n) => self.magnitude(kind::UINT, kind::WIDE_UINT, n),
            Err(_) => self.magnitude(kind::NEGATIVE, kind::WIDE_NEGATIVE, !n as u128),
        }
        Ok(())
    }

    fn serialize_f64(self, n: f64) -> Done {
        self.0.note(Note::Number(8));
        self.header(kind::FLOAT, 0);
        self.0.push(if n.is_nan() { f64::NAN } else { n }.to_bits());
        Ok(())
    }

    #[inline(always)]
    fn serialize_bool(self, flag: bool) -> Done {
        self.0.note(Note::Number(1));
        self.header(kind::BOOL, flag.into());
        Ok(())
    }

    fn serialize_char(self, c: char) -> Done {
        self.serialize_str(c.encode_utf8(&mut [0; 4]))
    }

    #[inline(always)]
    fn serialize_str(self, text: &str) -> Done {
        self.bytes(kind::STR, text.as_bytes());
        Ok(())
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Done {
        let mut text = SmallVec::<u8, 256>::new();
        write!(text, "{value}").map_err(ser::Error::custom)?;
        self.bytes(kind::STR, &text);
        Ok(())
    }

    #[inline(always)]
    fn serialize_bytes(self, bytes: &[u8]) -> Done {
        self.bytes(kind::BYTES, bytes);
        Ok(())
    }

    #[inline(always)]
    fn serialize_none(self) -> Done {
        self.0.note(Note::Number(8));
        self.open(kind::NONE).map(drop)
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.open(kind::SOME)?.item(value)
    }

    #[inline(always)]
    fn serialize_unit(self) -> Done {
        self.open(kind::UNIT).map(drop)
    }

    #[inline(always)]
    fn serialize_unit_struct(self, name: &'static str) -> Done {
        self.name(name);
        self.serialize_unit()
    }

    #[inline(always)]
    fn serialize_unit_variant(self, name: &'static str, index: u32, variant: &'static str) -> Done {
        self.serialize_newtype_variant(name, index, variant, &())
    }

    #[inline(always)]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Done {
        self.name(name);
        value.serialize(self)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Done {
        self.name(name);
        self.name(variant);
        value.serialize(self)
    }

    #[inline(always)]
    fn serialize_seq(self, _: Option<usize>) -> Result<Self, EncodeError> {
        self.open(kind::SEQ)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Done {
        if S::IS_KEY && has_no_order::<I>() {
            let mut set = self.unordered(kind::SEQ, true);
            items
                .into_iter()
                .try_for_each(|item| ser::SerializeMap::serialize_key(&mut set, &item))?;
            ser::SerializeMap::end(set)
        } else {
            self.open(kind::SEQ)?;
            let mut items = items.into_iter();
            let rate = self.0.sample(items.size_hint().0);
            while let Some(item) = items.nth(rate - 1) {
                self.item(&item)?;
            }
            self.0.note(Note::SampleEnd(rate));
            self.close()
        }
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        pairs: I,
    ) -> Done {
        let mut map = self.unordered(kind::MAP, S::IS_KEY && has_no_order::<I>());
        for (key, value) in pairs {
            ser::SerializeMap::serialize_entry(&mut map, &key, &value)?;
        }
        ser::SerializeMap::end(map)
    }

    #[inline(always)]
    fn serialize_tuple(self, _: usize) -> Result<Self, EncodeError> {
        self.open(kind::SEQ)
    }

    #[inline(always)]
    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Self, EncodeError> {
        self.name(name);
        self.open(kind::SEQ)
    }

    #[inline(always)]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self, EncodeError> {
        self.name(name);
        self.name(variant);
        self.serialize_tuple(len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Unordered<'a, S>, EncodeError> {
        if len.is_none() {
            self.0.note(Note::OpenMap);
        }
        Ok(self.unordered(kind::MAP, false))
    }

    #[inline(always)]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Self, EncodeError> {
        self.0.note(Note::Struct(name));
        self.serialize_tuple_struct(name, len)
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self, EncodeError> {
        self.0.note(Note::Struct(""));
        self.serialize_tuple_variant(name, index, variant, len)
    }
}

macro_rules! in_order {
    ($($group:ident::$method:ident($($field:ident)?),)*) => {$(
        impl<S: Sink> ser::$group for &mut Encoder<S> {
            type Ok = ();
            type Error = EncodeError;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($field: &'static str,)? value: &T) -> Done {
                $(self.0.note(Note::Field($field)); self.name($field);)?
                self.item(value)
            }

            $(
                #[inline(always)]
                fn skip_field(&mut self, $field: &'static str) -> Done {
                    self.0.note(Note::SkippedField($field));
                    Ok(())
                }
            )?

            #[inline(always)]
            fn end(self) -> Done {
                $(let _ = stringify!($field); self.0.note(Note::StructEnd);)?
                self.close()
            }
        }
    )*};
}

in_order! {
    SerializeSeq::serialize_element(),
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(field),
    SerializeStructVariant::serialize_field(field),
}

/// A map or a set, whose items are sorted when it ends.
pub(crate) struct Unordered<'a, S> {
    encoder: &'a mut Encoder<S>,
    starts: SmallVec<usize, 32>,
    order_is_chance: bool,
}

impl<S: Sink> ser::SerializeMap for Unordered<'_, S> {
    type Ok = ();
    type Error = EncodeError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        if S::IS_KEY {
            self.starts.push(self.encoder.0.position());
        }
        self.encoder.item(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.encoder.item(value)
    }

    fn end(self) -> Done {
        self.encoder.0.sort(&self.starts, self.order_is_chance);
        self.encoder.close()
    }
}
