//! A `redis-server` of a test's own, on a free port of the loopback interface.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};

use redis::FromRedisValue;
use tempfile::TempDir;

/// Killed when it is dropped. `REDIS_SERVER` names another program to run, such as `valkey-server`.
#[derive(Debug)]
pub struct RedisServer {
    port: u16,
    options: Vec<String>,
    /// What `{tls}` in the options stands for.
    tls_port: u16,
    process: Option<Child>,
    directory: TempDir,
}

/// A port that was free a moment ago. It is below those that the system gives to clients, and so
/// is the one 10,000 above it, which a Cluster node takes too.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(12_000..22_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl RedisServer {
    /// Starts a server, and returns once it accepts connections.
    pub fn start() -> Self {
        Self::with_options(&[])
    }

    /// Like [`start`](Self::start), with more lines for its config file. In them, `{tls}` is a second
    /// free port. A line that starts with `sentinel` makes it one.
    pub fn with_options(options: &[&str]) -> Self {
        let options = options.iter().map(|option| option.to_string()).collect();
        let mut server = Self {
            port: 0,
            tls_port: 0,
            options,
            process: None,
            directory: TempDir::new().unwrap(),
        };
        // Another test may take the port between our look and the server's start.
        for _ in 0..10 {
            (server.port, server.tls_port) = (free_port(), free_port());
            if server.launch() {
                return server;
            }
        }
        panic!("redis-server does not start with {:?}", server.options);
    }

    fn launch(&mut self) -> bool {
        let program = std::env::var("REDIS_SERVER").unwrap_or_else(|_| "redis-server".into());
        let is_sentinel = self.options.iter().any(|line| line.starts_with("sentinel"));
        let data = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        let options = self.options.join("\n").replace("{tls}", &self.tls_port.to_string());
        let config = self.directory.path().join("redis.conf");
        std::fs::write(&config, format!("bind 127.0.0.1\nport {}\n{data}\n{options}\n", self.port))
            .unwrap();
        let mut process = Command::new(&program)
            .arg(config)
            .args(is_sentinel.then_some("--sentinel"))
            .current_dir(&self.directory)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot run {program} ({error}); scripts/test installs it")
            });
        let mut log = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let ready = log.any(|line| line.contains("Ready to accept") || line.contains("+monitor"));
        std::thread::spawn(move || log.count());
        self.process = Some(process);
        if !ready {
            self.stop();
        }
        ready
    }

    /// Kills the server.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// Starts the server again on its port, empty.
    pub fn restart(&mut self) {
        self.stop();
        // A client's socket can be given the port for a moment.
        let started = (0..100).any(|_| {
            self.launch() || {
                std::thread::sleep(std::time::Duration::from_millis(100));
                false
            }
        });
        assert!(started, "redis-server does not start again");
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// The port that `{tls}` stands for.
    pub fn tls_port(&self) -> u16 {
        self.tls_port
    }

    /// Waits until a command's reply has this text.
    pub fn await_reply(&self, words: &[&str], text: &str) {
        let has_it = |_| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            format!("{:?}", self.run::<redis::Value>(words)).contains(text)
        };
        assert!((0..1500).any(has_it), "{words:?} never said {text}");
    }

    /// Runs one command, on a connection of its own.
    pub fn run<T: FromRedisValue>(&self, words: &[impl AsRef<[u8]>]) -> T {
        let mut command = redis::Cmd::new();
        for word in words {
            command.arg(word.as_ref());
        }
        command
            .query(&mut redis::Client::open(self.url()).unwrap().get_connection().unwrap())
            .unwrap()
    }

    /// The keys that match a pattern, but for the marks that nodes keep for themselves.
    pub fn keys(&self, pattern: &str) -> Vec<String> {
        let keys: Vec<String> = self.run(&["KEYS", pattern]);
        keys.into_iter().filter(|key| !key.contains(":node/")).collect()
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.stop();
    }
}
