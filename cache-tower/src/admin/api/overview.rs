//! The whole fleet at once: its nodes, and the totals of their reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use cache_core::adapter::{
    CacheActivity, CacheReport, Console, LimitKind, LimitReport, NodeReport, Override,
};
use cache_core::{BudgetReport, RateReport, Stats};
use futures::future::join;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::limits::{limiter, rate_usage};
use super::{Problem, seconds};
use crate::admin::Reloaders;

/// A node that has missed two reports is shown as silent.
const SILENT_AFTER: Duration = Duration::from_secs(5);
const USAGES_AT_ONCE: usize = 32;

type Nodes = [Arc<NodeReport>];

pub(super) async fn overview(
    State(console): State<Console>,
    Extension(reloaders): Extension<Arc<Reloaders>>,
) -> Json<Value> {
    let (fleet, overrides) = join(console.fleet(), console.overrides()).await;
    let (health, overrides) = (console.0.health(), overrides.unwrap_or_default());
    let redis = health.redis.then(|| {
        json!({
            "outage": health.outage.map(|outage| outage.to_string()),
            "subscribed": health.subscribed,
            "pending_invalidations": health.pending_invalidations,
        })
    });
    let mut nodes = fleet.nodes;
    // Every node then gives the same answer.
    nodes.sort_unstable_by(|a, b| (&a.host, &a.id).cmp(&(&b.host, &b.id)));
    let (limits, rates) =
        join(limits(&console, &nodes, &overrides), rates(&console, &nodes, &overrides)).await;
    Json(json!({
        "node": { "id": console.node(), "redis": redis, "caches": console.caches(), "limits": console.limits() },
        "fleet": {
            "error": fleet.error.map(|error| error.to_string()),
            "unread_nodes": fleet.unread,
            "nodes": nodes.iter().map(|node| describe_node(node)).collect::<Value>(),
            "caches": caches(&nodes, console.turned_off(), &reloaders),
            "limits": limits,
            "rates": rates,
            "budgets": budgets(&nodes),
        },
    }))
}

fn describe_node(node: &NodeReport) -> Value {
    let feeds = node.feeds.iter().map(|feed| {
        json!({
            "name": feed.name,
            "working": feed.working,
            "backlog": feed.backlog,
            "lag_seconds": seconds(feed.lag),
            "error": feed.error,
        })
    });
    json!({
        "id": node.id,
        "host": node.host,
        "program": node.program,
        "version": node.version,
        "uptime_seconds": node.uptime.as_secs_f64(),
        "silence_seconds": node.silence.as_secs_f64(),
        "silent": node.silence > SILENT_AFTER,
        "outage": node.outage,
        "subscribed": node.subscribed,
        "pending_invalidations": node.pending_invalidations,
        "memory": node.memory,
        "max_memory": node.max_memory,
        "recent": node.recent.caches().map(|(_, activity)| activity).sum::<CacheActivity>(),
        "feeds": feeds.collect::<Value>(),
        "omitted": node.omitted,
    })
}

/// The items that the nodes report, by their names, each with its node.
fn by_name<T>(
    nodes: &Nodes,
    items: fn(&NodeReport) -> &[T],
    name: fn(&T) -> &str,
) -> BTreeMap<&str, Vec<(&NodeReport, &T)>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        for item in items(node) {
            groups.entry(name(item)).or_default().push((&**node, item));
        }
    }
    groups
}

fn caches(nodes: &Nodes, turned_off: BTreeSet<String>, reloaders: &Reloaders) -> Value {
    let mut recent = BTreeMap::<_, Vec<_>>::new();
    for (name, activity) in nodes.iter().flat_map(|node| node.recent.caches()) {
        recent.entry(name).or_default().push(activity);
    }
    let mut groups = by_name(nodes, |node| &node.caches, |cache: &CacheReport| &cache.name);
    // One that is off is listed even if no node has used it since it started.
    for name in &turned_off {
        groups.entry(name).or_default();
    }
    let totals = groups.into_iter().map(|(name, group)| {
        let reports = || group.iter().map(|(_, cache)| cache);
        let first = reports().next();
        let snapshots = || reports().filter_map(|cache| cache.snapshot.as_ref());
        json!({
            "name": name,
            "strategy": first.map(|cache| &cache.strategy),
            "policy": first.map(|cache| &cache.policy),
            "policies_differ": reports().any(|cache| Some(&cache.policy) != first.map(|it| &it.policy)),
            "turned_off": turned_off.contains(name),
            "nodes": group.len(),
            "stats": reports().map(|cache| cache.stats).sum::<Stats>(),
            "recent": recent.remove(name).into_iter().flatten().sum::<CacheActivity>(),
            "snapshot": snapshots().min_by(|a, b| a.age_seconds.total_cmp(&b.age_seconds)),
            "reloads_itself": reports().any(|cache| cache.reloads_itself),
            "has_reloader": reloaders.contains_key(name),
            "nodes_with_snapshot": snapshots().count(),
        })
    });
    totals.collect()
}

