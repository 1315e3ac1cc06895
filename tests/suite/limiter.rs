//! Promise 9, and the limiter's queue and controls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cache_core::{Backend, LimitError, Limiter};
use cache_tests::{Fate, Lane};
use tokio::time::{Instant, sleep};

use crate::harness::*;

async fn limiters<const N: usize>(fleet: &Fleet, max: u32) -> [Limiter; N] {
    let nodes = futures::future::join_all([(); N].map(|()| fleet.node())).await;
    std::array::from_fn(|at| nodes[at].limiter("partner", max))
}

/// Starts a caller that waits, and returns once it is in the queue.
async fn enqueue(
    limiter: &Limiter,
) -> tokio::task::JoinHandle<Result<cache_core::Permit, LimitError>> {
    let (queued, waiter) = (limiter.usage().await.unwrap().queued, limiter.clone());
    let task = tokio::spawn(async move { waiter.acquire(MINUTE).await });
    eventually(async || limiter.usage().await.unwrap().queued > queued).await;
    task
}

on_both! {
    async fn an_operator_with_the_wrong_size_hands_out_no_permit_too_many(fleet) {
        let ([a, b], [operator]) = (limiters(fleet, 1).await, limiters(fleet, 50).await);
        let held = a.try_acquire().await.unwrap();
        let (first, _second) = (enqueue(&b).await, enqueue(&b).await);
        operator.reset_limit().await.unwrap();
        assert!(operator.revoke(held.id()).await.unwrap());
        let _permit = promptly(first).await.unwrap().unwrap();
        let usage = a.usage().await.unwrap();
        assert_eq!((usage.in_use, usage.queued), (1, 1));
    }

    async fn a_released_permit_can_be_taken_by_another_node_at_once(fleet) {
        let limiters: [_; 2] = limiters(fleet, 1).await;
        for turn in 0..100 {
            limiters[turn % 2].try_acquire().await.unwrap().release().await;
        }
    }

    async fn fifty_identical_racers_peak_at_the_limit(fleet) {
        let limiters: [_; 5] = limiters(fleet, 3).await;
        let (working, peak) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let racers = (0..50).map(|at| {
            let (limiter, working, peak) = (limiters[at % 5].label("same"), working.clone(), peak.clone());
            tokio::spawn(async move {
                for round in 0..6 {
                    let Ok(_permit) = limiter.acquire(if round % 2 == 0 { MINUTE } else { Duration::ZERO }).await else { continue };
                    peak.fetch_max(working.fetch_add(1, SeqCst) + 1, SeqCst);
                    sleep(ms(3)).await;
                    working.fetch_sub(1, SeqCst);
                }
            })
        });
        all(racers).await;
        assert_eq!(peak.load(SeqCst), 3);
        eventually(async || limiters[0].in_use().await.unwrap() == 0).await;
    }

    async fn a_dropped_permit_is_free_at_once_on_its_node(fleet) {
        let [a, b] = limiters(fleet, 1).await;
        for _ in 0..200 {
            let permit = a.try_acquire().await.unwrap();
            assert!(matches!(b.try_acquire().await, Err(LimitError::Full)));
            drop(permit);
        }
        assert_eq!(a.in_use().await.unwrap(), 0);
    }

    async fn work_that_lasts_five_leases_keeps_its_permit(fleet) {
        let [a, b] = limiters(fleet, 1).await;
        let permit = a.lease(ms(450)).try_acquire().await.unwrap();
        let end = Instant::now() + 5 * ms(450);
        while Instant::now() < end {
            assert!(matches!(b.try_acquire().await, Err(LimitError::Full)) && !permit.is_lost());
            sleep(ms(50)).await;
        }
    }

    async fn waiters_are_served_in_order_across_nodes(fleet) {
        let limiters: [_; 3] = limiters(fleet, 1).await;
        let mut permit = limiters[0].try_acquire().await.unwrap();
        let mut waiters = Vec::new();
        for node in [1, 0, 2, 2, 1, 0] {
            waiters.push(enqueue(&limiters[node]).await);
        }
        let started = Instant::now();
        for waiter in waiters {
            drop(permit);
            assert!(matches!(limiters[0].try_acquire().await, Err(LimitError::Full)), "nobody jumps the queue");
            permit = promptly(waiter).await.unwrap().unwrap();
        }
        assert!(started.elapsed() < secs(2), "they are woken by notice, not at their next renewal");
    }

    async fn a_busy_node_cannot_starve_a_waiter_on_another(fleet) {
        let [busy, other] = limiters(fleet, 2).await;
        let stop = Arc::new(AtomicBool::new(false));
        let hogs: Vec<_> = (0..16).map(|at| {
            let (busy, stop) = (busy.clone(), stop.clone());
            tokio::spawn(async move {
                while !stop.load(SeqCst) {
                    let _permit = busy.acquire(if at % 2 == 0 { MINUTE } else { Duration::ZERO }).await;
                    sleep(ms(1)).await;
                }
            })
        }).collect();
        for _ in 0..20 {
            drop(other.acquire(secs(3)).await.unwrap());
        }
        stop.store(true, SeqCst);
        all(hogs).await;
    }

    async fn the_queue_is_bounded_and_forgets_those_who_leave(fleet) {
        let [a, b] = limiters(fleet, 1).await.map(|limiter| limiter.max_queue(2));
        let permit = a.try_acquire().await.unwrap();
        assert!(matches!(b.acquire(ms(30)).await, Err(LimitError::Timeout)));
        let (cancelled, patient) = (enqueue(&b).await, enqueue(&a).await);
        assert!(matches!(promptly(b.acquire(MINUTE)).await, Err(LimitError::QueueFull)));
        cancelled.abort();
        eventually(async || a.usage().await.unwrap().queued == 1).await;
        drop(permit);
        drop(promptly(patient).await.unwrap().unwrap());
    }

    async fn an_operator_sees_and_revokes_a_permit(fleet) {
        let [a, operator] = limiters(fleet, 2).await;
        let label = "order <7> \"é\"\n%s";
        let first = a.label(label).lease(ms(600)).try_acquire().await.unwrap();
        let second = a.label("é".repeat(1000)).try_acquire().await.unwrap();
        let holders = operator.holders().await.unwrap();
        assert_eq!((holders[0].id, holders[0].label.as_str(), holders[1].label.len()), (first.id(), label, 256));

        assert!(operator.revoke(first.id().to_string().parse().unwrap()).await.unwrap());
        promptly(first.lost()).await;
        assert!(!operator.revoke(first.id()).await.unwrap() && !second.is_lost());
        sleep(ms(400)).await;
        assert_eq!(operator.in_use().await.unwrap(), 1, "no renewal brings it back");
    }

    async fn a_lost_permit_that_is_released_late_frees_nobody_elses(fleet) {
        let [a, b] = limiters(fleet, 1).await;
        let lost = a.try_acquire().await.unwrap();
        let waiter = enqueue(&b).await;
        b.revoke(lost.id()).await.unwrap();
        let next = promptly(waiter).await.unwrap().unwrap();
        drop(lost);
        assert!(matches!(a.try_acquire().await, Err(LimitError::Full)) && !next.is_lost());
    }

    async fn an_operator_changes_the_limit_while_it_runs(fleet) {
        let [a, operator] = limiters(fleet, 1).await;
        let first = a.try_acquire().await.unwrap();
        let waiter = enqueue(&a).await;
        operator.set_limit(2).await.unwrap();
        let second = promptly(waiter).await.unwrap().unwrap();

        operator.set_limit(0).await.unwrap();
        assert!(!first.is_lost() && !second.is_lost());
        drop((first, second));
        assert!(matches!(a.try_acquire().await, Err(LimitError::Full)));
        assert_eq!(a.usage().await.unwrap().limit, 0);
        operator.reset_limit().await.unwrap();
        assert_eq!((a.try_acquire().await.is_ok(), a.usage().await.unwrap().limit), (true, 1));
    }

    async fn max_hold_frees_the_permit_of_hung_work(fleet) {
        let [a, b] = limiters(fleet, 1).await.map(|limiter| limiter.lease(ms(600)));
        let started = Instant::now();
        let hung = a.max_hold(ms(300)).try_acquire().await.unwrap();
        let _next = b.acquire(secs(3)).await.unwrap();
        assert!(hung.is_lost() && started.elapsed() >= ms(299));
        let log = Log::start(tracing::Level::WARN);
        drop(hung);
        assert!(log.text().contains("work outlasted its permit"));
    }

    async fn each_key_has_a_limit_of_its_own(fleet) {
        let [a, b] = limiters(fleet, 1).await;
        let _held = [a.try_acquire().await.unwrap(), a.for_key("acme").try_acquire().await.unwrap(), a.for_key(("acme", 1)).try_acquire().await.unwrap()];
        assert!(matches!(b.for_key("acme").try_acquire().await, Err(LimitError::Full)));
        assert!(b.for_key("{other}").try_acquire().await.is_ok());
    }

    async fn bad_settings_are_errors(fleet) {
        let [limiter] = limiters(fleet, u32::MAX).await;
        for bad in [limiter.lease(Duration::ZERO), limiter.lease(Duration::MAX), limiter.max_hold(Duration::ZERO)] {
            assert!(matches!(bad.try_acquire().await, Err(LimitError::Invalid(_))));
        }
        assert!(limiter.acquire(Duration::MAX).await.is_ok());
    }

    async fn thousands_of_permits_are_taken_and_renewed(fleet) {
        let [limiter] = limiters(fleet, 3000).await.map(|limiter| limiter.lease(secs(3)));
        let permits = futures::future::try_join_all((0..3000).map(|_| limiter.try_acquire())).await.unwrap();
        sleep(ms(if matches!(fleet, Fleet::OnRedis(_)) { 3200 } else { 0 })).await;
        assert!(permits.iter().all(|permit| !permit.is_lost()));
        assert_eq!(limiter.holders().await.unwrap().len(), 3000);
    }
}

