trait Users {
    async fn get(&self) -> u8;
}

impl Users for () {
    #[cache_core::cached]
    async fn get(&self) -> u8 {
        1
    }
}

fn main() {}
