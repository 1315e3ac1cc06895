//! Local hits through the macro and `Cache`, with Redis attached.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use ::cached::concurrent_cached;
use cache_core::{Backend, Policy, cached};
use hitbox::policy::PolicyConfig;

use crate::measure::{HOUR, RUNTIME, Workload, block_on, leak, plural};
use crate::row::{Row, Table, Target};
use crate::traces::Quick;

const TWICE_CACHED: Target = Target::Against("cached", 2.0);

/// A module with the same function twice: `ours`, and `theirs` under `cached`. Both borrow their
/// arguments. The options of each follow the body.
macro_rules! pair {
    ($module:ident($($arg:ident: $type:ty),*) -> $value:ty $body:block [$($ours:tt)*] [$($theirs:tt)*]) => {
        mod $module {
            use super::*;

            #[cached(ttl = "1h", $($ours)*)]
            pub async fn ours($($arg: $type),*) -> $value $body

            #[concurrent_cached(ttl_secs = 3600, $($theirs)*)]
            pub async fn theirs($($arg: $type),*) -> $value $body
        }
    };
}

#[derive(Clone, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Filter {
    company: String,
    page: u32,
    archived: Option<bool>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct User {
    id: u64,
    name: String,
    age: u32,
}

pair!(user(id: u64) -> User { User { id, name: id.to_string(), age: 30 } } [] []);
pair!(plain(id: u64) -> u64 { id } [] []);
pair!(tagged(id: u64) -> u64 { id } [tags = ["user:{id}"]] []);
pair!(million(id: u64) -> u64 { id } [capacity = 1_000_000] []);
pair!(by_text(name: &str, page: u32) -> Arc<String> { Arc::new(format!("{name} {page}")) } [] [key = "(String, u32)", convert = { (name.to_owned(), page) }]);
pair!(by_struct(filter: &Filter) -> u32 { filter.page } [] [key = "Filter", convert = { filter.clone() }]);
pair!(sized(id: u64, size: usize) -> String { id.to_string() + &"x".repeat(size) } [] []);

/// Finds a `(String, u32)` in quick_cache without making one.
#[derive(Hash)]
struct TextKey<'a>(&'a str, u32);

impl quick_cache::Equivalent<(String, u32)> for TextKey<'_> {
    fn equivalent(&self, (name, page): &(String, u32)) -> bool {
        self.0 == name && self.1 == *page
    }
}

#[cached(ttl = "1h", batch = ids)]
async fn batch(ids: &[u64]) -> HashMap<u64, u64> {
    ids.iter().map(|id| (*id, *id)).collect()
}

#[hitbox_fn::cached]
async fn hitbox_function(id: u64) -> u64 {
    id
}

struct Repository;

impl Repository {
    #[cached(ttl = "1h", skip(self))]
    async fn get(&self, id: u64) -> u64 {
        id
    }
}

pub fn moka<V: Clone + Send + Sync + 'static>(capacity: u64) -> moka::future::Cache<u64, V> {
    moka::future::Cache::builder().max_capacity(capacity).time_to_live(HOUR).build()
}

pub fn amalgam<V: Clone + Send + Sync + 'static>() -> amalgam::CacheBuilder<V> {
    amalgam::Cache::builder().default_options(amalgam::EntryOptions::new(HOUR))
}

pub async fn amalgam_get<V: Clone + Send + Sync + 'static>(
    cache: &amalgam::Cache<V>,
    key: &str,
    load: impl FnOnce() -> V + Send + 'static,
) -> V {
    let factory = amalgam::source::factory(|context| async move {
        Ok::<_, amalgam::FactoryError>(context.value(load()))
    });
    cache.get_or_set(key, factory).await.unwrap()
}

fn texts(count: u64, width: usize) -> &'static [String] {
    (0..count).map(|n| format!("{n:0width$}")).collect::<Vec<_>>().leak()
}

fn beside_quick_cache(row: Row, work: Workload) -> Row {
    let quick = leak(Quick::new(1_100_000));
    row.peer("quick_cache", work.time(move |id| ready(quick.hit(&id, || (id, id)))))
}

fn with_peers(row: Row, work: Workload) -> Row {
    let (moka, keys) = (leak(moka(100_000)), texts(10_000, 0));
    let amalgam = leak(block_on(amalgam().try_build_ready()).unwrap());
    let backend = hitbox_moka::MokaBackend::builder().max_entries(100_000).build();
    let hitbox = leak(
        hitbox_fn::Cache::builder()
            .backend(backend)
            .policy(PolicyConfig::builder().ttl(HOUR).build())
            .build(),
    );
    let (map, clock) = (
        leak((0..10_000).map(|id| (id, (id, u64::MAX))).collect::<foldhash::HashMap<u64, _>>()),
        leak(quanta::Clock::new()),
    );
    beside_quick_cache(row.peer("cached", work.time(plain::theirs)), work)
        .peer("amalgam", work.time(move |id| amalgam_get(amalgam, &keys[id as usize], move || id)))
        .peer(
            "moka",
            work.time(move |id| async move { moka.get_with_by_ref(&id, ready(id)).await }),
        )
        .peer("hitbox", work.time(move |id| hitbox_function(id).cache(hitbox)))
        .limit(
            "map and clock",
            work.time(move |id| ready(map.get(&id).filter(|(_, until)| clock.raw() < *until))),
        )
}

