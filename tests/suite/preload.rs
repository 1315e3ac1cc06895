//! Preloaded data: `PreloadedSet`, and `strategy = "preload"`.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cache_core::{Error, LoadError, NotLoaded, PreloadedSet, cached};
use cache_tests::{Fate, Lane};
use tokio::time::sleep;

use crate::harness::*;

async fn sets<const N: usize>(fleet: &Fleet) -> [PreloadedSet<u64>; N] {
    let nodes = futures::future::join_all([(); N].map(|()| fleet.node())).await;
    nodes.iter().map(|node| node.preloaded_set("testers")).collect::<Vec<_>>().try_into().unwrap()
}

async fn evens(range: RangeInclusive<u64>) -> Result<Vec<u64>, Failure> {
    Ok(range.filter(|id| id % 2 == 0).collect())
}

/// Scattered enough to need several chunks.
fn scattered(count: usize) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(7);
    (0..count).map(|_| rng.u64(..)).collect()
}

fn fields(fleet: &Fleet) -> Vec<String> {
    fleet.redis().run(&["HKEYS", "test:preload/testers"])
}

#[cached(strategy = "preload", skip(origin), local_ttl = "100ms")]
async fn rates(origin: &Origin) -> Result<Arc<HashMap<String, u64>>, Failure> {
    Ok(Arc::new([("eur".into(), origin.clone().load().await?)].into()))
}

async fn rate(node: &cache_core::Backend, origin: &Origin) -> Loaded {
    Ok(node.scope(rates(origin)).await?["eur"])
}

