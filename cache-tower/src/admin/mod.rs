//! The admin router: who may use it, and its page.

mod api;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use cache_core::Backend;
use cache_core::adapter::{Console, digest};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::request::Parts;
use http::{HeaderValue, StatusCode, header};

use self::api::Problem;
use crate::binding::Binding;
use crate::web::{RawBytes, Rules};

/// The scripts share one scope, in this order.
const PAGE: &str = concat!(
    include_str!("page/index.html"),
    "<style>",
    include_str!("page/style.css"),
    "</style><script>'use strict'\n",
    include_str!("page/format.js"),
    include_str!("page/dom.js"),
    include_str!("page/api.js"),
    include_str!("page/actions.js"),
    include_str!("page/charts.js"),
    include_str!("page/summary.js"),
    include_str!("page/nodes.js"),
    include_str!("page/search.js"),
    include_str!("page/caches.js"),
    include_str!("page/limits.js"),
    include_str!("page/holders.js"),
    include_str!("page/main.js"),
    "</script>"
);

/// The page reaches only its own server, cannot be framed, and cannot turn text into markup.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'; \
    script-src 'unsafe-inline'; require-trusted-types-for 'script'; frame-ancestors 'none'; \
    base-uri 'none'; form-action 'none'";

/// What loads preloaded data anew, by the data's name. An error is its text.
type Reloaders =
    BTreeMap<String, Arc<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send + Sync>>;

/// The token for [`Admin::with_token`] could be guessed, or could not be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the admin token must be at least 16 visible ASCII characters, without spaces")]
pub struct WeakToken;

/// A JSON API and a page with which operators see and steer a fleet. It never shows a value.
///
/// ```
/// # fn main() -> Result<(), cache_tower::WeakToken> {
/// # let token = "0123456789abcdef";
/// let admin = cache_tower::Admin::with_token(token)?;
/// let app: axum::Router = axum::Router::new().nest_service("/cache", admin.router());
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Admin {
    authorize: Arc<dyn Fn(&Parts) -> bool + Send + Sync>,
    binding: Binding,
    reloaders: Reloaders,
}

impl Admin {
    /// Lets in the requests that have `Authorization: Bearer TOKEN`. The page asks for it.
    ///
    /// # Errors
    ///
    /// If the token has fewer than 16 characters, or has any that a header cannot hold.
    pub fn with_token(token: impl AsRef<str>) -> Result<Self, WeakToken> {
        let token = token.as_ref().trim().as_bytes();
        if token.len() < 16 || !token.iter().all(u8::is_ascii_graphic) {
            return Err(WeakToken);
        }
        // The time that it takes to compare two digests says nothing about the token.
        let expected = digest(&RawBytes(token), None).ok_or(WeakToken)?;
        Ok(Self::with_authorizer(move |request| {
            let given = request
                .headers
                .get(header::AUTHORIZATION)
                .and_then(|value| value.as_bytes().split_at_checked(7));
            given.is_some_and(|(scheme, token)| {
                scheme.eq_ignore_ascii_case(b"Bearer ")
                    && digest(&RawBytes(token), None) == Some(expected)
            })
        }))
    }

    /// Lets in the requests that `authorize` accepts, say by an extension that your auth
    /// middleware has set. A request with the method `GET` changes nothing.
    pub fn with_authorizer(authorize: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        Self {
            authorize: Arc::new(authorize),
            binding: Binding::new(),
            reloaders: Reloaders::new(),
        }
    }

    /// Uses this backend instead of the default.
    pub fn backend(self, backend: Backend) -> Self {
        Self { binding: Binding::to(backend), ..self }
    }

    /// Lets operators load the preloaded data of this name anew, by running `reload`. The old
    /// snapshot serves until the new one is there.
    ///
    /// ```
    /// # async fn blocked_ids() -> std::io::Result<Vec<u64>> { Ok(vec![]) }
    /// # let admin = cache_tower::Admin::with_authorizer(|_| false);
    /// let blocked = cache_core::Backend::current().preloaded_set::<u64>("blocked");
    /// let admin = admin.reloader("blocked", move || {
    ///     let blocked = blocked.clone();
    ///     async move { blocked.load(blocked_ids()).await }
    /// });
    /// ```
    pub fn reloader<F, E>(
        mut self,
        name: impl Into<String>,
        reload: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display + 'static,
    {
        let reload = move || reload().map_err(|error| error.to_string()).boxed();
        self.reloaders.insert(name.into(), Arc::new(reload));
        self
    }

    /// The router to nest. The page is at its root, and holds no data until it is let in.
    /// Under `nest_service` that is both `/cache` and `/cache/`; axum's `nest` gives it only the first.
    ///
    /// From now on, every node of the backend's fleet reports its figures to Redis.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        if self.binding.is_settled() {
            Console(self.binding.get().clone()).start_reports();
        } else {
            // Asking for the default backend now would keep the user from installing one.
            Console::start_reports_on_default();
        }
        Router::new()
            .nest("/api", api::router(self.binding.clone(), self.reloaders.clone()))
            .route_layer(from_fn_with_state(Arc::new(self), guard))
            .route("/", get(Html(PAGE)))
            .route_layer(map_response(harden))
    }
}

async fn guard(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    if is_from_another_site(&head) {
        Problem::new(StatusCode::FORBIDDEN, "requests from other sites are refused").into_response()
    } else if (admin.authorize)(&head) {
        next.run(Request::from_parts(head, body)).await
    } else {
        let problem =
            Problem::new(StatusCode::UNAUTHORIZED, "the credentials are missing or wrong");
        ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response()
    }
}

/// A browser sends its cookies along for any site, and a CORS layer may let that through. It also
/// says where the request comes from, which no page can change.
fn is_from_another_site(request: &Parts) -> bool {
    match (request.headers.get("sec-fetch-site"), request.headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, Some(origin)) => {
            let theirs = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            theirs.zip(Rules::hosts(request)).is_none_or(|((_, theirs), (ours, _))| theirs != ours)
        }
        (None, None) => false,
    }
}

async fn harden(mut response: Response) -> Response {
    response.headers_mut().extend(
        [
            (header::CACHE_CONTROL, "no-store"),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ]
        .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    response
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}
