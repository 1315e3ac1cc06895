//! A layer's options, and the limits that they make for one request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cache_core::{LimitError, Limiter, Permit, RateLimiter};

use crate::binding::Binding;
use crate::web::Methods;

/// A concurrency limit, a rate or both.
#[derive(Clone)]
pub(super) struct Limits {
    pub(super) permits: Option<Limiter>,
    pub(super) rate: Option<RateLimiter>,
}

impl Limits {
    pub(super) async fn acquire(&self, wait: Duration) -> Result<Option<Permit>, LimitError> {
        match (&self.permits, &self.rate) {
            (Some(permits), Some(rate)) => permits.acquire_at(rate, wait).await.map(Some),
            (Some(permits), None) => permits.acquire(wait).await.map(Some),
            (None, Some(rate)) => rate.acquire(wait).await.map(|()| None),
            (None, None) => Ok(None),
        }
    }
}

pub(super) type Refine<R> = Arc<dyn Fn(&mut Limits, &R) + Send + Sync>;

/// What the services of one layer share.
pub(crate) struct Gate<R> {
    pub(super) name: String,
    pub(super) max: Option<u32>,
    pub(super) rate: Option<(u32, Duration)>,
    pub(super) wait: Duration,
    pub(super) options: Vec<Refine<()>>,
    pub(super) key: Option<Refine<R>>,
    pub(super) label: Option<Refine<R>>,
    pub(crate) methods: Methods,
    pub(crate) binding: Binding,
    limits: OnceLock<Limits>,
}

impl<R> Gate<R> {
    pub(super) fn new(name: String, max: Option<u32>) -> Self {
        Self {
            name,
            max,
            rate: None,
            wait: Duration::ZERO,
            options: Vec::new(),
            key: None,
            label: None,
            methods: Methods::ALL,
            binding: Binding::new(),
            limits: OnceLock::new(),
        }
    }

    /// The same options, for a layer that changes some.
    pub(super) fn copy(&self) -> Self {
        Self {
            name: self.name.clone(),
            options: self.options.clone(),
            key: self.key.clone(),
            label: self.label.clone(),
            methods: self.methods.clone(),
            binding: self.binding.clone(),
            limits: OnceLock::new(),
            ..*self
        }
    }

    pub(super) fn base(&self) -> &Limits {
        self.limits.get_or_init(|| {
            let (backend, name) = (self.binding.get(), &self.name);
            let mut limits = Limits {
                permits: self.max.map(|max| backend.limiter(name, max)),
                rate: self.rate.map(|(limit, period)| backend.rate_limiter(name, limit, period)),
            };
            self.options.iter().for_each(|set| set(&mut limits, &()));
            limits
        })
    }

    pub(super) fn limits(&self, request: &R) -> Limits {
        let mut limits = self.base().clone();
        self.key.iter().chain(&self.label).for_each(|refine| refine(&mut limits, request));
        limits
    }
}
