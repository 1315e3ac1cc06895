//! Which backend a layer uses.

use std::sync::{Arc, OnceLock};

use cache_core::Backend;
use futures::future::Either;

/// The backend that was given, or in scope when the layer was made, or else current at its first
/// request. So a router may be built before `install`.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    backend: Arc<OnceLock<Backend>>,
    /// Whether the user gave it to this layer, so that a table of routes may not change it.
    pub(crate) is_chosen: bool,
}

impl Binding {
    pub(crate) fn new() -> Self {
        Self {
            backend: Arc::new(Backend::scoped().map_or_else(OnceLock::new, OnceLock::from)),
            is_chosen: false,
        }
    }

    pub(crate) fn to(backend: Backend) -> Self {
        Self { backend: Arc::new(backend.into()), is_chosen: true }
    }

    pub(crate) fn get(&self) -> &Backend {
        self.backend.get_or_init(Backend::current)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.backend.get().is_some()
    }

    /// Whether it is this backend, or is likely to become it.
    pub(crate) fn may_be(&self, backend: &Backend) -> bool {
        self.backend.get().is_none_or(|own| own == backend)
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
