//! What the shop's operators use: metrics for Prometheus, and the admin page.

use std::time::Duration;

use axum::Router;
use axum::routing::get;
use cache_tower::Admin;
use metrics_exporter_prometheus::PrometheusBuilder;

/// The routes, and the admin token: `SHOP_ADMIN_TOKEN`, or else a new one.
pub fn router() -> anyhow::Result<(Router, String)> {
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5])?
        .install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(anyhow::Error::msg)?;
    let token = std::env::var("SHOP_ADMIN_TOKEN")
        .unwrap_or_else(|_| format!("{:032x}", u128::from_le_bytes(random)));
    let render = move || {
        cache_core::flush_metrics();
        std::future::ready(metrics.render())
    };
    Ok((
        Router::new()
            .route("/metrics", get(render))
            .nest_service("/cache", Admin::with_token(&token)?.router()),
        token,
    ))
}
