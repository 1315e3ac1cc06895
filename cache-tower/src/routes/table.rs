//! Routes, and the table that finds one for a request.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cache_core::Stats;
use http::request::Parts;

use super::RoutesBuilder;
use crate::binding::Binding;
use crate::cache::{Protocol, Shared, Spec, sum_stats};
use crate::http::{matched_route, original_path};
use crate::web::{Methods, method_path};
use crate::{ConcurrencyLimitLayer, Http, LimitLayer, LimitWeb, StrategyLayer};

/// A path or a gRPC method, with its cache, its limit or both. A hit takes no permit.
#[derive(Clone)]
#[must_use]
pub struct Route {
    pub(super) pattern: String,
    pub(super) is_grpc: bool,
    pub(super) cache: Option<Cached>,
    pub(super) limit: Option<ConcurrencyLimitLayer>,
    /// What the file says of it, or nothing for a route from code.
    pub(super) source: String,
}

#[derive(Clone)]
pub(super) enum Cached {
    Http(Arc<Shared<Http>>),
    #[cfg(feature = "grpc")]
    Grpc(Arc<Shared<crate::Grpc>>),
}

impl Route {
    /// The requests whose whole path fits this pattern, in axum's syntax: `/products/{id}`, `/{*rest}`.
    pub fn path(pattern: impl Into<String>) -> Self {
        Self {
            pattern: pattern.into(),
            is_grpc: false,
            cache: None,
            limit: None,
            source: String::new(),
        }
    }

    /// The calls of this gRPC method, such as `shop.Catalog/GetProduct`.
    pub fn grpc(method: impl AsRef<str>) -> Self {
        Self { is_grpc: true, ..Self::path(method_path(method.as_ref())) }
    }

    /// Caches a path as this layer would.
    pub fn cache<K>(self, layer: StrategyLayer<Http, K>) -> Self {
        Self { cache: Some(Cached::Http(layer.shared)), ..self }
    }

    /// Caches a gRPC method as this layer would, whichever methods the layer lists.
    #[cfg(feature = "grpc")]
    pub fn cache_grpc<K>(self, layer: StrategyLayer<crate::Grpc, K>) -> Self {
        Self { cache: Some(Cached::Grpc(layer.shared)), ..self }
    }

    /// Limits the route's requests, of every method, as this layer would.
    pub fn limit<K>(self, layer: LimitLayer<LimitWeb, K>) -> Self {
        Self { limit: Some(layer.change(|_| {})), ..self }
    }

    /// Checks the route, and gives the table's backend to whatever has none.
    fn prepare(mut self, table: &RoutesBuilder) -> Result<Self, String> {
        fn bind<P: Protocol>(
            shared: &mut Arc<Shared<P>>,
            pattern: &str,
            table: &RoutesBuilder,
            is_from_file: bool,
        ) -> Result<(), String> {
            shared.spec.check(pattern)?;
            if is_from_file {
                *shared = Shared::new(Spec {
                    binding: table.binding.clone(),
                    place: table.place.clone(),
                    ..shared.spec.clone()
                });
            } else if !shared.spec.binding.is_chosen
                && (table.binding.is_settled() || !shared.spec.binding.is_settled())
            {
                *shared = shared.copy(&table.binding);
            }
            Ok(())
        }

        let (pattern, is_from_file) = (&self.pattern, !self.source.is_empty());
        if self.is_grpc
            && (pattern.split('/').skip(1).filter(|part| !part.is_empty()).count() != 2
                || pattern.contains(['{', '*', ' ']))
        {
            return Err(format!(
                "`{}` is not a gRPC method; write `package.Service/Method`",
                &pattern[1..]
            ));
        } else if !pattern.starts_with('/') || pattern.contains(['?', '#']) {
            return Err(format!(
                "`{pattern}` is not a path; start it with `/`, and leave out the host and the query"
            ));
        } else if pattern.split('/').any(|segment| segment.starts_with([':', '*'])) {
            return Err(format!(
                "in `{pattern}`, write a parameter as `{{name}}` and the rest of a path as `{{*name}}`"
            ));
        }
        match (&mut self.cache, self.is_grpc) {
            (None, _) => {}
            (Some(Cached::Http(shared)), false) => bind(shared, pattern, table, is_from_file)?,
            #[cfg(feature = "grpc")]
            (Some(Cached::Grpc(shared)), true) => bind(shared, pattern, table, is_from_file)?,
            _ => {
                return Err(format!(
                    "`{pattern}` has a layer of the other protocol; a path takes `cache`, and a method `cache_grpc`"
                ));
            }
        }
        self.limit = self.limit.map(|limit| {
            limit.change(|gate| {
                if is_from_file || !gate.binding.is_chosen && table.binding.is_settled() {
                    gate.binding = table.binding.clone();
                }
                gate.methods = Methods::ALL;
            })
        });
        Ok(self)
    }

