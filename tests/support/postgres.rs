//! A real PostgreSQL on a free port of the loopback interface, and a proxy in front of it.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_postgres::{Client, NoTls};

/// Runs the server until a line or the end of its input, which comes even if the tests are killed.
/// At the end of the input it removes the data too.
const SUPERVISOR: &str = r#"
trap '' INT
"$0" "$@" &
exec 2>/dev/null
read -r line || remove=1
kill -QUIT $!
wait
[ -z "$remove" ] || rm -rf "$PWD"
"#;

/// Stops when it is dropped. `POSTGRES_BIN` names the folder of another version's programs.
#[derive(Debug)]
pub struct PostgresServer {
    port: u16,
    settings: Vec<String>,
    process: Option<Child>,
    directory: TempDir,
    /// The user and the group that run it, if the tests run as root. PostgreSQL refuses to.
    account: Option<(u32, u32)>,
    databases: AtomicUsize,
}

impl PostgresServer {
    /// The server that the tests of this process share. It ends with the process.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<PostgresServer> =
            LazyLock::new(|| PostgresServer::start(&["fsync=off", "max_connections=200"], &[]));
        &SHARED
    }

    /// Starts a server with these settings, and with these files in its data directory.
    pub fn start(settings: &[&str], files: &[(&str, &str)]) -> Self {
        let directory = TempDir::new().unwrap();
        let is_root = directory.path().metadata().unwrap().uid() == 0;
        let mut server = Self {
            port: 0,
            settings: settings.iter().map(|setting| setting.to_string()).collect(),
            process: None,
            directory,
            account: is_root.then(|| (id_of_nobody("-u"), id_of_nobody("-g"))),
            databases: 0.into(),
        };
        let (user, group) = server.account.unzip();
        chown(&server.directory, user, group).unwrap();
        let made = server
            .command(Self::program("initdb"))
            .args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"])
            .args(["--no-locale", "--no-sync"])
            .output()
            .unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        for (name, text) in files {
            let path = server.directory.path().join("data").join(name);
            std::fs::write(&path, text).unwrap();
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
            chown(&path, user, group).unwrap();
        }
        // Another test may take the port between our look and the server's start.
        let mut outcome = Ok(());
        for _ in 0..5 {
            server.port = free_port();
            outcome = server.launch();
            if outcome.is_ok() {
                break;
            }
        }
        outcome.expect("PostgreSQL does not start");
        server
    }

    /// The path of one of PostgreSQL's programs, such as `psql`.
    pub fn program(name: &str) -> PathBuf {
        let mut folders: Vec<PathBuf> = Vec::new();
        folders.extend(std::env::var_os("POSTGRES_BIN").map(Into::into));
        folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
        for (parent, prefix) in [
            ("/usr/lib/postgresql", ""),
            ("/usr", "pgsql-"),
            ("/opt/homebrew/opt", "postgresql"),
            ("/usr/local/opt", "postgresql"),
        ] {
            let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
            let mut versions: Vec<_> = entries
                .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
                .map(|entry| entry.path().join("bin"))
                .collect();
            versions.sort();
            folders.extend(versions.into_iter().rev());
        }
        let has_both =
            |folder: &&PathBuf| folder.join("postgres").is_file() && folder.join(name).is_file();
        let folder = folders.iter().find(has_both);
        folder.expect("PostgreSQL is missing; scripts/test installs it").join(name)
    }

    fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).env("LC_ALL", "C");
        if let Some((user, group)) = self.account {
            command.uid(user).gid(group);
        }
        command
    }

    /// Fails with the server's log.
    fn launch(&mut self) -> Result<(), String> {
        let mut process = self
            .command("/bin/sh".into())
            .args(["-c", SUPERVISOR])
            .arg(Self::program("postgres"))
            .args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()])
            .args(self.settings.iter().flat_map(|setting| ["-c", setting]))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        self.process = Some(process);
        let mut text = String::new();
        while !text.contains("ready to accept connections") {
            if log.read_line(&mut text).unwrap() == 0 {
                self.stop();
                return Err(text);
            }
        }
        std::thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        Ok(())
    }

    /// Stops the server as a crash would, without a checkpoint.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = io::Write::write_all(process.stdin.as_mut().unwrap(), b"\n");
            process.wait().unwrap();
        }
    }

    /// Starts the server again on its port, with its data.
    pub fn restart(&mut self) {
        self.stop();
        self.launch().expect("PostgreSQL does not start again");
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// Makes an empty database. Its owner is a role of the same name, with no further rights.
    pub async fn database(&self) -> PostgresDatabase {
        let name = format!("test{}", self.databases.fetch_add(1, SeqCst));
        let admin = connect_to_postgres(&format!("postgres://postgres@{}", self.address())).await;
        admin.batch_execute(&format!("create role {name} login")).await.unwrap();
        let create = format!("create database {name} owner {name} template template0");
        admin.batch_execute(&create).await.unwrap();
        PostgresDatabase { address: self.address(), name }
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.stop();
    }
}

