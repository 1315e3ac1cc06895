//! Who fills an entry, and which layers share one.

use tower::{Layer, ServiceExt};

use super::*;

#[derive(Clone, Hash, serde::Serialize)]
struct Caller {
    #[serde(skip)]
    tenant: String,
    user: u64,
}

/// The bodies of GETs that have these headers, in turn.
async fn answers(route: MethodRouter, requests: &[Headers<'_>]) -> Vec<String> {
    let (site, mut bodies) = (Site::of(route).await, Vec::new());
    for headers in requests {
        bodies.push(site.text("/", headers).await);
    }
    bodies
}

const ALICE: (&str, &str) = ("authorization", "alice");
const BOB: (&str, &str) = ("authorization", "bob");
const PRIVATE: Headers<'static> = &[("cache-control", "private, max-age=60")];

fn authenticated(route: MethodRouter) -> MethodRouter {
    route.layer(axum::middleware::map_request(async |mut request: Request<Body>| {
        let tenant = request.headers()["x-tenant"].to_str().unwrap().into();
        request.extensions_mut().insert(Caller { tenant, user: 1 });
        request
    }))
}

#[tokio::test]
async fn what_serde_skips_of_an_audience_counts() {
    let route = authenticated(numbered(&[]).layer(cache(Audience::extension::<Caller>())));
    let [one, two] = [[("x-tenant", "1")], [("x-tenant", "2")]];
    assert_eq!(answers(route, &[&one, &two, &one]).await, ["1", "2", "1"]);
}

#[tokio::test]
async fn an_audience_need_not_be_one_person() {
    let shared = ("x-tenant", "acme");
    let requests: [Headers<'_>; 3] = [&[shared, ALICE], &[shared, BOB], &[shared]];
    let tenant = || Audience::header("x-tenant");
    for route in [
        numbered(PRIVATE).layer(cache(Audience::Public.and(tenant()))),
        numbered(PRIVATE).layer(CacheLayer::by_headers(tenant()).backend(Backend::memory())),
        numbered(PRIVATE).layer(cache(tenant()).allow_authorization()),
        numbered(&[]).layer(cache(tenant())),
        authenticated(numbered(PRIVATE).layer(cache(Audience::extension::<Caller>()))),
    ] {
        assert_eq!(answers(route, &requests).await, ["1", "2", "3"]);
    }
    let route = authenticated(numbered(PRIVATE).layer(cache(Audience::extension::<Caller>())));
    assert_eq!(answers(route, &[requests[0], requests[1], requests[0]]).await, ["1", "2", "1"]);
}

#[tokio::test]
async fn a_credential_outside_the_audience_reads_an_entry_but_makes_none() {
    for credential in [("cookie", "session=alice"), ("x-api-key", "alice")] {
        let requests: [Headers<'_>; 4] = [&[credential], &[credential], &[], &[credential]];
        assert_eq!(answers(numbered(&[]).layer(public()), &requests).await, ["1", "2", "3", "3"]);
        let route = numbered(&[("cache-control", "public")]).layer(public());
        assert_eq!(answers(route, &requests).await, ["1"; 4]);
    }
    let route = numbered(&[]).layer(cache(Audience::cookie("lang")));
    let requests: [Headers<'_>; 2] =
        [&[("cookie", "lang=en; sessionid=a")], &[("cookie", "lang=en")]];
    assert_eq!(answers(route, &requests).await, ["1", "2"]);

    let mark = axum::middleware::map_request(async |mut request: Request<Body>| {
        request
            .headers_mut()
            .get_mut("x-token")
            .into_iter()
            .for_each(|token| token.set_sensitive(true));
        request
    });
    let route = numbered(&[]).layer::<_, Infallible>(public()).layer(mark);
    assert_eq!(answers(route, &[&[("x-token", "alice")], &[]]).await, ["1", "2"]);
}

#[tokio::test]
async fn callers_with_cookies_neither_share_a_load_nor_queue_for_one() {
    let everyone = Arc::new(tokio::sync::Barrier::new(9));
    let echo = Runs::default().handler(move |run, request| {
        let everyone = everyone.clone();
        async move {
            match run {
                1 => tokio::time::sleep(ms(100)).await,
                _ => _ = everyone.wait().await,
            }
            request.headers()["cookie"].as_bytes().to_vec()
        }
    });
    let site = Site::of(echo.layer(public())).await;
    let ask = async |user: usize| {
        let cookie = format!("session={user}");
        assert_eq!(site.text("/", &[("cookie", &cookie)]).await, cookie);
    };
    promptly(futures::future::join_all((0..10).map(ask))).await;
}

#[tokio::test]
async fn cache_status_and_one_log_line_say_why_a_route_is_not_cached() {
    let log = Log::start(tracing::Level::INFO);
    let site = Site::of(numbered(&[]).layer(public())).await;
    for _ in 0..3 {
        let reply = site.send("GET", "/", &[("cookie", "a=1")]).await;
        assert!(reply.header("cache-status").contains("reason=credential"), "{reply:?}");
    }
    assert_eq!(log.text().matches("ignore_cookies").count(), 1);
}

#[tokio::test]
async fn forwarded_hosts_stay_apart() {
    let requests: [Headers<'_>; 7] = [
        &[("x-forwarded-host", "a.test")],
        &[("x-forwarded-host", "b.test")],
        &[("forwarded", "for=1.1.1.1;host=a.test;proto=https")],
        &[("forwarded", "for=1.1.1.1;Host=b.test;proto=https")],
        &[("forwarded", "for=1.1.1.1;host=a.test;proto=http")],
        &[("forwarded", "for=2.2.2.2;host=a.test;proto=https")],
        &[("x-forwarded-host", "a.test"), ("x-forwarded-for", "2.2.2.2")],
    ];
    assert_eq!(
        answers(numbered(&[]).layer(public()), &requests).await,
        ["1", "2", "3", "4", "5", "3", "1"]
    );
}

#[tokio::test]
async fn a_nonce_or_a_lifetime_of_zero_is_not_kept() {
    let forbidding: [Headers<'static>; 3] = [
        &[("content-security-policy", "script-src 'nonce-r4nd0m'")],
        &[("cache-control", "max-age=0, must-revalidate")],
        &[("cache-control", "s-maxage=0")],
    ];
    for headers in forbidding {
        assert_eq!(answers(numbered(headers).layer(public()), &[&[], &[]]).await, ["1", "2"]);
    }
}

fn config(node: &Backend, state: &'static str) -> Router {
    Router::new().route("/config", any(state)).layer(public().backend(node.clone()))
}

async fn client_with_key(node: &Backend, key: &'static str) -> String {
    let origin =
        tower::service_fn(
            move |_| async move { Ok::<_, Infallible>(Response::new(Body::from(key))) },
        );
    let request = Request::get("http://partner.test/me").body(Body::empty()).unwrap();
    let response = public().backend(node.clone()).layer(origin).oneshot(request).await.unwrap();
    Reply::read(response.map(Body::new)).await.text()
}

on_redis! {
    async fn two_routers_share_entries_only_with_themselves_on_other_nodes(fleet) {
        let mut sites = Vec::new();
        for node in [fleet.node().await, fleet.node().await] {
            for router in [config(&node, "shop"), config(&node, "admin")] {
                sites.push(Site::serve(router).await);
            }
        }
        for (site, body, outcome) in [(0, "shop", "miss"), (3, "admin", "miss"), (2, "shop", "shared_hit"), (1, "admin", "shared_hit")] {
            let reply = sites[site].get("/config").await;
            assert_eq!((reply.text().as_str(), reply.outcome()), (body, outcome));
        }
    }

    async fn two_clients_that_add_their_keys_inside_the_cache_stay_apart(fleet) {
        let node = fleet.node().await;
        assert_eq!([client_with_key(&node, "a").await, client_with_key(&node, "b").await], ["a", "b"]);
    }
}

#[tokio::test]
async fn dividing_a_public_audience_covers_no_credential() {
    let (language, everyone) = (("accept-language", "en"), || Audience::from_fn(|_| Some(1)));
    let audience = Audience::Public.and(Audience::header(language.0)).and(everyone());
    assert_eq!(
        answers(numbered(&[]).layer(cache(audience)), &[&[language, ALICE], &[language]]).await,
        ["1", "2"]
    );

    let [alice, anyone] =
        [[("cookie", "user_lang=en; session=alice")], [("cookie", "user_lang=en")]];
    let route = numbered(&[]).layer(cache(Audience::Public.and(Audience::cookie("user_lang"))));
    assert_eq!(answers(route, &[&alice, &anyone, &anyone]).await, ["1", "2", "2"]);

    let route = numbered(PRIVATE).layer(cache(Audience::cookie("shop")));
    assert_eq!(
        answers(route, &[&[("cookie", "shop=a; u=1")], &[("cookie", "shop=a; u=2")]]).await,
        ["1", "2"]
    );
}

#[tokio::test]
async fn a_refresh_whose_audience_would_differ_is_dropped() {
    tokio::task_local!(static TENANT: u8);

    let tenant = || TENANT.try_with(|tenant| *tenant).ok();
    let layer =
        CacheLayer::http(Audience::from_fn(move |_| tenant()), Policy::refresh(ms(1), MINUTE))
            .backend(Backend::memory());
    let enter = axum::middleware::from_fn(async |request, next: axum::middleware::Next| {
        TENANT.scope(7, next.run(request)).await
    });
    let site = Site::of(
        any(async move || format!("{:?}", tenant())).layer::<_, Infallible>(layer).layer(enter),
    )
    .await;
    for _ in 0..3 {
        assert_eq!(site.text("/", &[]).await, "Some(7)");
        tokio::time::sleep(ms(20)).await;
    }
}

#[tokio::test]
async fn a_pattern_that_covers_a_nested_route_does_not_keep_a_sessions_response() {
    let routes = cache_tower::Routes::builder()
        .route(cache_tower::Route::path("/users/{id}").cache(public()))
        .build()
        .unwrap();
    let site = Site::serve(
        Router::new()
            .nest_service("/users", Router::new().route("/me", numbered(&[])))
            .layer(routes),
    )
    .await;
    assert_eq!(
        [
            site.text("/users/me", &[("cookie", "session=a")]).await,
            site.text("/users/me", &[("cookie", "session=b")]).await
        ],
        ["1", "2"]
    );
}