on_both! {
    async fn one_node_loads_ranges_side_by_side_and_every_node_answers(fleet) {
        let [a, b] = sets(fleet).await;
        let (running, peak, reports) = (AtomicUsize::new(0), AtomicUsize::new(0), Arc::new(Mutex::new(Vec::new())));
        let load = async |range| {
            peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            sleep(ms(1)).await;
            running.fetch_sub(1, SeqCst);
            evens(range).await
        };
        let log = reports.clone();
        a.on_progress(move |progress| log.lock().unwrap().push(progress)).load_ranges(0..=999_999, &load).await.unwrap();
        assert_eq!((b.contains(&42).await, b.contains(&43).await, b.contains(&1_000_000).await), (Ok(true), Ok(false), Ok(false)));
        let (ours, theirs) = (a.snapshot().await.unwrap(), b.snapshot().await.unwrap());
        assert_eq!((theirs.len(), theirs.version(), peak.swap(0, SeqCst)), (500_000, ours.version(), 8));
        let last = reports.lock().unwrap().pop().unwrap();
        assert_eq!((reports.lock().unwrap().len(), last.done, last.total, last.items), (199, 200, 200, 500_000));

        a.range_size(7).parallelism(2).load_ranges(3..=100, &load).await.unwrap();
        assert_eq!((b.snapshot().await.unwrap().len(), peak.load(SeqCst), theirs.len()), (49, 2, 500_000));
    }

    async fn never_loaded_differs_from_empty(fleet) {
        let [a, b] = sets(fleet).await;
        assert_eq!(b.contains(&1).await, Err(NotLoaded));
        a.replace([]).await.unwrap();
        assert_eq!((a.contains(&1).await, b.contains(&1).await), (Ok(false), Ok(false)));
        a.clear().await.unwrap();
        assert_eq!(a.contains(&1).await, Err(NotLoaded));
        eventually(async || b.contains(&1).await == Err(NotLoaded)).await;
        b.replace([1]).await.unwrap();
        assert_eq!(a.contains(&1).await, Ok(true));
    }

    async fn a_failed_range_leaves_the_previous_snapshot(fleet) {
        let [a, b] = sets(fleet).await;
        a.replace([1]).await.unwrap();
        let failing = async |range: RangeInclusive<u64>| if range.contains(&77_777) { Err(Failure::Origin) } else { evens(range).await };
        assert!(matches!(a.load_ranges(0..=100_000, failing).await, Err(LoadError::Origin(Failure::Origin))));
        assert_eq!((a.snapshot().await.unwrap().len(), b.contains(&1).await), (1, Ok(true)));
    }

    async fn sparse_ids_and_the_end_of_u64_work(fleet) {
        let [a, b] = sets(fleet).await;
        a.load_ranges(u64::MAX - 12_000..=u64::MAX, async |range| Ok::<_, Failure>(range.collect())).await.unwrap();
        assert_eq!((b.snapshot().await.unwrap().len(), b.contains(&u64::MAX).await), (12_001, Ok(true)));

        let ends = async |range: RangeInclusive<u64>| Ok::<_, Failure>(vec![*range.start(), *range.end()]);
        a.range_size(1 << 62).load_ranges(0..=u64::MAX, ends).await.unwrap();
        let snapshot = b.snapshot().await.unwrap();
        assert!(snapshot.len() == 8 && snapshot.contains(&0) && snapshot.contains(&u64::MAX) && !snapshot.contains(&1));

        for endless in [a.clone(), a.range_size(1), a.range_size(0), a.range_size(u64::MAX).parallelism(0)] {
            assert!(matches!(promptly(endless.load_ranges(0..=u64::MAX, ends)).await, Err(LoadError::Backend(Error::Config(_)))));
        }
    }

    async fn the_later_of_two_reloads_wins_and_readers_see_whole_snapshots(fleet) {
        let [a, b, reader] = sets(fleet).await;
        a.replace(0..1000).await.unwrap();
        let done = AtomicBool::new(false);
        let read = async {
            while !done.load(SeqCst) {
                let snapshot = reader.snapshot().await.unwrap();
                assert!([0, 2000].iter().any(|first| (*first..first + 1000).all(|id| snapshot.contains(&id))) && snapshot.len() == 1000);
                tokio::task::yield_now().await;
            }
        };
        let origin = Origin::new(0);
        origin.hold(1);
        let earlier = a.load_ranges(0..=0, |_| async { origin.clone().load().await.map(|_| (1000..2000).collect()) });
        let later = async {
            origin.reaches(1).await;
            b.replace(2000..3000).await.unwrap();
            origin.release();
        };
        let writes = async {
            assert!(matches!(tokio::join!(earlier, later).0, Err(LoadError::Backend(Error::Superseded))));
            done.store(true, SeqCst);
        };
        tokio::join!(read, writes);
        for set in [a, b, reader] {
            eventually(async || set.contains(&2000).await == Ok(true)).await;
        }
    }

    async fn a_clear_wins_over_a_load_that_began_before_it(fleet) {
        let ([a, b], origin) = (sets(fleet).await, Origin::new(0));
        origin.hold(1);
        let load = a.load_ranges(0..=0, |_| async { origin.clone().load().await.map(|id| vec![id]) });
        let clear = async {
            origin.reaches(1).await;
            b.clear().await.unwrap();
            origin.release();
        };
        assert!(tokio::join!(load, clear).0.is_err());
        assert_eq!(a.contains(&0).await, Err(NotLoaded));
    }

    async fn a_function_loads_once_in_the_fleet_and_is_replaced_by_reload(fleet) {
        let (nodes, origin) = ([fleet.node().await, fleet.node().await, fleet.node().await], Origin::new(1));
        origin.hold(1);
        let calls = futures::future::join_all(nodes.iter().cycle().take(30).map(|node| rate(node, &origin)));
        let release = async {
            sleep(ms(100)).await;
            origin.release();
        };
        assert_eq!((tokio::join!(calls, release).0, origin.loads()), (vec![Ok(1); 30], 1));

        origin.set(2);
        origin.hold(1);
        let reload = nodes[0].scope(async { rates_cache().reload(&origin).await });
        let meanwhile = async {
            origin.reaches(2).await;
            assert_eq!((rate(&nodes[0], &origin).await, rate(&nodes[1], &origin).await), (Ok(1), Ok(1)));
            origin.release();
        };
        promptly(async { tokio::join!(reload, meanwhile) }).await.0.unwrap();
        assert_eq!(rate(&nodes[0], &origin).await, Ok(2));
        eventually(async || rate(&nodes[2], &origin).await == Ok(2)).await;

        origin.fail(true);
        assert!(nodes[0].scope(async { rates_cache().reload(&origin).await }).await.is_err());
        assert_eq!((rate(&nodes[0], &origin).await, origin.loads()), (Ok(2), 3));
    }

    async fn a_first_load_that_fails_or_is_cancelled_strands_nobody(fleet) {
        let (a, b, origin) = (fleet.node().await, fleet.node().await, Origin::new(1));
        origin.fail(true);
        assert_eq!(rate(&a, &origin).await, Err(Failure::Origin));
        origin.fail(false);
        origin.hold(1);
        tokio::select! {
            _ = rate(&a, &origin) => panic!("the load is held"),
            () = origin.reaches(2) => {}
        }
        assert_eq!(promptly(rate(&b, &origin)).await, Ok(1));
    }
}

