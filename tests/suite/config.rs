//! The config file: `Backend::from_file`, `[caches]`, and the errors for all of it.

use std::path::Path;

use cache_core::{Backend, Policy, cached};
use cache_tower::Routes;

use crate::harness::*;

pub struct File(tempfile::NamedTempFile);

impl File {
    pub fn new(contents: impl AsRef<[u8]>) -> Self {
        let file = Self(tempfile::NamedTempFile::with_suffix(".toml").unwrap());
        file.write(contents);
        file
    }

    pub fn write(&self, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(), contents).unwrap();
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

#[cached(ttl = "1h", jitter = 0.0, name = "shop::user", skip(db))]
async fn user(db: &Origin) -> Loaded {
    db.clone().load().await
}

async fn lifetime(backend: &Backend) -> Option<u64> {
    let read = async {
        user(&Origin::new(1)).await.unwrap();
        user_cache().inspect().await.unwrap().ttl
    };
    backend.scope(read).await.map(|ttl| ttl.as_secs_f64().round() as u64)
}

#[tokio::test]
async fn caches_are_retuned_by_name_and_again_on_reload() {
    let file = File::new(
        "[caches.\"shop::user\"]\nttl = \"100s\"\n[caches.\"shop::usr\"]\nenabled = false",
    );
    let backend = Backend::from_file(file.path()).await.unwrap();
    assert_eq!(
        (lifetime(&backend).await, backend.unmatched_overrides()),
        (Some(100), vec!["shop::usr".into()])
    );

    for (contents, expected) in [
        ("[caches.\"shop::user\"]\nenabled = false", None),
        ("", Some(3600)),
        ("caches.\"shop::user\".ttl = \"2m\"", Some(120)),
    ] {
        file.write(contents);
        backend.reload().unwrap();
        assert_eq!(lifetime(&backend).await, expected);
    }

    for bad in ["[caches", "[caches.\"shop::user\"]\nttl = \"1m\"\nrefresh_after = \"1s\""] {
        file.write(bad);
        backend.reload().unwrap_err();
        assert_eq!(lifetime(&backend).await, Some(120));
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_matches_no_cache_is_logged() {
    let log = Log::start(tracing::Level::WARN);
    let backend =
        Backend::from_file(File::new("[caches.usr]\n[caches.rows]").path()).await.unwrap();
    let _rows = backend.cache::<u8, u8>("rows", Policy::ttl(MINUTE));
    tokio::time::sleep(2 * MINUTE).await;
    let logged = log.text();
    assert!(logged.contains("usr") && !logged.contains("rows"), "{logged}");
}

on_redis! {
    async fn a_disabled_cache_still_invalidates_for_the_other_nodes(fleet) {
        let file = File::new(format!("redis = \"{}\"\nnamespace = \"test\"\nredis_timeout = \"10s\"\n[caches.rows]\nenabled = false", fleet.redis().url()));
        let off = Backend::from_file(file.path()).await.unwrap().cache::<u64, u64>("rows", Policy::ttl(MINUTE));
        let ([on], origin) = (fleet.caches(Policy::ttl(MINUTE)).await, Origin::new(1));
        origin.read(&on).await.unwrap();
        origin.set(2);
        assert_eq!(origin.read(&off).await, Ok(2));
        off.put(&1, 2).await.unwrap();
        eventually(async || origin.read(&on).await == Ok(2)).await;
    }
}

const ROUTE: &str = "[[routes]]\npath = \"/p/{id}\"\nstrategy = \"ttl\"\naudience = \"public\"\n";

#[tokio::test]
async fn an_error_names_the_file_the_line_and_the_fix() {
    let route = |from: &str, to: &str| ROUTE.replace(from, to);
    let with = |line: &str| format!("{ROUTE}{line}");
    for (contents, line, fix) in [
        ("max_memory = \"1 GB\"".into(), 1, "must be a whole number"),
        ("\n\nredis = 5".into(), 3, "must be a string in quotes"),
        ("redis = \"redis://:hunter2@host\"".into(), 1, "add `namespace"),
        ("namespace = \"a\"\nredis = \"http://:hunter2@host\"".into(), 2, "the form is redis://"),
        ("redis = \"redis://:hunter2@host\nnamespace = \"a\"".into(), 1, "not valid TOML"),
        ("namespace =\u{a0}\"a\"".into(), 1, "found U+00A0"),
        ("Namespace = \"a\"".into(), 1, "did you mean `namespace`?"),
        ("redis_timeout = \"0s\"".into(), 1, "must be from 1ms"),
        ("redis = [\"redis://a\", \"redis://b\"]".into(), 1, "need `cluster` or `sentinel`"),
        ("redis = \"redis://a\"\ncluster = true\nsentinel = \"m\"".into(), 3, "remove one"),
        (
            "redis = \"rediss://a\"\ntls_ca = \"missing.pem\"".into(),
            2,
            "`missing.pem` cannot be read",
        ),
        ("[caches]\nttl = \"1s\"".into(), 2, "a table of its own"),
        ("[caches.a]\nttl = \"0s\"".into(), 2, "must be from 1ms"),
        ("[caches.a]\njitter = 10".into(), 2, "less than 1"),
        ("[caches.a]\nttl = \"1m\"\nrefresh_after = \"2m\"".into(), 3, "less than `ttl`"),
        ("[routes]\npath = \"/\"".into(), 1, "`[[routes]]`"),
        (with("tll = \"1s\""), 5, "did you mean `ttl`?"),
        (with("TTL = \"1s\""), 5, "did you mean `ttl`?"),
        (with("ttl = 30"), 5, "such as \"250ms\""),
        (with("ttl = \"30\""), 5, "such as \"250ms\""),
        (with("ttl = \"5M\""), 5, "in lower case"),
        (with("ttl = \"99years\""), 5, "to 10 years"),
        (with("live_below = 5"), 5, "means nothing for the `ttl` strategy"),
        (with("max_body = -1"), 5, "a whole number"),
        (with("tags = [\"p:{idd}\"]"), 5, "it has `id`"),
        (with("limit = { name = \"a\" }"), 5, "a `max` or a `rate`"),
        (with("limit = { name = \"a\", rate = \"50/S\" }"), 5, "in lower case"),
        (with("limit = { name = \"a\", rate = \"5/s\", lease = \"1s\" }"), 5, "nothing for a rate"),
        (
            format!("{}empty_ttl = \"1s\"", with("").replace("\"ttl\"", "\"negative\"")),
            5,
            "means nothing for the `negative` strategy",
        ),
        (with("limit = { name = \"a\", max = 1, lease = \"0s\" }"), 5, "from 10ms"),
        (with(&route("{id}", "{other}")), 6, "conflicts with the earlier route `/p/{id}`"),
        (route("\"ttl\"", "\"refesh\""), 3, "did you mean `refresh`?"),
        (route("\"ttl\"", "\"preload\""), 3, "expected one of `ttl`"),
        (route("\"ttl\"", "\"quota\""), 1, "amount = \"/remaining\""),
        (route("\"ttl\"", "\"refresh\"\nrefresh_after = \"1h\""), 4, "less than `ttl`"),
        (route("audience = \"public\"", ""), 3, "add `audience"),
        (route("\"public\"", "[]"), 3, "add `audience"),
        (route("\"public\"", "\"user\""), 4, "RoutesBuilder::audience"),
        (route("\"public\"", "\"header:a b\""), 4, "a valid name"),
        (route("strategy = \"ttl\"", ""), 4, "needs a strategy"),
        (route("{id}", ":id"), 2, "write a parameter as `{name}`"),
        (route("/p/", "p/"), 2, "start it with `/`"),
        (route("{id}", "{id"), 2, "not a valid path"),
        (route("path = \"/p/{id}\"", "grpc = \"GetProduct\""), 2, "package.Service/Method"),
    ] {
        let file = File::new(&contents);
        let error = match Backend::from_file(file.path()).await {
            Ok(_) => Routes::from_file(file.path()).expect_err(&contents).to_string(),
            Err(error) => error.to_string(),
        };
        assert!(
            error.starts_with(&format!("{}:{line}: ", file.path().display()))
                && error.contains(fix)
                && !error.contains("hunter2"),
            "{contents}\n{error}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    let utf16: Vec<u8> =
        [0xfeff].into_iter().chain(ROUTE.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for (contents, cause) in [(utf16, "save it as UTF-8"), (vec![b'#'; 5 << 20], "4 MiB")] {
        assert!(
            Routes::from_file(File::new(contents).path()).unwrap_err().to_string().contains(cause)
        );
    }
    assert!(
        Routes::from_file("no/such.toml")
            .unwrap_err()
            .to_string()
            .starts_with("no/such.toml: cannot be read")
    );
}

#[test]
fn the_file_in_the_docs_is_valid() {
    let docs = include_str!("../../docs/configuration.md");
    let example = docs.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    Routes::from_file(File::new(example).path()).unwrap();
}

#[tokio::test]
async fn verify_can_be_turned_on_in_the_file() {
    let file = File::new("[caches.\"shop::user\"]\nverify = 1.0");
    let (backend, origin) = (Backend::from_file(file.path()).await.unwrap(), Origin::new(1));
    let read_twice = async {
        user(&origin).await.unwrap();
        user(&origin).await.unwrap();
        user_cache().stats().verified
    };
    assert_eq!((backend.scope(read_twice).await, origin.loads()), (1, 2));
}
