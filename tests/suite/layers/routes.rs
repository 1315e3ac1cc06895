//! `Routes`, from a file and from code.

use cache_tower::{ConcurrencyLimitLayer, Route, Routes};

use super::*;
use crate::config::File;

fn route(path: &str, audience: &str) -> String {
    format!("[[routes]]\npath = \"{path}\"\nstrategy = \"ttl\"\naudience = {audience}\n")
}

async fn site(routes: &Routes) -> Site {
    Site::serve(Router::new().fallback_service(numbered(&[])).layer(routes.clone())).await
}

on_both! {
    async fn a_reload_takes_effect_and_a_changed_audience_never_serves_old_entries(fleet) {
        let fixed = route("/fixed", "\"public\"");
        let file = File::new(&fixed);
        let routes = Routes::from_file(file.path()).unwrap().backend(fleet.node().await);
        let site = site(&routes).await;
        let as_user = async || site.text("/p/1", &[("a", "same"), ("b", "same"), ("cookie", "a=same")]).await;
        assert_eq!([site.text("/fixed", &[]).await, as_user().await, as_user().await], ["1", "2", "3"]);

        let audiences = ["\"public\"", "\"header:a\"", "\"header:b\"", "\"cookie:a\"", "[\"header:a\", \"header:b\"]"];
        for (run, audience) in (4..).zip(audiences) {
            file.write(format!("{fixed}{}\nignore_cookies = true", route("/p/{id}", audience)));
            routes.reload().unwrap();
            assert_eq!([as_user().await, as_user().await], [run.to_string(), run.to_string()], "{audience}");
        }
        file.write("[[routes]]\npath = 5");
        routes.reload().unwrap_err();
        assert_eq!((as_user().await.as_str(), site.get("/fixed").await.outcome()), ("8", "local_hit"));
    }

    async fn what_was_kept_under_a_lenient_rule_is_not_served_under_the_strict_one(fleet) {
        let strict = route("/p/{id}", "\"header:a\"");
        for (rule, credential) in [("ignore_cookies", "cookie"), ("allow_authorization", "authorization")] {
            let (file, path) = (File::new(format!("{strict}\n{rule} = true")), format!("/p/{rule}"));
            let routes = Routes::from_file(file.path()).unwrap().backend(fleet.node().await);
            let site = site(&routes).await;
            assert_eq!(site.text(&path, &[("a", "same"), (credential, "user=ann")]).await, "1");
            file.write(&strict);
            routes.reload().unwrap();
            assert_eq!(site.text(&path, &[("a", "same")]).await, "2");
        }
    }
}

#[tokio::test]
async fn a_route_with_a_strategy_and_a_limit_takes_a_permit_only_for_a_miss() {
    let backend = Backend::memory();
    let products = CacheLayer::http(Audience::Public, Policy::ttl(MINUTE)).tags(["product:{id}"]);
    let handle = products.handle();
    let route = Route::path("/p/{id}").cache(products).limit(ConcurrencyLimitLayer::http("db", 1));
    let routes = Routes::builder().route(route).backend(backend.clone()).build().unwrap();
    let site = site(&routes).await;
    site.get("/p/1").await;
    let permit = backend.limiter("db", 1).try_acquire().await.unwrap();
    assert_eq!(
        [site.get("/p/1").await.status, site.get("/p/2").await.status, site.get("/q").await.status],
        [200, 429, 200]
    );
    assert_eq!(
        site.send("POST", "/p/2", &[("content-type", "application/grpc")])
            .await
            .header("grpc-status"),
        "8"
    );
    drop(permit);
    assert_eq!(site.get("/p/2").await.outcome(), "miss");
    backend.invalidate_tag("product:1").await.unwrap();
    routes.invalidate("/p/2").await.unwrap();
    assert_eq!([site.get("/p/1").await.outcome(), site.get("/p/2").await.outcome()], ["miss"; 2]);
    handle.invalidate("/p/2").await.unwrap();
    assert_eq!(site.get("/p/2").await.outcome(), "miss");
    assert_eq!([routes.stats().hits, handle.stats().hits], [1, 1]);
}

#[tokio::test]
async fn a_pattern_does_not_cover_a_more_particular_handler() {
    let file = File::new(route("/users/{id}", "\"public\""));
    let app = Router::new().route("/users/{user}", numbered(&[])).route("/users/me", numbered(&[]));
    let site =
        Site::serve(app.layer(Routes::from_file(file.path()).unwrap().backend(Backend::memory())))
            .await;
    for expected in ["1", "2"] {
        assert_eq!(
            [site.text("/users/7", &[]).await, site.text("/users/me", &[]).await],
            ["1", expected]
        );
    }
}

#[tokio::test]
async fn a_file_works_as_people_save_it() {
    let clean = route("/p/{id}", "\"tenant\"") + "ttl = \"1m 30s\"\ntags = [\"p:{id}\"]\n";
    for contents in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace(" = ", "\t=").replace('"', "'"),
        clean.replace("\"ttl\"", "\" TTL \"").replace('\n', "  # note\n\n"),
    ] {
        let file = File::new(&contents);
        let routes =
            Routes::builder().file(file.path()).audience("tenant", Audience::header("tenant"));
        let site = site(&routes.backend(Backend::memory()).build().unwrap()).await;
        for (tenant, expected) in [("a", "1"), ("b", "2"), ("a", "1")] {
            assert_eq!(site.text("/p/1", &[("tenant", tenant)]).await, expected, "{contents}");
        }
    }
}
