struct Users;

impl Users {
    #[cache_core::cached]
    async fn get(&self, id: u64) -> u64 {
        id
    }
}

fn main() {}
