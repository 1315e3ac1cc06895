#[cache_core::cached(strategy = "lock")]
async fn report() -> Result<u8, std::fmt::Error> {
    Ok(1)
}

fn main() {}
