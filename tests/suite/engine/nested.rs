//! Promise 13: a value lives no longer than what it was made from.

use std::collections::HashMap;

use cache_core::{Backend, Cache, Policy, cached, fresh, tag, tracked, untracked};
use cache_tests::Lane;
use tokio::time::sleep;

use crate::harness::*;

/// Three caches on one node, each of which is loaded from the one before.
#[derive(Clone)]
struct Stack {
    origin: Origin,
    row: Cache<u64, u64>,
    list: Cache<u64, u64>,
    page: Cache<u64, u64>,
}

impl Stack {
    fn on(node: &Backend, origin: &Origin) -> Self {
        Self::with(node, origin, Policy::ttl(MINUTE), Policy::ttl(MINUTE))
    }

    fn with(node: &Backend, origin: &Origin, inner: Policy<u64>, outer: Policy<u64>) -> Self {
        let row = node.cache("row", inner).tags(|_| ["row"]);
        Self {
            origin: origin.clone(),
            row,
            list: node.cache("list", outer.clone()),
            page: node.cache("page", outer),
        }
    }

    async fn list(self) -> Loaded {
        self.list
            .clone()
            .get_or_refresh(&1, move || async move { self.origin.read(&self.row).await })
            .await
    }

    async fn page(&self) -> Loaded {
        let stack = self.clone();
        self.page.get_or_refresh(&1, || stack.list()).await
    }
}

async fn two(fleet: &Fleet, origin: &Origin) -> ([Backend; 2], [Stack; 2]) {
    let nodes = [fleet.node().await, fleet.node().await];
    let stacks = nodes.each_ref().map(|node| Stack::on(node, origin));
    (nodes, stacks)
}