on_redis! {
    async fn no_command_moves_more_than_a_mebibyte_and_old_versions_leave_nothing(fleet) {
        let ((node, proxy), [other]) = (fleet.proxied().await, sets(fleet).await);
        let (set, ids) = (node.preloaded_set::<u64>("testers"), scattered(300_000));
        set.replace(ids.clone()).await.unwrap();
        assert!(proxy.take_log().iter().all(|command| command.0.concat().len() < 1 << 20));
        assert!(fields(fleet).len() > 4);
        assert!(fields(fleet).iter().all(|field| fleet.redis().run::<usize>(&["HSTRLEN", "test:preload/testers", field]) < 1 << 20));
        assert_eq!(other.contains(&ids[299_999]).await, Ok(true));

        other.replace([1]).await.unwrap();
        assert_eq!((fields(fleet).len(), fleet.redis().keys("*").len()), (2, 1));
    }

    async fn an_abandoned_build_leaves_nothing(fleet) {
        for has_snapshot in [false, true] {
            let ((node, proxy), [other]) = (fleet.proxied().await, sets(fleet).await);
            if has_snapshot {
                other.replace([1]).await.unwrap();
            }
            proxy.rule(|command| if command.has("publish") { Fate::CutBefore } else { Fate::Pass });
            node.preloaded_set::<u64>("testers").replace(scattered(100_000)).await.unwrap_err();
            eventually(async || fields(fleet).len() == if has_snapshot { 2 } else { 0 }).await;
        }
    }

    async fn the_chunks_of_a_builder_that_died_go_with_its_lease(fleet) {
        let ((node, proxy), [other]) = (fleet.proxied().await, sets(fleet).await);
        other.replace([1]).await.unwrap();
        proxy.rule(|command| if command.has("publish") || command.has("abandon") { Fate::Refuse } else { Fate::Pass });
        node.preloaded_set::<u64>("testers").replace(scattered(100_000)).await.unwrap_err();
        assert!(fields(fleet).len() > 3);
        sleep(secs(5)).await;
        assert_eq!((other.snapshot().await.unwrap().len(), fields(fleet).len()), (1, 2));
    }

    async fn after_a_flush_or_in_an_outage_a_set_keeps_its_snapshot(fleet) {
        let [a] = sets(fleet).await;
        a.replace([1]).await.unwrap();
        fleet.redis().run::<()>(&["FLUSHALL"]);
        let [newcomer] = sets(fleet).await;
        assert_eq!((a.snapshot().await.unwrap().len(), a.contains(&1).await, newcomer.contains(&1).await), (1, Ok(true), Err(NotLoaded)));

        fleet.redis_mut().stop();
        assert!(matches!(a.replace([2]).await, Err(Error::Redis(_))));
        assert_eq!((a.snapshot().await.unwrap().contains(&1), newcomer.contains(&1).await), (true, Err(NotLoaded)));
    }

    async fn after_a_flush_one_node_with_a_loader_rebuilds_in_the_background(fleet) {
        let (a, b, origin) = (fleet.node().await, fleet.node().await, Origin::new(1));
        assert_eq!((rate(&a, &origin).await, rate(&b, &origin).await), (Ok(1), Ok(1)));
        fleet.redis().run::<()>(&["FLUSHALL"]);
        origin.set(2);
        origin.hold(1);
        eventually(async || (promptly(rate(&a, &origin)).await, promptly(rate(&b, &origin)).await, origin.loads()) == (Ok(1), Ok(1), 2)).await;
        origin.release();
        eventually(async || (rate(&a, &origin).await, rate(&b, &origin).await) == (Ok(2), Ok(2))).await;
        assert_eq!((rate(&fleet.node().await, &origin).await, origin.loads()), (Ok(2), 2));
    }

    async fn in_an_outage_a_function_loads_for_its_node(fleet) {
        let (node, origin) = (fleet.node().await, Origin::new(1));
        fleet.redis_mut().stop();
        assert_eq!((rate(&node, &origin).await, rate(&node, &origin).await, origin.loads()), (Ok(1), Ok(1), 1));
    }

    async fn a_deaf_node_follows_reloads_and_clears_within_local_ttl(fleet) {
        let ((deaf, proxy), writer, origin) = (fleet.proxied().await, fleet.node().await, Origin::new(1));
        rate(&deaf, &origin).await.unwrap();
        proxy.pause(Lane::Notices);
        origin.set(2);
        writer.scope(async { rates_cache().reload(&origin).await }).await.unwrap();
        promptly(eventually(async || rate(&deaf, &origin).await == Ok(2))).await;
        origin.set(3);
        writer.scope(async { rates_cache().clear().await }).await.unwrap();
        promptly(eventually(async || rate(&deaf, &origin).await == Ok(3))).await;
    }

    async fn a_damaged_snapshot_is_never_read(fleet) {
        let (writer, origin) = (fleet.node().await, Origin::new(1));
        writer.preloaded_set::<u64>("testers").replace([1]).await.unwrap();
        rate(&writer, &origin).await.unwrap();
        for key in fleet.redis().keys("*") {
            let chunk = fleet.redis().run::<Vec<String>>(&["HKEYS", &key]).into_iter().find(|field| field.contains(':')).unwrap();
            fleet.redis().run::<()>(&["HSET", &key, &chunk, "junk"]);
        }
        let [set] = sets(fleet).await;
        assert_eq!((set.contains(&1).await, set.stats().unreadable), (Err(NotLoaded), 1));
        assert_eq!((rate(&fleet.node().await, &origin).await, rate(&fleet.node().await, &origin).await, origin.loads()), (Ok(1), Ok(1), 2));
    }
}

