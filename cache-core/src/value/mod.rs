//! Values without their type. The engine is compiled once, and knows a cache's type only through
//! the [`Functions`] here.

mod held;

use std::any::{Any, TypeId};
use std::sync::Arc;

pub(crate) use self::held::Held;
pub use self::held::{FindPointer, Pointer};
use crate::codec::{Boxed, Codec};

/// What any cached value must be.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached, as it is not `Clone + Send + Sync + 'static`",
    label = "each caller gets a clone of this",
    note = "derive `Clone`, or return it in an `Arc`"
)]
pub trait Value: Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Clone + Send + Sync + 'static> Value for V {}

macro_rules! erased {
    ($($variant:ident($type:ty))*) => {
        /// A value of any type. Each pointer that a hit follows is a wait for memory, so the
        /// commonest types do without a box.
        pub struct Erased(Storage);

        // With a plain tag, a hit tells the variant by one comparison.
        #[repr(u8)]
        enum Storage {
            Boxed(Boxed),
            $($variant($type),)*
        }

        impl Erased {
            /// Takes the value out of its box, if its type allows that.
            pub(crate) fn of_boxed(boxed: Boxed) -> Self {
                $(let boxed = match boxed.downcast() {
                    Ok(value) => return Self(Storage::$variant(*value)),
                    Err(boxed) => boxed,
                };)*
                Self(Storage::Boxed(boxed))
            }

            #[inline(always)]
            pub(crate) fn as_any(&self) -> &dyn Any {
                match &self.0 {
                    Storage::Boxed(boxed) => &**boxed,
                    $(Storage::$variant(value) => value,)*
                }
            }

            /// The value, if it is a `V`.
            #[inline(always)]
            pub fn get<V: 'static>(&self) -> Option<&V> {
                $(if TypeId::of::<V>() == TypeId::of::<$type>() {
                    let Storage::$variant(value) = &self.0 else { return None };
                    return (value as &dyn Any).downcast_ref();
                })*
                let Storage::Boxed(boxed) = &self.0 else { return None };
                boxed.downcast_ref()
            }

            /// Takes the value out, if it is a `V`.
            pub fn into_value<V: 'static>(self) -> Option<V> {
                match self.0 {
                    Storage::Boxed(boxed) => boxed.downcast().ok().map(|value| *value),
                    $(Storage::$variant(value) => (&mut Some(value) as &mut dyn Any).downcast_mut::<Option<V>>()?.take(),)*
                }
            }
        }

        /// How to copy a value of this type into an [`Erased`] without a box, if that can be done.
        fn inline_copy(id: TypeId) -> Option<fn(&dyn Any) -> Option<Erased>> {
            $(if id == TypeId::of::<$type>() {
                return Some(|value| Some(Erased(Storage::$variant(value.downcast_ref().cloned()?))));
            })*
            None
        }
    };
}

// A batch keeps each of its values in an `Option`.
erased! {
    U64(u64) I64(i64) U32(u32) I32(i32) Bool(bool) MaybeU64(Option<u64>) MaybeI64(Option<i64>)
    Text(String) MaybeText(Option<String>) SharedText(Arc<str>)
}

impl std::fmt::Debug for Erased {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Erased").finish_non_exhaustive()
    }
}

/// All that the engine needs of a value's type.
#[derive(Clone, Copy)]
pub struct Functions {
    /// Gives `None` for a value of another type.
    pub(crate) copy: fn(&dyn Any) -> Option<Erased>,
    pub(crate) is_none: fn(&dyn Any) -> bool,
    pub(crate) find_pointer: Option<FindPointer>,
    size: usize,
    /// Whether a value may own more than its `size`.
    owns_more: bool,
    /// Missing for `local` values.
    pub(crate) codec: Option<Codec>,
}

impl Functions {
    /// For values that stay in the process.
    pub fn local<V: Value>(is_none: fn(&dyn Any) -> bool) -> Self {
        fn copy<V: Value>(value: &dyn Any) -> Option<Erased> {
            Some(Erased(Storage::Boxed(Box::new(value.downcast_ref::<V>()?.clone()))))
        }

        let (size, owns_more) = (size_of::<V>(), std::mem::needs_drop::<V>());
        Self {
            find_pointer: None,
            copy: inline_copy(TypeId::of::<V>()).unwrap_or(copy::<V>),
            is_none,
            size,
            owns_more,
            codec: None,
        }
    }

    /// For values that go to Redis.
    pub fn shared<V: Value + serde::Serialize + serde::de::DeserializeOwned>() -> Self {
        fn is_none<V: Value + serde::Serialize>(value: &dyn Any) -> bool {
            value.downcast_ref::<V>().and_then(crate::simple::as_simple)
                == Some(crate::simple::Simple::None)
        }

        Self { codec: Some(Codec::new::<V>()), ..Self::local::<V>(is_none::<V>) }
    }

    /// About how many bytes a value takes.
    #[inline]
    pub(crate) fn measure(&self, value: &dyn Any) -> usize {
        match &self.codec {
            Some(codec) if self.owns_more => self.size.max(codec.measure(value)),
            _ => self.size,
        }
    }
}
