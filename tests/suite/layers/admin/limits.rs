//! Limits, as an operator sees and changes them.

use cache_tests::Fate;

use super::*;
use crate::observing::Plenty;

on_both! {
    async fn an_operator_sees_and_steers_the_limit_of_one_key(fleet) {
        let node = fleet.node().await;
        let site = operator(&node).await;
        let acme = node.limiter("partner", 1).for_key("acme");
        let permit = acme.label("<b>").try_acquire().await.unwrap();
        acme.try_acquire().await.unwrap_err();
        let expected = json!([{ "name": "partner", "held": 1, "queued": 0, "refused": 1, "keys": ["'acme'"] }]);
        assert_eq!(site.ask("overview").await["node"]["limits"], expected);
        let holder = &site.ask("limit?limit=partner&key='acme'").await["fleet"]["holders"][0];
        assert_eq!(holder["label"], "<b>");

        for status in [200, 404] {
            assert_eq!(site.post("revoke", ALLOWED, json!({ "limit": "partner", "key": "'acme'", "id": holder["id"] })).await, status);
        }
        promptly(permit.lost()).await;
        site.post("set-limit", ALLOWED, json!({ "limit": "partner", "key": "'acme'", "max": 4 })).await;
        assert_eq!(acme.usage().await.unwrap().limit, 4);
        site.post("reset-limit", ALLOWED, json!({ "limit": "partner", "key": "'acme'" })).await;
        assert_eq!(acme.usage().await.unwrap().limit, 1);
    }
}

on_both! {
    async fn an_override_is_marked_and_a_stray_key_is_told(fleet) {
        let node = fleet.node().await;
        let _permit = node.limiter("partner", 3).try_acquire().await.unwrap();
        let site = operator(&node).await;
        let stray = json!({ "limit": "partner", "key": "\"acme\"" });
        assert_eq!(site.outcome("set-limit", json!({ "limit": "partner", "key": "'acme'", "max": 9 })).await, "nothing_matched");
        assert_eq!(site.outcome("set-limit", json!({ "limit": "partner", "key": "acme", "max": 9 })).await, "failed");
        assert_eq!(site.outcome("set-limit", json!({ "limit": "partner", "max": 5 })).await, "done");

        let partner = site.ask("overview").await["fleet"]["limits"][0].take();
        let expected = json!({ "limit": 5, "limit_in_code": 3, "is_overridden": true, "in_use": 1, "queued": 0 });
        assert_eq!((&partner["usage"], &partner["overridden_keys"]), (&expected, &json!(["'acme'"])));
        for outcome in ["done", "nothing_matched"] {
            assert_eq!(site.outcome("reset-limit", stray.clone()).await, outcome);
        }
        assert_eq!(site.ask("overview").await["fleet"]["limits"][0]["overridden_keys"], json!([]));
    }
}

on_redis! {
    async fn a_key_that_only_another_node_uses_keeps_its_own_size(fleet) {
        let (here, there) = (fleet.node().await, fleet.node().await);
        let small = there.limiter("tenants", 1).for_key("small");
        let _held = small.try_acquire().await.unwrap();
        let _waiting = tokio::spawn({ let small = small.clone(); async move { small.acquire(MINUTE).await } });
        eventually(async || small.usage().await.unwrap().queued == 1).await;
        let _other = there.limiter("tenants", 50).for_key("large").try_acquire().await.unwrap();
        let site = operator(&here).await;
        site.fleet_when(|fleet| fleet["limits"][0]["keys"] == json!(["'large'", "'small'"])).await;

        // With the other key's size, this would hand the waiter a permit.
        site.act("reset-limit", json!({ "limit": "tenants", "key": "'small'" })).await;
        let usage = &site.ask("limit?limit=tenants&key='small'").await["fleet"]["usage"];
        assert_eq!([&usage["limit"], &usage["in_use"], &usage["queued"]], [1, 1, 1]);
        assert_eq!(site.outcome("set-limit", json!({ "limit": "tenants", "max": 0 })).await, "nothing_matched");
    }
}

