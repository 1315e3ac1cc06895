//! The typed front of a batch.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;

use super::{Returns, StaleIf};
use crate::engine::{Batch, Call, Engine, Refresh, Round, Ticket};
use crate::key::Key;
use crate::local::ReadGuard;
use crate::value::{Erased, Value};

/// The keys of a batch that have a fresh local copy, with their values, and those that have not.
#[derive(Debug)]
pub struct Many<K, V, S> {
    found: HashMap<K, V, S>,
    missing: Vec<K>,
}

/// The stale keys of a batch, and this node's turns to refresh them.
#[derive(Debug)]
pub struct Reload<K, V, S>(Vec<K>, Vec<(usize, Box<Refresh>)>, PhantomData<fn() -> (V, S)>);

impl<K: Clone + Eq + Hash, V: Value, S: BuildHasher + Default> Many<K, V, S> {
    /// Looks each key up with `hit`.
    pub fn look_up<'a>(
        keys: &'a [K],
        hit: impl Fn(&'a K) -> Option<Option<V>>,
        call: impl Fn(&'a K) -> Call,
    ) -> (Self, Vec<Call>) {
        let mut many = Self {
            found: HashMap::with_capacity_and_hasher(keys.len(), S::default()),
            missing: Vec::new(),
        };
        let (mut calls, mut seen) =
            (Vec::new(), HashSet::<_, foldhash::fast::RandomState>::default());
        // While this is held, each hit is spared the atomic operation with which it would begin.
        let _reading = ReadGuard::new();
        // Lookups with nothing between them wait for memory together.
        let hits: Vec<_> = keys.iter().map(hit).collect();
        for (key, hit) in keys.iter().zip(hits) {
            match hit {
                Some(Some(value)) => drop(many.found.insert(key.clone(), value)),
                Some(None) => {}
                None if seen.insert(key) => {
                    many.missing.push(key.clone());
                    calls.push(call(key));
                }
                None => {}
            }
        }
        (many, calls)
    }

    /// Gets the missing values. If `refreshes_later`, stale ones are returned as they are.
    pub async fn complete<E, F: Future<Output = Result<HashMap<K, V, S>, E>>>(
        mut self,
        (engine, calls): (&Arc<Engine>, Vec<Call>),
        mut load: impl FnMut(Vec<K>) -> F,
        stale_if: StaleIf<E>,
        refreshes_later: bool,
    ) -> Result<(HashMap<K, V, S>, Option<Reload<K, V, S>>), E> {
        if calls.is_empty() {
            return Ok((self.found, None));
        }
        let mut batch = Batch::start(engine, calls, refreshes_later).await;
        while let Some(round) = batch.next_round().await {
            let keys: Vec<K> = round.positions.iter().map(|at| self.missing[*at].clone()).collect();
            let values = Box::pin(run(
                round,
                &keys,
                // What the closure itself reads or tags is a part of the load too.
                async { load(keys.clone()).await },
                |error| stale_if(engine, error),
                Some(&mut batch),
            ))
            .await?;
            self.found.extend(
                keys.into_iter().zip(values).filter_map(|(key, value)| Some((key, value?))),
            );
        }
        let stale = batch.stale.filter(|stale| !stale.is_empty());
        let reload = stale.map(|stale| Reload(self.missing.clone(), stale, PhantomData));
        let cached = self.missing.into_iter().zip(batch.values);
        self.found.extend(
            cached.filter_map(|(key, value)| Some((key, value?.into_value::<Option<V>>()??))),
        );
        Ok((self.found, reload))
    }
}

/// Runs the loader for one round, and gives a value for each of its keys.
async fn run<K: Eq + Hash, V: Value, S: BuildHasher, E>(
    mut round: Round,
    keys: &[K],
    load: impl Future<Output = Result<HashMap<K, V, S>, E>>,
    stale_if: impl Fn(&E) -> bool,
    mut batch: Option<&mut Batch>,
) -> Result<Vec<Option<V>>, E> {
    let typed = |values: Vec<Erased>| {
        values.into_iter().map(|value| value.into_value().flatten()).collect()
    };
    let mut load = pin!(load);
    let outcome = std::future::poll_fn(|cx| {
        batch.as_mut().into_iter().for_each(|batch| batch.poll_waits(cx));
        let mut output = None;
        let poll =
            round.poll_load(cx, &mut |cx| load.as_mut().poll(cx).map(|done| output = Some(done)));
        poll.map(|ended| output.ok_or_else(|| ended.err().unwrap_or_default()))
    });
    let values: Vec<Option<V>> = match outcome.await {
        Ok(Ok(mut map)) => keys.iter().map(|key| map.remove(key)).collect(),
        Ok(Err(error)) => return round.fail(stale_if(&error)).map(typed).ok_or(error),
        Err(stand_ins) => return Ok(typed(stand_ins)),
    };
    round.fill(&|nth| &values[nth] as &(dyn Any + Sync)).await;
    Ok(values)
}

/// The keys that a refresh has the turns for.
#[derive(Debug)]
pub struct Turns(Arc<Engine>, Vec<Option<Key>>);

impl Turns {
    /// Their cache.
    pub fn engine(&self) -> &Engine {
        &self.0
    }

    /// As [`Ticket::is_for`](crate::engine::Ticket::is_for), for each in order.
    pub fn are_for(&self, calls: impl Iterator<Item = Call>) -> bool {
        calls.zip(&self.1).all(|(call, key)| call.key() == key.as_ref())
    }
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Value, S: BuildHasher + Send + 'static>
    Reload<K, V, S>
{
    /// Refreshes the keys in the background, with one run of `load`. That gives `None` if the keys
    /// come out as others there.
    pub fn spawn<
        R: Returns<HashMap<K, V, S>, Error: 'static>,
        F: Future<Output = Option<R>> + Send,
    >(
        self,
        load: impl FnOnce(Vec<K>, Turns) -> F + Send + 'static,
        stale_if: StaleIf<R::Error>,
    ) {
        let Self(all, refreshes, _) = self;
        let refresh = async move |mut turns: Vec<(usize, Ticket)>| {
            turns.sort_unstable_by_key(|(at, _)| *at);
            let Some(engine) = turns.first().map(|(_, ticket)| ticket.engine().clone()) else {
                return;
            };
            let keys: Vec<K> = turns.iter().map(|(at, _)| all[*at].clone()).collect();
            let load = load(
                keys.clone(),
                Turns(
                    engine.clone(),
                    turns.iter().map(|(_, ticket)| ticket.key().cloned()).collect(),
                ),
            );
            let load = load.map(|result| {
                result.map_or(Err(None), |result| result.into_result().map_err(Some))
            });
            let stale_if = |error: &Option<R::Error>| {
                error.as_ref().is_none_or(|error| stale_if(&engine, error))
            };
            drop(run(Round::new(turns), &keys, load, stale_if, None).await);
        };
        Refresh::spawn_all(refreshes, Box::new(|turns| Box::pin(refresh(turns))));
    }
}
