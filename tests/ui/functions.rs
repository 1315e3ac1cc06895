use cache_core::{cached, invalidates, limited};

struct Transaction<'a>(&'a u8);

#[cached]
fn not_async() {}

#[cached]
struct NotAFunction;

#[cached(skip(tx))]
async fn reads_in_a_transaction(tx: &mut Transaction<'_>) -> u8 {
    *tx.0
}

#[invalidates(tags = ["users"])]
async fn writes_in_a_transaction(tx: &mut Transaction<'_>) -> u8 {
    *tx.0
}

#[cached]
async fn generic_result<T: Default>() -> T {
    T::default()
}

#[cached(strategy = "refresh", skip(connection))]
async fn refresh_with_a_mutable_borrow(connection: &mut u8) -> u8 {
    *connection
}

#[cached]
async fn user(id: u64) -> u64 {
    id
}

#[invalidates(user_cache())]
async fn nothing_to_invalidate() {}

#[invalidates(key = id)]
async fn key_without_a_cache(id: u64) -> u64 {
    id
}

#[limited(name = "partner")]
async fn limit_without_max() -> Result<(), cache_core::LimitError> {
    Ok(())
}

#[async_trait::async_trait]
trait Users {
    async fn get(&self) -> u8;
}

#[async_trait::async_trait]
impl Users for () {
    #[cached]
    async fn get(&self) -> u8 {
        1
    }
}

fn main() {}
