//! What a write through a layer invalidates, and what counts as an origin's failure.

use cache_tower::{NegativeCacheLayer, Route, Routes};
use http::StatusCode;

use super::*;

/// GET answers with the number of its run, and any other method with this status.
fn writable(status: u16) -> MethodRouter {
    let reads = Runs::default();
    any(move |request: Request<Body>| {
        std::future::ready(match request.method().is_safe() {
            true => (StatusCode::OK, reads.next().to_string()),
            false => (StatusCode::from_u16(status).unwrap(), String::new()),
        })
    })
}

#[tokio::test]
async fn a_write_that_ends_in_a_fault_may_have_happened() {
    for (status, after) in [(408, "2"), (500, "2"), (422, "1")] {
        let site = Site::of(writable(status).layer(public())).await;
        site.get("/").await;
        site.send("PUT", "/", &[]).await;
        assert_eq!(site.text("/", &[]).await, after, "{status}");
    }
}

#[tokio::test]
async fn every_spelling_of_an_id_is_invalidated() {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let (capitals, plain, urn) =
        (uuid.to_uppercase(), uuid.replace('-', ""), format!("urn:uuid:{uuid}"));
    let backend = Backend::memory();
    let layer = public().tags(["item:{id}"]).backend(backend.clone());
    let site = Site::serve(Router::new().route("/p/{id}", writable(200)).layer(layer)).await;
    for (usual, other) in [
        ("7", "007"),
        ("7", "+7"),
        ("7", "%37"),
        ("0", "-0"),
        ("1.5", "1.50"),
        (uuid, &capitals),
        (uuid, &plain),
        (uuid, &urn),
    ] {
        let [usual_path, other_path] = [usual, other].map(|id| format!("/p/{id}"));
        site.get(&other_path).await;
        site.send("PUT", &usual_path, &[]).await;
        assert_eq!(site.get(&other_path).await.outcome(), "miss", "{other}");
        backend.invalidate_tag(&format!("item:{usual}")).await.unwrap();
        assert_eq!(site.get(&other_path).await.outcome(), "miss", "{other}");
        site.get(&usual_path).await;
        site.send("PUT", &other_path, &[]).await;
        assert_eq!(site.get(&usual_path).await.outcome(), "miss", "{other}");
    }
}

#[tokio::test]
async fn a_location_is_resolved_against_the_path_of_the_write() {
    for (location, outcome) in [
        ("../7", "miss"),
        ("./../007?a[]=1#top", "miss"),
        ("//SHOP.test/n/7", "miss"),
        ("/n/x y/../7", "miss"),
        ("/n/[ü]%/../7", "miss"),
        ("//[::1]/n/7", "local_hit"),
        ("//other.test/n/7", "local_hit"),
        ("7", "local_hit"),
        ("%zz:", "local_hit"),
    ] {
        let app = Router::new()
            .route(
                "/n/{id}/edit",
                any([("location", http::HeaderValue::from_bytes(location.as_bytes()).unwrap())]),
            )
            .route("/n/{id}", any("row"));
        let site = Site::serve(app.layer(public())).await;
        site.get("/n/7").await;
        site.send("POST", "/n/[1]%2F%/edit", &[]).await;
        assert_eq!(site.get("/n/7").await.outcome(), outcome, "{location}");
    }
}

#[tokio::test]
async fn what_a_write_has_created_is_no_longer_missing() {
    let app = || {
        let created = any((StatusCode::CREATED, [("location", "http://shop.test/n/8")]));
        Router::new().route("/n", created).route("/n/{id}", any(StatusCode::NOT_FOUND))
    };
    let negative = || NegativeCacheLayer::http(Audience::Public).backend(Backend::memory());
    let routes = Routes::builder().route(Route::path("/n/{id}").cache(negative())).build().unwrap();
    for app in [app().layer(negative()), app().layer(routes)] {
        let site = Site::serve(app).await;
        site.get("/n/8").await;
        assert_eq!(site.get("/n/8").await.outcome(), "local_hit");
        site.send("POST", "/n", &[]).await;
        assert_eq!(site.get("/n/8").await.outcome(), "miss");
    }
}

#[tokio::test]
async fn an_origin_that_is_overloaded_has_failed() {
    for status in [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS] {
        let runs = Runs::default();
        let handler = runs.handler(move |run, _| async move {
            tokio::time::sleep(ms(100)).await;
            (if run == 1 { StatusCode::OK } else { status }, "kept")
        });
        let site = Site::of(
            handler.layer(public().ttl(ms(10)).policy(|policy| policy.stale_if_error(MINUTE))),
        )
        .await;
        site.get("/").await;
        tokio::time::sleep(ms(20)).await;
        assert!(site.get_at_once("/", 50).await.iter().all(|reply| reply.status == 200));
        assert!(runs.count() < 10, "{}", runs.count());
    }
}

#[tokio::test]
async fn routes_that_are_cloned_onto_two_backends_each_use_their_own() {
    let layer = CacheLayer::http(Audience::Public, Policy::ttl(MINUTE));
    let handle = layer.handle();
    let routes = Routes::builder().route(Route::path("/").cache(layer)).build().unwrap();
    let routes = [(); 2].map(|()| routes.clone().backend(Backend::memory()));
    for routes in &routes {
        let site = Site::serve(Router::new().route("/", numbered(&[])).layer(routes.clone())).await;
        assert_eq!(
            [site.get("/").await.outcome(), site.get("/").await.outcome()],
            ["miss", "local_hit"]
        );
        routes.invalidate("/").await.unwrap();
        assert_eq!(site.text("/", &[]).await, "2");
        handle.invalidate("/").await.unwrap();
        assert_eq!(site.text("/", &[]).await, "3");
    }
    assert_eq!(handle.stats().hits, 2);
}

#[tokio::test]
async fn a_write_that_answers_with_a_stream_invalidates_again_at_its_end() {
    use tower::ServiceExt;

    let db = Origin::new(1);
    let (reader, writer) = (db.clone(), db.clone());
    let save = async move {
        writer.set(2);
        Ok::<_, Infallible>("saved")
    };
    let save = futures::FutureExt::shared(save);
    let route = axum::routing::get(async move || reader.load().await.unwrap().to_string())
        .post(async move || Body::from_stream(futures::stream::once(save)));
    let app = Router::new().route("/", route.layer(public()));
    let send = async |method| {
        let request = Request::builder().method(method).body(Body::empty()).unwrap();
        app.clone().oneshot(request).await.unwrap()
    };
    let writing = send("POST").await;
    assert_eq!(Reply::read(send("GET").await).await.text(), "1");
    assert_eq!(Reply::read(writing).await.text(), "saved");
    assert_eq!(Reply::read(send("GET").await).await.text(), "2");
}
