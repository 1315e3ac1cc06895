//! The engine's promises, through `Cache`.

mod bad_input;
mod batches;
mod expiry;
mod flights;
mod identity;
mod invalidation;
mod memory;
mod nested;
mod nodes;
mod outages;
mod patterns;
mod protocol;
mod shapes;
mod values;
mod verify;
mod writes;
