#[cache_core::cached(batch = ids)]
async fn prices(ids: &[u64]) -> Vec<u64> {
    ids.to_vec()
}

fn main() {}
