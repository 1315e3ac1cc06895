//! Keeps each master connected and subscribed to, and follows failovers.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use super::notices::Subscription;
use super::script::Request;
use super::shard::{Connections, Lane, Shard, State};
use super::{Endpoint, Remote};
use crate::RedisError;

/// How often a Cluster is asked for its masters when nothing suggests that they have changed.
const ROUTES_PERIOD: Duration = Duration::from_secs(30);

/// Pauses between attempts, which double from 20 ms to a second.
pub(crate) struct Backoff(Duration);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(1);

    pub(crate) fn new() -> Self {
        Self(Duration::from_millis(20))
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
        self.0 = (2 * self.0).min(Self::LONGEST);
    }

    /// Starts afresh after a connection that lasted, and says whether it did.
    pub(super) fn reset_if_stable(&mut self, since: Instant) -> bool {
        let stable = since.elapsed() > Self::LONGEST;
        if stable {
            *self = Self::new();
        }
        stable
    }
}

/// A shard, with the subscription that it got at start-up.
pub(super) type Started = (Arc<Shard>, Option<Subscription>);

impl Remote {
    /// The first attempt at every master. It fails if one refuses, and not if one is only down.
    pub(super) async fn connect_all(&self) -> Result<Vec<Started>, RedisError> {
        if self.link.server.is_cluster()
            && let Err(error) = self.link.learn_routes().await
            && error.is_refusal()
        {
            return Err(error);
        }
        let attempts = self.link.shards().into_iter().map(|shard| async move {
            let (connections, subscription) =
                tokio::join!(self.dial(&shard), self.subscribe(&shard));
            for error in
                [connections.as_ref().err(), subscription.as_ref().err()].into_iter().flatten()
            {
                if error.is_refusal() {
                    return Err(error.clone());
                }
            }
            shard.set(connections.map_or_else(State::Down, State::Up));
            Ok((shard, subscription.ok()))
        });
        join_all(attempts).await.into_iter().collect()
    }

    pub(super) async fn endpoint(&self, shard: &Shard) -> Result<Endpoint, RedisError> {
        match &shard.endpoint {
            Some(endpoint) => Ok(endpoint.clone()),
            None if self.link.server.is_cluster() => {
                Err(RedisError::Unreachable("no node of the Cluster has answered".into()))
            }
            None => self.link.server.master().await,
        }
    }

    /// Connections to a master that has just run a script, written and published. What it has lost
    /// of this node's writes is in the outbox, so that no read can find what they removed.
    async fn dial(&self, shard: &Shard) -> Result<Arc<Connections>, RedisError> {
        let (endpoint, server) = (self.endpoint(shard).await?, &self.link.server);
        let open = |lane| server.connect(&endpoint, lane, self.link.timeout);
        let (control, data) = tokio::try_join!(open(Lane::Control), open(Lane::Data))?;
        server.check_role(&control).await?;
        self.probe(shard, &control).await?;
        control.send::<()>(&Request::command("PUBLISH").arg(&self.inbox).arg(""), false).await?;
        self.renew_mark(shard, &control).await?;
        let (control, data) = (Arc::new(control), Arc::new(data));
        Ok(Arc::new(Connections { endpoint, control, data, bulk: None.into() }))
    }

    /// Runs each shard's tasks, for as long as it is a master.
    pub(super) async fn supervise_all(&self, mut fresh: Vec<Started>) {
        let (mut known, mut tasks) = (Vec::<Arc<Shard>>::new(), FuturesUnordered::new());
        loop {
            for (shard, subscription) in fresh.drain(..) {
                known.push(shard.clone());
                tasks.push(async move {
                    let both = async {
                        tokio::join!(self.supervise(&shard), self.listen(&shard, subscription))
                    };
                    shard.retired.run_until_cancelled(both.boxed()).await;
                });
            }
            tokio::select! {
                Some(()) = tasks.next() => {}
                () = self.link.grown.notified() => {}
            }
            known.retain(|shard| !shard.retired.is_cancelled());
            let is_new = |shard: &Arc<Shard>| !known.iter().any(|other| Arc::ptr_eq(other, shard));
            fresh.extend(self.link.shards().into_iter().filter(is_new).map(|shard| (shard, None)));
        }
    }

    pub(super) async fn follow_masters(&self) {
        while self.link.server.is_cluster() {
            let _ = tokio::time::timeout(ROUTES_PERIOD, self.link.doubted.notified()).await;
            let _ = self.link.learn_routes().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        loop {
            self.link.server.moved().await;
            for shard in self.link.shards() {
                if let Some(Ok(up)) = shard.connections().now_or_never() {
                    shard.replace(Some(&up), State::Reconnecting);
                }
            }
            self.moved.notify_waiters();
        }
    }

    async fn supervise(&self, shard: &Shard) {
        let mut backoff = Backoff::new();
        let mut quick_losses = 0;
        loop {
            let connected = Instant::now();
            if let Some(Ok(up)) = shard.connections().now_or_never() {
                self.watch(shard, &up).await;
                self.resend_unmarked(shard);
            }
            quick_losses = if backoff.reset_if_stable(connected) { 0 } else { quick_losses + 1 };
            if quick_losses > 3 {
                backoff.pause().await;
            }
            let mut reported = false;
            let connections = loop {
                match self.dial(shard).await {
                    Ok(connections) => break connections,
                    Err(error) => {
                        if !std::mem::replace(&mut reported, true) {
                            tracing::warn!(%error, "Redis is down; caching goes on in this process alone");
                        }
                        shard.set(State::Down(error));
                        self.link.doubted.notify_one();
                        backoff.pause().await;
                    }
                }
            };
            shard.set(State::Up(connections));
            self.outbox.changed.notify_one();
            if reported {
                tracing::info!("Redis is back");
            }
        }
    }

    /// Sends heartbeats until the connections fail, or a caller gives them up.
    async fn watch(&self, shard: &Shard, up: &Arc<Connections>) {
        let failure = tokio::select! {
            () = shard.lost() => return,
            failure = up.control.closed() => failure,
            failure = up.data.closed() => failure,
            failure = self.beat(shard, &up.control) => failure,
        };
        let is_timeout = failure == RedisError::Timeout;
        shard
            .replace(Some(up), if is_timeout { State::Down(failure) } else { State::Reconnecting });
    }
}
