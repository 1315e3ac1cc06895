#[cache_core::cached]
async fn user(id: u64) -> u64 {
    id
}

pub fn forget() {
    let _ = user_cache().invalidate_on_drop("7");
}

fn main() {}
