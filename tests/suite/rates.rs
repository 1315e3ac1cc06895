//! Rate limits.

use std::time::Duration;

use cache_core::{Backend, LimitError, RateLimiter, limited};
use cache_tests::Lane;
use tokio::time::{Instant, sleep};

use crate::harness::*;

async fn rates<const N: usize>(fleet: &Fleet, limit: u32, period: Duration) -> [RateLimiter; N] {
    let nodes = futures::future::join_all([(); N].map(|()| fleet.node())).await;
    std::array::from_fn(|at| nodes[at].rate_limiter("partner", limit, period))
}

fn retry_after(answer: Result<(), LimitError>) -> Duration {
    let Err(LimitError::RateExceeded { retry_after }) = answer else { panic!("{answer:?}") };
    retry_after
}

on_redis! {
    async fn an_old_admission_does_not_pass_to_a_later_caller(fleet) {
        let (node, proxy) = fleet.proxied_with_timeout(secs(10)).await;
        let rate = node.rate_limiter("partner", 1, secs(1));
        rate.usage().await.unwrap();
        proxy.pause(Lane::Replies);
        tokio::time::timeout(ms(1200), rate.try_acquire()).await.unwrap_err();
        let later = tokio::spawn({ let rate = rate.clone(); async move { rate.try_acquire().await } });
        sleep(ms(20)).await;
        proxy.heal();
        later.await.unwrap().unwrap();
        assert_eq!(rate.usage().await.unwrap().used, 1);
    }

    async fn waiters_under_a_limit_of_zero_ask_redis_once_in_a_period(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let rate = node.rate_limiter("partner", 0, ms(200));
        rate.try_acquire().await.unwrap_err();
        proxy.take_script_count();
        rate.acquire(secs(1)).await.unwrap_err();
        assert!(proxy.take_script_count() < 15);
    }
}

on_both! {
    async fn one_name_with_two_periods_keeps_both_limits(fleet) {
        let node = fleet.node().await;
        let (short, long) = (node.rate_limiter("partner", 1, ms(20)), node.rate_limiter("partner", 3, MINUTE));
        for turn in 0..5 {
            short.acquire(secs(10)).await.unwrap();
            assert_eq!(long.try_acquire().await.is_ok(), turn < 3);
        }
    }

    async fn no_window_admits_more_than_the_limit(fleet) {
        const PERIOD: Duration = ms(300);
        let (rates, start): ([_; 3], _) = (rates(fleet, 20, PERIOD).await, Instant::now());
        let callers = (0..12).map(|at| {
            let rate = rates[at % 3].clone();
            tokio::spawn(async move {
                let mut admitted = Vec::new();
                while start.elapsed() < 5 * PERIOD {
                    let asked = Instant::now();
                    match rate.acquire(if at < 3 { ms(40) } else { Duration::ZERO }).await {
                        Ok(()) => admitted.push((asked, Instant::now())),
                        Err(_) => sleep(ms(1)).await,
                    }
                }
                admitted
            })
        });
        // Each was admitted at some time between its asking and its answer.
        let admitted = all(callers).await.concat();
        for (from, _) in &admitted {
            let within = admitted.iter().filter(|(asked, answered)| asked >= from && *answered < *from + PERIOD);
            assert!(within.count() <= 20);
        }
        assert!(admitted.len() >= 60, "{}", admitted.len());
    }

    async fn a_refusal_says_when_to_retry_and_keys_are_apart(fleet) {
        let [a, b] = rates(fleet, 2, secs(1)).await;
        for rate in [&a, &b, &a.for_key(7)] {
            rate.try_acquire().await.unwrap();
        }
        let wait = retry_after(b.try_acquire().await);
        assert!(wait <= secs(1));
        sleep(wait).await;
        b.try_acquire().await.unwrap();

        let hourly = fleet.node().await.rate_limiter("hourly", 1, 60 * MINUTE);
        hourly.try_acquire().await.unwrap();
        assert!(retry_after(promptly(hourly.acquire(MINUTE)).await) > 59 * MINUTE);
    }

    async fn a_busy_node_starves_no_other_and_callers_who_leave_waste_nothing(fleet) {
        let [a, b] = rates(fleet, 5, ms(100)).await;
        let wait = |rate: &RateLimiter| {
            let rate = rate.clone();
            tokio::spawn(async move { rate.acquire(MINUTE).await })
        };
        let backlog: Vec<_> = (0..2000).map(|_| wait(&a)).collect();
        sleep(ms(50)).await;
        let late = wait(&b);
        if matches!(fleet, Fleet::InProcess(_)) {
            backlog.iter().for_each(|waiter| waiter.abort());
        }
        promptly(late).await.unwrap().unwrap();
        backlog.iter().for_each(|waiter| waiter.abort());
        promptly(wait(&a)).await.unwrap().unwrap();
    }

    async fn an_operator_changes_the_limit_on_every_node(fleet) {
        let [a, b] = rates(fleet, 1, 60 * MINUTE).await;
        a.try_acquire().await.unwrap();
        let waiter = tokio::spawn({ let a = a.clone(); async move { a.acquire(Duration::MAX).await } });
        sleep(ms(50)).await;
        b.set_limit(3).await.unwrap();
        promptly(waiter).await.unwrap().unwrap();
        let usage = a.usage().await.unwrap();
        assert_eq!((usage.limit, usage.used, usage.is_overridden), (3, 2, true));
        b.set_limit(0).await.unwrap();
        assert!(a.try_acquire().await.is_err());
        b.reset_limit().await.unwrap();
        assert_eq!((a.usage().await.unwrap().limit, a.usage().await.unwrap().used), (1, 2));
    }
}

