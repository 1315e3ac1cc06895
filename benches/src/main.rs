//! Times the framework beside its peers. `scripts/bench` runs it, and `docs/performance.md` has
//! the method.

mod chart;
mod churn;
mod fleet;
mod functions;
mod layers;
mod limiter;
mod measure;
mod memory;
mod postgres;
mod preload;
mod row;
mod socket;
mod spending;
mod traces;
mod warm;

use std::process::ExitCode;

use cache_core::Backend;
use cache_tests::RedisServer;

use self::measure::block_on;
use self::row::Table;

fn main() -> ExitCode {
    let mut args: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, subject] = &args[..]
        && flag == memory::CHILD
    {
        return memory::child(subject);
    }
    let chart = args
        .iter()
        .position(|arg| arg == "--chart")
        .and_then(|at| args.split_off(at).into_iter().nth(1));
    let mut table = Table::new(args.join(" "));

    let redis = RedisServer::start();
    block_on(connect(&redis)).install().unwrap();
    // The row with a million entries needs more than the default.
    Backend::current().set_max_memory(1 << 30);
    functions::rows(&mut table);
    churn::rows(&mut table);
    traces::rows(&mut table);
    warm::rows(&mut table);
    memory::rows(&mut table);
    layers::rows(&mut table);
    socket::rows(&mut table);
    fleet::rows(&mut table);
    limiter::rows(&mut table);
    spending::rows(&mut table);
    preload::rows(&mut table);
    postgres::rows(&mut table);
    // A recorder and a subscriber cannot be taken out again.
    functions::observed_rows(&mut table);
    block_on(Backend::current().shutdown());

    if let Some(path) = chart {
        std::fs::write(path, chart::svg(&table.ratios)).unwrap();
    }
    table.verdict()
}

async fn connect(redis: &RedisServer) -> Backend {
    Backend::connect(&redis.url(), "bench").await.unwrap()
}
