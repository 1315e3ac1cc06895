//! The Lua scripts, and requests to run them.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, ToRedisArgs};

pub(crate) struct Script {
    source: &'static str,
    sha: String,
}

macro_rules! scripts {
    ($($name:ident = $file:literal,)*) => {$(
        pub(crate) static $name: LazyLock<Script> = LazyLock::new(|| {
            let source = concat!(include_str!("scripts/prelude.lua"), include_str!($file));
            Script { source, sha: redis::Script::new(source).get_hash().to_owned() }
        });
    )*};
}

scripts! {
    READ = "scripts/read.lua",
    SETTLE = "scripts/settle.lua",
    INVALIDATE = "scripts/invalidate.lua",
    TOKEN = "scripts/token.lua",
    LIMIT = "scripts/limit.lua",
    PRELOAD = "scripts/preload.lua",
}

pub(crate) struct Request {
    pub(super) cmd: Cmd,
    source: &'static str,
}

impl Script {
    pub(crate) fn on(&self, key: &str) -> Request {
        let mut cmd = Cmd::with_capacity(16, 256);
        cmd.arg("EVALSHA").arg(&self.sha).arg(1).arg(key);
        Request { cmd, source: self.source }
    }
}

impl Request {
    pub(crate) fn plain(cmd: Cmd) -> Self {
        Self { cmd, source: "" }
    }

    pub(crate) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        self.cmd.arg(arg);
        self
    }

    pub(crate) fn millis(self, duration: Duration) -> Self {
        self.arg(duration.as_millis() as u64)
    }

    pub(crate) fn hex(self, n: u64) -> Self {
        self.arg(&hex(n)[..])
    }

    /// The same request for a server that does not have the script.
    pub(super) fn with_source(&self) -> Cmd {
        let mut cmd = redis::cmd("EVAL");
        cmd.arg(self.source);
        for arg in self.cmd.args_iter().skip(2) {
            if let redis::Arg::Simple(bytes) = arg {
                cmd.arg(bytes);
            }
        }
        cmd
    }
}

pub(crate) fn hex(n: u64) -> [u8; 16] {
    std::array::from_fn(|at| b"0123456789abcdef"[(n >> (60 - 4 * at)) as usize & 15])
}