on_both! {
    async fn a_rate_and_a_budget_of_another_node_are_shown_and_the_rate_is_steered(fleet) {
        let (here, there) = (fleet.node().await, fleet.node().await);
        let (rate, credits) = (there.rate_limiter("partner", 1, MINUTE), there.budget("credits", Plenty));
        rate.try_acquire().await.unwrap();
        rate.try_acquire().await.unwrap_err();
        credits.spend(&7, 5).await.unwrap();
        let site = operator(&here).await;

        let all = site.fleet_when(|fleet| fleet["rates"][0]["refused"] == 1).await;
        let usage = json!({ "limit": 1, "limit_in_code": 1, "is_overridden": false, "period_seconds": 60.0, "used": 1 });
        assert_eq!((&all["rates"][0]["usage"], &all["rates"][0]["nodes"][0]["admitted"]), (&usage, &json!(1)));
        assert!(all["budgets"][0]["name"] == "credits" && all["budgets"][0]["taken"].as_u64() >= Some(5));

        assert_eq!(site.outcome("set-rate", json!({ "limit": "partner", "max": 2 })).await, "done");
        eventually(async || rate.try_acquire().await.is_ok()).await;
        assert_eq!(site.outcome("set-rate", json!({ "limit": "partner", "key": "7", "max": 9 })).await, "nothing_matched");
        assert_eq!(rate.for_key(7).usage().await.unwrap().limit, 9);
        assert_eq!(site.ask("rate?limit=partner&key=7").await["fleet"]["usage"]["is_overridden"], true);
        assert_eq!(site.outcome("reset-rate", json!({ "limit": "partner" })).await, "done");
        assert_eq!(rate.usage().await.unwrap().limit, 1);
        let by_key = there.rate_limiter("tenants", 1, MINUTE).for_key(7);
        by_key.try_acquire().await.unwrap();
        site.fleet_when(|fleet| items(&fleet["rates"]).len() == 2).await;
        assert_eq!(site.outcome("set-rate", json!({ "limit": "tenants", "max": 0 })).await, "nothing_matched");
        // Looking at a rate does not make it one of this node's.
        assert_eq!(items(&site.ask("overview").await["fleet"]["rates"][0]["nodes"]).len(), 1);
    }
}

#[tokio::test]
async fn every_change_is_logged_and_one_that_redis_has_not_confirmed_says_so() {
    let (mut fleet, log) = (Fleet::on_redis(), Log::start(tracing::Level::INFO));
    let (node, proxy) = fleet.proxied().await;
    let (site, partner, _cache) = (operator(&node).await, node.limiter("partner", 3), rows(&node));
    assert_eq!(site.outcome("clear", json!({ "cache": "rows" })).await, "done");
    assert_eq!(site.outcome("clear", json!({ "cache": "typo" })).await, "nothing_matched");

    // Redis carries it out, and its reply is lost.
    proxy.rule(|command| if command.has("7") { Fate::CutAfter } else { Fate::Pass });
    assert_eq!(site.outcome("set-limit", json!({ "limit": "partner", "max": 7 })).await, "unknown");
    eventually(async || partner.usage().await.is_ok_and(|usage| usage.limit == 7)).await;

    fleet.redis_mut().stop();
    assert_eq!(site.outcome("set-limit", json!({ "limit": "partner", "max": 8 })).await, "failed");
    assert_eq!(site.outcome("invalidate-tag", json!({ "tag": "a\nb" })).await, "unknown");

    let text = log.text();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("an operator asked")).collect();
    let expected = [
        ("\"rows\"", "done"),
        ("\"typo\"", "nothing_matched"),
        ("max: 7", "unknown"),
        ("max: 8", "failed"),
        ("a\\nb", "unknown"),
    ];
    assert_eq!(lines.len(), expected.len(), "{text}");
    for (line, (target, outcome)) in lines.iter().zip(expected) {
        assert!(
            line.contains(target) && line.contains(&format!("outcome=\"{outcome}\"")),
            "{line}"
        );
    }
}
