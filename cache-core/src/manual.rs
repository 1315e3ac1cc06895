//! The manual. Its modules have no items.
#![allow(rustdoc::redundant_explicit_links, reason = "the pages are Markdown files too")]

// The pages' examples need other crates, and are tested from `tests/`.
macro_rules! pages {
    ($($page:ident $file:literal $summary:literal)*) => {$(
        #[doc = $summary]
        ///
        #[cfg_attr(all(doc, not(doctest), feature = "macros"), doc = cache_macros::manual!($file))]
        pub mod $page {}
    )*};
}

pages! {
    strategies "strategies" "Which strategy to pick, and its options."
    macros "macros" "The attributes, and how to test code that has them."
    dependencies "dependencies" "Caches inside caches, and tags from results."
    postgres "postgres" "Invalidation by the database itself."
    layers "layers" "Caching HTTP, or any tower service, with `cache-tower`."
    grpc "grpc" "Caching tonic servers and clients."
    preload "preload" "A large set or value on every node."
    limiter "limiter" "Concurrency limits and rates for the fleet."
    budgets "budgets" "Spending credits without a write for each."
    configuration "configuration" "The config file."
    redis "redis" "Cluster, Sentinel, TLS, rights, faults and formats."
    operations "operations" "The admin page, metrics and tracing."
    guarantees "guarantees" "What is promised, and what is not."
    performance "performance" "The figures, and their method."
    migrating "migrating" "Coming from another cache."
}
