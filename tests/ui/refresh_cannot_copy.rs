struct Pool;

#[cache_core::cached(strategy = "refresh", skip(_db))]
async fn total(_db: &Pool) -> u64 {
    1
}

fn main() {}
