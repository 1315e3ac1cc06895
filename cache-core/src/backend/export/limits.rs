//! The metrics of concurrency limits, rates and budgets.

use std::sync::atomic::Ordering::Relaxed;

use metrics::{counter, describe_counter};

use super::{set, sums};
use crate::rate::RateReport;
use crate::{Backend, BudgetReport};

const REFUSED: &str = "cache_permits_refused_total";

/// A metric's name, its help, and how to read it from a report. One that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const RATES: [Metric<RateReport>; 3] = [
    ("cache_rate_admitted_total", "Callers whom the rate admitted", |it| it.admitted),
    ("cache_rate_refused_total", "Callers whom it did not", |it| it.refused),
    ("cache_rate_queued", "Callers in this process that wait for their turn", |it| it.queued),
];

const BUDGETS: [Metric<BudgetReport>; 7] = [
    ("cache_budget_held", "Credit in memory, which a crash would lose", |it| it.held),
    ("cache_budget_keys", "Keys in memory", |it| it.keys),
    ("cache_budget_taken_total", "Credit taken from the store", |it| it.taken),
    ("cache_budget_given_back_total", "Credit given back to it", |it| it.given_back),
    ("cache_budget_in_doubt_total", "Credit that may be lost", |it| it.in_doubt),
    ("cache_budget_statements_total", "Calls of `take` and `give_back`", |it| it.statements),
    ("cache_budget_refused_total", "Spends that found too low a balance", |it| it.refused),
];

pub(super) fn export(backends: &[Backend]) {
    permits(backends);
    let rates: Vec<_> = backends.iter().flat_map(|backend| backend.0.rates.reports()).collect();
    from_reports(&RATES, "rate", &rates, |rate| &rate.name);
    let budgets: Vec<_> = backends.iter().flat_map(|backend| backend.0.budgets.reports()).collect();
    from_reports(&BUDGETS, "budget", &budgets, |budget| &budget.name);
}

fn from_reports<T>(
    metrics: &[Metric<T>],
    label: &'static str,
    reports: &[T],
    owner: fn(&T) -> &str,
) {
    for &(name, help, read) in metrics {
        let values = reports.iter().map(|report| (owner(report), read(report)));
        if name.ends_with("_total") {
            describe_counter!(name, help);
            for (owner, total) in sums(values) {
                counter!(name, label => owner.to_owned()).absolute(total);
            }
        } else {
            set(name, help, label, values);
        }
    }
}

fn permits(backends: &[Backend]) {
    describe_counter!(REFUSED, "Requests for a permit that got none");
    let tallies: Vec<_> =
        backends.iter().flat_map(|backend| backend.ledgers().tallies.all()).collect();
    for tally in &tallies {
        let refused = tally.refused.load(Relaxed);
        counter!(REFUSED, "limit" => tally.name.clone())
            .increment(refused - tally.exported.swap(refused, Relaxed));
    }
    let held = tallies.iter().map(|tally| (&*tally.name, tally.held.load(Relaxed)));
    set("cache_permits_held", "Permits that this process holds", "limit", held);
    let queued = tallies.iter().map(|tally| (&*tally.name, tally.queued.load(Relaxed)));
    set("cache_permits_queued", "Callers in this process that wait for a permit", "limit", queued);
}
