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
