//! Which backend macros and layers use when they are given none.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use futures::future::Either;

use super::Backend;
use crate::InstallError;

/// The process's default, and whether the user chose it.
static DEFAULT: OnceLock<(Backend, bool)> = OnceLock::new();

tokio::task_local! {
    static SCOPED: Backend;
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
        SCOPED.scope(self.clone(), future)
    }
}

fn default() -> &'static Backend {
    &DEFAULT.get_or_init(|| (Backend::memory(), false)).0
}

/// Takes the caller's scope, if any, along into a task.
pub(crate) fn carry_scope<F: Future>(task: F) -> impl Future<Output = F::Output> {
    match Backend::scoped() {
        Some(backend) => Either::Left(backend.scope(task)),
        None => Either::Right(task),
    }
}

pub(super) type Bound = Arc<dyn Any + Send + Sync>;

/// A function's `static`, which leads to its cache in the current backend.
///
/// It has no type parameter, since a `static` cannot mention `Self`.
#[derive(Debug, Default)]
pub struct Site(OnceLock<Bound>);

impl Site {
    /// A site that is not bound yet.
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Lends what the site is bound to. Gives `None` if it is not bound yet.
    #[inline(always)]
    pub fn peek<T: Any, R>(&'static self, read: impl Fn(&T) -> Option<R>) -> Option<R> {
        match SCOPED.try_with(|backend| self.peek_in(backend, &read)) {
            Ok(found) => found,
            Err(_) => read(self.0.get()?.downcast_ref()?),
        }
    }

    #[inline(never)]
    fn peek_in<T: Any, R>(
        &'static self,
        backend: &Backend,
        read: &impl Fn(&T) -> Option<R>,
    ) -> Option<R> {
        read(backend.0.sites.pin().get(&self.id())?.downcast_ref()?)
    }

    /// What the site is bound to. `make` runs once for each backend, short of a race.
    pub fn bind<T: Any + Send + Sync>(&'static self, make: impl Fn(&Backend) -> Arc<T>) -> Arc<T> {
        let bound = match Backend::scoped() {
            Some(backend) => {
                backend.0.sites.pin().get_or_insert_with(self.id(), || make(&backend)).clone()
            }
            None => self.0.get_or_init(|| make(default())).clone(),
        };
        // The types of a generic impl share the `static`, and `make` refuses them a real cache.
        bound.downcast().unwrap_or_else(|_| make(&Backend::current()))
    }

    fn id(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}
