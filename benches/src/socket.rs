//! HTTP hits over loopback: one core serves, and wrk loads it from another.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};

use axum::Router;
use axum::routing::{MethodRouter, get};
use axum::serve::ListenerExt;
use bytes::Bytes;
use cache_tower::Audience;

use crate::layers::{cache, headers};
use crate::measure::{RUNTIME, block_on};
use crate::row::{Row, Table, Target};

fn serve(route: MethodRouter) -> SocketAddr {
    let listener = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, app) =
        (listener.local_addr().unwrap(), Router::new().route("/products/{id}", route));
    RUNTIME.spawn(
        axum::serve(listener.tap_io(|socket| socket.set_nodelay(true).unwrap()), app).into_future(),
    );
    address
}

/// The time for each request.
fn wrk(address: SocketAddr) -> f64 {
    let output = Command::new("wrk")
        .args(["-t1", "-c32", "-d1s", &format!("http://{address}/products/7")])
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!report.contains("Non-2xx"), "{report}");
    1e9 / report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse::<f64>().ok())
        .unwrap()
}

struct Nginx {
    process: Child,
    address: SocketAddr,
    _directory: tempfile::TempDir,
}

impl Nginx {
    fn before(origin: SocketAddr) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; user root; events {{}} http {{ {paths} access_log off; keepalive_requests 100000000; \
             open_file_cache max=100; proxy_cache_path cache keys_zone=zone:1m; \
             server {{ listen {address}; location / {{ proxy_pass http://{origin}; proxy_cache zone; }} }} }}"
        );
        std::fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let process = Command::new("nginx")
            .args(["-e", "errors", "-c", "nginx.conf", "-p"])
            .arg(directory.path())
            .spawn()
            .unwrap();
        let is_up = (0..200).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            TcpStream::connect(address).is_ok()
        });
        let nginx = Self { process, address, _directory: directory };
        assert!(is_up, "nginx did not start");
        nginx
    }

    fn time(&self) -> f64 {
        wrk(self.address)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn rows(table: &mut Table) {
    table.add("HTTP hit over a socket, 1 KiB, one core", || {
        let handler = get(async || (headers(), Bytes::from_static(&[b'x'; 1024])));
        let (plain, cached) =
            (serve(handler.clone()), serve(handler.layer(cache(Audience::Public))));
        let nginx = Nginx::before(plain);
        Row::ours(move || wrk(cached))
            .peer("nginx", move || nginx.time())
            .limit("static handler", move || wrk(plain))
            .must(Target::Against("static handler", 0.9))
    });
}
