//! Tests across the crates, in one binary.

#[macro_use]
mod harness;

mod engine;
mod limiter;
mod macros;
mod preload;
mod processes;
