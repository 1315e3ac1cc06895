#[cache_core::cached]
async fn user(id: u64) -> u64 {
    id
}

#[cache_core::invalidates(user_cache(), key = name)]
async fn rename(name: &str) -> usize {
    name.len()
}

fn main() {}
