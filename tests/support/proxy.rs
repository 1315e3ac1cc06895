//! Stands between one node and its Redis, records commands, and holds, cuts or repeats them.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinHandle, JoinSet};

/// A command's words.
#[derive(Clone, Debug)]
pub struct Command(pub Vec<Vec<u8>>);

impl Command {
    /// Whether one of its words is this.
    pub fn has(&self, word: &str) -> bool {
        self.0.iter().any(|its| its == word.as_bytes())
    }

    /// Whether its first operation on an entry starts with this letter, as `entry.lua` has them.
    pub fn is_entry_operation(&self, letter: u8) -> bool {
        self.0[0].starts_with(b"EVAL")
            && self.0.get(4).is_some_and(|head| head.starts_with(&[letter, 0, 0, 0, 0]))
    }

    /// Whether it runs a script. A script's second sending, with its source, does not count.
    pub fn is_script(&self) -> bool {
        self.0[0] == b"EVALSHA"
    }

    /// Whether it is an invalidation, whose first argument is the channel of notices.
    pub fn is_invalidation(&self) -> bool {
        self.0[0].starts_with(b"EVAL")
            && self.0.get(4).is_some_and(|word| word.ends_with(b":notices/0"))
    }

    fn bytes(&self) -> Vec<u8> {
        redis::pack_command(&self.0)
    }
}

/// What becomes of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It reaches Redis.
    Pass,
    /// It does not, and gets an error.
    Refuse,
    /// It does not, and the connection closes.
    CutBefore,
    /// It does, and the connection closes before the reply.
    CutAfter,
    /// It reaches Redis under another name.
    Rename(&'static str),
    /// It waits, as do those behind it.
    Delay(Duration),
    /// It passes, and a copy arrives this much later on another connection.
    Repeat(Duration),
}

/// A direction of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Commands to Redis.
    Requests,
    /// Their replies.
    Replies,
    /// Messages to a subscriber.
    Notices,
}

type Rule = Box<dyn FnMut(&Command) -> Fate + Send>;

struct Shared {
    target: SocketAddr,
    rule: Mutex<Rule>,
    log: Mutex<Vec<Command>>,
    paused: watch::Sender<[bool; 3]>,
    held: [AtomicUsize; 3],
    flush: [Notify; 3],
    /// For the other connections, and for subscribers.
    cut: [Notify; 2],
}

/// Stops when it is dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Listens on a free port, and passes everything on to `target`.
    pub async fn start(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shared = Arc::new(Shared {
            target,
            rule: Mutex::new(Box::new(|_| Fate::Pass)),
            log: Mutex::default(),
            paused: watch::Sender::default(),
            held: Default::default(),
            flush: Default::default(),
            cut: Default::default(),
        });
        let (address, state) = (listener.local_addr().unwrap(), shared.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(state.clone().relay(client));
            }
        });
        Self { address, shared, task }
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// Decides the fate of each command from now on.
    pub fn rule(&self, rule: impl FnMut(&Command) -> Fate + Send + 'static) {
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    /// Holds back a lane, with the connections left open.
    pub fn pause(&self, lane: Lane) {
        self.shared.paused.send_modify(|paused| paused[lane as usize] = true);
    }

    /// Whether anything is being held back in a lane.
    pub fn is_holding(&self, lane: Lane) -> bool {
        self.shared.held[lane as usize].load(SeqCst) > 0
    }

    /// Lets out what a paused lane holds at this moment.
    pub fn flush(&self, lane: Lane) {
        self.shared.flush[lane as usize].notify_waiters();
    }

    /// Lets everything pass again.
    pub fn heal(&self) {
        self.rule(|_| Fate::Pass);
        self.shared.paused.send_replace([false; 3]);
    }

    /// Closes the connections that carry a lane.
    pub fn cut(&self, lane: Lane) {
        self.shared.cut[usize::from(lane == Lane::Notices)].notify_waiters();
    }

    /// Closes every connection, and each new one, until [`heal`](Self::heal).
    pub fn isolate(&self) {
        self.rule(|_| Fate::CutBefore);
        self.cut(Lane::Requests);
        self.cut(Lane::Notices);
    }

    /// The commands since the last call.
    pub fn take_log(&self) -> Vec<Command> {
        std::mem::take(&mut self.shared.log.lock().unwrap())
    }

    /// How many scripts were run since the log was last taken.
    pub fn take_script_count(&self) -> usize {
        self.take_log().iter().filter(|command| command.is_script()).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    async fn relay(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let (subscribed, doomed) = (AtomicBool::new(false), AtomicBool::new(false));
        let requests = async {
            let mut from_client = BufReader::new(from_client);
            loop {
                let mut command = read_command(&mut from_client).await?;
                subscribed.fetch_or(command.has("SUBSCRIBE"), SeqCst);
                self.open(Lane::Requests).await;
                self.log.lock().unwrap().push(command.clone());
                let fate = self.rule.lock().unwrap()(&command);
                match fate {
                    Fate::Pass => {}
                    Fate::Refuse => command = Command(vec![b"REFUSED".into()]),
                    Fate::Rename(name) => command.0[0] = name.into(),
                    Fate::CutBefore => return Ok(()),
                    Fate::CutAfter => doomed.store(true, SeqCst),
                    Fate::Delay(delay) => tokio::time::sleep(delay).await,
                    Fate::Repeat(delay) => {
                        drop(tokio::spawn(send_later(self.target, command.bytes(), delay)))
                    }
                }
                to_server.write_all(&command.bytes()).await?;
            }
        };
        let replies = async {
            let mut buffer = vec![0; 64 << 10];
            loop {
                from_server.peek(&mut [0]).await?;
                self.open(if subscribed.load(SeqCst) { Lane::Notices } else { Lane::Replies })
                    .await;
                let read = from_server.read(&mut buffer).await?;
                if read == 0 || doomed.load(SeqCst) {
                    return Ok(());
                }
                to_client.write_all(&buffer[..read]).await?;
            }
        };
        let cut = async |subscribers: bool| loop {
            self.cut[usize::from(subscribers)].notified().await;
            if subscribed.load(SeqCst) == subscribers {
                return Ok(());
            }
        };
        tokio::select! {
            biased;
            end = cut(false) => end,
            end = cut(true) => end,
            end = requests => end,
            end = replies => end,
        }
    }

    async fn open(&self, lane: Lane) {
        if self.paused.borrow()[lane as usize] {
            self.held[lane as usize].fetch_add(1, SeqCst);
            let mut paused = self.paused.subscribe();
            tokio::select! {
                _ = paused.wait_for(|paused| !paused[lane as usize]) => {}
                () = self.flush[lane as usize].notified() => {}
            }
            self.held[lane as usize].store(0, SeqCst);
        }
    }
}

async fn send_later(target: SocketAddr, bytes: Vec<u8>, delay: Duration) -> io::Result<u8> {
    tokio::time::sleep(delay).await;
    let mut server = TcpStream::connect(target).await?;
    server.write_all(&bytes).await?;
    server.read_u8().await
}

async fn read_command(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Command> {
    let mut words = Vec::new();
    for _ in 0..read_length(input).await? {
        let mut word = vec![0; read_length(input).await? + 2];
        input.read_exact(&mut word).await?;
        word.truncate(word.len() - 2);
        words.push(word);
    }
    Ok(Command(words))
}

async fn read_length(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<usize> {
    let mut line = String::new();
    input.read_line(&mut line).await?;
    line.get(1..)
        .and_then(|digits| digits.trim().parse().ok())
        .ok_or(io::ErrorKind::UnexpectedEof.into())
}
