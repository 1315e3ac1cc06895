//! Cluster, Sentinel, TLS and ACL users.

use cache_core::{ConnectError, RedisError};
use cache_tests::{Cluster, Fate, Proxy};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::*;

/// A private CA, and a certificate from it that serves for servers and clients alike.
struct Pki(tempfile::TempDir);

impl Pki {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "Test CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let cert =
            CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
        let pki = Self(tempfile::tempdir().unwrap());
        for (name, pem) in [("ca", ca.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
            std::fs::write(pki.0.path().join(name), pem).unwrap();
        }
        pki
    }

    fn pem(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.path().join(name)).unwrap()
    }

    fn options(&self) -> String {
        let directory = self.0.path().display();
        format!(
            "tls-port {{tls}}\ntls-ca-cert-file {directory}/ca\ntls-cert-file {directory}/cert\ntls-key-file {directory}/key"
        )
    }

    fn builder(&self) -> cache_core::Builder {
        patient().tls_ca(self.pem("ca")).tls_identity(self.pem("cert"), self.pem("key"))
    }
}

/// The user that the docs describe.
fn documented_user() -> String {
    let docs = include_str!("../../../docs/redis.md");
    let rule = docs.split("ACL SETUSER ").nth(1).unwrap().split("```").next().unwrap();
    format!(
        "user {}",
        rule.split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .replace("shop", "test")
            .replace("PASSWORD", "hunter2")
    )
}

fn secure_url(server: &RedisServer) -> String {
    format!("rediss://test:hunter2@127.0.0.1:{}", server.tls_port())
}

#[tokio::test]
async fn everything_works_on_a_cluster() {
    let cluster = Cluster::start(3, false, &[&documented_user()]);
    let dead = RedisServer::start().url().replace("//", "//test:hunter2@");
    let nodes = two(patient().cluster().seeds([cluster.masters[1].url()]), &dead).await;
    assert_fleet_works(&nodes, "rows").await;
    assert!(cluster.masters.iter().all(|master| master.keys("*").len() > 3));
}

#[tokio::test]
async fn everything_works_over_tls_as_the_documented_user() {
    let (pki, user) = (Pki::new(), documented_user());
    let server = RedisServer::with_options(&[&pki.options(), &user]);
    assert_fleet_works(&two(pki.builder(), &(secure_url(&server) + "/3")).await, "rows").await;

    assert!(
        rustls::crypto::CryptoProvider::get_default().is_none(),
        "that is the application's choice"
    );

    let cluster = Cluster::start(1, false, &[&pki.options(), "tls-cluster yes", &user]);
    assert_fleet_works(
        &two(pki.builder().cluster(), &secure_url(&cluster.masters[0])).await,
        "rows",
    )
    .await;

    let sentinel =
        sentinel(server.tls_port(), &[&pki.options(), "tls-replication yes", "requirepass guard"]);
    let file = pki.0.path().join("cache.toml");
    let settings = "namespace = 'test'\nredis_timeout = '10s'\nsentinel = 'main'\nsentinel_password = 'guard'\n\
        tls_ca = 'ca'\ntls_cert = 'cert'\ntls_key = 'key'";
    std::fs::write(&file, format!("redis = ['{}']\n{settings}", secure_url(&sentinel))).unwrap();
    let from_code = pki.builder().sentinel("main").sentinel_auth("default", "guard");
    let nodes = [
        Backend::from_file(file).await.unwrap(),
        from_code.connect(&secure_url(&sentinel), "test").await.unwrap(),
    ];
    assert_fleet_works(&nodes, "rows").await;
}

#[tokio::test]
async fn a_wrong_setting_fails_at_start_up_and_no_password_shows() {
    let log = Log::start(tracing::Level::TRACE);
    let (pki, user) = (Pki::new(), documented_user());
    let server = RedisServer::with_options(&[&pki.options(), &user]);
    let (cluster, watcher) =
        (Cluster::start(1, false, &[&user]), sentinel(server.address().port(), &[]));
    let limited = RedisServer::with_options(&[&user.replace(" +zadd", "")]);
    let without_auth = RedisServer::with_options(&["rename-command AUTH ''"]);
    let url = |server: &RedisServer| server.url().replace("//", "//test:hunter2@");
    let wrong = |server: &RedisServer| url(server).replace("hunter2", "hunter22");
    for (builder, url, cause) in [
        (Pki::new().builder(), secure_url(&server), "invalid peer certificate"),
        (pki.builder().tls_identity("x", "y"), secure_url(&server), "not valid PEM"),
        (
            pki.builder()
                .tls_identity(pki.pem("cert"), "-----BEGIN PRIVATE KEY----- hunter2 -----"),
            secure_url(&server),
            "not valid PEM",
        ),
        (pki.builder(), url(&server), "need `rediss://`"),
        (patient(), url(&cluster.masters[0]), "set the `cluster` option"),
        (patient(), watcher.url(), "set the `sentinel` option"),
        (patient().cluster(), url(&server), "remove the `cluster` option"),
        (patient(), wrong(&server), "denied"),
        (patient().cluster(), wrong(&cluster.masters[0]), "denied"),
        (patient().sentinel("main"), wrong(&watcher), "denied"),
        (patient().sentinel("main").sentinel_auth("a", "hunter2"), url(&watcher), "denied"),
        (patient(), url(&without_auth), "denied"),
        (patient(), url(&limited), "(ZADD)"),
        (patient(), "redis://test:hunter2@127.0.0.1:port".into(), "bad Redis URL"),
    ] {
        let error = builder.clone().connect(&url, "test").await.expect_err(cause);
        let shown = format!("{error} {error:?} {builder:?}");
        assert!(
            shown.contains(cause) && !shown.contains("hunter2") && !shown.contains("104, 117"),
            "{cause}: {shown}"
        );
        assert_eq!(
            matches!(error, ConnectError::Redis(RedisError::Denied(_))),
            shown.contains("denied")
        );
    }

    let backend = connect(&url(&server)).await;
    drop(server);
    eventually(async || log.text().contains("Redis is down")).await;
    assert!(!format!("{backend:?} {}", log.text()).contains("hunter2"));
}

