//! Finds a field that a type's `Deserialize` reads and its `Serialize` never writes, as one with
//! `skip_serializing` is. It would come back as its default, and serde would show no difference.
//!
//! A deserializer is told the names of each struct's fields, but that list has their aliases too. So
//! where it is longer than what was written, the audit offers the struct's visitor the field whose
//! index comes after those. If the visitor has a use for it, there is such a field.

use std::cell::{Cell, RefCell};
use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::shape::Struct;

type Names = &'static [&'static str];

pub(super) struct Audit<'a> {
    written: &'a [Struct],
    cleared: RefCell<Vec<Names>>,
    /// The struct that the last read stopped at, and whether it has a field that is not written.
    finding: Cell<Option<(&'static str, bool)>>,
}

impl<'a> Audit<'a> {
    pub(super) fn new(written: &'a [Struct]) -> Self {
        Self { written, cleared: RefCell::default(), finding: Cell::new(None) }
    }

    pub(super) fn wrap<T>(&'a self, inner: T) -> Audited<'a, T> {
        Audited(inner, self)
    }

    /// Whether the last read failed only because a visitor was used up, and so must be repeated.
    pub(super) fn take_finding(&self) -> Result<bool, String> {
        match self.finding.take() {
            Some((name, true)) => Err(format!("a field of `{name}` is read but never written")),
            finding => Ok(finding.is_some()),
        }
    }

    /// Gives the visitor back, unless it was needed for a look at the struct.
    fn check<'de, V: Visitor<'de>, E: de::Error>(
        &self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V, E> {
        let count =
            |(_, written): &Struct| written.iter().filter(|field| fields.contains(field)).count();
        let written = self.written.iter().filter(|known| known.0 == name).map(count).max();
        let Some(index) = written
            .filter(|written| *written < fields.len() && !self.cleared.borrow().contains(&fields))
        else {
            return Ok(visitor);
        };
        let is_wanted = Cell::new(false);
        let _ = visitor.visit_map(Offer { index: Some(index as u64), is_wanted: &is_wanted });
        self.cleared.borrow_mut().push(fields);
        self.finding.set(Some((name, is_wanted.get())));
        Err(E::custom("stopped for an audit"))
    }
}

/// A map with one key, and in place of its value a note of whether that was wanted.
struct Offer<'a> {
    index: Option<u64>,
    is_wanted: &'a Cell<bool>,
}

impl<'de> MapAccess<'de> for Offer<'_> {
    type Error = de::value::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Self::Error> {
        self.index.take().map(|index| seed.deserialize(index.into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, Self::Error> {
        seed.deserialize(self)
    }
}

impl<'de> Deserializer<'de> for &mut Offer<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        self.is_wanted.set(true);
        self.deserialize_ignored_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

/// Any of serde's parts of a deserialization. It passes everything on, and wraps what it is handed.
pub(super) struct Audited<'a, T>(T, &'a Audit<'a>);

macro_rules! pass_visitor {
    ($($method:ident($($arg:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($arg: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.0.$method($($arg,)* self.1.wrap(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Audited<'_, D> {
    type Error = D::Error;

    pass_visitor! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_option() deserialize_unit() deserialize_seq() deserialize_map()
        deserialize_identifier() deserialize_ignored_any() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: &'static str) deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_enum(name: &'static str, variants: Names)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_struct(name, fields, self.1.wrap(self.1.check(name, fields, visitor)?))
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! pass_value {
    ($($method:ident($($type:ty)?))*) => {$(
        fn $method<E: de::Error>(self $(, value: $type)?) -> Result<V::Value, E> {
            self.0.$method($(value as $type)?)
        }
    )*};
}

macro_rules! pass_access {
    ($($method:ident($access:ident))*) => {$(
        fn $method<A: $access<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            self.0.$method(self.1.wrap(access))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Audited<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    pass_value! {
        visit_bool(bool) visit_char(char) visit_f32(f32) visit_f64(f64) visit_none() visit_unit()
        visit_i8(i8) visit_i16(i16) visit_i32(i32) visit_i64(i64) visit_i128(i128)
        visit_u8(u8) visit_u16(u16) visit_u32(u32) visit_u64(u64) visit_u128(u128)
        visit_str(&str) visit_borrowed_str(&'de str) visit_string(String)
        visit_bytes(&[u8]) visit_borrowed_bytes(&'de [u8]) visit_byte_buf(Vec<u8>)
    }

    pass_access! {
        visit_some(Deserializer) visit_newtype_struct(Deserializer)
        visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Audited<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(self.1.wrap(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Audited<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(self.1.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Audited<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(self.1.wrap(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(self.1.wrap(seed))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Audited<'a, A> {
    type Error = A::Error;
    type Variant = Audited<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.0.variant_seed(seed)?;
        Ok((name, self.1.wrap(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Audited<'_, A> {
    type Error = A::Error;

    pass_visitor!(tuple_variant(len: usize));

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(self.1.wrap(seed))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.0.struct_variant(fields, self.1.wrap(self.1.check("", fields, visitor)?))
    }
}
