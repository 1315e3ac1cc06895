//! Three calls at a time, and an operator who steps in: `cargo run --example limiter [REDIS_URL]`.

use std::time::Duration;

use cache_core::{Backend, LimitError, limited};

#[limited(name = "partner", max = 3, wait = "5s", label = format!("order {order}"))]
async fn call_partner(order: u32) -> Result<(), LimitError> {
    tokio::time::sleep(Duration::from_millis(300)).await;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if let Some(url) = std::env::args().nth(1) {
        Backend::connect(&url, "example").await?.install()?;
    }
    let partner = Backend::current().limiter("partner", 3);
    let stuck = partner.label("a call that hangs").try_acquire().await?;
    let calls = tokio::spawn(futures::future::try_join_all((1..=6).map(call_partner)));
    tokio::time::sleep(Duration::from_millis(100)).await;

    println!("{:?}", partner.usage().await?);
    for holder in partner.holders().await? {
        println!("  {} {}", holder.id, holder.label);
    }
    partner.revoke(stuck.id()).await?;
    stuck.lost().await;
    partner.set_limit(5).await?;
    println!("After a revoke and a higher limit: {:?}", partner.usage().await?);

    calls.await??;
    partner.reset_limit().await?;
    Backend::current().shutdown().await;
    Ok(())
}
