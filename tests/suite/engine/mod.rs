//! The engine's promises, through `Cache`.

mod bad_input;
mod batches;
mod expiry;
mod flights;
mod invalidation;
mod nodes;
mod outages;
mod protocol;
mod values;
