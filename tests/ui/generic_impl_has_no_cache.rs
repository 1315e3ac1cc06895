struct Table<T>(T);

impl<T> Table<T> {
    #[cache_core::cached(skip(self))]
    async fn count(&self) -> u8 {
        1
    }
}

fn main() {}
