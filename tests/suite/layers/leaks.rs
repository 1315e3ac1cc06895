//! Promise 10: nobody gets another caller's response.

use std::collections::HashSet;

use super::*;

#[derive(Clone, Hash, serde::Serialize)]
struct UserId(String);

on_both! {
    async fn ten_callers_at_once_get_ten_cookies(fleet) {
        let mint = Runs::default().handler(async |run, _| {
            tokio::time::sleep(ms(50)).await;
            [("set-cookie", format!("session={run}"))]
        });
        let site = Site::of(mint.layer(public().backend(fleet.node().await))).await;
        let replies = site.get_at_once("/", 10).await;
        assert_eq!(replies.iter().map(|reply| reply.header("set-cookie")).collect::<HashSet<_>>().len(), 10);
    }

    async fn two_tokens_and_then_none_get_separate_answers(fleet) {
        let layer = cache(Audience::header("authorization")).backend(fleet.node().await);
        let site = Site::of(numbered(&[("cache-control", "private")]).layer(layer)).await;
        let mut answers = Vec::new();
        for token in ["secret-a", "secret-b", "secret-a", "", ""] {
            let headers = [("authorization", token)];
            answers.push(site.text("/", &headers[..usize::from(!token.is_empty())]).await);
        }
        assert_eq!(answers, ["1", "2", "1", "3", "4"]);
        if let Fleet::OnRedis(redis) = fleet {
            assert!(!redis.keys("*").concat().contains("secret"));
        }
    }

    async fn nested_paths_hosts_and_queries_are_apart(fleet) {
        let inner = Router::new().route("/p/{id}", numbered(&[])).layer(public().name("p").backend(fleet.node().await));
        let site = Site::serve(Router::new().nest("/v1", inner.clone()).nest_service("/v2", inner)).await;
        for _ in 0..2 {
            let answers = [
                site.text("/v1/p/1", &[]).await,
                site.text("/v2/p/1", &[]).await,
                site.text("/v1/p/1", &[("host", "other.test")]).await,
                site.text("/v1/p/1?a=1", &[]).await,
            ];
            assert_eq!(answers, ["1", "2", "3", "4"]);
        }
    }
}

#[tokio::test]
async fn a_public_route_leaves_authorized_requests_alone_unless_it_or_the_response_says_so() {
    for (route, expected) in [
        (numbered(&[]).layer(public()), ["1", "2", "3", "3"]),
        (
            numbered(&[("cache-control", "max-age=0, must-revalidate")]).layer(public()),
            ["1", "2", "3", "4"],
        ),
        (numbered(&[("cache-control", "s-maxage=0")]).layer(public()), ["1", "2", "3", "4"]),
        (numbered(&[]).layer(public().allow_authorization()), ["1", "1", "1", "1"]),
        (numbered(&[("cache-control", "public")]).layer(public()), ["1", "1", "2", "2"]),
    ] {
        let site = Site::of(route).await;
        let answers = [
            site.text("/", &[("authorization", "a")]).await,
            site.text("/", &[("authorization", "b")]).await,
            site.text("/", &[]).await,
            site.text("/", &[("cache-control", "no-cache")]).await,
        ];
        assert_eq!(answers, expected);
    }
}

#[tokio::test]
async fn what_a_response_forbids_is_neither_kept_nor_shared() {
    for header in [
        ("cache-control", "no-store"),
        ("cache-control", "max-age=60, No-Cache"),
        ("cache-control", "private"),
        ("cache-control", "private=\"a, b\""),
        ("vary", "accept, *"),
        ("content-range", "bytes 0-0/2"),
        ("content-type", "text/event-stream; charset=utf-8"),
    ] {
        let runs = Runs::default();
        let handler = runs.handler(move |_, _| async move {
            tokio::time::sleep(ms(20)).await;
            [header]
        });
        let site = Site::of(handler.layer(public())).await;
        site.get_at_once("/", 3).await;
        site.get("/").await;
        assert_eq!(runs.count(), 4, "{header:?}");
    }
}

#[tokio::test]
async fn an_extension_a_cookie_and_a_closure_combine() {
    let tenant =
        Audience::from_fn(|request| request.headers.get("tenant").map(|t| t.as_bytes().to_vec()));
    let audience = Audience::extension::<UserId>().and(Audience::cookie("cart")).and(tenant);
    let authenticate = axum::middleware::map_request(async |mut request: Request<Body>| {
        let user = request.headers()["user"].to_str().unwrap().to_owned();
        if !user.is_empty() {
            request.extensions_mut().insert(UserId(user));
        }
        request
    });
    let app = Router::new().route("/", numbered(&[])).layer(cache(audience)).layer(authenticate);
    let site = Site::serve(app).await;
    for (user, cookie, tenant, expected) in [
        ("a", "cart=1; theme=dark", "x", "1"),
        ("a", "theme=light; cart=1", "x", "1"),
        ("b", "cart=1", "x", "2"),
        ("a", "cart=2", "x", "3"),
        ("a", "cart=1", "y", "4"),
        ("a", "cart=1; cart=2", "x", "5"),
        ("", "cart=1", "x", "6"),
        ("", "cart=1", "x", "7"),
        ("a", "mycart=1", "x", "8"),
        ("a", "mycart=1", "x", "9"),
    ] {
        let headers = [("user", user), ("cookie", cookie), ("tenant", tenant)];
        assert_eq!(site.text("/", &headers).await, expected, "{headers:?}");
    }
}