on_both! {
    async fn a_value_made_from_a_doubtful_one_never_stands_in(fleet) {
        let (origin, nodes) = (Origin::new(1), [fleet.node().await, fleet.node().await]);
        let [a, b] = nodes.each_ref().map(|node| Stack::with(node, &origin, Policy::ttl(MINUTE), Policy::ttl(MINUTE).stale_if_error(MINUTE)));
        a.row.invalidate_on_drop(&1).in_doubt().await;
        assert_eq!((origin.read(&a.row).await, b.page().await), (Ok(1), Ok(1)));
        origin.fail(true);
        sleep(ms(1100)).await;
        assert_eq!(b.page().await, Err(Failure::Origin));
    }

    async fn a_batch_follows_what_its_loader_does_before_it_makes_its_future(fleet) {
        let (origin, node) = (Origin::new(1), fleet.node().await);
        let cache = node.cache::<u64, Option<u64>>("batch", Policy::ttl(MINUTE));
        let load = |_| {
            tag("early");
            async { origin.clone().load().await.map(|row| HashMap::from([(1, row)])) }
        };
        for expected in [1, 2] {
            origin.set(expected);
            node.invalidate_tag("early").await.unwrap();
            assert_eq!(cache.get_many_or_load(&[1], load).await.unwrap()[&1], expected);
        }
    }

    async fn a_value_follows_a_key_that_it_read_while_their_batch_was_loading(fleet) {
        let (origin, nodes) = (Origin::new(1), [fleet.node().await, fleet.node().await]);
        let caches = nodes.each_ref().map(|node| (node.cache("staff", Policy::ttl(MINUTE)), node.cache("boss", Policy::ttl(MINUTE))));
        type Caches = (Cache<u64, Option<u64>>, Cache<u64, u64>);
        // The row of 2 is in the origin, and that of 1 is made from it by way of another cache.
        let boss = async |(staff, boss): &Caches| {
            boss.get_or_load(&1, async || Ok(staff.get_or_load(&2, async || origin.clone().load().await.map(Some)).await?.unwrap())).await
        };
        let both = async |caches: &Caches| {
            let load = |ids: Vec<u64>| async move {
                let row: Loaded = boss(caches).await;
                row.map(|row| ids.into_iter().map(|id| (id, row)).collect::<HashMap<_, _>>())
            };
            caches.0.get_many_or_load(&[1, 2], load).await.unwrap()[&1]
        };
        assert_eq!([both(&caches[0]).await, both(&caches[0]).await, both(&caches[1]).await, origin.loads() as u64], [1; 4]);
        origin.set(2);
        caches[0].0.invalidate(&2).await.unwrap();
        assert_eq!((boss(&caches[0]).await, both(&caches[0]).await), (Ok(2), 2));
        eventually(async || both(&caches[1]).await == 2).await;
    }

    async fn every_kind_of_invalidation_reaches_what_was_made_from_it(fleet) {
        let origin = Origin::new(0);
        let (nodes, [a, b]) = two(fleet, &origin).await;
        for round in 0..5 {
            assert_eq!([a.page().await, b.page().await, a.page().await], [Ok(round); 3]);
            origin.set(round + 1);
            match round {
                0 => a.row.invalidate(&1).await,
                1 => nodes[0].invalidate_tag("row").await,
                2 => a.row.clear().await,
                3 => a.row.put(&1, 4).await,
                _ => nodes[0].clear_all().await,
            }.unwrap();
            assert_eq!(a.page().await, Ok(round + 1));
            eventually(async || b.page().await == Ok(round + 1)).await;
        }
        assert_eq!(a.page.inspect(&1).await.unwrap().depends_on, ["list#1", "row#1", "tag 'row'"]);
    }

    async fn a_dependency_outlives_the_eviction_of_the_inner_copy(fleet) {
        let origin = Origin::new(1);
        let stack = Stack::with(&fleet.node().await, &origin, Policy::ttl(MINUTE).capacity(1), Policy::ttl(MINUTE));
        stack.page().await.unwrap();
        for key in (2..20).flat_map(|key| [key; 3]) {
            stack.row.get_or_load(&key, || origin.clone().load()).await.unwrap();
        }
        origin.set(2);
        assert_eq!(stack.page().await, Ok(1));
        stack.row.invalidate(&1).await.unwrap();
        assert_eq!(stack.page().await, Ok(2));
    }

    async fn an_outer_value_expires_with_the_inner_one_and_is_declined_with_it(fleet) {
        let origin = Origin::new(99);
        let stack = Stack::with(&fleet.node().await, &origin, Policy::quota(|left: &u64| *left), Policy::ttl(MINUTE));
        assert_eq!([stack.page().await, stack.page().await], [Ok(99); 2]);
        assert_eq!(origin.loads(), 2);
        origin.set(100);
        eventually(async || stack.page().await.is_ok() && stack.page.inspect(&1).await.unwrap().ttl.is_some_and(|ttl| ttl <= secs(1))).await;
        origin.set(5000);
        sleep(secs(1)).await;
        assert_eq!(stack.page().await, Ok(5000));
    }

    async fn an_outer_refresh_waits_for_the_inner_one(fleet) {
        let (origin, policy) = (Origin::new(1), Policy::refresh(ms(500), MINUTE));
        let stack = Stack::with(&fleet.node().await, &origin, policy.clone(), policy);
        stack.page().await.unwrap();
        origin.set(2);
        sleep(ms(510)).await;
        assert_eq!(stack.page().await, Ok(1));
        eventually(async || stack.page.inspect(&1).await.unwrap().fresh_for.is_some_and(|left| !left.is_zero())).await;
        assert_eq!(stack.page().await, Ok(2));
    }

    async fn a_later_caller_does_not_get_a_flight_that_read_the_old_value(fleet) {
        let (origin, gate) = (Origin::new(1), Origin::new(0));
        let (_, [a, b]) = two(fleet, &origin).await;
        gate.hold(1);
        let (stack, held) = (a.clone(), gate.clone());
        let first = tokio::spawn(async move {
            stack.page.get_or_load(&1, async || { let old = stack.clone().list().await; held.load().await.and(old) }).await
        });
        gate.reaches(1).await;
        origin.set(2);
        a.row.invalidate(&1).await.unwrap();
        let later = [a, b].map(|stack| tokio::spawn(async move { stack.page().await }));
        sleep(ms(150)).await;
        gate.release();
        assert_eq!((first.await.unwrap(), all(later).await), (Ok(1), vec![Ok(2); 2]));
    }

    async fn a_tag_that_is_named_late_wins_the_same_races(fleet) {
        let (origin, nodes) = (Origin::new(1), [fleet.node().await, fleet.node().await]);
        let [a, b] = nodes.each_ref().map(|node| node.cache::<u64, u64>("rows", Policy::ttl(MINUTE).tags_from(|_| ["late"])));
        let first = origin.held_read(&a).await;
        origin.set(2);
        nodes[1].invalidate_tag("late").await.unwrap();
        origin.release();
        assert_eq!(first.await.unwrap(), Ok(1));
        assert_eq!([origin.read(&b).await, origin.read(&a).await], [Ok(2); 2]);
        assert_eq!(origin.loads(), 2);
        origin.set(3);
        nodes[0].invalidate_tag("late").await.unwrap();
        eventually(async || origin.read(&b).await == Ok(3)).await;
    }

    async fn one_item_reloads_one_page_of_ten(fleet) {
        #[cached(skip(db), tags_from = |page| page.iter().map(|id| format!("item:{id}")))]
        async fn page(db: &Origin, number: u64) -> Vec<u64> {
            db.clone().load().await.unwrap();
            tag(format!("page:{number}"));
            (10 * number..10 * number + 10).collect()
        }

        let (db, node) = (Origin::new(0), fleet.node().await);
        for (tag, loads) in [("none", 10), ("item:42", 11), ("page:3", 12)] {
            node.invalidate_tag(tag).await.unwrap();
            node.scope(futures::future::join_all((0..10).map(|number| page(&db, number)))).await;
            assert_eq!(db.loads(), loads);
        }
    }

    async fn reads_can_be_left_out_and_taken_in(fleet) {
        let (origin, node) = (Origin::new(1), fleet.node().await);
        let stack = Stack::on(&node, &origin);
        let independent = node.cache::<u64, u64>("independent", Policy::ttl(MINUTE).independent());
        let read = async || [
            independent.get_or_load(&1, || stack.clone().list()).await,
            stack.page.get_or_load(&1, || untracked(stack.clone().list())).await,
            stack.page.get_or_load(&2, async || tokio::spawn(tracked(stack.clone().list())).await.unwrap()).await,
        ];
        assert_eq!(read().await, [Ok(1); 3]);
        origin.set(2);
        stack.row.invalidate(&1).await.unwrap();
        assert_eq!(read().await, [Ok(1), Ok(1), Ok(2)]);
    }

    async fn batches_and_preloaded_data_are_dependencies(fleet) {
        let (origin, nodes) = (Origin::new(1), [fleet.node().await, fleet.node().await]);
        let rows = |node: &Backend| node.cache::<u64, Option<u64>>("rows", Policy::ttl(MINUTE));
        let total = async |node: &Backend| {
            let load = async || {
                let value = origin.clone().load().await?;
                let found: HashMap<_, _> = rows(node).get_many_or_load(&[1, 2], async |ids| Ok::<_, Failure>(ids.into_iter().map(|id| (id, value)).collect())).await?;
                Loaded::Ok(found.values().sum::<u64>() + 100 * u64::from(node.preloaded_set::<u64>("set").contains(&7).await == Ok(true)))
            };
            node.cache::<u64, u64>("total", Policy::ttl(MINUTE)).get_or_load(&1, load).await.unwrap()
        };
        nodes[0].preloaded_set("set").replace([1_u64]).await.unwrap();
        assert_eq!(([total(&nodes[0]).await, total(&nodes[1]).await], origin.loads()), ([2, 2], 1));
        origin.set(5);
        rows(&nodes[0]).invalidate(&2).await.unwrap();
        eventually(async || total(&nodes[1]).await == 6).await;
        nodes[0].preloaded_set("set").replace([7_u64]).await.unwrap();
        eventually(async || total(&nodes[1]).await == 106).await;
    }

    async fn a_value_with_too_many_dependencies_still_follows_them(fleet) {
        let (origin, nodes) = (Origin::new(1), [fleet.node().await, fleet.node().await]);
        let [a, b] = nodes.each_ref().map(|node| Stack::on(node, &origin));
        let total = async |stack: &Stack| {
            let read = async |key| stack.row.get_or_load(&key, || origin.clone().load()).await.unwrap();
            stack.page.get_or_load(&1, async || Loaded::Ok(futures::future::join_all((0..1100).map(read)).await.iter().sum())).await
        };
        assert_eq!([total(&a).await, total(&a).await], [Ok(1100); 2]);
        assert_eq!(a.page.stats().hits, 1);
        origin.set(2);
        b.row.invalidate(&1099).await.unwrap();
        eventually(async || total(&a).await == Ok(1101)).await;
    }
}

