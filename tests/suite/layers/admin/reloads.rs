//! Clearing and reloading preloaded data.

use super::*;

fn testers() -> Value {
    json!({ "cache": "testers" })
}

on_both! {
    async fn a_set_without_a_schedule_is_cleared_with_a_warning_and_needs_a_reloader(fleet) {
        let (node, origin) = (fleet.node().await, Origin::new(2));
        let set = node.preloaded_set::<u64>("testers");
        set.replace([1]).await.unwrap();
        let plain = operator(&node).await;
        assert_eq!(plain.post("reload", ALLOWED, testers()).await, 409);
        assert_eq!(set.contains(&1).await, Ok(true));
        assert!(plain.act("clear", testers()).await.1.contains("Reads of it fail"));
        set.contains(&1).await.unwrap_err();

        let parts = (set.clone(), origin.clone());
        let with_reloader = Admin::with_token(TOKEN).unwrap().reloader("testers", move || {
            let (set, origin) = parts.clone();
            async move {
                let id = origin.load().await.map_err(|_| "the database is down")?;
                set.replace([id]).await.map_err(|_| "not published")
            }
        });
        let site = admin(with_reloader, &node).await;
        let shown = site.ask("overview").await["fleet"]["caches"][0].take();
        assert!(shown["snapshot"].is_null() && shown["reloads_itself"] == false && shown["has_reloader"] == true);
        assert_eq!(site.outcome("reload", testers()).await, "done");
        origin.fail(true);
        let (outcome, message) = site.act("reload", testers()).await;
        assert!(outcome == "failed" && message.contains("the database is down"));
        assert_eq!(set.contains(&2).await, Ok(true));
    }

    async fn a_set_with_a_schedule_is_reloaded_by_the_node_that_has_that(fleet) {
        let (here, there, origin) = (fleet.node().await, fleet.node().await, Origin::new(1));
        let (set, rows) = (there.preloaded_set::<u64>("testers"), origin.clone());
        let _schedule = set.reload_every(60 * MINUTE, move || {
            let rows = rows.clone();
            async move { rows.load().await.map(|id| [id]) }
        });
        eventually(async || set.contains(&1).await == Ok(true)).await;
        let site = operator(&here).await;
        site.fleet_when(|fleet| fleet["caches"][0]["reloads_itself"] == true).await;
        origin.set(2);
        assert_eq!(site.outcome("reload", testers()).await, "done");
        eventually(async || set.contains(&2).await == Ok(true)).await;
    }
}
