//! Tests that say more the longer they run. By default they take seconds; see `scripts/soak`.

mod bank;
mod check;
mod faults;
mod history;
mod memory;
mod workload;

use std::time::{Duration, Instant};

/// Each test holds this, since some measure the heap of the whole process.
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

fn setting(name: &str) -> Option<u64> {
    Some(
        std::env::var(name)
            .ok()?
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number")),
    )
}

/// Each round has its own seed and its own Redis. A seed fixes the operations and the faults,
/// though not their timing.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn histories_under_faults_keep_the_promises() {
    let _alone = ALONE.lock().await;
    let (started, length) =
        (Instant::now(), Duration::from_secs(setting("SOAK_SECONDS").unwrap_or(8)));
    let (mut operations, mut checked) = (0, check::Coverage::default());
    let (least, is_cluster) =
        (setting("SOAK_OPERATIONS").unwrap_or(0), std::env::var_os("TEST_ON_CLUSTER").is_some());
    for seed in setting("SEED").unwrap_or(1).. {
        // A busy machine may leave no calm stretch in which to check promise 2.
        if started.elapsed() > length && operations >= least && checked.len() == 9 {
            break;
        }
        assert!(
            started.elapsed() < length + ms(120_000) || operations < least,
            "a promise was never put to the test"
        );
        let history = workload::round(seed, is_cluster).await;
        operations += history.operations;
        if let Err(violation) = check::check(&history, &mut checked) {
            panic!("SEED={seed}: {violation}");
        }
    }
    println!("{operations} operations with no violation; checks of each promise: {checked:?}");
}