#[tokio::test]
async fn notices_go_out_where_a_script_may_not_publish() {
    let server = RedisServer::with_options(&["rename-command PUBLISH ANNOUNCE"]);
    let proxy = Proxy::start(server.address()).await;
    proxy.rule(
        |command| if command.0[0] == b"PUBLISH" { Fate::Rename("ANNOUNCE") } else { Fate::Pass },
    );
    assert_fleet_works(&two(patient(), &proxy.url()).await, "rows").await;
}

#[tokio::test]
async fn a_cluster_or_a_sentinel_that_is_down_at_start_up_is_found_later() {
    let (mut cluster, master) = (Cluster::start(1, false, &[]), RedisServer::start());
    let mut sentinel = sentinel(master.address().port(), &[]);
    for (builder, server) in [
        (patient().cluster(), &mut cluster.masters[0]),
        (patient().sentinel("main"), &mut sentinel),
    ] {
        server.stop();
        let nodes = two(builder, &server.url()).await;
        assert!(!nodes[0].health().is_healthy());
        server.restart();
        super::failures::recovery(&nodes).await;
        assert_fleet_works(&nodes, "rows").await;
    }
}

#[tokio::test]
async fn operations_on_one_shard_share_a_call_even_beside_a_slot_that_is_moving() {
    let (cluster, origin) = (Cluster::start(3, false, &[]), Origin::new(1));
    let read_all = async |name: &str| {
        for node in two(patient().cluster(), &cluster.masters[0].url()).await {
            let cache = node.cache::<u64, u64>(name, Policy::ttl(MINUTE));
            let reads =
                (0..600).map(async |key| cache.get_or_load(&key, || origin.clone().load()).await);
            assert_eq!(futures::future::join_all(reads).await, [Ok(1); 600]);
            assert_eq!(cache.stats().redis_errors, 0);
        }
    };
    read_all("rows").await;
    let calls = |master: &RedisServer| {
        let stats: String = master.run(&["INFO", "commandstats"]);
        let count = stats.split_once("cmdstat_evalsha:calls=").unwrap().1.split(',').next();
        count.unwrap().parse::<usize>().unwrap()
    };
    assert!(origin.loads() == 600 && cluster.masters.iter().map(calls).sum::<usize>() < 600);

    let [from, to] = [0, 1].map(|at| &cluster.masters[at]);
    let id = |master: &RedisServer| master.run::<String>(&["CLUSTER", "MYID"]);
    let slots = (0..600)
        .map(|key| from.run::<u16>(&["CLUSTER", "KEYSLOT", &format!("test:cache/moving#{key}")]));
    for slot in slots.filter(|slot| *slot < 1000).map(|slot| slot.to_string()) {
        to.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)]);
        from.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)]);
    }
    read_all("moving").await;
    assert_eq!(origin.loads(), 1200);
}

#[tokio::test]
async fn a_node_connects_and_stays_warm_while_the_first_and_last_slots_of_a_master_are_moving() {
    let (cluster, origin) = (Cluster::start(3, false, &[]), Origin::new(1));
    let [from, to] = [0, 1].map(|at| &cluster.masters[at]);
    let id = |master: &RedisServer| master.run::<String>(&["CLUSTER", "MYID"]);
    for slot in ["0", "5460"] {
        to.run::<()>(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &id(from)]);
        from.run::<()>(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &id(to)]);
    }
    let node = patient().cluster().connect(&from.url(), "test").await.unwrap();
    let cache = node.cache("rows", Policy::ttl(MINUTE).local_ttl(secs(2)));
    origin.read(&cache).await.unwrap();
    tokio::time::sleep(secs(3)).await;
    origin.read(&cache).await.unwrap();
    assert_eq!((cache.stats().local_hits, origin.loads()), (1, 1));
    assert_eq!(
        from.run::<Vec<String>>(&["KEYS", "test:node/*"]).len(),
        1,
        "its mark is in another slot"
    );
}
