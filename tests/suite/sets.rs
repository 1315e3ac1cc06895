//! Preloaded data that changes: `insert`, `remove`, `reload_every` and `refresh_after`.

use std::time::Duration;

use cache_core::{Backend, Error, Policy, PreloadedSet, Schedule, cached};
use cache_tests::Lane;
use tokio::time::sleep;

use crate::harness::*;

type Set = PreloadedSet<u64>;

async fn sets<const N: usize>(fleet: &Fleet) -> [Set; N] {
    let nodes = futures::future::join_all([(); N].map(|()| fleet.node())).await;
    std::array::from_fn(|at| nodes[at].preloaded_set("blocked"))
}

/// The items under 20 that the node has, without asking Redis for more.
async fn small(set: &Set) -> Vec<u64> {
    let mut items = Vec::new();
    for item in 0..20 {
        items.extend((set.contains(&item).await == Ok(true)).then_some(item));
    }
    items
}

#[track_caller]
fn comes_to(set: &Set, items: &[u64]) -> impl Future<Output = ()> {
    eventually(async move || small(set).await == items)
}

/// Loads the origin's one value.
pub fn schedule(set: &Set, period: Duration, origin: &Origin) -> Schedule {
    let origin = origin.clone();
    set.reload_every(period, move || {
        let load = origin.clone().load();
        async { Ok::<_, Failure>([load.await?]) }
    })
}

on_both! {
    async fn a_change_from_any_node_reaches_all_and_leaves_a_snapshot_alone(fleet) {
        let [a, b] = sets(fleet).await;
        assert!(matches!(a.insert([1]).await, Err(Error::NotLoaded(_))));
        a.replace([1, 9]).await.unwrap();
        let before = a.snapshot().await.unwrap();
        b.insert([7, 8]).await.unwrap();
        assert_eq!(small(&b).await, [1, 7, 8, 9]);
        a.remove([9, 8, 15]).await.unwrap();
        assert_eq!(small(&a).await, [1, 7]);
        comes_to(&b, &[1, 7]).await;
        let [late] = sets(fleet).await;
        let (after, theirs) = (a.snapshot().await.unwrap(), late.snapshot().await.unwrap());
        assert!(before.contains(&9) && theirs.len() == 2 && theirs.contains(&7));
        assert!(after.version() == theirs.version() && after.version() != before.version());
        assert!(matches!(a.insert(0..1_000_001).await, Err(Error::Value(_))));
    }

    async fn a_change_made_during_a_load_is_kept_and_an_earlier_one_is_replaced(fleet) {
        let ([a, b], origin) = (sets(fleet).await, Origin::new(0));
        for round in 0..2 {
            origin.hold(1);
            let reload = a.load(async { origin.clone().load().await.map(|_| [1, 2]) });
            let change = async {
                origin.reaches(round + 1).await;
                b.insert([3]).await.unwrap();
                b.remove([2]).await.unwrap();
                origin.release();
            };
            tokio::join!(reload, change).0.unwrap();
            assert_eq!(small(&a).await, [1, 3]);
            comes_to(&b, &[1, 3]).await;
            b.insert([4]).await.unwrap();
        }
    }

    async fn racing_changes_and_merges_leave_every_node_with_the_same_set(fleet) {
        let nodes = futures::future::join_all([(); 3].map(|()| fleet.node())).await;
        let sets: Vec<PreloadedSet<String>> = nodes.iter().map(|node| node.preloaded_set("names")).collect();
        sets[0].replace([]).await.unwrap();
        let writers = (0..9).map(|writer| {
            let set = sets[writer % 3].clone();
            tokio::spawn(async move {
                for n in 0..100 {
                    let name = format!("{writer}/{n}");
                    set.insert([name.clone(), format!("{name}+")]).await.unwrap();
                    assert_eq!(set.contains(&name).await, Ok(true));
                    set.remove([format!("{name}+")]).await.unwrap();
                }
            })
        });
        all(writers).await;
        for set in &sets {
            eventually(async || set.stats().entries == 900).await;
        }
        if let Fleet::OnRedis(redis) = fleet {
            assert!(redis.run::<usize>(&["HLEN", "test:preload/names"]) < 900, "the log is merged");
        }
    }

    async fn what_was_made_from_a_set_follows_a_change(fleet) {
        let [a, b] = [fleet.node().await, fleet.node().await];
        let is_blocked = async |node: &Backend| {
            let set: Set = node.preloaded_set("blocked");
            let pages = node.cache::<u64, bool>("pages", Policy::ttl(MINUTE));
            pages.get_or_load(&7, || set.contains(&7)).await.unwrap()
        };
        let set: Set = a.preloaded_set("blocked");
        set.replace([]).await.unwrap();
        // A load during which the snapshot arrives is not kept.
        let elsewhere: Set = b.preloaded_set("blocked");
        elsewhere.snapshot().await.unwrap();
        assert!(!is_blocked(&b).await);
        set.insert([7]).await.unwrap();
        assert!(is_blocked(&a).await);
        eventually(async || is_blocked(&b).await).await;
    }

    async fn a_change_reaches_a_value_on_a_node_that_never_opened_the_set(fleet) {
        let nodes = [fleet.node().await, fleet.node().await];
        let [a, b] = nodes.each_ref().map(|node| node.cache::<u64, bool>("pages", Policy::ttl(MINUTE)));
        let set: Set = nodes[0].preloaded_set("blocked");
        set.replace([]).await.unwrap();
        let unloaded = async || b.get_or_load(&7, async || Err(())).await;
        eventually(async || a.get_or_load(&7, || set.contains(&7)).await == Ok(false) && unloaded().await == Ok(false)).await;
        set.insert([7]).await.unwrap();
        eventually(async || unloaded().await.is_err()).await;
    }

    async fn a_schedule_loads_at_once_then_once_a_period_in_the_fleet_and_after_a_clear(fleet) {
        let (sets, origin): ([_; 3], _) = (sets(fleet).await, Origin::new(1));
        let start = tokio::time::Instant::now();
        let schedules = sets.each_ref().map(|set| schedule(set, ms(400), &origin));
        comes_to(&sets[2], &[1]).await;
        origin.set(2);
        comes_to(&sets[1], &[2]).await;
        origin.reaches(4).await;
        assert!(start.elapsed() > ms(1150));
        drop(schedules);

        let _hourly = schedule(&sets[0], 60 * MINUTE, &origin);
        origin.set(3);
        sets[1].clear().await.unwrap();
        comes_to(&sets[2], &[3]).await;
    }

    async fn an_old_value_is_refreshed_once_in_the_fleet_while_readers_go_on(fleet) {
        let (nodes, origin) = ([fleet.node().await, fleet.node().await], Origin::new(1));
        let read_all = async || [nodes[0].scope(tariff(&origin)).await, nodes[1].scope(tariff(&origin)).await];
        assert_eq!(read_all().await, [Ok(1); 2]);
        origin.set(2);
        origin.hold(1);
        eventually(async || promptly(read_all()).await == [Ok(1); 2] && origin.loads() == 2).await;
        for _ in 0..50 {
            assert_eq!((read_all().await, origin.loads()), ([Ok(1); 2], 2));
            sleep(ms(10)).await;
        }
        origin.release();
        eventually(async || read_all().await == [Ok(2); 2]).await;
    }
}

