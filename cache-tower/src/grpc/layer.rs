//! The constructors and options of the `grpc` layers.

use std::sync::Arc;

use cache_core::{Amount, Error, Policy, Strategy};
use prost::Message;
use tonic::Code;

use super::{Grpc, decode, method_tag};
use crate::cache::Spec;
use crate::web::{Rules, method_path};
use crate::{
    Audience, CacheHandle, CacheLayer, CachedResponse, NegativeCacheLayer, QuotaCacheLayer,
    StrategyLayer,
};

const OK_OR_NOT_FOUND: &[Code] = &[Code::Ok, Code::NotFound];

#[track_caller]
fn layer<K>(
    methods: impl IntoIterator<Item: AsRef<str>>,
    audience: Audience,
    policy: Policy<CachedResponse>,
) -> StrategyLayer<Grpc, K> {
    let protocol = Grpc {
        rules: Rules {
            reads_body: matches!(policy.strategy(), Strategy::Quota | Strategy::Negative),
            ..Rules::new(audience)
        },
        methods: methods.into_iter().map(|method| method_path(method.as_ref())).collect(),
        keeps: if policy.strategy() == Strategy::Negative { OK_OR_NOT_FOUND } else { &[Code::Ok] },
        tagger: None,
    };
    StrategyLayer::new(Spec::new(protocol, policy))
}

impl CacheLayer<Grpc> {
    /// Caches the `OK` responses of these unary methods, such as `["shop.Catalog/GetProduct"]`, on
    /// a tonic server or channel. Every other method goes straight through.
    #[track_caller]
    pub fn grpc(
        methods: impl IntoIterator<Item: AsRef<str>>,
        audience: Audience,
        policy: Policy<CachedResponse>,
    ) -> Self {
        layer(methods, audience, policy)
    }
}

impl QuotaCacheLayer<Grpc> {
    /// Keeps a response for as long as the amount in its message should last.
    #[track_caller]
    pub fn grpc<M: Message + Default, N: Amount>(
        methods: impl IntoIterator<Item: AsRef<str>>,
        audience: Audience,
        amount: impl Fn(&M) -> N + Send + Sync + 'static,
    ) -> Self {
        layer(
            methods,
            audience,
            Policy::quota(move |response: &CachedResponse| {
                response.message().map(|message| amount(&message))
            }),
        )
    }
}

impl NegativeCacheLayer<Grpc> {
    /// Keeps only the responses with status `NOT_FOUND`.
    #[track_caller]
    pub fn grpc(methods: impl IntoIterator<Item: AsRef<str>>, audience: Audience) -> Self {
        layer(methods, audience, Policy::negative(|_| true)).change(|spec| {
            spec.protocol.keeps = &[Code::NotFound];
            spec.protocol.rules.reads_body = false;
        })
    }

    /// Also keeps the `OK` responses whose message `empty` accepts.
    pub fn empty<M: Message + Default>(
        self,
        empty: impl Fn(&M) -> bool + Send + Sync + 'static,
    ) -> Self {
        let is_empty = move |response: &CachedResponse| {
            response.grpc_status() == Some(Code::NotFound)
                || response.message().is_some_and(|message| empty(&message))
        };
        self.policy(|policy| policy.empty(is_empty)).change(|spec| {
            spec.protocol.keeps = OK_OR_NOT_FOUND;
            spec.protocol.rules.reads_body = true;
        })
    }
}

impl<K> StrategyLayer<Grpc, K> {
    /// Tags each response by its request's message, for `Backend::invalidate_tag`. A request that
    /// is compressed, or is not an `M`, is not cached.
    pub fn tags<M: Message + Default, I: IntoIterator<Item: Into<String>>>(
        self,
        tags: impl Fn(&M) -> I + Send + Sync + 'static,
    ) -> Self {
        let tagger = move |body: &bytes::Bytes| {
            Some(tags(&decode(body)?).into_iter().map(Into::into).collect())
        };
        self.change(|spec| spec.protocol.tagger = Some(Arc::new(tagger)))
    }
}

impl CacheHandle<Grpc> {
    /// Drops all of a method's responses, on every node.
    pub async fn invalidate(&self, method: impl AsRef<str>) -> Result<(), Error> {
        self.0.invalidate(&[method_tag(method.as_ref())]).await
    }
}
