//! Takes the place of `client` without the `redis` feature. No [`Server`] can exist, so the code
//! that needs one is never reached, and needs no `cfg` of its own.

use std::convert::Infallible;

use futures::stream::BoxStream;

use super::Settings;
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

pub(crate) struct Request;

impl Request {
    pub(crate) fn command(_: &str) -> Self {
        Self
    }

    pub(crate) fn arg<T>(self, _: T) -> Self {
        self
    }
}

/// Not an empty enum itself, or the code that uses it would be reported as dead.
#[derive(Clone)]
pub(crate) struct Never(Infallible);

pub(crate) type Server = Never;
pub(super) type Connection = Never;
pub(super) type Fields = Never;

impl Never {
    pub(crate) fn new(_: &str, _: &Settings) -> Result<Self, ConnectError> {
        Err(ConnectError::Url("Redis needs the `redis` feature of cache-core".into()))
    }

    pub(super) fn database(&self) -> i64 {
        match self.0 {}
    }

    pub(super) fn is_cluster(&self) -> bool {
        match self.0 {}
    }

    pub(super) async fn connect(&self) -> Result<Self, RedisError> {
        match self.0 {}
    }

    pub(super) async fn subscribe(
        &self,
        _: &str,
        _: &str,
    ) -> Result<BoxStream<'static, (bool, Vec<u8>)>, RedisError> {
        match self.0 {}
    }

    pub(super) async fn moved(&self) {}

    pub(super) async fn send<T>(&mut self, _: &Request) -> Result<T, RedisError> {
        match self.0 {}
    }

    pub(super) async fn broadcast(&mut self, _: &str, _: &[u8]) -> Result<usize, RedisError> {
        match self.0 {}
    }

    pub(super) fn number(&mut self) -> u64 {
        match self.0 {}
    }

    pub(super) fn bytes(&mut self) -> Option<Vec<u8>> {
        match self.0 {}
    }
}
