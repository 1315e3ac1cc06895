//! A network path with a latency and a bandwidth, which all its connections share.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

struct Path {
    round_trip: Duration,
    bytes_per_second: f64,
    /// When the wire is next free.
    busy_until: Instant,
}

/// Stops when it is dropped.
pub struct SlowLink {
    address: SocketAddr,
    path: Arc<Mutex<Path>>,
    task: JoinHandle<()>,
}

impl SlowLink {
    /// Listens on a free port, and passes everything on to `target`, at first without a delay.
    pub async fn start(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let path = Arc::new(Mutex::new(Path {
            round_trip: Duration::ZERO,
            bytes_per_second: f64::INFINITY,
            busy_until: Instant::now(),
        }));
        let (address, shared) = (listener.local_addr().unwrap(), path.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, shared.clone()));
            }
        });
        Self { address, path, task }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// Changes the path from now on.
    pub fn set(&self, round_trip: Duration, megabits_per_second: f64) {
        let mut path = self.path.lock().unwrap();
        (path.round_trip, path.bytes_per_second) = (round_trip, megabits_per_second * 125_000.0);
    }
}

impl Drop for SlowLink {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(
    mut client: TcpStream,
    target: SocketAddr,
    path: Arc<Mutex<Path>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::select! {
        end = carry(from_client, to_server, &path) => end,
        end = carry(from_server, to_client, &path) => end,
    }
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    path: &Mutex<Path>,
) -> io::Result<()> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let read = async {
        let mut buffer = vec![0; 256 << 10];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let (sent, one_way) = {
                let mut path = path.lock().unwrap();
                path.busy_until = path.busy_until.max(Instant::now())
                    + Duration::from_secs_f64(length as f64 / path.bytes_per_second);
                (path.busy_until, path.round_trip / 2)
            };
            let _ = sender.send((sent + one_way, buffer[..length].to_vec()));
            if sent > Instant::now() + Duration::from_millis(2) {
                sleep_until(sent - Duration::from_millis(2)).await;
            }
        }
        Ok(())
    };
    let write = async {
        while let Some((arrival, bytes)) = receiver.recv().await {
            // Even a timer that is due waits for the next millisecond.
            if arrival > Instant::now() {
                sleep_until(arrival).await;
            }
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::select! {
        end = read => end,
        end = write => end,
    }
}
