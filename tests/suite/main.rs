//! Tests across the crates, in one binary.

#[macro_use]
mod harness;

mod budgets;
mod config;
mod engine;
mod layers;
mod limiter;
mod macros;
mod observing;
mod postgres;
mod preload;
mod processes;
mod production;
mod rates;
mod sets;
