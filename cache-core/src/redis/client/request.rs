//! Commands, and the fields of a reply.

use redis::{Cmd, FromRedisValue, ParsingError, ToRedisArgs, Value};

pub(crate) struct Script {
    source: &'static str,
    sha: String,
}

impl Script {
    pub(crate) fn new(source: &'static str) -> Self {
        Self { source, sha: redis::Script::new(source).get_hash().to_owned() }
    }

    pub(crate) fn on(&self, key: &str) -> Request {
        self.on_all([key].into_iter())
    }

    pub(crate) fn on_all<'a>(&self, keys: impl ExactSizeIterator<Item = &'a str>) -> Request {
        let mut cmd = Cmd::with_capacity(12 + 3 * keys.len(), 256 * keys.len());
        cmd.arg("EVALSHA").arg(&self.sha).arg(keys.len());
        keys.fold(Request { cmd, source: self.source }, Request::arg)
    }
}

pub(crate) struct Request {
    pub(super) cmd: Cmd,
    source: &'static str,
}

impl Request {
    pub(crate) fn command(name: &str) -> Self {
        Self { cmd: redis::cmd(name), source: "" }
    }

    pub(crate) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        self.cmd.arg(arg);
        self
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

/// A reply that is a list. A field that is missing, or of another type, reads as zero or nothing.
pub(crate) struct Fields(std::vec::IntoIter<Value>);

impl Fields {
    pub(crate) fn number(&mut self) -> u64 {
        match self.0.next() {
            Some(Value::Int(n)) => n.try_into().unwrap_or(0),
            _ => 0,
        }
    }

    pub(crate) fn bytes(&mut self) -> Option<Vec<u8>> {
        match self.0.next()? {
            Value::BulkString(bytes) => Some(bytes),
            _ => None,
        }
    }
}

impl FromRedisValue for Fields {
    fn from_redis_value(reply: Value) -> Result<Self, ParsingError> {
        Ok(Self(reply.into_sequence().unwrap_or_default().into_iter()))
    }
}
