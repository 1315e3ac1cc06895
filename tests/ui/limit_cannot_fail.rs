#[cache_core::limited(max = 3)]
async fn call() -> u8 {
    1
}

fn main() {}