#[cached(strategy = "preload", refresh_after = "300ms", skip(origin))]
async fn tariff(origin: &Origin) -> Loaded {
    origin.clone().load().await
}

on_redis! {
    async fn one_id_moves_less_than_a_kibibyte_and_a_node_that_missed_some_catches_up(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let ([a], b): (_, Set) = (sets(fleet).await, node.preloaded_set("blocked"));
        a.replace(100..500_100).await.unwrap();
        a.insert([1]).await.unwrap();
        comes_to(&b, &[1]).await;
        let traffic = || {
            let info: String = fleet.redis().run(&["INFO", "stats"]);
            let bytes = info.lines().filter_map(|line| line.strip_prefix("total_net_")?.split_once(':'));
            bytes.map(|(_, count)| count.parse::<usize>().unwrap()).sum::<usize>()
        };
        let before = traffic();
        for id in 0..100 {
            a.insert([1_000_000 + id]).await.unwrap();
            eventually(async || b.contains(&(1_000_000 + id)).await == Ok(true)).await;
        }
        let each = (traffic() - before) / 100;
        assert!(each < 1024, "{each}");

        proxy.pause(Lane::Notices);
        for id in 2..5 {
            a.insert([id]).await.unwrap();
        }
        a.remove([1]).await.unwrap();
        proxy.cut(Lane::Notices);
        proxy.heal();
        comes_to(&b, &[2, 3, 4]).await;
    }

    async fn a_reload_that_cannot_be_published_does_not_undo_a_change(fleet) {
        let ([set], origin) = (sets(fleet).await, Origin::new(1));
        set.replace([1]).await.unwrap();
        origin.hold(1);
        let _running = schedule(&set, ms(300), &origin);
        origin.reaches(1).await;
        set.insert([7]).await.unwrap();
        fleet.redis_mut().stop();
        origin.release();
        sleep(secs(1)).await;
        assert_eq!(small(&set).await, [1, 7]);
    }

    async fn a_change_shows_here_while_a_load_restores_what_redis_lost(fleet) {
        let ([set], origin) = (sets(fleet).await, Origin::new(1));
        let _running = schedule(&set, 60 * MINUTE, &origin);
        comes_to(&set, &[1]).await;
        origin.hold(1);
        fleet.redis_mut().stop();
        fleet.redis_mut().restart();
        origin.reaches(2).await;
        set.insert([7]).await.unwrap();
        assert_eq!(small(&set).await, [1, 7]);
        origin.release();
        let [late] = sets(fleet).await;
        eventually(async || late.contains(&7).await == Ok(true)).await;
    }

    async fn a_schedule_loads_after_a_clear_whose_notice_it_missed(fleet) {
        let (([other], (node, proxy)), origin) = ((sets(fleet).await, fleet.proxied().await), Origin::new(1));
        let set = node.preloaded_set("blocked");
        let _running = schedule(&set, 60 * MINUTE, &origin);
        comes_to(&other, &[1]).await;
        proxy.isolate();
        eventually(async || !node.health().subscribed).await;
        origin.set(2);
        other.clear().await.unwrap();
        proxy.heal();
        comes_to(&other, &[2]).await;
    }

    async fn a_cancelled_change_that_lands_shows_on_its_own_node(fleet) {
        let (node, proxy) = fleet.proxied().await;
        let ([other], set): (_, Set) = (sets(fleet).await, node.preloaded_set("blocked"));
        set.replace([1]).await.unwrap();
        set.insert([2]).await.unwrap();
        comes_to(&other, &[1, 2]).await;
        sleep(ms(200)).await;
        proxy.pause(Lane::Replies);
        tokio::select! {
            result = set.insert([7]) => panic!("{result:?}"),
            () = comes_to(&other, &[1, 2, 7]) => {}
        }
        proxy.heal();
        comes_to(&set, &[1, 2, 7]).await;
    }

    async fn a_refresh_that_cannot_be_published_is_not_shown_and_then_taken_back(fleet) {
        let ((node, proxy), origin) = (fleet.proxied().await, Origin::new(1));
        node.scope(tariff(&origin)).await.unwrap();
        origin.set(2);
        origin.hold(1);
        eventually(async || node.scope(tariff(&origin)).await == Ok(1) && origin.loads() == 2).await;
        proxy.isolate();
        origin.release();
        sleep(secs(1)).await;
        assert_eq!(node.scope(tariff(&origin)).await, Ok(1));
    }

    async fn old_code_does_not_merge_away_a_change_that_it_cannot_read(fleet) {
        #[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(rename = "Id")]
        enum Old { User(u32) }
        #[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(rename = "Id")]
        enum New { User(u32), Bot(u32) }

        let old = fleet.node().await.preloaded_set("ids");
        old.replace([Old::User(0)]).await.unwrap();
        fleet.node().await.preloaded_set("ids").insert([New::Bot(1)]).await.unwrap();
        old.insert((1..5000).map(Old::User)).await.unwrap();
        sleep(ms(500)).await;
        assert_eq!(fleet.node().await.preloaded_set::<New>("ids").contains(&New::Bot(1)).await, Ok(true));
    }

    async fn a_clear_that_redis_forgets_does_not_end_what_was_loaded_after_it(fleet) {
        let [a] = sets(fleet).await;
        a.replace([1]).await.unwrap();
        fleet.redis().run::<()>(&["SAVE"]);
        sleep(ms(20)).await;
        a.clear().await.unwrap();
        a.replace([2]).await.unwrap();
        sleep(ms(1500)).await;
        let [late] = sets(fleet).await;
        comes_to(&late, &[2]).await;

        fleet.redis_mut().restart();
        eventually(async || {
            let [new] = sets(fleet).await;
            new.contains(&2).await == Ok(true)
        }).await;
        fleet.redis().run::<()>(&["DEL", "test:preload/blocked"]);
        eventually(async || a.insert([3]).await.is_ok()).await;
        comes_to(&late, &[2, 3]).await;
    }

    async fn changes_survive_a_restart_from_an_older_file_and_a_flush(fleet) {
        let [a, b] = sets(fleet).await;
        a.replace([1]).await.unwrap();
        a.insert([2]).await.unwrap();
        fleet.redis().run::<()>(&["SAVE"]);
        a.insert([3]).await.unwrap();
        a.remove([1]).await.unwrap();
        comes_to(&b, &[2, 3]).await;
        fleet.redis_mut().stop();
        fleet.redis_mut().restart();
        eventually(async || b.insert([4]).await.is_ok()).await;
        let [late] = sets(fleet).await;
        for set in [&late, &a, &b] {
            comes_to(set, &[2, 3, 4]).await;
        }
        fleet.redis().run::<()>(&["DEL", "test:preload/blocked"]);
        b.insert([5]).await.unwrap();
        comes_to(&a, &[2, 3, 4, 5]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_schedule_keeps_the_set_through_failures_and_stops_when_it_is_dropped() {
    let (set, origin) = (Backend::for_tests().preloaded_set("blocked"), Origin::new(1));
    let running = schedule(&set, 10 * MINUTE, &origin);
    sleep(secs(1)).await;
    origin.fail(true);
    sleep(15 * MINUTE).await;
    assert!(small(&set).await == [1] && (5..15).contains(&origin.loads()));
    origin.fail(false);
    origin.set(2);
    sleep(MINUTE).await;
    assert_eq!(small(&set).await, [2]);
    drop(running);
    let loads = origin.loads();
    sleep(60 * MINUTE).await;
    assert_eq!(origin.loads(), loads);
}
