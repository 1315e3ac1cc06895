//! `#[cached]`, `#[invalidates]` and `#[limited]`, as real code uses them.

// The expansions must add no warnings of their own.
#![deny(clippy::pedantic)]
#![allow(clippy::wildcard_imports, clippy::unused_async)]

mod background;
mod batches;
mod functions;
mod methods;
mod signatures;
mod writes;

/// Each misuse in `tests/ui` gives one error. `TRYBUILD=overwrite` rewrites the snapshots.
#[test]
fn misuses_give_one_error_that_says_the_fix() {
    trybuild::TestCases::new().compile_fail("ui/*.rs");
}

/// Runs a test on a backend and a clock of its own.
macro_rules! scoped {
    ($(async fn $name:ident() $body:block)*) => {$(
        #[tokio::test(start_paused = true)]
        async fn $name() {
            Box::pin(cache_core::Backend::for_tests().scope(async $body)).await;
        }
    )*};
}

use scoped;
