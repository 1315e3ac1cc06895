//! The HTTP adapter.

mod conditional;
mod key;
mod layer;
mod load;
mod rfc;
mod serve;
mod tags;
pub(crate) mod vary;
mod write;

use std::sync::Arc;

use cache_core::{Policy, Strategy};
use http::StatusCode;

pub(crate) use self::key::{Side, matched_route, original_path};
pub use self::layer::FindAmount;
pub(crate) use self::serve::serve;
pub(crate) use self::tags::{Tags, path_tags, url_tags};
pub(crate) use self::write::Target;
use crate::cache::Protocol;
use crate::web::{Rules, Web};
use crate::{Audience, CachedResponse};

/// The protocol of the `http` layers.
#[derive(Clone)]
pub struct Http {
    pub(crate) rules: Rules,
    pub(crate) keeps: Keeps,
    /// The query parameters that count, if not all do.
    pub(crate) query: Option<Arc<[String]>>,
    pub(crate) tags: Tags,
    pub(crate) max_variants: u32,
    pub(crate) writes_own_audience: bool,
    pub(crate) follows_cdn_cache_control: bool,
}

/// Which responses the policy gets to judge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keeps {
    Ok,
    NotFound,
    /// Whatever a closure might call empty.
    OkOrNotFound,
    /// What RFC 9111 lets a shared cache store.
    Rfc,
}

impl Keeps {
    fn of(policy: &Policy<CachedResponse>) -> Self {
        if policy.strategy() == Strategy::Negative { Self::OkOrNotFound } else { Self::Ok }
    }

    fn status(self, status: StatusCode) -> bool {
        match (self, status.as_u16()) {
            (Self::Ok, code) => code == 200,
            (Self::NotFound, code) => matches!(code, 404 | 410),
            (Self::OkOrNotFound, code) => matches!(code, 200 | 204 | 404 | 410),
            (Self::Rfc, code) => code >= 200 && !matches!(code, 206 | 304),
        }
    }
}

impl Http {
    fn new(audience: Audience, keeps: Keeps) -> Self {
        Self {
            rules: Rules::new(audience),
            keeps,
            query: None,
            tags: Tags::default(),
            max_variants: 16,
            writes_own_audience: false,
            follows_cdn_cache_control: false,
        }
    }
}

impl crate::sealed::Sealed for Http {}

impl Protocol for Http {
    type Value = CachedResponse;
    type Key = key::Client;

    fn prefix(&self, policy: &Policy<CachedResponse>) -> String {
        format!(
            "http:{}",
            if self.keeps == Keeps::Rfc { "http" } else { policy.strategy().as_str() }
        )
    }

    fn bind(&mut self, route: &str) -> Result<(), String> {
        self.tags.bind(route)
    }

    fn complete(policy: Policy<CachedResponse>) -> Policy<CachedResponse> {
        CachedResponse::complete(policy)
    }
}

impl Web for Http {
    fn rules(&mut self) -> &mut Rules {
        &mut self.rules
    }
}

impl std::fmt::Debug for Http {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Http").field("audience", &self.rules.audience).finish_non_exhaustive()
    }
}
