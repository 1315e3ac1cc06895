//! Strategies and limits for a whole service, from one table.

#[cfg(feature = "config")]
mod file;
mod service;
mod table;

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use cache_core::{Backend, Error, Stats};
use tower::Layer;

pub use self::service::RoutesService;
pub use self::table::Route;
use self::table::Table;
use crate::binding::Binding;
use crate::cache::{Place, invalidate_on, random_id};
use crate::http::url_tags;

/// Why a table of routes cannot be used.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RouteError {
    /// The config file is wrong.
    #[cfg(feature = "config")]
    #[error(transparent)]
    File(#[from] cache_core::FileError),
    /// A route from code is wrong.
    #[error("{0}")]
    Code(String),
}

/// As `Display`, since this is what an error from `main` shows.
impl fmt::Debug for RouteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A layer that gives each route of an axum or tonic service its own strategy and limit. Requests
/// that match no route go straight through.
///
/// ```no_run
/// # fn main() -> Result<(), cache_tower::RouteError> {
/// # let router: axum::Router = axum::Router::new();
/// let app = router.layer(cache_tower::Routes::from_file("cache.toml")?);
/// # Ok(()) }
/// ```
///
/// The manual has [the file's keys](cache_core::manual::configuration). Clones share one table, so keep one to [`reload`](Self::reload) or [`invalidate`](Self::invalidate).
#[derive(Clone)]
pub struct Routes(Arc<Inner>);

struct Inner {
    table: ArcSwap<Table>,
    source: RoutesBuilder,
}

/// Makes [`Routes`] from code, from a file, or from both.
///
/// ```
/// use std::time::Duration;
/// use cache_core::Policy;
/// use cache_tower::{Audience, CacheLayer, ConcurrencyLimitLayer, Route, Routes};
///
/// let products = CacheLayer::http(Audience::Public, Policy::ttl(Duration::from_secs(60)));
/// let routes = Routes::builder()
///     .route(Route::path("/products/{id}").cache(products.tags(["product:{id}"])))
///     .route(Route::path("/partner").limit(ConcurrencyLimitLayer::http("partner", 3)))
///     .build()?;
/// # Ok::<_, cache_tower::RouteError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RoutesBuilder {
    routes: Vec<Route>,
    binding: Binding,
    /// Stands for the routes from the file.
    place: Arc<Place>,
    #[cfg(feature = "config")]
    path: Option<std::path::PathBuf>,
    #[cfg(feature = "config")]
    audiences: file::Audiences,
}

impl RoutesBuilder {
    /// Adds a route.
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    /// Adds the `[[routes]]` of a TOML file.
    #[cfg(feature = "config")]
    pub fn file(mut self, path: impl AsRef<std::path::Path>) -> Self {
        self.path = Some(path.as_ref().into());
        self
    }

    /// Lets the file say `audience = "NAME"`.
    #[cfg(feature = "config")]
    pub fn audience(mut self, name: impl Into<String>, audience: crate::Audience) -> Self {
        self.audiences.insert(name.into(), audience);
        self
    }

    /// Uses this backend instead of the default, for the routes and for the service inside them.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.binding = Binding::to(backend);
        self.place = self.place.again(&self.binding);
        self
    }

    /// Checks the routes, and makes the layer.
    pub fn build(self) -> Result<Routes, RouteError> {
        Ok(Routes(Arc::new(Inner { table: ArcSwap::from_pointee(self.table()?), source: self })))
    }

    fn table(&self) -> Result<Table, RouteError> {
        let mut table = Table::default();
        for route in &self.routes {
            table.add(route.clone(), self).map_err(RouteError::Code)?;
        }
        #[cfg(feature = "config")]
        if let Some(path) = &self.path {
            cache_core::adapter::Document::read(path, |root| {
                root.tables("routes")?.iter().try_for_each(|entry| {
                    let route = file::route(entry, &self.audiences)?;
                    let key = if route.is_grpc { "grpc" } else { "path" };
                    table
                        .add(Route { source: entry.contents(), ..route }, self)
                        .map_err(|problem| entry.error(key, problem))
                })
            })?;
        }
        Ok(table)
    }
}

impl Routes {
    /// An empty table to add to.
    #[track_caller]
    pub fn builder() -> RoutesBuilder {
        let binding = Binding::new();
        RoutesBuilder {
            routes: Vec::new(),
            place: Place::new(std::panic::Location::caller(), &binding),
            binding,
            #[cfg(feature = "config")]
            path: None,
            #[cfg(feature = "config")]
            audiences: Default::default(),
        }
    }

    /// The `[[routes]]` of a TOML file.
    ///
    /// # Errors
    ///
    /// With the line at which the file is wrong, and the fix.
    #[cfg(feature = "config")]
    #[track_caller]
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Result<Self, RouteError> {
        Self::builder().file(path).build()
    }

    /// Uses this backend instead of the default. Earlier clones are not affected.
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        let source = self.0.source.clone().backend(backend);
        let table = self.0.table.load().rebound(&source);
        Self(Arc::new(Inner { table: ArcSwap::from_pointee(table), source }))
    }

    /// Reads the file again. New requests follow it at once.
    ///
    /// # Errors
    ///
    /// If the file is wrong, which leaves the old routes in force.
    #[cfg(feature = "config")]
    pub fn reload(&self) -> Result<(), RouteError> {
        let mut table = self.0.source.table()?;
        table.inherit(&self.0.table.load());
        self.0.table.store(Arc::new(table));
        Ok(())
    }

    /// Drops the responses for a URL or a path on every node, whatever their host, query, audience
    /// and variant. For a gRPC method, give its path: `/shop.Catalog/GetProduct`.
    pub async fn invalidate(&self, url: impl AsRef<str>) -> Result<(), Error> {
        self.invalidate_tags(&url_tags(url.as_ref())?).await
    }

    /// A layer from code may have a backend of its own.
    async fn invalidate_tags(&self, tags: &[String]) -> Result<(), Error> {
        let table = self.0.table.load_full();
        invalidate_on(table.bindings().chain([&self.0.source.binding]).collect(), tags).await
    }

    /// What the routes' caches have done on this node.
    pub fn stats(&self) -> Stats {
        self.0.table.load().stats()
    }
}

impl<S> Layer<S> for Routes {
    type Service = RoutesService<S>;

    fn layer(&self, inner: S) -> RoutesService<S> {
        RoutesService { inner, routes: self.clone(), id: random_id() }
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routes").finish_non_exhaustive()
    }
}
