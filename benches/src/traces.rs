//! Replays real workloads: each `NAME.txt.xz` in the folder `TRACES`, with one decimal key a line.

use std::hash::Hash;
use std::time::{Duration, Instant};

use quick_cache::Equivalent;

use crate::measure::{HOUR, block_on, elapsed};
use crate::row::{Row, Table, Target, Unit};
use crate::{churn, functions};

/// Each trace's name and keys.
fn traces() -> Vec<(String, &'static [u64])> {
    let files = std::env::var_os("TRACES").and_then(|folder| std::fs::read_dir(folder).ok());
    let mut paths: Vec<_> = files.into_iter().flatten().map(|file| file.unwrap().path()).collect();
    paths.sort();
    let read = |path: &std::path::PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(".txt.xz")?;
        let text = std::io::read_to_string(lzma_rust2::XzReader::new(
            std::io::BufReader::new(std::fs::File::open(path).unwrap()),
            true,
        ))
        .unwrap();
        Some((
            name.into(),
            &*text.lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().leak(),
        ))
    };
    paths.iter().filter_map(read).collect()
}

/// quick_cache has no expiry, so each value has a deadline, and each read looks at the clock.
pub struct Quick<K = u64, V = u64>(quick_cache::sync::Cache<K, (V, Instant)>);

impl<K: Eq + Hash, V: Clone> Quick<K, V> {
    pub fn new(capacity: u64) -> Self {
        Self(quick_cache::sync::Cache::new(capacity as usize))
    }

    /// Its fastest read, for a key that is all but sure to be there.
    #[inline]
    pub fn hit<Q: Hash + Equivalent<K>>(&self, key: &Q, load: impl FnOnce() -> (K, V)) -> V {
        if let Some((value, _)) = self.0.get(key).filter(|(_, until)| Instant::now() < *until) {
            return value;
        }
        let (key, value) = load();
        self.0.insert(key, (value.clone(), Instant::now() + HOUR));
        value
    }
}

impl Quick {
    /// Its read with one load for concurrent misses. Says whether it loaded.
    pub async fn get(&self, key: u64) -> bool {
        let mut loaded = false;
        let load = async {
            loaded = true;
            Ok::<_, ()>((key, Instant::now() + HOUR))
        };
        let (_, until) = self.0.get_or_insert_async(&key, load).await.unwrap();
        loaded || until - Instant::now() == Duration::ZERO
    }
}

/// The time for each read, and the percentage of reads that loaded.
fn replay(keys: &[u64], read: impl AsyncFn(u64) -> bool) -> [f64; 2] {
    let mut loads = 0;
    let nanos = block_on(elapsed(async {
        for key in keys {
            loads += u32::from(read(*key).await);
        }
    }));
    [nanos, 100.0 * f64::from(loads)].map(|total| total / keys.len() as f64)
}

fn row(keys: &'static [u64], capacity: u64, figure: usize) -> Row {
    Row::ours(move || {
        let cache = churn::ours(capacity);
        replay(keys, async |key| churn::loads(&cache, key).await)[figure]
    })
    .peer("quick_cache", move || {
        let cache = Quick::new(capacity);
        replay(keys, async |key| cache.get(key).await)[figure]
    })
}

pub fn rows(table: &mut Table) {
    let traces = traces();
    if traces.is_empty() {
        eprintln!("No traces: set TRACES to a folder of `NAME.txt.xz` files to replay them.");
    }
    for ((name, keys), capacity) in traces.iter().flat_map(|trace| [(trace, 1024), (trace, 4096)]) {
        table.add(format!("Trace `{name}`, {capacity} entries"), || {
            row(keys, capacity, 0).rounds(7).must(Target::Peers(0.5))
        });
        table.add(format!("Trace `{name}`, {capacity} entries, miss ratio"), || {
            let keys = *keys;
            let moka = move || {
                let cache = functions::moka(capacity);
                replay(keys, async |key| cache.entry(key).or_insert(key).await.is_fresh())[1]
            };
            let row = row(keys, capacity, 1).peer("moka", moka).unit(Unit::Percent).rounds(1);
            row.must(Target::Within("quick_cache", 1.0)).must(Target::Within("moka", 1.0))
        });
    }
}
