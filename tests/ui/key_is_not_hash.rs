#[derive(serde::Serialize)]
struct Filter {
    page: u32,
}

#[cache_core::cached]
async fn search(filter: Filter) -> u32 {
    filter.page
}

fn main() {}
