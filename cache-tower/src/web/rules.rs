//! The settings that hold for both HTTP and gRPC.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, HOST, HeaderName, SET_COOKIE};
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderValue, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::extensions::KeptExtension;
use super::{Buffered, CacheBody, CachedResponse, End, Payload, list};
use crate::cache::{Loaded, Protocol, Turn};
use crate::{Audience, StrategyLayer};

type TagsFrom = Arc<dyn Fn(&Parts) -> Vec<String> + Send + Sync>;

#[derive(Clone)]
pub struct Rules {
    pub(crate) audience: Audience,
    pub(crate) allow_authorization: bool,
    pub(crate) ignore_cookies: bool,
    pub(crate) tags_from: Option<TagsFrom>,
    pub(crate) extensions: Vec<KeptExtension>,
    pub(crate) max_body: usize,
    pub(crate) max_body_time: Option<Duration>,
    /// Whether the policy looks into bodies, which the origin must then not compress.
    pub(crate) reads_body: bool,
}

/// HTTP or gRPC.
pub trait Web: Protocol<Value = CachedResponse> {
    #[doc(hidden)]
    fn rules(&mut self) -> &mut Rules;
}

impl<P: Web, K> StrategyLayer<P, K> {
    /// Shares responses among requests that have `Authorization` too, though it is no part of the audience.
    pub fn allow_authorization(self) -> Self {
        self.change(|spec| spec.protocol.rules().allow_authorization = true)
    }

    /// Lets a request make an entry even if it has a cookie, an `x-api-key` or a sensitive header that
    /// is no part of the audience. The handler must not depend on them.
    pub fn ignore_cookies(self) -> Self {
        self.change(|spec| spec.protocol.rules().ignore_cookies = true)
    }

    /// Tags each response by its request's identity or query, or by anything else that is in the
    /// key. An HTTP write through the layer invalidates its own request's tags.
    pub fn tags_from<T: IntoIterator<Item: Into<String>>>(
        self,
        tags: impl Fn(&Parts) -> T + Send + Sync + 'static,
    ) -> Self {
        let tags = move |request: &Parts| tags(request).into_iter().map(Into::into).collect();
        self.change(|spec| spec.protocol.rules().tags_from = Some(Arc::new(tags)))
    }

    /// Gives a hit the response's extension of this type too. By default it has none.
    pub fn keep_extension<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static>(
        self,
    ) -> Self {
        self.change(|spec| spec.protocol.rules().extensions.push(KeptExtension::of::<T>()))
    }

    /// The largest body that is kept, in bytes. A larger one streams through. Default: 1 MiB.
    pub fn max_body(self, bytes: usize) -> Self {
        self.change(|spec| spec.protocol.rules().max_body = bytes)
    }

    /// How long a body is held back to be kept. A slower one streams through. Default: 200 ms, or
    /// 2 seconds for a body whose length is known.
    pub fn max_body_time(self, longest: Duration) -> Self {
        self.change(|spec| spec.protocol.rules().max_body_time = Some(longest))
    }
}

/// Tags the response that is being loaded as its headers say.
pub(crate) fn note_tags(response: &HeaderMap) {
    let keys = response
        .get_all(const { HeaderName::from_static("surrogate-key") })
        .iter()
        .flat_map(|keys| keys.as_bytes().split(u8::is_ascii_whitespace));
    for tag in list(response, const { HeaderName::from_static("cache-tag") })
        .chain(keys)
        .filter(|tag| !tag.is_empty())
    {
        cache_core::tag(String::from_utf8_lossy(tag));
    }
}

impl Rules {
    pub(crate) fn new(audience: Audience) -> Self {
        Self {
            audience,
            allow_authorization: false,
            ignore_cookies: false,
            tags_from: None,
            extensions: Vec::new(),
            max_body: 1 << 20,
            max_body_time: None,
            reads_body: false,
        }
    }

    /// Not zero if credentials are let through that [`Who`](super::Who) does not show. Such entries
    /// are kept apart, so that none is served once the rule is strict again.
    #[inline]
    pub(crate) fn lenience(&self) -> u8 {
        let is_each = matches!(self.audience, Audience::Each(_));
        u8::from(self.ignore_cookies) | u8::from(self.allow_authorization && is_each) << 1
    }

    pub(crate) fn tags_of(&self, request: &Parts) -> Vec<String> {
        self.tags_from.as_ref().map_or(Vec::new(), |tags| tags(request))
    }

    pub(crate) fn pack_extensions(&self, response: &Extensions) -> Vec<Bytes> {
        self.extensions.iter().filter_map(|extension| (extension.pack)(response)).collect()
    }

    /// Gives a hit the extensions that were kept.
    #[inline(always)]
    pub(crate) fn restore<B>(
        &self,
        kept: &CachedResponse,
        mut response: Response<B>,
    ) -> Response<B> {
        for json in &kept.0.extensions {
            self.extensions
                .iter()
                .for_each(|extension| (extension.unpack)(json, response.extensions_mut()));
        }
        response
    }

    /// The `Host`, and the URI's authority where that is another. A handler may go by either.
    #[inline]
    pub(crate) fn hosts(request: &Parts) -> Option<(&str, &str)> {
        Self::hosts_with(request, request.headers.get(HOST))
    }

    #[inline]
    pub(crate) fn hosts_with<'a>(
        request: &'a Parts,
        host: Option<&'a HeaderValue>,
    ) -> Option<(&'a str, &'a str)> {
        let authority = request.uri.authority().map_or("", |authority| authority.as_str());
        let host = host.map_or(Some(authority), |host| host.to_str().ok())?;
        Some((host, if authority == host { "" } else { authority }))
    }

    /// Reads a response's body, and has `judge` say what it is worth if it comes whole.
    pub(crate) async fn buffer<B: Payload>(
        &self,
        turn: &Turn<CachedResponse>,
        response: Response<B>,
        judge: impl FnOnce(&http::response::Parts, Bytes, Option<HeaderMap>) -> Loaded<CachedResponse>,
    ) -> (Response<CacheBody<B>>, Loaded<CachedResponse>) {
        let (head, body) = response.into_parts();
        let length = head
            .headers
            .get(CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if length.is_some_and(|length| length > self.max_body) {
            return (Response::from_parts(head, CacheBody::untouched(body)), Loaded::Declined);
        }
        // A pass is never kept, so it is looked at only if that costs no time.
        let max_time = if turn.is_pass {
            Duration::ZERO
        } else {
            self.time_for(length.is_some() || body.size_hint().exact().is_some())
        };
        let Buffered { body, end } = Buffered::read(body, self.max_body, max_time).await;
        let loaded = match end {
            End::Whole(data, _) if length.is_some_and(|length| length != data.len()) => {
                Loaded::Failed
            }
            End::Whole(_, Some(trailers)) if trailers.contains_key(SET_COOKIE) => Loaded::Declined,
            End::Whole(data, trailers) => judge(&head, data, trailers),
            // A slow body is no proof that the entry is wrong.
            End::TooSlow if turn.is_pass || turn.is_check => Loaded::Withheld,
            End::TooSlow | End::TooLarge => Loaded::Declined,
            End::Broken => Loaded::Failed,
        };
        (Response::from_parts(head, body), loaded)
    }

    pub(crate) fn time_for(&self, known_length: bool) -> Duration {
        self.max_body_time.unwrap_or(Duration::from_millis(if known_length { 2000 } else { 200 }))
    }
}
