struct Pool;

#[cache_core::cached]
async fn user(_db: &Pool, id: u64) -> u64 {
    id
}

fn main() {}
