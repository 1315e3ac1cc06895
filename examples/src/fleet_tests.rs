//! Several processes spend one user's credits from the shop's database.
//!
//! The test runs itself again as each of them, and the environment tells it so.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cache_core::{Backend, SpendError};
use cache_tests::RedisServer;
use tokio::time::{Instant, sleep};

use crate::db::Db;

const CREDITS: u64 = 100_000;
const TASKS: u64 = 4;
const SPENDER: &str = "SHOP_TEST_SPENDER";

/// Spends until it is refused, and writes a byte to its own file for each credit.
async fn spend(url: &str, directory: &Path, user: u32) {
    let backend = Backend::builder()
        .redis_timeout(Duration::from_secs(2))
        .connect(url, "shop")
        .await
        .unwrap();
    let credits = backend.budget("credits", Db::open(&directory.join("shop"), 0).unwrap());
    let receipts = &File::create(directory.join(format!("{user}-{}", std::process::id()))).unwrap();
    let task = async |_| {
        for spent in 1_u64.. {
            match credits.spend(&user, 1).await {
                Ok(()) => { receipts }.write_all(b".").unwrap(),
                Err(SpendError::Exhausted) => return,
                Err(error) => panic!("{error}"),
            }
            if spent % 10 == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
    };
    futures::future::join_all((0..TASKS).map(task)).await;
    backend.shutdown().await;
}

fn spender(redis: &RedisServer, directory: &Path, user: u32) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact"])
        .env(SPENDER, format!("{} {user} {}", redis.url(), directory.display()))
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

fn spent(directory: &Path, prefix: &str) -> u64 {
    let files = directory.read_dir().unwrap().map(Result::unwrap);
    let receipts = files.filter(|file| file.file_name().to_string_lossy().starts_with(prefix));
    receipts.map(|file| file.metadata().unwrap().len()).sum()
}

#[tokio::test]
async fn processes_spend_to_exactly_zero_and_a_crash_loses_no_more_than_a_block() {
    if let Ok(orders) = std::env::var(SPENDER) {
        let [url, user, directory] = orders.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!()
        };
        return spend(url, directory.as_ref(), user.parse().unwrap()).await;
    }
    let (mut redis, directory) = (RedisServer::start(), tempfile::tempdir().unwrap());
    // The table has a constraint, so a balance that went below zero would fail a spender.
    let (db, directory) = (Db::open(&directory.path().join("shop"), 10).unwrap(), directory.path());
    let balance = async |user: u32| {
        let sql = "SELECT amount FROM credits WHERE user = ?";
        db.value::<i64>("balance", sql, [user]).await.unwrap().unwrap() as u64
    };

    for mut spender in [(); 3].map(|()| spender(&redis, directory, 1)) {
        assert!(spender.wait().unwrap().success());
    }
    assert_eq!((spent(directory, "1-"), balance(1).await), (CREDITS, 0));

    let ([mut victim, others @ ..], started) =
        ([(); 3].map(|()| spender(&redis, directory, 2)), Instant::now());
    while spent(directory, &format!("2-{}", victim.id())) < 5000 {
        assert!(started.elapsed() < Duration::from_secs(60));
        sleep(Duration::from_millis(1)).await;
    }
    victim.kill().and_then(|()| victim.wait()).unwrap();
    redis.stop();
    for mut spender in others {
        assert!(spender.wait().unwrap().success());
    }
    let lost =
        CREDITS.checked_sub(spent(directory, "2-") + balance(2).await).expect("it has overspent");
    println!("{lost} credits were lost, and {} are left", balance(2).await);
    assert!(lost <= CREDITS / 16 + TASKS, "{lost}");
}
