//! Questions about the user's types, and the errors for wrong answers.

use std::any::Any;
use std::borrow::Borrow;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{Comparison, compare_by_debug, compare_by_eq};
use crate::value::Functions;

/// Sees through aliases: its inherent items, where they exist, shadow those of [`Otherwise`].
pub struct Probe<T>(PhantomData<T>);

impl<T, E> Probe<Result<T, E>> {
    pub const IS_RESULT: bool = true;
}

impl<T: 'static> Probe<Option<T>> {
    pub fn is_none(value: &dyn Any) -> bool {
        value.downcast_ref().is_some_and(Option::<T>::is_none)
    }
}

pub trait Otherwise<T> {
    const IS_RESULT: bool = false;

    fn is_none(_: &dyn Any) -> bool {
        false
    }
}

impl<T> Otherwise<T> for Probe<T> {}

pub trait Unwrap<const IS_RESULT: bool> {
    type Value;
}

impl<T> Unwrap<false> for T {
    type Value = T;
}

impl<T, E> Unwrap<true> for Result<T, E> {
    type Value = T;
}

#[diagnostic::on_unimplemented(
    message = "a `batch` function returns a `HashMap` from its ids, not `{Self}`"
)]
pub trait Map {
    type Value;
}

impl<K, V, S> Map for HashMap<K, V, S> {
    type Value = V;
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of the key, as it is not `Serialize`",
    label = "this is part of the key",
    note = "if it is a pool or a client, add it to `skip(..)`; never skip what tells callers apart",
    note = "or name what identifies it: `key = (EXPR as TYPE)`"
)]
pub trait Keyable {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Keyable for T {}

#[inline(always)]
pub fn check_part<T: Keyable + ?Sized>(_: &T) {}

/// `(&Maybe(part)).part()` is the part. Where [`check_part`] has failed, it adds no second error.
pub trait Serializes<'a, T: ?Sized> {
    fn part(&self) -> &'a T;
}

impl<'a, T: Serialize + ?Sized> Serializes<'a, T> for Maybe<'a, T> {
    #[inline(always)]
    fn part(&self) -> &'a T {
        self.0
    }
}

pub trait DoesNotSerialize {
    fn part(&self) -> &'static NoKey {
        &NoKey
    }
}

impl<T: ?Sized> DoesNotSerialize for &Maybe<'_, T> {}

#[derive(Hash)]
pub struct NoKey;

impl Serialize for NoKey {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("it is not `Serialize`"))
    }
}

/// Comes first wherever a value's type is named, so that the compiler reports it only once.
#[inline(always)]
pub fn check_value<V: crate::Value>() {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot go to Redis, as it is not `Serialize` and `Deserialize`",
    label = "this is what is cached",
    note = "derive both, or add `local` to keep the value in the process"
)]
pub trait Portable: Sized {
    const FUNCTIONS: fn() -> Shared;
}

/// The functions of a type that can go to Redis.
pub struct Shared(pub(crate) Functions);

#[diagnostic::do_not_recommend]
impl<V: Serialize + DeserializeOwned + crate::Value> Portable for V {
    const FUNCTIONS: fn() -> Shared = || Shared(Functions::shared::<V>());
}

/// `(&&&Compare::<V>::NEW).comparison()` is the best comparison that `V` has.
pub struct Compare<V>(PhantomData<V>);

impl<V> Compare<V> {
    pub const NEW: Self = Self(PhantomData);
}

pub trait ComparesByEq {
    fn comparison(&self) -> Option<Comparison>;
}

impl<V: PartialEq + 'static> ComparesByEq for &&Compare<V> {
    fn comparison(&self) -> Option<Comparison> {
        Some(compare_by_eq::<V>)
    }
}

pub trait ComparesByDebug {
    fn comparison(&self) -> Option<Comparison>;
}

impl<V: std::fmt::Debug + 'static> ComparesByDebug for &Compare<V> {
    fn comparison(&self) -> Option<Comparison> {
        Some(compare_by_debug::<V>)
    }
}

pub trait DoesNotCompare {
    fn comparison(&self) -> Option<Comparison> {
        None
    }
}

impl<V> DoesNotCompare for Compare<V> {}

/// `(&Maybe(&output)).has_failed()` says whether a function's output is an `Err`.
pub trait IsResult {
    fn has_failed(&self) -> bool;
}

