use cache_core::{cached, invalidates};

struct PgConnection;
trait Executor {}

#[cached(skip(db))]
async fn by_connection(db: &mut PgConnection) {
    let _ = db;
}

#[invalidates(tags = ["a"])]
async fn by_executor(_db: impl Executor) {}

#[invalidates(tags = ["a"])]
async fn by_bound<E>(_db: E)
where
    E: Executor,
{
}

#[cached(skip(_db), autocommit)]
async fn vouched_for(_db: &mut PgConnection) {}

#[invalidates(tags = ["a"], autocommit)]
async fn also_vouched_for(_db: impl Executor) {}

#[cache_core::limited(max = 1, lease = "1ms")]
async fn lease_cannot_be_renewed_in_time() -> Result<(), cache_core::LimitError> {
    Ok(())
}

fn main() {}
