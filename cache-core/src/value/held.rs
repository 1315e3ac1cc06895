//! A value as the local tier holds it.
//!
//! An `Arc<T>` in an [`Erased`] lies in a box, which a hit would have to wait for before it could
//! wait for the `Arc`. So where `T` is known, the entry holds the `Arc` itself.

use std::any::Any;
use std::sync::Arc;

use super::{Erased, Functions, Storage, Value};
use crate::codec::Boxed;

pub(crate) enum Held {
    Erased(Erased),
    Pointer(Pointer),
}

/// An `Arc<T>` without its `T`.
pub struct Pointer {
    arc: Arc<dyn Pointee>,
    /// Whether the value is `Some` of it.
    is_optional: bool,
}

/// Gives the `Arc` that a value is or holds. Only a macro knows the type well enough to make one.
pub type FindPointer = fn(&dyn Any) -> Option<Pointer>;

impl Pointer {
    pub(crate) fn of_arc<T: Send + Sync + 'static>(value: &dyn Any) -> Option<Self> {
        Some(Self { arc: value.downcast_ref::<Arc<T>>()?.clone(), is_optional: false })
    }

    pub(crate) fn of_option<T: Send + Sync + 'static>(value: &dyn Any) -> Option<Self> {
        Some(Self { arc: value.downcast_ref::<Option<Arc<T>>>()?.clone()?, is_optional: true })
    }

    fn erased(&self) -> Erased {
        Erased(Storage::Boxed(self.arc.clone().boxed(self.is_optional)))
    }
}

/// The `T` of an `Arc<T>`, which gives the value its type back.
trait Pointee: Send + Sync {
    /// Fills `place` if it is an `Option` of `Arc<Self>` or of `Option<Arc<Self>>`.
    fn put_in(self: Arc<Self>, place: &mut dyn Any);

    fn boxed(self: Arc<Self>, is_optional: bool) -> Boxed;
}

impl<T: Send + Sync + 'static> Pointee for T {
    fn put_in(self: Arc<T>, place: &mut dyn Any) {
        if let Some(place) = place.downcast_mut() {
            *place = Some(self);
        } else if let Some(place) = place.downcast_mut() {
            *place = Some(Some(self));
        }
    }

    fn boxed(self: Arc<T>, is_optional: bool) -> Boxed {
        if is_optional { Box::new(Some(self)) } else { Box::new(self) }
    }
}

impl Held {
    #[inline]
    pub(crate) fn new(value: Erased, functions: &Functions) -> Self {
        match functions.find_pointer.and_then(|find| find(value.as_any())) {
            Some(pointer) => Self::Pointer(pointer),
            None => Self::Erased(value),
        }
    }

    /// A clone of the value, if it is a `V`.
    #[inline(always)]
    pub(crate) fn cloned<V: Value>(&self) -> Option<V> {
        match self {
            Self::Erased(value) => value.get().cloned(),
            // A type that cannot be an `Arc` gets no code for this.
            Self::Pointer(pointer)
                if const { size_of::<V>() == size_of::<usize>() && std::mem::needs_drop::<V>() } =>
            {
                let mut value = None::<V>;
                pointer.arc.clone().put_in(&mut value);
                value
            }
            Self::Pointer(_) => None,
        }
    }

    /// A clone of the value, whatever its type.
    pub(crate) fn erased(&self, functions: &Functions) -> Option<Erased> {
        match self {
            Self::Erased(value) => (functions.copy)(value.as_any()),
            Self::Pointer(pointer) => Some(pointer.erased()),
        }
    }

    #[inline(always)]
    pub(crate) fn lend<R>(&self, visit: impl FnOnce(&Erased) -> R) -> R {
        let made;
        visit(match self {
            Self::Erased(value) => value,
            Self::Pointer(pointer) => {
                made = pointer.erased();
                &made
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_no_more_room_than_any_value() {
        assert_eq!(size_of::<Held>(), size_of::<Erased>());
    }
}