impl<T, E> IsResult for Maybe<'_, Result<T, E>> {
    fn has_failed(&self) -> bool {
        self.0.is_err()
    }
}

pub trait IsNoResult {
    fn has_failed(&self) -> bool {
        false
    }
}

impl<T> IsNoResult for &Maybe<'_, T> {}

#[diagnostic::on_unimplemented(
    message = "this function can fail with `{Cause}`, which `{Self}` cannot hold",
    label = "the function's error",
    note = "return a `Result` whose error is `From<{Cause}>`, or add `map_err = |error| ..`"
)]
pub trait Holds<Cause> {
    fn hold(cause: Cause) -> Self;
}

#[diagnostic::do_not_recommend]
impl<Cause, E: From<Cause>> Holds<Cause> for E {
    fn hold(cause: Cause) -> E {
        cause.into()
    }
}

#[diagnostic::on_unimplemented(
    message = "`#[limited]` needs a function that returns a `Result`, not `{Self}`",
    note = "a call fails when the limit is reached"
)]
pub trait Fallible {
    type Error;

    fn fail(error: Self::Error) -> Self;
}

impl<T, E> Fallible for Result<T, E> {
    type Error = E;

    fn fail(error: E) -> Self {
        Err(error)
    }
}

pub fn refuse<R: Fallible>(
    error: crate::LimitError,
    map: impl FnOnce(crate::LimitError) -> R::Error,
) -> R {
    R::fail(map(error))
}

/// Gives a rule for a batch's values to those of its cache, which may be absent.
pub fn lift<V, T>(absent: T, rule: impl Fn(&V) -> T) -> impl Fn(&Option<V>) -> T
where
    T: Clone,
{
    move |value| value.as_ref().map_or_else(|| absent.clone(), &rule)
}

pub fn lift_lifetime<V, D: Into<Option<Duration>>>(
    rule: impl Fn(&V) -> D,
) -> impl Fn(&Option<V>) -> Option<Duration> {
    lift(Some(Duration::MAX), move |value| rule(value).into())
}

pub trait Present {
    type Value;
}

impl<V> Present for Option<V> {
    type Value = V;
}

pub fn lift_some<V, T>(rule: impl Fn(&V) -> T) -> impl Fn(&Option<V>) -> Option<T> {
    move |value| value.as_ref().map(&rule)
}

#[diagnostic::on_unimplemented(
    message = "a background refresh needs its own copy of this argument, and `{Self}` is not `Clone`",
    label = "borrowed from the caller",
    note = "take an `Arc<{Self}>` instead"
)]
pub trait Detach {
    type Owned: Borrow<Self> + Send + Sync + 'static;

    fn detach(&self) -> Self::Owned;
}

#[diagnostic::do_not_recommend]
impl<T: ToOwned<Owned: Send + Sync + 'static> + ?Sized> Detach for T {
    type Owned = T::Owned;

    fn detach(&self) -> T::Owned {
        self.to_owned()
    }
}

/// A borrowed argument's copy, for a background task.
pub struct Owned<T: ?Sized>(Box<dyn Borrow<T> + Send + Sync>);

pub fn own<T: Detach + ?Sized>(argument: &T) -> Owned<T> {
    Owned(Box::new(argument.detach()))
}

impl<T: ?Sized> Owned<T> {
    pub fn lend(&self) -> &T {
        (*self.0).borrow()
    }

    pub fn copy(&self) -> T
    where
        T: Clone,
    {
        self.lend().clone()
    }
}

/// `(&Maybe(argument)).own()` copies the argument if its type allows that.
pub struct Maybe<'a, T: ?Sized>(pub &'a T);

pub trait Ownable<T: ?Sized> {
    fn own(&self) -> Option<Owned<T>>;
}

impl<T: Detach + ?Sized> Ownable<T> for Maybe<'_, T> {
    fn own(&self) -> Option<Owned<T>> {
        Some(own(self.0))
    }
}

pub trait NotOwnable {
    fn own(&self) -> Option<Never> {
        None
    }
}

impl<T: ?Sized> NotOwnable for &Maybe<'_, T> {}

pub enum Never {}

impl Never {
    pub fn lend<T>(&self) -> T {
        match *self {}
    }

    pub fn copy<T>(&self) -> T {
        match *self {}
    }
}