on_redis! {
    async fn abandoned_keyed_limits_leave_no_keys(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let limiter = node.limiter("partner", 1).lease(ms(1500));
        let permits = futures::future::try_join_all((0..1000).map(async |key| limiter.for_key(key).try_acquire().await)).await.unwrap();
        assert_eq!(fleet.redis().keys("*").len(), 1000);
        proxy.isolate();
        eventually(async || fleet.redis().keys("*").is_empty()).await;
        assert!(permits.iter().all(|permit| permit.is_lost()));
    }

    async fn only_an_operators_limit_has_no_expiry(fleet) {
        let [limiter] = limiters(fleet, 1).await;
        let life = || fleet.redis().run::<i64>(&["PTTL", "test:limit/partner"]);
        let permit = limiter.try_acquire().await.unwrap();
        limiter.set_limit(2).await.unwrap();
        assert_eq!(life(), -1);
        limiter.reset_limit().await.unwrap();
        assert!(life() > 0);
        drop(permit);
        eventually(async || life() == -2).await;
    }

    async fn a_renewal_restores_a_permit_that_redis_lost_unless_its_place_is_taken(fleet) {
        let [a, b] = limiters(fleet, 1).await.map(|limiter| limiter.lease(ms(1500)));
        let permit = a.try_acquire().await.unwrap();
        fleet.redis().run::<()>(&["FLUSHALL"]);
        eventually(async || b.in_use().await.unwrap() == 1).await;
        assert!(!permit.is_lost());

        fleet.redis().run::<()>(&["FLUSHALL"]);
        let usurper = b.try_acquire().await.unwrap();
        promptly(permit.lost()).await;
        assert_eq!((b.in_use().await.unwrap(), usurper.is_lost()), (1, false));
    }

    async fn a_revoked_permit_is_not_restored_by_a_holder_that_missed_the_notice(fleet) {
        let ((deaf, proxy), [operator]) = (fleet.proxied().await, limiters(fleet, 1).await);
        let permit = deaf.limiter("partner", 1).lease(ms(900)).try_acquire().await.unwrap();
        proxy.pause(Lane::Notices);
        operator.revoke(permit.id()).await.unwrap();
        promptly(permit.lost()).await;
        assert_eq!(operator.in_use().await.unwrap(), 0);
    }

    async fn an_acquire_that_is_sent_twice_takes_one_permit(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let limiter = node.limiter("partner", 1);
        assert_eq!(limiter.in_use().await.unwrap(), 0);
        let mut first = true;
        proxy.rule(move |command| if command.has("t") && std::mem::take(&mut first) { Fate::CutAfter } else { Fate::Pass });
        let _permit = limiter.try_acquire().await.unwrap();
        assert_eq!(limiter.in_use().await.unwrap(), 1);
    }

    async fn in_an_outage_permits_are_refused_unless_there_is_a_fallback(fleet) {
        let [limiter] = limiters(fleet, 1).await.map(|limiter| limiter.lease(ms(600)));
        let held = limiter.try_acquire().await.unwrap();
        let waiter = enqueue(&limiter).await;
        fleet.redis_mut().stop();
        assert!(matches!(promptly(limiter.acquire(MINUTE)).await, Err(LimitError::Unavailable(_))));
        assert!(matches!(promptly(waiter).await.unwrap(), Err(LimitError::Unavailable(_))));

        let lenient = limiter.fallback(2);
        let _both = [lenient.try_acquire().await.unwrap(), lenient.try_acquire().await.unwrap()];
        assert!(matches!(lenient.try_acquire().await, Err(LimitError::Full)));
        promptly(held.lost()).await;
    }

    async fn a_waiter_on_a_dead_node_blocks_the_queue_for_one_lease_at_most(fleet) {
        let ((dying, proxy), [limiter]) = (fleet.proxied().await, limiters(fleet, 1).await);
        let permit = limiter.try_acquire().await.unwrap();
        let _dead = enqueue(&dying.limiter("partner", 1).lease(ms(600))).await;
        proxy.isolate();
        let next = enqueue(&limiter).await;
        drop(permit);
        drop(promptly(next).await.unwrap().unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_permit_lasts_ten_minutes_by_default() {
    let (limiter, started) = (Backend::for_tests().limiter("partner", 1), Instant::now());
    limiter.try_acquire().await.unwrap().lost().await;
    assert_eq!(started.elapsed(), 10 * MINUTE);
}

on_redis! {
    async fn a_reset_leaves_permits_with_longer_leases_their_time(fleet) {
        let operator = fleet.node().await.limiter("partner", 1).lease(ms(100));
        let _permit = fleet.node().await.limiter("partner", 1).lease(MINUTE).try_acquire().await.unwrap();
        operator.set_limit(2).await.unwrap();
        operator.reset_limit().await.unwrap();
        assert!((50_000..=60_000).contains(&fleet.redis().run::<i64>(&["PTTL", "test:limit/partner"])));
    }
}
