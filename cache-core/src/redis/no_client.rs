//! Takes the place of `client` without the `redis` feature. No [`Server`] can exist, so the code
//! that needs one is never reached, and needs no `cfg` of its own.

use std::convert::Infallible;
use std::time::Duration;

use futures::stream::BoxStream;

use super::{ConnectOptions, Endpoint, Lane, SlotRange};
use crate::{ConnectError, RedisError};

pub(crate) trait FromRedisValue {}
impl<T> FromRedisValue for T {}

pub(crate) struct Script;

impl Script {
    pub(crate) fn new(_: &str) -> Self {
        Self
    }

    pub(crate) fn on(&self, _: &str) -> Request {
        Request
    }

    pub(crate) fn on_all<'a>(&self, _: impl Iterator<Item = &'a str>) -> Request {
        Request
    }
}

pub(super) fn from_script(text: &str) -> RedisError {
    RedisError::Refused(text.into())
}

pub(super) fn slot_of(_: &[u8]) -> u16 {
    0
}

#[derive(Clone)]
pub(crate) struct Request;

impl Request {
    pub(crate) fn command(_: &str) -> Self {
        Self
    }

    pub(crate) fn arg<T>(self, _: T) -> Self {
        self
    }

    pub(crate) fn first_key(&self) -> &[u8] {
        &[]
    }
}

/// Not an empty enum itself, or the code that uses it would be reported as dead.
#[derive(Clone)]
pub(crate) struct Never(Infallible);

pub(crate) type Server = Never;
pub(super) type Connection = Never;
pub(super) type Fields = Never;

macro_rules! unreachable_methods {
    ($([$($signature:tt)*] $name:ident $(<$t:ident>)? ($($argument:ty),*) -> $output:ty;)*) => {$(
        pub(super) $($signature)* $name $(<$t>)? (&self $(, _: $argument)*) -> $output {
            match self.0 {}
        }
    )*};
}

impl Never {
    pub(crate) fn new(_: &str, _: &ConnectOptions) -> Result<Self, ConnectError> {
        Err(ConnectError::Url("Redis needs the `redis` feature of cache-core".into()))
    }

    unreachable_methods! {
        [fn] database() -> i64;
        [fn] is_cluster() -> bool;
        [async fn] connect(&Endpoint, Lane, Duration) -> Result<Self, RedisError>;
        [async fn] check_role(&Self) -> Result<(), RedisError>;
        [async fn] master() -> Result<Endpoint, RedisError>;
        [async fn] slots(Vec<Endpoint>) -> Result<Vec<SlotRange>, RedisError>;
        [async fn] subscribe(&Endpoint, [&str; 2]) -> Result<BoxStream<'static, (bool, Vec<u8>)>, RedisError>;
        [async fn] moved() -> ();
        [async fn] send<T>(&Request, bool) -> Result<T, RedisError>;
        [fn] progress() -> u64;
        [fn] is_silent() -> bool;
        [fn] failure() -> Option<RedisError>;
        [fn] close(RedisError) -> ();
        [async fn] closed() -> RedisError;
    }

    pub(super) fn number(&mut self) -> u64 {
        match self.0 {}
    }

    pub(super) fn bytes(&mut self) -> Option<Vec<u8>> {
        match self.0 {}
    }
}
