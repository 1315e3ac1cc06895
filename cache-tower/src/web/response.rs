//! A response as it is kept.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cache_core::Policy;
use cache_core::adapter::default_weigher;
use http::header::{AGE, CONNECTION, HeaderName, HeaderValue};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::intern::stored_value;
use super::status::{CACHE_STATUS, LOCAL_HIT};
use super::{CacheControl, RawBytes, list};

/// Headers about one connection or one request, which must not reach another.
const NOT_REPLAYED: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "b3",
    "grpc-trace-bin",
    "request-id",
    "sentry-trace",
    "traceparent",
    "traceresponse",
    "tracestate",
    "uber-trace-id",
    "x-amzn-requestid",
    "x-amzn-trace-id",
    "x-b3-parentspanid",
    "x-b3-sampled",
    "x-b3-spanid",
    "x-b3-traceid",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-request-id",
    "x-trace-id",
    EXTENSION,
];

/// In the stored form, each extension passes as a header of this name.
const EXTENSION: &str = "cache-tower-extension";

const ZERO: HeaderValue = HeaderValue::from_static("0");

/// An HTTP or gRPC response, as a policy's closures see it. Clones are cheap.
#[derive(Clone)]
pub struct CachedResponse(pub(crate) Arc<Kept>);

pub(crate) struct Kept {
    pub(crate) status: StatusCode,
    /// As a local hit has them, so that it only has to set the value of `Age`, which is the first.
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
    pub(crate) variant: Option<Variant>,
    pub(crate) freshness: Freshness,
    pub(crate) extensions: Vec<Bytes>,
}

/// The request headers that a response depends on.
#[derive(Clone)]
pub(crate) struct Variant {
    pub(crate) names: Vec<HeaderName>,
    /// Of their values, which may be credentials.
    pub(crate) digest: [u8; 32],
}

/// What a response says of its own life. All but `age` matter only under `strategy = "http"`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Freshness {
    /// How old it was when it arrived.
    pub(crate) age: Duration,
    /// How much longer it was fresh then.
    pub(crate) fresh: Duration,
    /// How much longer it was usable then, while it is revalidated.
    pub(crate) usable: Duration,
    /// How much longer it could stand in for an error then.
    pub(crate) if_error: Duration,
}

impl Freshness {
    pub(crate) fn of_age(headers: &HeaderMap) -> Self {
        Self {
            age: list(headers, AGE).next().and_then(CacheControl::seconds).unwrap_or_default(),
            ..Self::default()
        }
    }
}

impl CachedResponse {
    /// Gives a policy what it needs to know of responses. Their headers have dates and the like, so
    /// `verify` leaves those out.
    pub(crate) fn complete(policy: Policy<Self>) -> Policy<Self> {
        default_weigher(policy, Self::weight).same_if(|one, other| {
            let both = one.downcast_ref::<Self>().zip(other.downcast_ref::<Self>());
            both.is_some_and(|(Self(one), Self(other))| {
                one.status == other.status && one.body == other.body
            })
        })
    }

    pub(crate) fn new(
        status: StatusCode,
        headers: &HeaderMap,
        body: Bytes,
        trailers: Option<&HeaderMap>,
        variant: Option<Variant>,
        freshness: Freshness,
        extensions: Vec<Bytes>,
    ) -> Self {
        let mut kept = HeaderMap::try_with_capacity(headers.len() + 2).unwrap_or_default();
        kept.insert(
            AGE,
            headers.get(AGE).and_then(|age| stored_value(&AGE, age.as_bytes())).unwrap_or(ZERO),
        );
        for (name, value) in replayable(headers).filter(|(name, _)| **name != AGE) {
            kept.append(name, value);
        }
        kept.append(CACHE_STATUS, LOCAL_HIT);
        Self(Arc::new(Kept {
            status,
            headers: kept,
            body,
            trailers: trailers.map(|trailers| {
                replayable(trailers).map(|(name, value)| (name.clone(), value)).collect()
            }),
            variant,
            freshness,
            extensions,
        }))
    }

    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.0.status
    }

    /// The headers that a hit has.
    pub fn headers(&self) -> &HeaderMap {
        &self.0.headers
    }

    /// The whole body.
    pub fn body(&self) -> &Bytes {
        &self.0.body
    }

    /// The trailers, if it had any.
    pub fn trailers(&self) -> Option<&HeaderMap> {
        self.0.trailers.as_ref()
    }

    /// The body as JSON of this type, if it is that.
    pub fn json<T: de::DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(self.body()).ok()
    }

    /// About how much memory it takes.
    pub(crate) fn weight(&self) -> usize {
        let fields = self.headers().iter().chain(self.trailers().into_iter().flatten());
        768 + self.body().len()
            + self.0.extensions.iter().map(Bytes::len).sum::<usize>()
            + fields.map(|(name, value)| 160 + name.as_str().len() + value.len()).sum::<usize>()
    }
}

