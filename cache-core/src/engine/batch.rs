//! Many keys at once, with one run of the loader for all that are missing.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash};
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};

use super::{Call, Engine, Ticket, Value};

impl<V: Value> Engine<Option<V>> {
    /// [`Engine::get_many`] for a loader that goes by keys.
    pub(crate) async fn get_map<'a, K, S, E, F>(
        self: &Arc<Self>,
        keys: &'a [K],
        hit: impl Fn(&'a K) -> Option<Option<V>>,
        call: impl Fn(&'a K) -> Call,
        mut load: impl FnMut(Vec<K>) -> F,
    ) -> Result<HashMap<K, V, S>, E>
    where
        K: Clone + Eq + Hash,
        S: BuildHasher + Default,
        F: Future<Output = Result<HashMap<K, V, S>, E>>,
    {
        let mut found = HashMap::with_capacity_and_hasher(keys.len(), S::default());
        let (mut missing, mut seen) =
            (Vec::new(), HashSet::<_, foldhash::fast::RandomState>::default());
        for key in keys {
            match hit(key) {
                Some(Some(value)) => drop(found.insert(key.clone(), value)),
                None if seen.insert(key) => missing.push(key),
                Some(None) | None => {}
            }
        }
        if !missing.is_empty() {
            let calls: Vec<Call> = missing.iter().map(|key| call(key)).collect();
            let missing = &missing;
            let values = Box::pin(self.get_many(&calls, |positions| {
                let loading = load(positions.iter().map(|at| missing[*at].clone()).collect());
                async move {
                    let mut loaded = loading.await?;
                    Ok(positions.iter().map(|at| loaded.remove(missing[*at])).collect())
                }
            }))
            .await?;
            found.extend(
                missing
                    .iter()
                    .zip(values)
                    .filter_map(|(key, value)| Some(((*key).clone(), value??))),
            );
        }
        Ok(found)
    }
}

impl<V: Value> Engine<V> {
    /// The values for `calls`, in order. `load` gets positions in `calls`, and gives their values.
    ///
    /// It loads the keys that it can have at once before it waits for any other, or two batches
    /// could wait for each other. `load` runs again only for keys that others then give up.
    async fn get_many<E, F>(
        self: &Arc<Self>,
        calls: &[Call],
        mut load: impl FnMut(Vec<usize>) -> F,
    ) -> Result<Vec<Option<V>>, E>
    where
        F: Future<Output = Result<Vec<V>, E>>,
    {
        let mut values = vec![None; calls.len()];
        let mut waiting = FuturesUnordered::new();
        let mut ready = Vec::new();
        let first = calls
            .iter()
            .enumerate()
            .map(|(at, call)| async move { (at, self.claim(call, false).await) });
        for (at, claim) in first.collect::<FuturesUnordered<_>>().collect::<Vec<_>>().await {
            match claim {
                Some(claim) => ready.push((at, claim)),
                None => waiting.push(async move { (at, self.claim(&calls[at], true).await) }),
            }
        }
        loop {
            ready.sort_unstable_by_key(|(at, _)| *at);
            let (mut positions, mut tickets) = (Vec::new(), Vec::new());
            for (at, claim) in ready.drain(..) {
                match claim {
                    Ok(value) => values[at] = Some(value),
                    Err(ticket) => {
                        positions.push(at);
                        tickets.push(ticket);
                    }
                }
            }
            let mut note = |(at, claim): (usize, Option<Claim<V>>)| {
                ready.extend(claim.map(|claim| (at, claim)))
            };
            if !tickets.is_empty() {
                // The waits go on meanwhile, since other callers on this node may have joined them.
                let mut settled = pin!(Self::settle(tickets, load(positions.clone())));
                let loaded = loop {
                    tokio::select! {
                        biased;
                        loaded = &mut settled => break loaded?,
                        Some(claim) = waiting.next() => note(claim),
                    }
                };
                positions.into_iter().zip(loaded).for_each(|(at, value)| values[at] = Some(value));
            } else if let Some(claim) = waiting.next().await {
                note(claim);
                // Keys that one batch gave up come free together, so let their notices arrive.
                tokio::task::yield_now().await;
                while let Some(Some(claim)) =
                    tokio::task::coop::unconstrained(waiting.next()).now_or_never()
                {
                    note(claim);
                }
            } else {
                return Ok(values);
            }
        }
    }

    async fn claim(self: &Arc<Self>, call: &Call, may_wait: bool) -> Option<Claim<V>> {
        let (step, reason) = self.read(call, may_wait).await?;
        Some(self.value_or_ticket(self.counted(step, reason)).await)
    }

    /// An error stands unless every key has a stand-in.
    async fn settle<E>(
        tickets: Vec<Ticket<V>>,
        load: impl Future<Output = Result<Vec<V>, E>>,
    ) -> Result<Vec<V>, E> {
        let watched = async {
            let load = pin!(load);
            let stand_ins = async { join_all(tickets.iter().map(Ticket::keep_alive)).await };
            tokio::select! {
                biased;
                result = Ticket::running(&tickets, load) => Ok(result),
                stand_ins = stand_ins => Err(stand_ins),
            }
        };
        let values = match watched.await {
            Ok(Ok(values)) => values,
            Ok(Err(error)) => {
                let stand_ins: Vec<_> = tickets.into_iter().map(Ticket::fail).collect();
                return stand_ins
                    .into_iter()
                    .map(|hit| Some(hit?.value))
                    .collect::<Option<_>>()
                    .ok_or(error);
            }
            Err(stand_ins) => return Ok(stand_ins.into_iter().map(|hit| hit.value).collect()),
        };
        join_all(tickets.into_iter().zip(&values).map(|(ticket, value)| ticket.fill(value))).await;
        Ok(values)
    }
}

/// A key's value, or the turn to load it.
type Claim<V> = Result<V, Ticket<V>>;
