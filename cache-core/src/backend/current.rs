//! Which backend macros and layers use when they are given none.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::Backend;
use crate::InstallError;

/// The process's default, and whether the user chose it.
static DEFAULT: OnceLock<(Backend, bool)> = OnceLock::new();

/// Most processes never make a scope, and their hits need not look for one.
static HAS_SCOPES: AtomicBool = AtomicBool::new(false);

/// Whether the process has made a backend on Redis, which it may have forgotten to install.
pub(super) static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

tokio::task_local! {
    pub(super) static SCOPED: Backend;
}

impl Backend {
    /// The backend of the enclosing [`scope`](Self::scope), or else the [installed](Self::install)
    /// one, or else one in this process that is made on first use.
    pub fn current() -> Self {
        SCOPED.try_with(Self::clone).unwrap_or_else(|_| default().clone())
    }

    /// The backend of the enclosing [`scope`](Self::scope), if there is one.
    pub fn scoped() -> Option<Self> {
        SCOPED.try_with(Self::clone).ok()
    }

    /// Makes this the default for macros and layers. Call it once, early in `main`.
    ///
    /// # Errors
    ///
    /// If another is installed, or if anything has used the in-process default. That would stay
    /// in the process, and miss the fleet's invalidations.
    pub fn install(&self) -> Result<(), InstallError> {
        match DEFAULT.get_or_init(|| (self.clone(), true)) {
            (default, _) if default == self => Ok(()),
            (_, true) => Err(InstallError::AlreadyInstalled),
            (default, false) => {
                let name = default.0.registry.first_name().unwrap_or("Backend::current()");
                Err(InstallError::AlreadyUsed { name: name.into() })
            }
        }
    }

    /// Whether this is the process's default, which is used outside any scope.
    pub fn is_default(&self) -> bool {
        DEFAULT.get().is_some_and(|(default, _)| default == self)
    }

    /// Makes this the default inside `future`, though not in the tasks that it spawns.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        if !HAS_SCOPES.load(Relaxed) {
            HAS_SCOPES.store(true, Relaxed);
        }
        SCOPED.scope(self.clone(), future)
    }
}

fn default() -> &'static Backend {
    let in_process = || {
        if HAS_CONNECTED.load(Relaxed) {
            tracing::warn!(
                "no backend is installed, so what names none reads and invalidates in this process alone; call `install` on the one that has Redis"
            );
        }
        (Backend::memory(), false)
    };
    &DEFAULT.get_or_init(in_process).0
}

/// A cache of any type.
pub type AnyCache = dyn Any + Send + Sync;
pub(super) type Bound = Arc<AnyCache>;

/// A function's `static`, which leads to its cache in the current backend.
///
/// That of preloaded data is [`AnyCache`], since a `static` cannot mention `Self`.
#[derive(Debug)]
pub struct Site<S: ?Sized>(OnceLock<Arc<S>>);

/// What a [`Site`] stores a `T` as.
pub trait Stores<T> {
    fn get(&self) -> Option<&T>;
    fn wrap(cache: Arc<T>) -> Arc<Self>;
    fn unwrap(self: Arc<Self>) -> Option<Arc<T>>;
}

impl<T> Stores<T> for T {
    #[inline(always)]
    fn get(&self) -> Option<&T> {
        Some(self)
    }

    fn wrap(cache: Arc<T>) -> Arc<T> {
        cache
    }

    fn unwrap(self: Arc<T>) -> Option<Arc<T>> {
        Some(self)
    }
}

impl<T: Any + Send + Sync> Stores<T> for AnyCache {
    #[inline(always)]
    fn get(&self) -> Option<&T> {
        self.downcast_ref()
    }

    fn wrap(cache: Arc<T>) -> Arc<Self> {
        cache
    }

    fn unwrap(self: Arc<Self>) -> Option<Arc<T>> {
        self.downcast().ok()
    }
}

impl<S: ?Sized> Site<S> {
    /// A site that is not bound yet.
    #[expect(clippy::new_without_default, reason = "it is only ever a `static`")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Lends what the site is bound to. Gives `None` if it is not bound yet.
    #[inline(always)]
    pub fn peek<T: Any, R>(&'static self, read: impl FnOnce(&T) -> Option<R>) -> Option<R>
    where
        S: Stores<T>,
    {
        // `read` is the whole hit, and is called in one place so that it is compiled once.
        let scoped;
        read(
            if HAS_SCOPES.load(Relaxed)
                && let Some(bound) = bound_in_scope(self.id())
            {
                scoped = bound?;
                scoped.downcast_ref()?
            } else {
                S::get(self.0.get()?)?
            },
        )
    }

    /// What the site is bound to. `make` runs once for each backend, short of a race.
    pub fn bind<T: Any + Send + Sync>(&'static self, make: impl Fn(&Backend) -> Arc<T>) -> Arc<T>
    where
        S: Stores<T>,
    {
        let bound = match Backend::scoped() {
            Some(backend) => bind_in_scope(&backend, self.id(), &|| make(&backend)).downcast().ok(),
            None => S::unwrap(self.0.get_or_init(|| S::wrap(make(default()))).clone()),
        };
        // The types of a generic impl share the `static`, and `make` refuses them a real cache.
        bound.unwrap_or_else(|| make(&Backend::current()))
    }

    #[inline(always)]
    fn id(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// `None` outside a scope.
#[cold]
fn bound_in_scope(site: usize) -> Option<Option<Bound>> {
    SCOPED.try_with(|backend| backend.0.sites.pin().get(&site).cloned()).ok()
}

fn bind_in_scope(backend: &Backend, site: usize, make: &dyn Fn() -> Bound) -> Bound {
    backend.0.sites.pin().get_or_insert_with(site, make).clone()
}
