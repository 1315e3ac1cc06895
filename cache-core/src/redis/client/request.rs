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
        keys.fold(Request { cmd, source: Some(self.source) }, Request::arg)
    }
}

#[derive(Clone)]
pub(crate) struct Request {
    pub(super) cmd: Cmd,
    /// The script's text, unless it is a plain command.
    source: Option<&'static str>,
}

/// The slot of a Cluster that has this key.
pub(crate) fn slot_of(key: &[u8]) -> u16 {
    let hash_tag = || {
        let rest = &key[key.iter().position(|byte| *byte == b'{')? + 1..];
        Some(&rest[..rest.iter().position(|byte| *byte == b'}')?]).filter(|tag| !tag.is_empty())
    };
    crc16::State::<crc16::XMODEM>::calculate(hash_tag().unwrap_or(key)) % 16_384
}

impl Request {
    /// A command whose first argument, if it is to be routed, is its key.
    pub(crate) fn command(name: &str) -> Self {
        Self { cmd: redis::cmd(name), source: None }
    }

    pub(crate) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        self.cmd.arg(arg);
        self
    }

    pub(crate) fn first_key(&self) -> &[u8] {
        match self.cmd.args_iter().nth(if self.source.is_some() { 3 } else { 1 }) {
            Some(redis::Arg::Simple(key)) => key,
            _ => &[],
        }
    }

    /// The same request for a server that does not have the script.
    pub(super) fn with_source(&self) -> Cmd {
        let mut cmd = redis::cmd("EVAL");
        cmd.arg(self.source.unwrap_or_default());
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