/// Stands for a value that takes long to decode: it needs the runtime to go on meanwhile.
#[derive(Clone, serde::Serialize)]
struct Slow;

static TICKS: AtomicUsize = AtomicUsize::new(0);

impl<'de> serde::Deserialize<'de> for Slow {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let before = TICKS.load(SeqCst);
        let ticked = (0..3000).any(|_| {
            std::thread::sleep(ms(1));
            TICKS.load(SeqCst) > before
        });
        assert!(ticked, "the runtime stood still");
        serde::de::IgnoredAny::deserialize(deserializer).map(|_| Self)
    }
}

#[tokio::test]
async fn decoding_does_not_stall_the_runtime() {
    #[cached(strategy = "preload", skip(may_load))]
    async fn slow(may_load: bool) -> Result<Slow, Failure> {
        if may_load { Ok(Slow) } else { Err(Failure::Origin) }
    }

    let fleet = Fleet::on_redis();
    tokio::spawn(async {
        loop {
            TICKS.fetch_add(1, SeqCst);
            sleep(ms(1)).await;
        }
    });
    assert!(fleet.node().await.scope(slow(true)).await.is_ok());
    assert!(fleet.node().await.scope(slow(false)).await.is_ok());
}

/// It takes `seconds`, and then fails if its origin does.
#[cached(strategy = "preload", skip(db, seconds))]
async fn slow(db: &Origin, seconds: u64) -> Loaded {
    let result = db.clone().load().await;
    tokio::time::sleep(secs(seconds)).await;
    result
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_from_a_hung_first_load_and_the_others_let_it_finish() {
    let (backend, origin) = (cache_core::Backend::for_tests(), Origin::new(1));
    let call = async |arrival: u64| {
        tokio::time::sleep(secs(arrival)).await;
        slow(&origin, if arrival == 0 { 3600 } else { 30 }).await
    };
    backend.scope(futures::future::try_join_all((0..10).map(call))).await.unwrap();
    assert_eq!(origin.loads(), 2);
}

#[tokio::test(start_paused = true)]
async fn after_two_failed_first_loads_the_waiters_load_for_themselves() {
    let (backend, origin, started) =
        (cache_core::Backend::for_tests(), Origin::new(1), tokio::time::Instant::now());
    origin.fail(true);
    let results =
        backend.scope(futures::future::join_all((0..20).map(|_| slow(&origin, 10)))).await;
    assert!(results == [Err(Failure::Origin); 20] && started.elapsed() < secs(40));
}

on_redis! {
    async fn rebuilds_that_fail_do_not_prompt_each_other(fleet) {
        let (nodes, origin) = ([fleet.node().await, fleet.node().await], Origin::new(1));
        let read_both = async || {
            for node in &nodes {
                assert_eq!(node.scope(slow(&origin, 0)).await, Ok(1));
            }
        };
        read_both().await;
        origin.fail(true);
        fleet.redis().run::<()>(&["FLUSHALL"]);
        // A gap in the notices makes each node look.
        fleet.redis().run::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
        eventually(async || {
            read_both().await;
            origin.loads() > 1
        })
        .await;
        for _ in 0..50 {
            read_both().await;
            tokio::time::sleep(ms(5)).await;
        }
        assert!(origin.loads() <= 3);
    }
}
