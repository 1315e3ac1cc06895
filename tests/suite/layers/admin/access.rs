//! Who is let in.

use super::*;

#[tokio::test]
async fn nothing_is_shown_or_changed_without_the_token() {
    for weak in ["", "short", "sixteen characters", &" ".repeat(20)] {
        Admin::with_token(weak).unwrap_err();
    }
    let site = operator(&Backend::memory()).await;
    for credentials in ["", "Bearer ", "Bearer 0123456789abcdeF", "Bearer 0123456789abcdef0", TOKEN]
    {
        let headers = [("authorization", credentials), ALLOWED[1]];
        assert_eq!(site.send("GET", "/admin/api/overview", &headers).await.status, 401);
        assert_eq!(site.post("invalidate-tag", &headers, json!({ "tag": "a" })).await, 401);
    }
    assert_eq!(site.send("GET", "/admin/api/invalidate-tag?tag=a", ALLOWED).await.status, 405);
    let page = site.get("/admin").await;
    assert!(
        page.header("cache-control") == "no-store"
            && page.header("content-security-policy").contains("frame-ancestors 'none'")
    );
}

#[tokio::test]
async fn another_site_cannot_use_an_operators_cookie() {
    let by_cookie = Admin::with_authorizer(|request| request.headers.contains_key("cookie"));
    let site = admin(by_cookie, &Backend::memory()).await;
    for (header, content_type, status) in [
        (("sec-fetch-site", "same-origin"), "application/json", 200),
        (("origin", "http://shop.test"), "application/json", 200),
        (("sec-fetch-site", "same-site"), "application/json", 403),
        (("sec-fetch-site", "cross-site"), "application/json", 403),
        (("origin", "http://other.test"), "application/json", 403),
        (("origin", "null"), "application/json", 403),
        (("accept", "*/*"), "text/plain", 415),
    ] {
        let headers = [("cookie", "a=1"), ("content-type", content_type), header];
        assert_eq!(
            site.post("invalidate-tag", &headers, json!({ "tag": "a" })).await,
            status,
            "{header:?}"
        );
    }
}

#[tokio::test]
async fn an_authorizer_sees_what_middleware_has_set_and_can_allow_reads_alone() {
    #[derive(Clone, PartialEq)]
    struct Role(String);

    let backend = Backend::memory();
    let admin = Admin::with_authorizer(|request| match request.extensions.get::<Role>() {
        Some(Role(role)) => role == "operator" || (role == "viewer" && request.method == "GET"),
        None => false,
    });
    let authenticate = async |mut request: Request<Body>| {
        let role = request.headers().get("x-role").map(|role| role.to_str().unwrap().to_owned());
        request.extensions_mut().insert(Role(role.unwrap_or_default()));
        request
    };
    let app = Router::new().nest_service("/admin", admin.backend(backend.clone()).router());
    let site = Site::serve(app.layer(axum::middleware::map_request(authenticate))).await;
    let (cache, origin) = (rows(&backend), Origin::new(1));

    for (role, may_read, may_change) in
        [("", 401, 401), ("viewer", 200, 401), ("operator", 200, 200)]
    {
        origin.read(&cache).await.unwrap();
        let headers = [("x-role", role), ALLOWED[1]];
        for query in ["overview", "history", "search?q=1", "cache?cache=rows", "keys?cache=rows"] {
            let reply = site.send("GET", &format!("/admin/api/{query}"), &headers).await;
            assert_eq!(reply.status, may_read, "{role} {query}");
        }
        for action in ["clear", "turn-off", "turn-on"] {
            assert_eq!(site.post(action, &headers, json!({ "cache": "rows" })).await, may_change);
        }
        assert_eq!(cache.stats().entries, u64::from(may_change == 401));
    }
    for path in ["/admin", "/admin/"] {
        assert!(site.get(path).await.text().starts_with("<!doctype html>"), "{path}");
    }
}
