//! What `quota` and `negative` understand without a closure.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

/// A remaining amount, for the `quota` strategy: a number, or with the `rust_decimal` or
/// `bigdecimal` feature, a decimal.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a number, so `quota` cannot find the amount in it",
    note = "say where the amount is: `amount = |value| value.remaining`"
)]
pub trait Amount {
    /// The amount. A value that has none is not kept.
    fn amount(&self) -> Option<f64>;
}

/// A value that can be empty, for the `negative` strategy.
#[diagnostic::on_unimplemented(
    message = "`negative` cannot tell when a `{Self}` is empty",
    note = "say what is empty: `empty = |value| value.items.is_empty()`"
)]
pub trait Empty {
    /// Whether it is `None`, zero, `false` or without elements.
    fn is_empty(&self) -> bool;
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl Amount for $number {
            fn amount(&self) -> Option<f64> {
                Some(*self as f64)
            }
        }

        impl Empty for $number {
            fn is_empty(&self) -> bool {
                *self as f64 == 0.0
            }
        }
    )*};
}

numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

#[cfg(any(feature = "bigdecimal", feature = "rust_decimal"))]
macro_rules! decimal {
    ($decimal:ty) => {
        impl Amount for $decimal {
            fn amount(&self) -> Option<f64> {
                num_traits::ToPrimitive::to_f64(self)
            }
        }

        impl Empty for $decimal {
            fn is_empty(&self) -> bool {
                num_traits::Zero::is_zero(self)
            }
        }
    };
}

#[cfg(feature = "bigdecimal")]
decimal!(bigdecimal::BigDecimal);
#[cfg(feature = "rust_decimal")]
decimal!(rust_decimal::Decimal);

impl<T: Amount> Amount for Option<T> {
    fn amount(&self) -> Option<f64> {
        self.as_ref()?.amount()
    }
}

impl<T: Amount> Amount for Arc<T> {
    fn amount(&self) -> Option<f64> {
        T::amount(self)
    }
}

macro_rules! empty_when {
    ($([$($generics:tt)*] $type:ty => $test:expr;)*) => {$(
        impl<$($generics)*> Empty for $type {
            fn is_empty(&self) -> bool {
                let test: fn(&Self) -> bool = $test;
                test(self)
            }
        }
    )*};
}

empty_when! {
    [] bool => |flag| !flag;
    [] str => str::is_empty;
    [] String => String::is_empty;
    [T] Option<T> => Option::is_none;
    [T] [T] => <[T]>::is_empty;
    [T] Vec<T> => Vec::is_empty;
    [T] VecDeque<T> => VecDeque::is_empty;
    [T] BTreeSet<T> => BTreeSet::is_empty;
    [K, V] BTreeMap<K, V> => BTreeMap::is_empty;
    [T, S] HashSet<T, S> => HashSet::is_empty;
    [K, V, S] HashMap<K, V, S> => HashMap::is_empty;
    [T: Empty + ?Sized] Arc<T> => |inner| T::is_empty(inner);
    [T: Empty + ?Sized] Box<T> => |inner| T::is_empty(inner);
}
