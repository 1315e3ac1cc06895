//! Filters out half a million test users: `cargo run --example preload [REDIS_URL]`.
//!
//! With Redis, a second run finds the set there, and reads nothing from the "database".

use std::ops::RangeInclusive;

use cache_core::{Backend, PreloadedSet};

async fn test_user_ids(ids: RangeInclusive<u64>) -> std::io::Result<Vec<u64>> {
    Ok(ids.filter(|id| id % 2 == 1).collect())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let backend = match std::env::args().nth(1) {
        Some(url) => Backend::connect(&url, "example").await?,
        None => Backend::memory(),
    };
    let testers: PreloadedSet<u64> = backend.preloaded_set("testers");
    if testers.snapshot().await.is_err() {
        let loader = testers
            .range_size(250_000)
            .on_progress(|at| println!("range {} of {}", at.done, at.total));
        loader.load_ranges(1..=1_000_000, test_user_ids).await?;
    }

    // A job takes one snapshot, so that a reload does not change its answers half-way.
    let snapshot = testers.snapshot().await?;
    let real: Vec<u64> = (1..=10).filter(|id| !snapshot.contains(id)).collect();
    println!(
        "{} test users, loaded {:.0?} ago; the first real ones are {real:?}",
        snapshot.len(),
        snapshot.age()
    );
    Ok(())
}