fn id_of_nobody(flag: &str) -> u32 {
    let output = Command::new("id").args([flag, "nobody"]).output().unwrap();
    String::from_utf8_lossy(&output.stdout).trim().parse().expect("there is no user `nobody`")
}

/// A port that was free a moment ago, below those of Redis and those that clients are given.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..12_000));
    ports.find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// One database on a [`PostgresServer`].
#[derive(Clone, Debug)]
pub struct PostgresDatabase {
    /// Where its server listens.
    pub address: SocketAddr,
    /// Its name, and its owner's.
    pub name: String,
}

impl PostgresDatabase {
    /// The URL for its owner.
    pub fn url(&self) -> String {
        self.url_for(&self.name)
    }

    /// The URL for another role. `postgres` is the superuser.
    pub fn url_for(&self, role: &str) -> String {
        format!("postgres://{role}@{}/{}", self.address, self.name)
    }

    /// A new connection for its owner.
    pub async fn connect(&self) -> Client {
        connect_to_postgres(&self.url()).await
    }
}

/// A connection without TLS.
pub async fn connect_to_postgres(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Stands between a node and its PostgreSQL. It can hang, or drop notifications as a pooler does.
pub struct PostgresProxy {
    url: String,
    is_hung: watch::Sender<bool>,
    notifications: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl PostgresProxy {
    /// Listens on a free port.
    pub async fn start(database: &PostgresDatabase, drops_notifications: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let front =
            PostgresDatabase { address: listener.local_addr().unwrap(), ..database.clone() };
        let relay = Relay {
            target: database.address,
            drops_notifications,
            is_hung: watch::Sender::new(false),
            notifications: Arc::default(),
        };
        let (is_hung, notifications) = (relay.is_hung.clone(), relay.notifications.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay.clone().run(client));
            }
        });
        Self { url: front.url() + "?sslmode=disable", is_hung, notifications, task }
    }

    /// The URL for the database's owner.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Holds back all that the server says, with the connections left open.
    pub fn set_hung(&self, is_hung: bool) {
        self.is_hung.send_replace(is_hung);
    }

    /// How many notifications the server has sent.
    pub fn notifications(&self) -> usize {
        self.notifications.load(SeqCst)
    }
}

impl Drop for PostgresProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Clone)]
struct Relay {
    target: SocketAddr,
    drops_notifications: bool,
    is_hung: watch::Sender<bool>,
    notifications: Arc<AtomicUsize>,
}

impl Relay {
    async fn run(self, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((mut from_client, mut to_client), (from_server, mut to_server)) =
            (client.split(), server.split());
        let mut from_server = tokio::io::BufReader::new(from_server);
        let replies = async {
            loop {
                // A message is a letter, a length that counts itself, and the rest.
                let (kind, length) = (from_server.read_u8().await?, from_server.read_u32().await?);
                let mut message = [&[kind][..], &length.to_be_bytes()].concat();
                message.resize(1 + length as usize, 0);
                from_server.read_exact(&mut message[5..]).await?;
                let is_notification = kind == b'A';
                self.notifications.fetch_add(is_notification.into(), SeqCst);
                let _ = self.is_hung.subscribe().wait_for(|is_hung| !is_hung).await;
                if !(is_notification && self.drops_notifications) {
                    to_client.write_all(&message).await?;
                }
            }
        };
        tokio::select! {
            end = tokio::io::copy(&mut from_client, &mut to_server) => end.map(drop),
            end = replies => end,
        }
    }
}
