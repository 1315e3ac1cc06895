//! What is stored in Redis: `tests/golden` pins it, and garbage in its place does no harm.
//!
//! A change of format gets a new golden file, which `GOLDEN=write` makes. The old files stay, and
//! must still open.

use axum::body::Body;
use cache_core::Cache;
use cache_core::adapter::invalidate_pattern;
use cache_tower::{Audience, CacheLayer};
use futures::StreamExt;
use regex_lite::{Captures, Regex};
use tower::{Layer, ServiceExt};

use super::*;

const LATEST: &str = "golden/v2.txt";
const HOUR: std::time::Duration = secs(3600);

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct User {
    name: String,
    scores: Vec<Option<i64>>,
}

fn ada() -> User {
    User { name: "Ada".into(), scores: vec![Some(-1), None] }
}

fn users(node: &Backend) -> Cache<(String, u32), User> {
    node.cache("shop::user", Policy::ttl(HOUR).jitter(0.0)).tags(|(org, _)| [format!("org:{org}")])
}

async fn page(node: &Backend, body: &'static str) -> bytes::Bytes {
    page_of(node, body, Some("pages")).await
}

/// Since format 2, what an unnamed layer stores is only for the program that stored it.
async fn page_of(node: &Backend, body: &'static str, name: Option<&str>) -> bytes::Bytes {
    let layer = CacheLayer::http(Audience::header("x-user"), Policy::ttl(HOUR).jitter(0.0))
        .backend(node.clone());
    let layer = name.into_iter().fold(layer, CacheLayer::name);
    let origin = tower::service_fn(move |_| {
        std::future::ready(
            http::Response::builder().header("vary", "accept").body(Body::from(body)),
        )
    });
    let request =
        http::Request::get("http://shop.test/p?q").header("x-user", "7").header("accept", "*/*");
    let response = layer.layer(origin).oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    axum::body::to_bytes(Body::new(response.into_body()), 100).await.unwrap()
}

