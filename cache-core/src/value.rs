//! Values without their type. The engine is compiled once, and knows a cache's type only through
//! the [`Functions`] here.

use std::any::Any;
use std::sync::Arc;

use crate::codec::{Boxed, Codec};
use crate::engine::LocalCopy;
use crate::local::{Sizes, Table, Trash};

/// What any cached value must be.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached, as it is not `Clone + Send + Sync + 'static`",
    label = "each caller gets a clone of this",
    note = "derive `Clone`, or return it in an `Arc`"
)]
pub trait Value: Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Clone + Send + Sync + 'static> Value for V {}

/// A value of any type.
pub struct Erased(pub(crate) Boxed);

impl Erased {
    #[inline]
    pub(crate) fn as_any(&self) -> &dyn Any {
        &*self.0
    }

    /// The value, if it is a `V`.
    #[inline]
    pub fn get<V: 'static>(&self) -> Option<&V> {
        self.0.downcast_ref()
    }

    /// Takes the value out, if it is a `V`.
    pub fn into_value<V: 'static>(self) -> Option<V> {
        self.0.downcast().ok().map(|value| *value)
    }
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
    pub(crate) new_table: fn(Arc<Trash>, Sizes) -> Table<LocalCopy>,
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
            Some(Erased(Box::new(value.downcast_ref::<V>()?.clone())))
        }

        let (size, owns_more) = (size_of::<V>(), std::mem::needs_drop::<V>());
        Self { copy: copy::<V>, is_none, new_table: Table::new::<V>, size, owns_more, codec: None }
    }

    /// For values that go to Redis.
    pub fn shared<V: Value + serde::Serialize + serde::de::DeserializeOwned>() -> Self {
        fn is_none<V: Value + serde::Serialize>(value: &dyn Any) -> bool {
            value.downcast_ref::<V>().and_then(crate::simple::as_simple)
                == Some(crate::simple::Simple::None)
        }

        Self { codec: Some(Codec::new::<V>()), ..Self::local::<V>(is_none::<V>) }
    }

    /// Whether [`measure`](Self::measure) sees all that a value owns.
    pub(crate) fn measures_all(&self) -> bool {
        self.codec.is_some() || !self.owns_more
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
