//! What needs a process of its own: being killed, a wrong wall clock, and the installed backend.
//!
//! Each test runs itself again as the child, which the environment tells what to do.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use cache_core::{Backend, InstallError, LimitError, Policy, cached};
use tokio::time::Instant;

use crate::harness::*;

const ROLE: &str = "CACHE_TEST_CHILD";

/// What the parent passed, if this process is a child.
fn as_child() -> Option<String> {
    std::env::var(ROLE).ok()
}

struct Process(Child);

impl Process {
    /// Runs the calling test in a new process, and returns once that has printed `ready`.
    fn start(argument: &str, prepare: impl FnOnce(&mut Command)) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(ROLE, argument)
            .stdout(Stdio::piped());
        prepare(&mut command);
        let mut process = Self(command.spawn().unwrap());
        let mut output =
            BufReader::new(process.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(output.any(|line| line.ends_with("ready")), "the child failed");
        std::thread::spawn(move || output.count());
        process
    }

    fn kill(&mut self) {
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Says `ready`, and waits to be killed.
async fn stay() {
    println!("ready");
    tokio::time::sleep(MINUTE).await;
}

#[cached(strategy = "lock", wait = "30s", lease = "1s", skip(value))]
async fn report(day: u32, value: Option<u64>) -> Loaded {
    if value.is_none() {
        stay().await;
    }
    value.ok_or(Failure::Origin)
}

#[tokio::test(flavor = "multi_thread")]
async fn another_process_takes_over_from_a_lease_holder_that_is_killed() {
    if let Some(url) = as_child() {
        connect(&url).await.install().unwrap();
        report(1, None).await.unwrap_err();
        return;
    }
    let fleet = Fleet::on_redis();
    let mut holder = Process::start(&fleet.redis().url(), |_| {});
    let waiter = tokio::spawn(fleet.node().await.scope(report(1, Some(7))));
    tokio::time::sleep(ms(2000)).await;
    assert!(!waiter.is_finished(), "a live holder keeps its lease");
    holder.kill();
    assert_eq!(promptly(waiter).await.unwrap(), Ok(7));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_permit_of_a_holder_that_is_killed_is_free_after_one_lease_and_not_before() {
    const LEASE: std::time::Duration = secs(2);
    if let Some(url) = as_child() {
        let _permit =
            connect(&url).await.limiter("partner", 1).lease(LEASE).try_acquire().await.unwrap();
        return stay().await;
    }
    let fleet = Fleet::on_redis();
    let limiter = fleet.node().await.limiter("partner", 1);
    let mut holder = Process::start(&fleet.redis().url(), |_| {});
    assert!(matches!(limiter.acquire(LEASE + ms(300)).await, Err(LimitError::Timeout)));
    holder.kill();
    let killed = Instant::now();
    let left = limiter.holders().await.unwrap()[0].expires_in;
    let _permit = limiter.acquire(LEASE + secs(1)).await.unwrap();
    assert!(left > LEASE / 3 && left <= LEASE && killed.elapsed() + ms(2) >= left);
}

/// `scripts/test` installs libfaketime, which shifts a process's wall clock.
#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn nodes_whose_wall_clocks_differ_agree_on_permits_and_lifetimes() {
    let now = || std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let cache = |node: &Backend| node.cache::<u64, f64>("clocks", Policy::ttl(secs(8)).jitter(0.0));
    if let Some(url) = as_child() {
        let node = connect(&url).await;
        cache(&node).put(&1, now()).await.unwrap();
        let limiter = node.limiter("partner", 3);
        let permits = futures::future::join_all((0..25).map(|_| limiter.try_acquire())).await;
        assert_eq!(permits.iter().flatten().count(), 2);
        return stay().await;
    }
    for shift in [-10.0, 10.0] {
        let fleet = Fleet::on_redis();
        let node = fleet.node().await;
        let limiter = node.limiter("partner", 3);
        let _ours = limiter.try_acquire().await.unwrap();
        let preload = Command::new("faketime")
            .args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])
            .output()
            .expect("faketime is missing; scripts/test installs it");
        let _other = Process::start(&fleet.redis().url(), |command| {
            command
                .env("LD_PRELOAD", String::from_utf8(preload.stdout).unwrap().trim())
                .env("FAKETIME", format!("{shift:+}"))
                .env("DONT_FAKE_MONOTONIC", "1");
        });
        let its_clock = cache(&node).get_or_load(&1, async || Err(())).await.unwrap();
        assert!((its_clock - now() - shift).abs() < 4.0, "the child's clock is shifted");
        assert!(
            (secs(4)..=secs(8)).contains(&cache(&node).inspect(&1).await.unwrap().ttl.unwrap())
        );
        assert!(
            futures::future::join_all((0..25).map(|_| limiter.try_acquire()))
                .await
                .iter()
                .all(Result::is_err)
        );
    }
}