on_redis! {
    async fn a_node_that_hears_late_does_not_spread_what_it_builds_from_an_old_copy(fleet) {
        let (origin, (deaf, proxy)) = (Origin::new(1), fleet.proxied().await);
        let (late, writer) = (Stack::on(&deaf, &origin), Stack::on(&fleet.node().await, &origin));
        late.page().await.unwrap();
        proxy.pause(Lane::Notices);
        origin.set(2);
        writer.row.invalidate(&1).await.unwrap();
        late.list.invalidate(&1).await.unwrap();
        late.page().await.unwrap();
        assert_eq!(Stack::on(&fleet.node().await, &origin).page().await, Ok(2));
        assert_eq!(fresh(late.page()).await, Ok(2));
    }

    async fn a_node_that_hears_late_does_not_spread_a_mix_of_a_new_row_and_an_old_list(fleet) {
        let (origin, (deaf, proxy)) = (Origin::new(1), fleet.proxied().await);
        let (late, writer) = (Stack::on(&deaf, &origin), Stack::on(&fleet.node().await, &origin));
        let both = async |stack: &Stack| {
            stack.page.get_or_load(&1, async || Ok::<_, Failure>(10 * origin.read(&stack.row).await? + stack.clone().list().await?)).await
        };
        assert_eq!((writer.clone().list().await, late.clone().list().await), (Ok(1), Ok(1)));
        proxy.pause(Lane::Notices);
        origin.set(2);
        writer.row.invalidate(&1).await.unwrap();
        assert_eq!(both(&late).await, Ok(21));
        assert_eq!(both(&writer).await, Ok(22));
    }

    async fn a_value_made_from_a_warm_one_is_kept_while_redis_refuses_writes(fleet) {
        let (origin, policy) = (Origin::new(1), Policy::ttl(MINUTE).local_ttl(secs(2)));
        let stack = Stack::with(&fleet.node().await, &origin, policy.clone(), policy);
        origin.read(&stack.row).await.unwrap();
        sleep(ms(2100)).await;
        fleet.redis().run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        for _ in 0..10 {
            assert_eq!(stack.clone().list().await, Ok(1));
        }
        assert!(stack.list.stats().loads <= 2);
    }

    async fn a_node_that_is_cut_off_goes_by_the_shortest_local_ttl_that_a_value_was_made_from(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let stack = |node: &Backend| Stack::with(node, &origin, Policy::ttl(MINUTE).local_ttl(ms(500)), Policy::ttl(MINUTE).local_ttl(MINUTE));
        let (cut_off, writer) = (stack(&node), stack(&fleet.node().await));
        assert_eq!((writer.page().await, cut_off.page().await, cut_off.page().await), (Ok(1), Ok(1), Ok(1)));
        proxy.isolate();
        origin.set(2);
        writer.row.invalidate(&1).await.unwrap();
        sleep(ms(500)).await;
        assert_eq!(cut_off.page().await, Ok(2));
    }

    async fn a_value_in_another_backend_goes_when_what_it_read_is_no_longer_trusted(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let mut stack = Stack::with(&node, &origin, Policy::ttl(MINUTE).local_ttl(ms(500)), Policy::ttl(MINUTE));
        stack.list = Backend::memory().cache("list", Policy::ttl(MINUTE));
        assert_eq!(stack.clone().list().await, Ok(1));
        proxy.isolate();
        origin.set(2);
        sleep(ms(600)).await;
        assert_eq!(stack.list().await, Ok(2));
    }

    async fn a_value_made_from_one_in_the_process_is_kept_after_a_gap(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let stack = Stack { row: Stack::on(&Backend::memory(), &origin).row, ..Stack::on(&node, &origin) };
        origin.read(&stack.row).await.unwrap();
        proxy.cut(Lane::Notices);
        sleep(ms(200)).await;
        eventually(async || stack.clone().list().await.is_ok() && stack.list.stats().hits > 0).await;
    }

    async fn a_late_tag_is_held_off_though_its_token_cannot_be_read(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let cache = node.cache::<u64, u64>("rows", Policy::ttl(MINUTE).hold_off(MINUTE).tags_from(|_| ["late"]));
        node.invalidate_tag("late").await.unwrap();
        let first = origin.held_read(&cache).await;
        proxy.isolate();
        origin.release();
        first.await.unwrap().unwrap();
        assert_eq!(cache.stats().entries, 0);
    }

    async fn a_late_tag_is_fenced_by_redis_on_a_node_that_hears_nothing(fleet) {
        let (origin, (deaf, proxy), other) = (Origin::new(1), fleet.proxied().await, fleet.node().await);
        let [a, b] = [&deaf, &other].map(|node| node.cache::<u64, u64>("rows", Policy::ttl(MINUTE).tags_from(|_| ["late"])));
        proxy.pause(Lane::Notices);
        let first = origin.held_read(&a).await;
        origin.set(2);
        other.invalidate_tag("late").await.unwrap();
        origin.release();
        first.await.unwrap().unwrap();
        assert_eq!(origin.read(&b).await, Ok(2));
    }

    async fn a_hundred_dependencies_take_one_further_round_trip(fleet) {
        let (origin, (node, proxy)) = (Origin::new(1), fleet.proxied().await);
        let (writer, reader) = (Stack::on(&fleet.node().await, &origin), Stack::on(&node, &origin));
        let read = async |key| writer.list.get_or_load(&key, || origin.clone().load()).await;
        writer.page.get_or_load(&1, async || Loaded::Ok(futures::future::join_all((0..100).map(read)).await.len() as u64)).await.unwrap();
        reader.page.get_or_load(&2, || origin.clone().load()).await.unwrap();
        proxy.take_log();
        proxy.pause(Lane::Replies);
        let (read, mut asked) = (tokio::spawn(async move { reader.page().await }), Vec::new());
        // Replies are let through until the first dependency is asked for. The rest must follow without any.
        eventually(async || {
            asked.extend(proxy.take_log().into_iter().filter(|command| command.is_script()));
            let has_begun = asked.iter().any(|command| command.has("test:cache/list#0"));
            if !has_begun {
                proxy.flush(Lane::Replies);
            }
            has_begun
        }).await;
        eventually(async || {
            asked.extend(proxy.take_log());
            (0..100).all(|key| asked.iter().any(|command| command.has(&format!("test:cache/list#{key}"))))
        }).await;
        proxy.heal();
        assert_eq!(read.await.unwrap(), Ok(100));
    }
}

