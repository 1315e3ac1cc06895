//! `strategy = "http"`. `scripts/http-cache-tests` runs the public suite, which covers far more.

use http::StatusCode;

use super::*;

async fn site(handler: MethodRouter) -> Site {
    Site::of(handler.layer(CacheLayer::by_headers(Audience::Public).backend(Backend::memory())))
        .await
}

#[tokio::test]
async fn the_headers_decide_what_is_fresh() {
    for (headers, is_kept) in [
        (&[("cache-control", "max-age=60")][..], true),
        (&[("cache-control", "max-age=0, s-maxage=60")], true),
        (&[("expires", "Fri, 01 Jan 2100 00:00:00 GMT")], true),
        (&[("last-modified", "Sat, 01 Jan 2000 00:00:00 GMT")], true),
        (&[], false),
        (&[("expires", "0")], false),
        (&[("cache-control", "max-age=60"), ("age", "60")], false),
        (&[("cache-control", "max-age=60, private")], false),
        (&[("cache-control", "max-age=60, public"), ("set-cookie", "a=1")], false),
    ] {
        let site = site(numbered(headers)).await;
        site.get("/").await;
        assert_eq!(site.get("/").await.text() == "1", is_kept, "{headers:?}");
    }
}

#[tokio::test]
async fn cdn_cache_control_is_a_structured_field_and_counts_only_if_it_is_well_formed() {
    const MODIFIED: (&str, &str) = ("last-modified", "Sat, 01 Jan 2000 00:00:00 GMT");
    for (headers, is_kept) in [
        (&[("cdn-cache-control", "private; max-age=0"), MODIFIED][..], false),
        (&[("cdn-cache-control", "no-store;"), ("cache-control", "no-store"), MODIFIED], false),
        (&[("cdn-cache-control", "max-age=60, &&"), ("cache-control", "no-store")], false),
        (&[("cdn-cache-control", "max-age=60, max-age=0")], false),
        (&[("cdn-cache-control", "max-age=\"60\"")], false),
        (&[("cdn-cache-control", "no-store=?0"), ("cdn-cache-control", "Max-Age=60;a=b")], true),
        (&[("cdn-cache-control", ""), ("cache-control", "max-age=60")], true),
    ] {
        let layer = CacheLayer::by_headers(Audience::Public).follow_cdn_cache_control();
        let site = Site::of(numbered(headers).layer(layer.backend(Backend::memory()))).await;
        site.get("/").await;
        assert_eq!(site.get("/").await.text() == "1", is_kept, "{headers:?}");
    }
}

#[tokio::test]
async fn a_page_for_one_cookie_is_not_revalidated_for_another() {
    let site = site(Runs::default().handler(async |run, request| {
        match request.headers().contains_key("if-none-match") {
            true => StatusCode::NOT_MODIFIED.into_response(),
            false => ([("cache-control", "s-maxage=0"), ("etag", "\"a\"")], run.to_string())
                .into_response(),
        }
    }))
    .await;
    for (cookie, run) in [("session=1", "1"), ("session=2", "2")] {
        assert_eq!(site.text("/", &[("cookie", cookie)]).await, run);
    }
}

#[tokio::test]
async fn a_stale_response_is_revalidated_and_takes_the_new_headers() {
    let site = site(Runs::default().handler(async |run, request| {
        match request.headers().get("if-none-match") {
            Some(tag) if tag == "\"a\"" => {
                (StatusCode::NOT_MODIFIED, [("cache-control", "max-age=60")]).into_response()
            }
            _ => ([("cache-control", "no-cache"), ("etag", "\"a\"")], run.to_string())
                .into_response(),
        }
    }))
    .await;
    for (control, outcome) in
        [("no-cache", "miss"), ("max-age=60", "miss"), ("max-age=60", "local_hit")]
    {
        let reply = site.get("/").await;
        assert_eq!((reply.status, reply.text().as_str()), (200, "1"));
        assert_eq!((reply.header("cache-control"), reply.outcome()), (control, outcome));
    }
}

#[tokio::test]
async fn stale_while_revalidate_answers_at_once() {
    let site = site(numbered(&[("cache-control", "max-age=0, stale-while-revalidate=60")])).await;
    site.get("/").await;
    let stale = site.get("/").await;
    assert_eq!((stale.text().as_str(), stale.outcome()), ("1", "stale_hit"));
    eventually(async || site.get("/").await.text() != "1").await;
}

#[tokio::test]
async fn only_stale_if_error_lets_a_stale_response_stand_in() {
    for (control, expected) in [
        ("max-age=0, stale-if-error=60", 200),
        ("max-age=0", 502),
        ("max-age=0, stale-if-error=60, must-revalidate", 502),
    ] {
        let site = site(Runs::default().handler(move |run, _| async move {
            match run {
                1 => [("cache-control", control), ("etag", "\"a\"")].into_response(),
                _ => StatusCode::BAD_GATEWAY.into_response(),
            }
        }))
        .await;
        site.get("/").await;
        assert_eq!(site.get("/").await.status, expected, "{control}");
    }
}