#[tokio::test]
async fn install_fails_after_a_cache_was_used_without_it_and_names_the_cache() {
    if as_child().is_none() {
        return drop(Process::start("", |_| {}));
    }
    report(1, Some(1)).await.unwrap();
    assert_eq!(
        Backend::memory().install(),
        Err(InstallError::AlreadyUsed { name: "suite::processes::report".into() })
    );
    println!("ready");
}

#[tokio::test]
async fn a_backend_on_redis_that_is_not_installed_draws_a_warning() {
    let Some(url) = as_child() else {
        let redis = cache_tests::RedisServer::start();
        return drop(Process::start(&redis.url(), |_| {}));
    };
    let _unused = Backend::connect(&url, "test").await.unwrap();
    let log = Log::start(tracing::Level::WARN);
    report(1, Some(1)).await.unwrap();
    assert!(log.text().contains("no backend is installed"));
    println!("ready");
}

#[tokio::test]
async fn install_makes_the_default_once() {
    if as_child().is_none() {
        return drop(Process::start("", |_| {}));
    }
    let backend = Backend::memory();
    assert_eq!((backend.install(), backend.install()), (Ok(()), Ok(())));
    assert_eq!(
        (Backend::current(), Backend::memory().install()),
        (backend, Err(InstallError::AlreadyInstalled))
    );
    println!("ready");
}

#[tokio::test]
async fn the_environment_overrides_the_files_redis_url() {
    if let Some(path) = as_child() {
        assert!(Backend::from_file(path).await.unwrap().health().subscribed);
        return println!("ready");
    }
    let (fleet, file) = (
        Fleet::on_redis(),
        crate::config::File::new("namespace = \"test\"\nredis = \"not a URL\""),
    );
    drop(Process::start(file.path().to_str().unwrap(), |command| {
        command.env("CACHE_REDIS_URL", fleet.redis().url());
    }));
}

#[tokio::test(flavor = "multi_thread")]
async fn equal_maps_are_one_key_in_two_processes() {
    type Filter = std::collections::HashMap<String, std::collections::HashSet<u32>>;
    let filter: Filter = (0..20).map(|n| (n.to_string(), (0..n).collect())).collect();
    let cache =
        async |url: &str| connect(url).await.cache::<Filter, u64>("search", Policy::ttl(MINUTE));
    if let Some(url) = as_child() {
        cache(&url).await.put(&filter, 7).await.unwrap();
        return println!("ready");
    }
    let fleet = Fleet::on_redis();
    drop(Process::start(&fleet.redis().url(), |_| {}));
    assert_eq!(
        cache(&fleet.redis().url()).await.get_or_load(&filter, async || Err(())).await,
        Ok(7)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn another_process_takes_over_a_scheduled_reload_from_one_that_is_killed() {
    let origin = Origin::new(7);
    if let Some(url) = as_child() {
        origin.hold(1);
        let _schedule =
            crate::sets::schedule(&connect(&url).await.preloaded_set("blocked"), MINUTE, &origin);
        origin.reaches(1).await;
        return stay().await;
    }
    let fleet = Fleet::on_redis();
    let mut loader = Process::start(&fleet.redis().url(), |_| {});
    let set = fleet.node().await.preloaded_set("blocked");
    let _schedule = crate::sets::schedule(&set, MINUTE, &origin);
    tokio::time::sleep(ms(1200)).await;
    assert_eq!(origin.loads(), 0);
    loader.kill();
    tokio::time::sleep(secs(3)).await;
    eventually(async || set.contains(&7).await == Ok(true)).await;
}
