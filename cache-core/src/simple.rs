//! Recognises two simple kinds of value, and gives up on any other at its first word.

use std::fmt::Error;

use serde::{Serialize, Serializer, ser};

#[derive(PartialEq)]
pub(crate) enum Simple {
    None,
    /// An integer that is not negative.
    Natural(u64),
}

#[inline(always)]
pub(crate) fn as_simple<T: Serialize + ?Sized>(value: &T) -> Option<Simple> {
    value.serialize(Recogniser).ok()
}

struct Recogniser;

type Never = ser::Impossible<Simple, Error>;

macro_rules! natural {
    ($($method:ident($integer:ty))*) => {$(
        #[inline(always)]
        fn $method(self, n: $integer) -> Result<Simple, Error> {
            u64::try_from(n).map(Simple::Natural).map_err(|_| Error)
        }
    )*};
}

macro_rules! reject {
    ($($method:ident$(<$t:ident: $bound:path>)?($($arg:ty),*) -> $ok:ty;)*) => {$(
        #[inline(always)]
        fn $method$(<$t: $bound + ?Sized>)?(self, $(_: $arg),*) -> Result<$ok, Error> {
            Err(Error)
        }
    )*};
}

impl Serializer for Recogniser {
    type Ok = Simple;
    type Error = Error;
    type SerializeSeq = Never;
    type SerializeTuple = Never;
    type SerializeTupleStruct = Never;
    type SerializeTupleVariant = Never;
    type SerializeMap = Never;
    type SerializeStruct = Never;
    type SerializeStructVariant = Never;

    #[inline(always)]
    fn serialize_none(self) -> Result<Simple, Error> {
        Ok(Simple::None)
    }

    natural! {
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
    }

    reject! {
        serialize_bool(bool) -> Simple; serialize_char(char) -> Simple;
        serialize_f32(f32) -> Simple; serialize_f64(f64) -> Simple;
        serialize_str(&str) -> Simple; serialize_bytes(&[u8]) -> Simple;
        collect_str<T: std::fmt::Display>(&T) -> Simple;
        serialize_some<T: Serialize>(&T) -> Simple;
        serialize_unit() -> Simple;
        serialize_unit_struct(&'static str) -> Simple;
        serialize_unit_variant(&'static str, u32, &'static str) -> Simple;
        serialize_newtype_struct<T: Serialize>(&'static str, &T) -> Simple;
        serialize_newtype_variant<T: Serialize>(&'static str, u32, &'static str, &T) -> Simple;
        serialize_seq(Option<usize>) -> Never;
        serialize_tuple(usize) -> Never;
        serialize_tuple_struct(&'static str, usize) -> Never;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> Never;
        serialize_map(Option<usize>) -> Never;
        serialize_struct(&'static str, usize) -> Never;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> Never;
    }
}