/// Stores one thing of each kind.
async fn populate(node: &Backend) -> cache_core::Permit {
    invalidate_pattern(node, "org:{id}").await.unwrap();
    users(node).get_or_load(&("a b".into(), 7), async || Ok::<_, ()>(ada())).await.unwrap();
    page(node, "first").await;
    node.preloaded_set("ids").replace([1_u64, 2, 1000]).await.unwrap();
    node.preloaded_set("names").replace(["Ada".to_owned()]).await.unwrap();
    node.preloaded_set("names").insert(["Grace".to_owned()]).await.unwrap();
    node.rate_limiter("partner", 50, secs(1)).set_limit(9).await.unwrap();
    let limiter = node.limiter("partner", 3).for_key("acme").lease(MINUTE);
    limiter.set_limit(5).await.unwrap();
    limiter.label("order 7").try_acquire().await.unwrap()
}

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("bytes ".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// A line for each field of a hash and each member of a sorted set, with tabs between its words.
fn dump(redis: &RedisServer) -> Vec<String> {
    let mut lines = Vec::new();
    for key in redis.keys("*") {
        if redis.run::<String>(&["TYPE", &key]) == "zset" {
            let members: Vec<(String, String)> =
                redis.run(&["ZRANGE", &key, "0", "-1", "WITHSCORES"]);
            lines.extend(
                members.iter().map(|(member, score)| format!("ZADD\t{key}\t{score}\t{member}")),
            );
        } else {
            for (field, value) in redis.run::<Vec<(String, Vec<u8>)>>(&["HGETALL", &key]) {
                if field.starts_with("m0") {
                    // Its stamp, its id and its times, each of which the file shows apart.
                    let show = |(at, word): (usize, &[u8; 8])| match at {
                        1 | 2 => format!("{:016x}", u64::from_be_bytes(*word)),
                        _ => f64::from_be_bytes(*word).to_string(),
                    };
                    let words: Vec<_> = value.as_chunks().0.iter().enumerate().map(show).collect();
                    lines.push(format!("HSET\t{key}\t{field}\tpacked {}", words.join(" ")));
                    continue;
                }
                let value = if value.iter().all(|byte| (32..127).contains(byte)) {
                    String::from_utf8(value).unwrap()
                } else if field.starts_with("c0:") {
                    // A change to a set starts with its position, which is a time.
                    format!("{} {}", String::from_utf8_lossy(&value[..16]), hex(&value[16..]))
                } else {
                    hex(&value)
                };
                lines.push(format!("HSET\t{key}\t{field}\t{value}"));
            }
        }
    }
    lines
}

fn bytes_of(word: &str) -> Vec<u8> {
    if let Some(words) = word.strip_prefix("packed ") {
        let pack = |(at, word): (usize, &str)| match at {
            1 | 2 => u64::from_str_radix(word, 16).unwrap().to_be_bytes(),
            _ => word.parse::<f64>().unwrap().to_be_bytes(),
        };
        return words.split(' ').enumerate().flat_map(pack).collect();
    }
    let Some((text, digits)) = word.split_once("bytes ") else { return word.into() };
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    text.trim_end().bytes().chain((0..digits.len()).step_by(2).map(byte)).collect()
}

/// Hides the times and the random ids, but not their lengths.
fn masked<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<String> {
    let random = Regex::new(r"\b(h?)([0-9a-f]{13,44}|\d{13}\.\d{3})([ :\t]|order|$)").unwrap();
    let mask = |found: &Captures<'_>| format!("{}<{}>{}", &found[1], found[2].len(), &found[3]);
    let mut lines: Vec<_> = lines
        .map(|line| {
            let (text, bytes) = line.split_once("bytes ").unwrap_or((line, ""));
            format!("{}{bytes}", random.replace_all(text, mask))
        })
        .collect();
    lines.sort();
    lines
}

on_redis! {
    async fn what_is_written_is_what_the_latest_golden_file_says(fleet) {
        let node = fleet.node().await;
        let _permit = populate(&node).await;
        let mut lines = dump(fleet.redis());

        let mut pubsub = redis::Client::open(fleet.redis().url()).unwrap().get_async_pubsub().await.unwrap();
        pubsub.subscribe("test:notices/0").await.unwrap();
        users(&node).invalidate(&("a b".into(), 7)).await.unwrap();
        node.invalidate_tag("org:a b").await.unwrap();
        users(&node).clear().await.unwrap();
        invalidate_pattern(&node, "org:{id}").await.unwrap();
        for message in pubsub.into_on_message().take(4).collect::<Vec<_>>().await {
            let mut notice = message.get_payload_bytes().to_vec();
            // The sender's id, and the notice's number.
            let number = notice.len() - 12;
            notice[1..9].fill(0);
            notice[number..][..8].fill(0);
            lines.push(format!("PUBLISH\ttest:notices/0\t{}", hex(&notice)));
        }
        if std::env::var_os("GOLDEN").is_some() {
            lines.sort();
            std::fs::write(LATEST, format!("{}\n{}\n", now(), lines.join("\n"))).unwrap();
        }
        let golden = std::fs::read_to_string(LATEST).unwrap();
        assert_eq!(masked(lines.iter().map(String::as_str)), masked(golden.lines().skip(1)));
    }

    async fn what_any_golden_file_holds_still_opens(fleet) {
        let files: Vec<_> = std::fs::read_dir("golden").unwrap().map(|file| file.unwrap().path()).collect();
        assert!(!files.is_empty());
        for file in files {
            let golden = std::fs::read_to_string(&file).unwrap();
            let (written, commands) = golden.split_once('\n').unwrap();
            let shift = now() - written.parse::<u64>().unwrap() - 1000;
            let commands = Regex::new(r"\b\d{13}\b").unwrap().replace_all(commands, |time: &Captures<'_>| (time[0].parse::<u64>().unwrap() + shift).to_string());
            let replay = |line: &str| fleet.redis().run::<()>(&line.split('\t').map(bytes_of).collect::<Vec<_>>());
            let (notices, data): (Vec<_>, Vec<_>) = commands.lines().partition(|line| line.starts_with("PUBLISH"));
            fleet.redis().run::<()>(&["FLUSHALL"]);
            data.into_iter().for_each(replay);

            let (node, key) = (fleet.node().await, ("a b".to_owned(), 7));
            assert_eq!(page_of(&node, "second", (!file.ends_with("v1.txt")).then_some("pages")).await, "first");
            assert_eq!(node.preloaded_set::<u64>("ids").contains(&1000).await, Ok(true));
            assert_eq!(node.preloaded_set::<String>("names").contains("Ada").await, Ok(true));
            if !file.ends_with("v1.txt") {
                assert_eq!(node.preloaded_set::<String>("names").contains("Grace").await, Ok(true));
                assert_eq!(node.rate_limiter("partner", 50, secs(1)).usage().await.unwrap().limit, 9);
            }
            let limiter = node.limiter("partner", 3).for_key("acme");
            assert_eq!((limiter.usage().await.unwrap().limit, limiter.holders().await.unwrap()[0].label.as_str()), (5, "order 7"));
            for notice in notices {
                assert_eq!(users(&node).get_or_load(&key, async || Err(())).await, Ok(ada()));
                replay(notice);
                eventually(async || users(&node).inspect(&key).await.unwrap().tier == Some(cache_core::Tier::Shared)).await;
            }
        }
    }

    async fn garbage_in_any_field_or_notice_gives_a_right_answer_or_none(fleet) {
        let mut rng = fastrand::Rng::with_seed(7);
        let _permit = populate(&fleet.node().await).await;
        let lines = dump(fleet.redis());
        let redis = redis::Client::open(fleet.redis().url()).unwrap();
        for round in 0..40 {
            let mut garbage = |original: Vec<u8>| match rng.u8(..6) {
                0 => (0..rng.u8(..)).map(|_| rng.u8(..)).collect(),
                1 => original[..rng.usize(..=original.len())].to_vec(),
                2 => original.iter().flat_map(|byte| vec![*byte; if byte.is_ascii_digit() { rng.usize(1..3) } else { 1 }]).collect(),
                3 => original.iter().map(|byte| if rng.u8(..20) == 0 { rng.u8(..) } else { *byte }).collect(),
                _ => original,
            };
            let mut commands = redis::pipe();
            commands.cmd("FLUSHALL");
            for line in &lines {
                let mut words: Vec<_> = line.split('\t').map(bytes_of).collect();
                words[3] = garbage(words[3].clone());
                commands.add_command(redis::Cmd::new().arg(&words).take());
            }
            let node = fleet.node().await;
            for channel in fleet.redis().run::<Vec<String>>(&["PUBSUB", "CHANNELS"]) {
                commands.publish(channel, garbage([&[1; 9][..], b"\x81\xabInvalidated\x81\xa5Entry\x92\xa1a\xdd\xff\xff\xff\xff"].concat()));
            }
            commands.exec(&mut redis.get_connection().unwrap()).unwrap();

            let user = promptly(users(&node).get_or_load(&("a b".into(), 7), async || Ok::<_, ()>(ada()))).await;
            assert_eq!((user, &promptly(page(&node, "first")).await[..]), (Ok(ada()), &b"first"[..]), "round {round}");
            let ids = node.preloaded_set::<u64>("ids");
            assert_ne!(promptly(ids.contains(&1000)).await, Ok(false));
            ids.replace([1000]).await.unwrap();
            node.limiter("partner", 3).for_key("acme").holders().await.unwrap();
            assert!(node.health().is_healthy());
        }
    }
}
