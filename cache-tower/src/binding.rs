//! Which backend a layer uses.

use std::sync::{Arc, OnceLock};

use cache_core::Backend;
use futures::future::Either;

/// The backend that was given, or in scope when the layer was made, or else current at its first
/// request. So a router may be built before `install`.
#[derive(Clone, Debug)]
pub(crate) struct Binding(Arc<OnceLock<Backend>>);

impl Binding {
    pub(crate) fn new() -> Self {
        Backend::scoped().map_or_else(|| Self(Arc::default()), Self::to)
    }

    pub(crate) fn to(backend: Backend) -> Self {
        Self(Arc::new(backend.into()))
    }

    pub(crate) fn get(&self) -> &Backend {
        self.0.get_or_init(Backend::current)
    }

    /// Takes the other's backend, unless this one is settled or the other is not.
    pub(crate) fn follow(&self, other: &Self) {
        if let Some(backend) = other.0.get() {
            self.0.get_or_init(|| backend.clone());
        }
    }
}

/// Makes the layer's backend the handler's too. The default needs no scope, and is faster without.
pub(crate) fn within<F: Future>(
    backend: &Backend,
    future: F,
) -> impl Future<Output = F::Output> + use<F> {
    if backend.is_default() && Backend::scoped().is_none() {
        Either::Left(future)
    } else {
        Either::Right(backend.scope(future))
    }
}
