#[cache_core::cached(strategy = "quota")]
async fn plan() -> String {
    String::new()
}

fn main() {}
