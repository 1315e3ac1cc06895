#[cache_core::cached(strategy = "negative")]
async fn pair() -> (u8, u8) {
    (0, 0)
}

fn main() {}