/// Copies the values, since they may be slices of a connection's whole buffer.
fn replayable(headers: &HeaderMap) -> impl Iterator<Item = (&HeaderName, HeaderValue)> {
    let hop_by_hop: Vec<_> = list(headers, CONNECTION).collect();
    let is_replayed = move |name: &str| {
        !NOT_REPLAYED.contains(&name)
            && !hop_by_hop.iter().any(|named| named.eq_ignore_ascii_case(name.as_bytes()))
    };
    headers.iter().filter(move |(name, _)| is_replayed(name.as_str())).map(|(name, value)| {
        let mut copy = stored_value(name, value.as_bytes()).unwrap_or_else(|| value.clone());
        copy.set_sensitive(value.is_sensitive());
        (name, copy)
    })
}

/// The stored form. Its field names are part of the format.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Response")]
struct Stored<Name, Value> {
    status: u16,
    headers: Vec<(Name, Value)>,
    body: Value,
    trailers: Option<Vec<(Name, Value)>>,
    variant: Option<(Vec<Name>, Value)>,
    freshness: Freshness,
}

impl Serialize for CachedResponse {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fn fields(headers: &HeaderMap) -> Vec<(&str, RawBytes<'_>)> {
            headers
                .iter()
                .map(|(name, value)| (name.as_str(), RawBytes(value.as_bytes())))
                .collect()
        }

        let Kept { status, headers, body, trailers, variant, freshness, extensions } = &*self.0;
        let mut headers = fields(headers);
        headers.extend(extensions.iter().map(|json| (EXTENSION, RawBytes(json))));
        Stored {
            status: status.as_u16(),
            headers,
            body: RawBytes(body),
            trailers: trailers.as_ref().map(fields),
            variant: variant.as_ref().map(|variant| {
                (variant.names.iter().map(HeaderName::as_str).collect(), RawBytes(&variant.digest))
            }),
            freshness: *freshness,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for CachedResponse {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        fn fields(fields: Vec<(String, Bytes)>) -> Option<HeaderMap> {
            let mut headers = HeaderMap::new();
            for (name, value) in fields {
                let name = HeaderName::try_from(name).ok()?;
                let value = stored_value(&name, &value)?;
                headers.try_append(name, value).ok()?;
            }
            Some(headers)
        }

        fn variant((names, digest): (Vec<String>, Bytes)) -> Option<Variant> {
            let names = names.iter().map(|name| name.parse().ok()).collect::<Option<_>>()?;
            Some(Variant { names, digest: digest[..].try_into().ok()? })
        }

        let mut stored = Stored::<String, Bytes>::deserialize(deserializer)?;
        let extensions = stored
            .headers
            .extract_if(.., |(name, _)| name == EXTENSION)
            .map(|(_, json)| json)
            .collect();
        // Whatever is dropped here changes the value's shape, which makes the entry a miss.
        let (trailers, variant) =
            (stored.trailers.and_then(fields), stored.variant.and_then(variant));
        let head = StatusCode::from_u16(stored.status).ok().zip(fields(stored.headers));
        let (status, headers) = head.ok_or_else(|| de::Error::custom("not a response"))?;
        Ok(Self(Arc::new(Kept {
            status,
            headers,
            body: stored.body,
            trailers,
            variant,
            freshness: stored.freshness,
            extensions,
        })))
    }
}

impl fmt::Debug for CachedResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachedResponse").field("status", &self.status()).finish_non_exhaustive()
    }
}