fn overridden_keys<'a>(overrides: &'a [Override], kind: LimitKind, name: &str) -> Vec<&'a String> {
    let own = overrides.iter().filter(|item| item.kind == kind && item.name == name);
    own.map(|item| &item.key).collect()
}

type Figure<T> = (&'static str, fn(&T) -> u64);

/// The sum of each figure, and under `nodes` each node's share.
fn totals<T>(name: &str, group: &[(&NodeReport, &T)], figures: &[Figure<T>]) -> Value {
    let mut total = json!({ "name": name });
    let mut split: Vec<_> = group.iter().map(|(node, _)| json!({ "id": node.id })).collect();
    for (figure, read) in figures {
        let mut sum = 0_u64;
        for (share, (_, item)) in split.iter_mut().zip(group) {
            share[figure] = read(item).into();
            sum = sum.saturating_add(read(item));
        }
        total[figure] = sum.into();
    }
    total["nodes"] = split.into();
    total
}

/// Adds a limit's use as Redis has it, or why that is not known.
async fn with_usage(
    mut total: Value,
    usage: impl Future<Output = Result<Value, Problem>>,
) -> Value {
    match usage.await {
        Ok(usage) => total["usage"] = usage,
        Err(problem) => total["error"] = problem.message.into(),
    }
    total
}

async fn limits(console: &Console, nodes: &Nodes, overrides: &[Override]) -> Vec<Value> {
    let figures: [Figure<LimitReport>; _] =
        [("held", |it| it.held), ("queued", |it| it.queued), ("refused", |it| it.refused)];
    let mut limits = Vec::new();
    for (name, group) in by_name(nodes, |node| &node.limits, |limit| &limit.name) {
        let mut total = totals(name, &group, &figures);
        total["keys"] = json!(group.iter().flat_map(|(_, it)| &it.keys).collect::<BTreeSet<_>>());
        total["overridden_keys"] = json!(overridden_keys(overrides, LimitKind::Concurrency, name));
        let usage = async move { Ok(json!(limiter(console, name, None).await?.usage().await?)) };
        limits.push(with_usage(total, usage));
    }
    stream::iter(limits).buffered(USAGES_AT_ONCE).collect().await
}

async fn rates(console: &Console, nodes: &Nodes, overrides: &[Override]) -> Vec<Value> {
    let figures: [Figure<RateReport>; _] =
        [("admitted", |it| it.admitted), ("queued", |it| it.queued), ("refused", |it| it.refused)];
    let mut rates = Vec::new();
    for (name, group) in by_name(nodes, |node| &node.rates, |rate| &rate.name) {
        let mut total = totals(name, &group, &figures);
        total["overridden_keys"] = json!(overridden_keys(overrides, LimitKind::Rate, name));
        rates.push(with_usage(total, rate_usage(console, name, None)));
    }
    stream::iter(rates).buffered(USAGES_AT_ONCE).collect().await
}

fn budgets(nodes: &Nodes) -> Value {
    let figures: [Figure<BudgetReport>; _] = [
        ("keys", |it| it.keys),
        ("held", |it| it.held),
        ("taken", |it| it.taken),
        ("given_back", |it| it.given_back),
        ("in_doubt", |it| it.in_doubt),
        ("statements", |it| it.statements),
        ("refused", |it| it.refused),
    ];
    let groups = by_name(nodes, |node| &node.budgets, |budget| &budget.name);
    groups.iter().map(|(name, group)| totals(name, group, &figures)).collect()
}
