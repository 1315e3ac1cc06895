//! `BudgetLayer` on HTTP.

use cache_tower::{BudgetLayer, RateLimitLayer};
use http::StatusCode;

use super::*;
use crate::budgets::{Bank, Quirk};

#[tokio::test]
async fn a_request_pays_its_cost_unless_the_server_is_at_fault() {
    let (bank, backend) = (Bank::with(12), Backend::memory());
    let tenant = |request: &http::request::Parts| request.uri.query()?.parse::<u64>().ok();
    let metered = BudgetLayer::http(backend.budget("credits", bank.clone()), tenant).cost(|_| 3);
    let origin = Origin::new(0);
    let held = origin.clone();
    let app = Router::new()
        .route("/ok", any(async || ()))
        .route("/bad", any(async || StatusCode::BAD_REQUEST))
        .route("/fault", any(async || StatusCode::BAD_GATEWAY))
        .route("/panic", any(async || -> () { std::panic::resume_unwind(Box::new(())) }))
        .route(
            "/limited",
            any(async || ())
                .layer(RateLimitLayer::http("none", 0, secs(1)).backend(backend.clone())),
        )
        .route("/slow", any(async move || held.load().await.unwrap().to_string()));
    let site = Site::serve(app.layer(metered)).await;

    origin.hold(1);
    tokio::select! {
        _ = site.get("/slow?1") => panic!("it is held"),
        () = origin.reaches(1) => {}
    }
    assert!(site.client.request(site.request("GET", "/panic?1", &[])).await.is_err());
    let mut statuses = Vec::new();
    for path in
        ["/ok", "/fault?1", "/limited?1", "/ok?1", "/bad?1", "/fault?1", "/ok?1", "/ok?1", "/ok?2"]
    {
        statuses.push(site.get(path).await.status);
    }
    assert_eq!((statuses, bank.balance()), (vec![401, 502, 429, 200, 400, 502, 200, 429, 429], 0));
    bank.behave(Quirk::Fails);
    assert_eq!(site.get("/ok?3").await.status, 503);
}
