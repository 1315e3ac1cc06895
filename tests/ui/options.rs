use cache_core::cached;

#[cached(tll = "5m")]
async fn unknown_option() {}

#[cached(strategy = "refesh")]
async fn unknown_strategy() {}

#[cached(refresh_after = "1m")]
async fn option_of_another_strategy() {}

#[cached(strategy = "preload", ttl = "1m")]
async fn preload_has_no_ttl() {}

#[cached(ttl = "1m", ttl = "2m")]
async fn twice() {}

#[cached(local = true)]
async fn flag_with_a_value() {}

#[cached(ttl = "soon")]
async fn bad_duration() {}

#[cached(ttl = 30)]
async fn duration_without_a_unit() {}

#[cached(ttl = "5M")]
async fn months_for_minutes() {}

#[cached(ttl = "0s")]
async fn zero_duration() {}

#[cached(ttl = "500years")]
async fn absurd_duration() {}

#[cached(strategy = "refresh", refresh_after = "10m", ttl = "5m")]
async fn refresh_past_ttl() {}

#[cached(cache = CACHE, ttl = "5m")]
async fn option_with_own_cache() {}

// Neither a function nor its sibling adds an error where it is used.
async fn uses() {
    unknown_option().await;
    let _ = unknown_option_cache().clear().await;
}

fn main() {
    let _ = uses();
}
