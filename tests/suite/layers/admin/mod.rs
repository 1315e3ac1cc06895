//! The admin router's API. `tests/page` tests its page.

mod access;
mod fleet;
mod limits;
mod reloads;
mod search;
mod switches;

use cache_core::Cache;
use cache_tower::Admin;
use serde_json::{Value, json};

use super::*;

const TOKEN: &str = "0123456789abcdef";
const ALLOWED: Headers<'static> =
    &[("authorization", "Bearer 0123456789abcdef"), ("content-type", "application/json")];

async fn admin(admin: Admin, backend: &Backend) -> Site {
    let app = Router::new().nest("/admin", admin.backend(backend.clone()).router());
    Site::serve(app.layer(tower_http::cors::CorsLayer::very_permissive())).await
}

async fn operator(backend: &Backend) -> Site {
    admin(Admin::with_token(TOKEN).unwrap(), backend).await
}

impl Site {
    async fn submit(&self, action: &str, headers: Headers<'_>, body: Value) -> Reply {
        let request = self.request("POST", &format!("/admin/api/{action}"), headers);
        let response = self.client.request(request.map(|_| body.to_string().into())).await;
        Reply::read(response.unwrap().map(Body::new)).await
    }

    async fn post(&self, action: &str, headers: Headers<'_>, body: Value) -> u16 {
        self.submit(action, headers, body).await.status
    }

    /// The outcome of an action, and what it says.
    async fn act(&self, action: &str, body: Value) -> (String, String) {
        let reply = self.submit(action, ALLOWED, body).await;
        let answer: Value = serde_json::from_slice(&reply.body).unwrap();
        let texts = match reply.status {
            200 => [&answer["fleet"]["outcome"], &answer["fleet"]["message"]],
            _ => [&answer["outcome"], &answer["error"]],
        };
        texts.map(|text| text.as_str().unwrap().to_owned()).into()
    }

    async fn outcome(&self, action: &str, body: Value) -> String {
        self.act(action, body).await.0
    }

    /// The `fleet` of the overview, once it meets a condition. It may take a few reports.
    async fn fleet_when(&self, condition: impl Fn(&Value) -> bool) -> Value {
        self.answer_when("overview", condition).await
    }

    async fn answer_when(&self, query: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let deadline = tokio::time::Instant::now() + secs(30);
        loop {
            let fleet = self.ask(query).await["fleet"].take();
            if condition(&fleet) {
                return fleet;
            }
            assert!(tokio::time::Instant::now() < deadline, "{query} stayed at {fleet:#}");
            tokio::time::sleep(ms(200)).await;
        }
    }

    async fn ask(&self, query: &str) -> Value {
        let text = self.text(&format!("/admin/api/{query}"), ALLOWED).await;
        assert!(!text.contains("the value"));
        serde_json::from_str(&text).unwrap()
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn rows(backend: &Backend) -> Cache<u64, u64> {
    backend.cache("rows", Policy::ttl(MINUTE))
}