#[tokio::test]
async fn memoised_recursion_has_bounded_dependencies() {
    #[cached]
    async fn depth(n: u64) -> u64 {
        if n == 0 { 0 } else { Box::pin(depth(n - 1)).await + 1 }
    }

    let node = Backend::memory();
    node.scope(async {
        for n in 0..5000 {
            assert_eq!(depth(n).await, n);
        }
        assert_eq!(depth_cache().inspect(4999).await.unwrap().depends_on.len(), 1);
        depth_cache().invalidate(0).await.unwrap();
        assert_eq!(depth_cache().inspect(4999).await.unwrap().tier, None);
    })
    .await;
}

#[tokio::test]
async fn a_batch_that_names_too_many_tags_is_not_kept_without_them() {
    let cache = Backend::memory().cache::<u64, Option<u64>>("rows", Policy::ttl(MINUTE));
    for (size, entries) in [(5000, 0), (100, 100)] {
        let load = async |ids: Vec<u64>| {
            Ok::<HashMap<_, _>, ()>(
                ids.into_iter().inspect(|id| tag(id.to_string())).map(|id| (id, id)).collect(),
            )
        };
        promptly(cache.get_many_or_load(&Vec::from_iter(size..2 * size), load)).await.unwrap();
        assert_eq!(cache.stats().entries, entries);
    }
}