on_redis! {
    async fn memory_does_not_grow_with_the_limit_and_the_key_expires(fleet) {
        let [rate] = rates(fleet, u32::MAX, ms(500)).await;
        let start = Instant::now();
        while start.elapsed() < ms(1200) {
            futures::future::try_join_all((0..50).map(|_| rate.try_acquire())).await.unwrap();
        }
        assert!(fleet.redis().run::<usize>(&["HSTRLEN", "test:rate/partner#500000", "log"]) <= 8 + 16 * 66);
        eventually(async || fleet.redis().keys("*rate*").is_empty()).await;
        fleet.redis().run::<()>(&["SET", "test:rate/partner#500000", "junk"]);
        rate.try_acquire().await.unwrap();
    }

    async fn an_outage_refuses_unless_there_is_a_fallback(fleet) {
        let [rate] = rates(fleet, 100, MINUTE).await;
        fleet.redis_mut().stop();
        assert!(matches!(rate.try_acquire().await, Err(LimitError::Unavailable(_))));
        rate.fallback(1).try_acquire().await.unwrap();
        retry_after(rate.fallback(1).try_acquire().await);
    }
}

#[limited(name = "sms", rate = "2/s", key = tenant, wait = "1500ms")]
async fn send(tenant: u32) -> Result<Instant, LimitError> {
    Ok(Instant::now())
}

#[limited(max = 1, rate = "2/10s")]
async fn export() -> Result<(), LimitError> {
    sleep(secs(1)).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_attribute_takes_a_rate_with_or_without_a_max() {
    let test = async {
        let start = Instant::now();
        let sent = futures::future::join_all([1, 1, 1, 1, 1, 2].map(send)).await;
        let seconds: Vec<_> =
            sent.into_iter().map(|at| Some((at.ok()? - start).as_secs())).collect();
        assert_eq!(seconds, [Some(0), Some(0), Some(1), Some(1), None, Some(0)]);

        assert!(matches!(tokio::join!(export(), export()), (Ok(()), Err(LimitError::Full))));
        export().await.unwrap();
        assert_eq!(retry_after(export().await), secs(8));
        let instant = Backend::current().rate_limiter("instant", 1, Duration::ZERO);
        assert!(matches!(instant.try_acquire().await, Err(LimitError::Invalid(_))));
    };
    Backend::for_tests().scope(test).await;
}
