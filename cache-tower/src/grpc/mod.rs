//! The gRPC adapter. A layer cannot tell a unary method from a stream, or a read from a write, so it
//! caches only the methods that it is given.

mod layer;
mod serve;

use std::sync::Arc;

use bytes::Bytes;
use cache_core::Policy;
use tonic::Code;
use tonic::server::NamedService;

pub(crate) use self::serve::serve;
use crate::cache::Protocol;
use crate::web::{Rules, Web};
use crate::{BackendService, CacheService, CachedResponse, ConcurrencyLimit, RoutesService};

type Tagger = Arc<dyn Fn(&Bytes) -> Option<Vec<String>> + Send + Sync>;

/// The protocol of the `grpc` layers.
#[derive(Clone)]
pub struct Grpc {
    pub(crate) rules: Rules,
    /// As paths: `/shop.Catalog/GetProduct`.
    pub(crate) methods: Arc<[String]>,
    /// The statuses that the policy gets to judge.
    pub(crate) keeps: &'static [Code],
    pub(crate) tagger: Option<Tagger>,
}

/// The tag that all of a method's responses have.
pub(crate) fn method_tag(method: &str) -> String {
    format!("path:{}", crate::web::method_path(method))
}

/// The only message in a body, if it is not compressed.
fn decode<M: prost::Message + Default>(body: &Bytes) -> Option<M> {
    (is_one_message(body) && body[0] == 0).then(|| M::decode(body.slice(5..)).ok())?
}

/// A message is a flag, a length of four bytes, and that many more.
fn is_one_message(body: &[u8]) -> bool {
    body.split_first_chunk::<5>().is_some_and(|([_, length @ ..], message)| {
        u32::from_be_bytes(*length) as usize == message.len()
    })
}

impl CachedResponse {
    /// A gRPC response's message, if it has one of this type.
    pub fn message<M: prost::Message + Default>(&self) -> Option<M> {
        decode(self.body())
    }

    /// A gRPC response's status.
    pub fn grpc_status(&self) -> Option<Code> {
        serve::status(self.headers(), self.trailers())
    }
}

impl crate::sealed::Sealed for Grpc {}

impl Protocol for Grpc {
    type Value = CachedResponse;
    type Key = String;

    fn prefix(&self, policy: &Policy<CachedResponse>) -> String {
        format!("grpc:{}", policy.strategy().as_str())
    }

    fn complete(policy: Policy<CachedResponse>) -> Policy<CachedResponse> {
        CachedResponse::complete(policy)
    }
}

impl Web for Grpc {
    fn rules(&mut self) -> &mut Rules {
        &mut self.rules
    }
}

impl std::fmt::Debug for Grpc {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grpc").field("methods", &self.methods).finish_non_exhaustive()
    }
}

impl<S: NamedService, P: Protocol> NamedService for CacheService<S, P> {
    const NAME: &'static str = S::NAME;
}

impl<S: NamedService> NamedService for ConcurrencyLimit<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: NamedService> NamedService for RoutesService<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: NamedService> NamedService for BackendService<S> {
    const NAME: &'static str = S::NAME;
}