    /// Whether the router has a more particular route than this one for the request, as `/users/me`
    /// is beside `/users/{id}`. That is another handler, with another audience perhaps.
    pub(super) fn is_shadowed(&self, request: &Parts) -> bool {
        let Some(matched) = matched_route(request).filter(|matched| *matched != self.pattern)
        else {
            return false;
        };
        let segments =
            self.pattern.split('/').take_while(|ours| !ours.contains("{*")).zip(matched.split('/'));
        segments.into_iter().any(|(ours, theirs)| ours.contains('{') && !theirs.contains('{'))
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("pattern", &self.pattern)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// As they were given, and as they are in use.
    given: Vec<Route>,
    routes: Vec<Route>,
    paths: matchit::Router<usize>,
    methods: HashMap<String, usize, foldhash::fast::RandomState>,
}

impl Table {
    pub(super) fn add(&mut self, given: Route, table: &RoutesBuilder) -> Result<(), String> {
        let route = given.clone().prepare(table)?;
        let (pattern, index) = (&route.pattern, self.routes.len());
        let conflict = |other: &str| {
            format!(
                "`{pattern}` conflicts with the earlier route `{other}`; merge them, or remove one"
            )
        };
        if !route.is_grpc {
            self.paths.insert(pattern, index).map_err(|error| match error {
                matchit::InsertError::Conflict { with } => conflict(&with),
                error => format!("`{pattern}` is not a valid path: {error}"),
            })?;
        } else if self.methods.insert(pattern.clone(), index).is_some() {
            return Err(conflict(pattern));
        }
        self.given.push(given);
        self.routes.push(route);
        Ok(())
    }

    pub(super) fn rebound(&self, table: &RoutesBuilder) -> Self {
        // Every route has been prepared once already, so none fails.
        let routes =
            self.given.iter().filter_map(|route| route.clone().prepare(table).ok()).collect();
        Self {
            given: self.given.clone(),
            routes,
            paths: self.paths.clone(),
            methods: self.methods.clone(),
        }
    }

    /// Takes over the routes that have not changed, with all that they hold.
    #[cfg(feature = "config")]
    pub(super) fn inherit(&mut self, old: &Self) {
        let old: HashMap<_, _> = old
            .routes
            .iter()
            .map(|route| ((route.is_grpc, &route.pattern, &route.source), route))
            .collect();
        for route in &mut self.routes {
            if let Some(same) =
                old.get(&(route.is_grpc, &route.pattern, &route.source)).map(|same| (*same).clone())
            {
                *route = same;
            }
        }
    }

    #[inline]
    pub(super) fn find(&self, request: &Parts) -> Option<&Route> {
        // No header has a say in this, or a client could step around a limit.
        let method = self.methods.get(request.uri.path());
        let index =
            method.or_else(|| self.paths.at(original_path(request)).ok().map(|found| found.value));
        self.routes.get(*index?)
    }

    /// The backends of its caches.
    pub(super) fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.routes.iter().filter_map(|route| route.cache.as_ref()).map(|cached| match cached {
            Cached::Http(shared) => &shared.spec.binding,
            #[cfg(feature = "grpc")]
            Cached::Grpc(shared) => &shared.spec.binding,
        })
    }

    pub(super) fn caches_path(&self, path: &str) -> bool {
        self.paths.at(path).is_ok_and(|found| self.routes[*found.value].cache.is_some())
    }

    pub(super) fn stats(&self) -> Stats {
        let engines = |cached: &Cached| match cached {
            Cached::Http(shared) => shared.engines(),
            #[cfg(feature = "grpc")]
            Cached::Grpc(shared) => shared.engines(),
        };
        sum_stats(
            self.routes.iter().filter_map(|route| route.cache.as_ref()).flat_map(engines).collect(),
        )
    }
}
