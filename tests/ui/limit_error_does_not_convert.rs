#[cache_core::limited(max = 3)]
async fn call() -> Result<u8, std::fmt::Error> {
    Ok(1)
}

fn main() {}
