#[derive(serde::Serialize, serde::Deserialize)]
struct User;

#[cache_core::cached]
async fn user() -> std::io::Result<User> {
    Ok(User)
}

fn main() {}
