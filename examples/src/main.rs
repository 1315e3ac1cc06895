//! A small shop on axum and SQLite that uses every strategy and layer.
//!
//! `cached.rs` has the attributes, `app.rs` the layers, and `cache.toml` the routes' table.

mod app;
mod cached;
mod credits;
mod db;
mod demo;
#[cfg(test)]
mod fleet_tests;
mod operations;
mod repository;
mod sql;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use cache_core::Backend;
use cache_tower::Routes;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::net::TcpListener;

use self::app::{Layers, Shop};
use self::cached::Cached;
use self::db::{Db, USERS};

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cache.toml");

/// Without a command, sends the shop traffic with and without caching, and compares the two.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Caches on this Redis. Copies that serve with the same one are a fleet.
    #[arg(long, global = true, value_name = "URL")]
    redis: Option<String>,
    /// The config file. While the shop serves, SIGHUP reloads it.
    #[arg(long, global = true, value_name = "FILE", default_value = CONFIG, hide_default_value = true)]
    config: PathBuf,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Keeps the shop up on loopback.
    Serve {
        /// By default, any free port.
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
        /// The database, which is made if it is missing. The copies in a fleet must share it.
        #[arg(long, value_name = "FILE", default_value = "shop.sqlite")]
        db: PathBuf,
        /// Sends the shop some traffic, so that the admin page has something to show.
        #[arg(long)]
        traffic: bool,
    },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { command, redis, config } = Args::parse();
    let routes = Routes::from_file(&config)?;
    let backend = match (&command, redis) {
        // The comparison has a database of its own, so it must not join a fleet.
        (None, Some(url)) => {
            Backend::connect(&url, &format!("shop-{:x}", fastrand::u32(..))).await?
        }
        (None, None) => Backend::memory(),
        (_, Some(url)) => Backend::builder().override_url(url).from_file(&config).await?,
        (_, None) => Backend::from_file(&config).await?,
    };
    backend.install()?;
    let outcome = match command {
        Some(Command::Serve { port, db, traffic }) => serve(port, &db, routes, traffic).await,
        None => demo::compare(routes).await,
    };
    backend.shutdown().await;
    outcome
}

async fn serve(port: u16, db: &Path, routes: Routes, with_traffic: bool) -> anyhow::Result<()> {
    let (listener, address) = listen(port).await?;
    let (operations, token) = operations::router()?;
    let db = Db::open(db, USERS).with_context(|| format!("cannot open {}", db.display()))?;
    let repo = with_caches(&db).await?;
    #[cfg(unix)]
    tokio::spawn(reload_on_hangup(routes.clone()));
    let _schedule = repo.reload_testers_every(std::time::Duration::from_secs(600));
    let layers = Layers::new(routes, &db);
    let app = app::router(Shop { repo, db, partner: Arc::default() }, Some(&layers));
    let app = app.merge(operations);
    println!("The shop is at http://{address}/products/7");
    println!("Its metrics are at http://{address}/metrics");
    println!("Its admin page is at http://{address}/cache#token={token}");
    if with_traffic {
        tokio::spawn(demo::steady_traffic(address));
    }
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    Ok(axum::serve(listener, app).with_graceful_shutdown(interrupted).await?)
}

async fn listen(port: u16) -> anyhow::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(("127.0.0.1", port))
        .await
        .with_context(|| format!("cannot listen on port {port}"))?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

/// Loads the test users, unless another node has done so.
async fn with_caches(db: &Db) -> anyhow::Result<Arc<Cached>> {
    use self::repository::Repository;

    let repo = Cached::new(Arc::new(db.clone()), &Backend::current());
    if repo.testers.snapshot().await.is_err() {
        let style = ProgressStyle::with_template(
            "Loading test users {bar:40} {pos}/{len} ranges, {msg} found",
        )?;
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_finish(indicatif::ProgressFinish::AndLeave);
        let testers = repo.testers.on_progress(move |progress| {
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            bar.set_message(progress.items.to_string());
        });
        if let Err(error) = testers.load_ranges(1..=USERS.into(), |ids| db.testers(ids)).await {
            tracing::warn!(%error, "this node could not load the test users; another may");
        }
    }
    Ok(Arc::new(repo))
}

#[cfg(unix)]
async fn reload_on_hangup(routes: Routes) -> std::io::Result<()> {
    let mut hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    while hangups.recv().await.is_some() {
        match routes.reload().and_then(|()| Ok(Backend::current().reload()?)) {
            Ok(()) => tracing::info!("the config file is reloaded"),
            Err(error) => tracing::error!(%error, "the old settings stay in force"),
        }
    }
    Ok(())
}
