//! One node for `scripts/test-upgrade`, which builds it against two releases. Each does the same: it
//! takes turns with the other to write, and checks that the other's writes arrive.

use std::time::Duration;

use cache_core::{Backend, Cache, Policy};

async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    // Sooner than `local_ttl`, so only a notice can have done it.
    for _ in 0..2000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("{what} never happened");
}

#[tokio::main]
async fn main() {
    let [_, url, name] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("give a URL, and `old` or `new`") };
    let node = Backend::connect(url, "upgrade").await.unwrap();
    // Both hold a permit of each step's limit once they have reached it, so each counts the other's.
    let mut permits = Vec::new();
    let mut meet = async |step: String| {
        let limiter = node.limiter(&step, 2);
        permits.push(limiter.try_acquire().await.unwrap());
        until(&step, async || limiter.in_use().await.unwrap() == 2).await;
        assert!(limiter.try_acquire().await.is_err());
    };
    let steps = ["old", "new"].into_iter().flat_map(|writer| ["key", "tag", "clear", "drop"].map(|how| (writer, how)));
    for (writer, how) in steps.chain([("new", "pattern"), ("new", "pattern again")]) {
        let step = format!("{writer} {how}");
        let tag = step.clone();
        let cache: Cache<(String, u32), u8> = node.cache(&step, Policy::ttl(Duration::from_secs(600))).tags(move |_| [tag.clone()]);
        let key = ("acme".to_owned(), 7);
        let read = async |row: u8| cache.get_or_load(&key, async || Ok::<_, ()>(row)).await.unwrap();
        assert_eq!([read(1).await, read(2).await], [1, 1]);
        meet(format!("{step}: read")).await;
        match how {
            _ if writer != name => until(&step, async || read(2).await == 2).await,
            "key" => cache.invalidate(&key).await.unwrap(),
            "tag" => node.invalidate_tag(&step).await.unwrap(),
            "clear" => cache.clear().await.unwrap(),
            #[cfg(feature = "new")]
            "pattern" | "pattern again" => cache_core::adapter::invalidate_pattern(&node, "new {how}").await.unwrap(),
            _ => drop(cache.invalidate_on_drop(&key)),
        }
        meet(format!("{step}: written")).await;
    }
    // The other may still be counting this node's last permit.
    tokio::time::sleep(Duration::from_secs(1)).await;
    println!("ok: the {name} node heard the other's invalidations, and counted its permits");
}
