//! The expansions find `cache-core` under the name that the user gave it.

#[memo::cached]
#[memo::limited(max = 1)]
async fn double(n: u8) -> Result<u8, memo::LimitError> {
    Ok(2 * n)
}

#[memo::invalidates(double_cache(), key = n)]
async fn forget(n: u8) {}

#[tokio::test]
async fn the_macros_work() {
    assert_eq!([double(2).await.unwrap(), double(2).await.unwrap()], [4, 4]);
    forget(2).await;
    double(2).await.unwrap();
    assert_eq!(double_cache().stats().loads, 2);
}
