//! Takes the place of `tls.rs` without the `tls` feature.

use std::convert::Infallible;
use std::io;

use super::socket::Stream;
use crate::ConnectError;
use crate::redis::ConnectOptions;

pub(super) struct Tls(Infallible);

impl Tls {
    pub(super) fn new(_: &ConnectOptions) -> Result<Self, ConnectError> {
        Err(ConnectError::Url("`rediss://` needs the `tls` feature of cache-core".into()))
    }

    pub(super) async fn connect<S>(&self, _: &str, _: S) -> io::Result<Box<dyn Stream>> {
        match self.0 {}
    }
}