#[tokio::test]
async fn concurrent_variants_never_cross_and_their_number_is_bounded() {
    let runs = Runs::default();
    let echo = runs.handler(async |_, request| {
        tokio::time::sleep(ms(10)).await;
        ([("vary", "Accept-Language")], request.headers()["accept-language"].as_bytes().to_vec())
    });
    let layer = public().max_variants(4);
    let (handle, site) = (layer.handle(), Site::of(echo.layer(layer)).await);
    let ask = async |n: usize| {
        let language = format!("l{n}");
        assert_eq!(site.text("/", &[("accept-language", &language)]).await, language);
    };
    for _ in 0..2 {
        futures::future::join_all((0..12).map(|n| ask(n % 4))).await;
        assert_eq!(runs.count(), 4);
    }
    futures::future::join_all((0..40).map(ask)).await;
    assert_eq!((runs.count(), handle.stats().entries), (40, 4));
}

#[tokio::test]
async fn upgrades_and_requests_with_a_body_pass() {
    let site = Site::of(numbered(&[]).layer(public())).await;
    assert_eq!(site.text("/", &[]).await, "1");
    assert_eq!(site.text("/", &[("upgrade", "websocket")]).await, "2");
    let with_body = site.request("GET", "/", &[]).map(|_| Body::from("query"));
    assert_eq!(
        Reply::read(site.client.request(with_body).await.unwrap().map(Body::new)).await.text(),
        "3"
    );
}

#[tokio::test]
async fn a_body_that_no_header_announces_passes_too() {
    use tower::{Layer, ServiceExt};

    // As an async closure, this crashes the incremental builds of Rust 1.100.1.
    async fn echo(request: Request<Body>) -> Result<Response<Body>, Infallible> {
        Ok(Response::new(request.into_body()))
    }

    let echo = public().layer(tower::service_fn(echo));
    for query in ["a", "b"] {
        let response = echo.clone().oneshot(Request::new(Body::from(query))).await.unwrap();
        assert_eq!(Reply::read(response.map(Body::new)).await.text(), query);
    }
}

on_redis! {
    async fn clients_that_one_line_makes_for_other_tenants_share_only_under_a_name(fleet) {
        use tower::{Layer, ServiceExt};

        let (own, old, new) = (["acme", "globex", "initech"], http::Version::HTTP_11, http::Version::HTTP_2);
        for (name, version, expected) in [(None, old, own), (None, new, own), (Some("partner"), old, ["acme"; 3])] {
            let layer_on = |node| {
                let layer = CacheLayer::http(Audience::Public, Policy::ttl(MINUTE)).backend(node);
                name.into_iter().fold(layer, CacheLayer::name)
            };
            let (here, there, mut answers) = (layer_on(fleet.node().await), layer_on(fleet.node().await), Vec::new());
            for (layer, tenant) in [(&here, "acme"), (&there, "globex"), (&here, "initech")] {
                let client = layer.layer(tower::service_fn(move |_| std::future::ready(Ok::<_, Infallible>(Response::new(Body::from(tenant))))));
                for _ in 0..2 {
                    let request = Request::get("http://partner.test/me").version(version).body(Body::empty()).unwrap();
                    answers.push(Reply::read(client.clone().oneshot(request).await.unwrap().map(Body::new)).await);
                }
            }
            assert_eq!(answers.iter().step_by(2).map(Reply::text).collect::<Vec<_>>(), expected);
            assert!(answers.iter().skip(1).step_by(2).all(|again| again.outcome() == "local_hit"));
        }
    }
}

#[tokio::test]
async fn clients_that_a_handler_sends_its_own_request_to_share_nothing() {
    use tower::{Layer, ServiceExt};

    let layer = public();
    let clients = ["acme", "globex"].map(|tenant| layer.layer(Router::new().fallback(tenant)));
    let forward = any(async move |mut request: Request<Body>| {
        let client = clients[usize::from(request.headers().contains_key("x-globex"))].clone();
        *request.uri_mut() = http::Uri::from_static("http://partner.test/me");
        *request.version_mut() = http::Version::HTTP_2;
        client.oneshot(request).await
    });
    let site = Site::of(forward).await;
    for _ in 0..2 {
        assert_eq!(
            [site.text("/", &[]).await, site.text("/", &[("x-globex", "1")]).await],
            ["acme", "globex"]
        );
    }
    assert_eq!(layer.handle().stats().loads, 2);
}