pub fn rows(table: &mut Table) {
    for threads in [1, 2] {
        let (work, on) = (Workload::new(10_000, threads), plural(threads, "thread"));
        table.add(format!("Function hit, `u64` key, {on}"), || {
            with_peers(Row::ours(work.time(plain::ours)), work).must(TWICE_CACHED)
        });
        table.add(format!("Function hit, `(&str, u32)` key, `Arc` value, {on}"), || {
            by_text(work, 12).must(TWICE_CACHED)
        });
    }

    let work = Workload::new(10_000, 1);
    let beside_cached =
        |row: Row| beside_quick_cache(row.peer("cached", work.time(plain::theirs)), work);
    table.add("Method hit", || beside_cached(Row::ours(work.time(|id| Repository.get(id)))));
    let with_tags = || {
        beside_quick_cache(
            Row::ours(work.time(tagged::ours)).peer("cached", work.time(tagged::theirs)),
            work,
        )
    };
    table.add("Tagged hit", with_tags);
    table.add("Tagged hit, 1,000 other tags invalidated a second", || {
        let writer = RUNTIME.spawn(async {
            let mut ticks = tokio::time::interval(std::time::Duration::from_millis(1));
            for id in 1_000_000..u64::MAX {
                ticks.tick().await;
                tagged::ours(id).await;
                Backend::current().invalidate_tag(&format!("user:{id}")).await.unwrap();
            }
        });
        with_tags().holding(tokio_util::task::AbortOnDropHandle::new(writer))
    });
    table.add("`Cache` hit", || {
        let cache = leak(Backend::current().cache::<u64, u64>("by hand", Policy::ttl(HOUR)));
        beside_cached(Row::ours(work.time(move |id| async move {
            cache.get_or_load(&id, || ready(Ok::<_, Infallible>(id))).await
        })))
    });
    table.add("Batch hit, 100 ids", || {
        let (work, ids) = (Workload::new(100, 1), &*(0..10_000).collect::<Vec<u64>>().leak());
        let quick = leak(Quick::new(100_000));
        let page = move |n: u64| &ids[100 * n as usize..][..100];
        Row::ours(work.time(move |n| batch(page(n))))
            .peer(
                "cached",
                work.time(move |n| async move {
                    let mut found = HashMap::with_capacity(100);
                    for id in page(n) {
                        found.insert(*id, plain::theirs(*id).await);
                    }
                    found
                }),
            )
            .peer(
                "quick_cache",
                work.time(move |n| {
                    let mut found = HashMap::with_capacity(100);
                    found.extend(page(n).iter().map(|id| (*id, quick.hit(id, || (*id, *id)))));
                    ready(found)
                }),
            )
            .must(TWICE_CACHED)
    });
    table.add("Function hit, `u64` key, struct value", || {
        let quick = leak(Quick::new(100_000));
        let load = |id: u64| (id, User { id, name: id.to_string(), age: 30 });
        Row::ours(work.time(user::ours))
            .peer("cached", work.time(user::theirs))
            .peer("quick_cache", work.time(move |id| ready(quick.hit(&id, || load(id)))))
    });
    table.add("Function hit, 200-byte string key", || by_text(work, 200));
    table.add("Function hit, struct key", || {
        let filter = |(company, page): (&String, u32)| Filter {
            company: company.clone(),
            page,
            archived: Some(false),
        };
        let filters = &*texts(10_000, 12).iter().zip(0..).map(filter).collect::<Vec<_>>().leak();
        let quick = leak(Quick::new(100_000));
        Row::ours(work.time(move |n| by_struct::ours(&filters[n as usize])))
            .peer("cached", work.time(move |n| by_struct::theirs(&filters[n as usize])))
            .peer(
                "quick_cache",
                work.time(move |n| {
                    let filter = &filters[n as usize];
                    ready(quick.hit(filter, || (filter.clone(), filter.page)))
                }),
            )
            .must(TWICE_CACHED)
    });
    for (name, distinct, threads) in [
        ("one hot key, 2 threads", 1, 2),
        ("a thousand entries", 1000, 1),
        ("a million entries", 1_000_000, 1),
    ] {
        table.add(format!("Function hit, {name}"), || {
            let work = Workload::new(distinct, threads);
            let row =
                Row::ours(work.time(million::ours)).peer("cached", work.time(million::theirs));
            let times = if distinct < 1_000_000 { 2.0 } else { 1.3 };
            beside_quick_cache(row, work).must(Target::Against("cached", times))
        });
    }
    for (name, size) in SIZES {
        table.add(format!("Function hit, `String` of {name}"), || {
            let work = Workload::new(50, 1);
            Row::ours(work.time(move |id| sized::ours(id, size)))
                .peer("cached", work.time(move |id| sized::theirs(id, size)))
        });
    }
    block_on(million::ours_cache().clear()).unwrap();
}

pub const SIZES: [(&str, usize); 3] = [("100 B", 100), ("10 KiB", 10 << 10), ("1 MiB", 1 << 20)];

fn by_text(work: Workload, width: usize) -> Row {
    let (names, quick) = (texts(10_000, width), leak(Quick::new(100_000)));
    Row::ours(work.time(move |n| by_text::ours(&names[n as usize], 1)))
        .peer("cached", work.time(move |n| by_text::theirs(&names[n as usize], 1)))
        .peer(
            "quick_cache",
            work.time(move |n| {
                let name = &names[n as usize];
                ready(
                    quick.hit(&TextKey(name, 1), || {
                        ((name.clone(), 1), Arc::new(format!("{name} 1")))
                    }),
                )
            }),
        )
}

pub fn observed_rows(table: &mut Table) {
    for threads in [1, 2] {
        table.add(
            format!("Function hit, metrics and tracing on, {}", plural(threads, "thread")),
            || {
                // The second row finds both installed.
                let _ = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder();
                let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
                let work = Workload::new(10_000, threads);
                beside_quick_cache(Row::ours(work.time(plain::ours)), work)
                    .peer("cached", work.time(plain::theirs))
                    .must(TWICE_CACHED)
            },
        );
    }
}
