//! `ConcurrencyLimitLayer` and `RateLimitLayer` on HTTP.

use cache_tower::{ConcurrencyLimitLayer, RateLimitLayer, Routes};

use super::*;

on_both! {
    async fn a_rate_is_one_on_a_layer_and_in_a_file_and_says_when_to_retry(fleet) {
        let file = crate::config::File::new("[[routes]]\npath = \"/\"\nlimit = { name = \"partner\", rate = \"3 / h\" }");
        let (hour, routes) = (60 * MINUTE, Routes::from_file(file.path()).unwrap().backend(fleet.node().await));
        let sites = [
            Site::of(numbered(&[]).layer(routes)).await,
            Site::of(numbered(&[]).layer(RateLimitLayer::http("partner", 3, hour).backend(fleet.node().await))).await,
            Site::of(numbered(&[]).layer(ConcurrencyLimitLayer::http("partner", 1).rate(3, hour).backend(fleet.node().await))).await,
        ];
        for site in &sites {
            assert_eq!(site.get("/").await.status, 200);
        }
        for site in &sites {
            let refused = site.get("/").await;
            assert!(refused.status == 429 && (3580..=3600).contains(&refused.header("retry-after").parse().unwrap()));
        }
    }

    async fn a_limit_is_one_however_it_is_added_and_lasts_until_the_body_ends(fleet) {
        let limit = ConcurrencyLimitLayer::http("partner", 3).backend(fleet.node().await);
        let (handler, senders) = streaming("text/plain");
        let route = |path| Router::new().route(path, handler.clone());
        let app = route("/a").layer(limit.clone())
            .merge(route("/b").route_layer(limit.clone()))
            .route("/c", handler.clone().layer(limit.clone()));
        let (site, paths) = (Site::serve(app).await, ["/a", "/b", "/c"]);
        let open = futures::future::join_all(paths.map(|path| site.open("POST", path, &[]))).await;
        assert!(open.iter().all(|response| response.status() == 200));
        for path in paths {
            let refused = site.get(path).await;
            assert_eq!((refused.status, refused.header("retry-after")), (429, "1"));
        }
        senders.lock().unwrap().clear();
        eventually(async || limit.limiter().in_use().await.unwrap() == 0).await;
    }

    async fn a_client_that_hangs_up_frees_its_permit(fleet) {
        let limit = ConcurrencyLimitLayer::http("partner", 1).backend(fleet.node().await);
        let (handler, _senders) = streaming("text/plain");
        let site = Site::of(handler.layer(limit.clone())).await;
        let response = site.open("GET", "/", &[]).await;
        assert_eq!(limit.limiter().in_use().await.unwrap(), 1);
        drop(response);
        eventually(async || limit.limiter().in_use().await.unwrap() == 0).await;
    }

    async fn each_tenant_has_its_own_limit_queue_and_labels(fleet) {
        let limit = ConcurrencyLimitLayer::http("partner", 1)
            .key(|request| request.uri.query().map(str::to_owned))
            .label(|request| request.method.to_string())
            .queue(MINUTE)
            .options(|limiter| limiter.max_queue(1))
            .backend(fleet.node().await);
        let (handler, senders) = streaming("text/plain");
        let (site, of_a) = (Site::of(handler.layer(limit.clone())).await, limit.limiter().for_key(Some("a")));
        let _open = promptly(async { [site.open("PUT", "/?a", &[]).await, site.open("GET", "/?b", &[]).await] }).await;
        assert_eq!(of_a.holders().await.unwrap()[0].label, "PUT");
        let (queued, ()) = tokio::join!(site.open("GET", "/?a", &[]), async {
            eventually(async || of_a.usage().await.unwrap().queued == 1).await;
            assert_eq!(site.get("/?a").await.status, 429);
            senders.lock().unwrap().clear();
        });
        assert_eq!(queued.status(), 200);
    }
}

on_redis! {
    async fn an_unreachable_limiter_gives_503(fleet) {
        let site = Site::of(numbered(&[]).layer(ConcurrencyLimitLayer::http("partner", 1).backend(fleet.node().await))).await;
        fleet.redis_mut().stop();
        assert_eq!(site.get("/").await.status, 503);
    }
}
