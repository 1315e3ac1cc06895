struct Users(cache_core::Cache<String, u64>);

impl Users {
    #[cache_core::cached(cache = self.0)]
    async fn get(&self, id: u64) -> u64 {
        id
    }
}

fn main() {}
