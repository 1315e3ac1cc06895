//! The Lua scripts, and their arguments.

use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use super::client::Request;
use super::client::Script;

macro_rules! script {
    ($file:literal) => {
        LazyLock::new(|| {
            Script::new(concat!(include_str!("scripts/prelude.lua"), include_str!($file)))
        })
    };
    ($file:literal, announces) => {
        LazyLock::new(|| {
            Script::new(concat!(
                include_str!("scripts/prelude.lua"),
                "local reply, notices\n",
                include_str!($file),
                include_str!("scripts/announce.lua"),
            ))
        })
    };
}

pub(super) static PROBE: LazyLock<Script> = script!("scripts/probe.lua");
pub(super) static ENTRY: LazyLock<Script> = script!("scripts/entry.lua", announces);
pub(crate) static HISTORY: LazyLock<Script> = script!("scripts/history.lua");
pub(crate) static MEMBERS: LazyLock<Script> = script!("scripts/members.lua");
pub(crate) static POST: LazyLock<Script> = script!("scripts/post.lua");
pub(crate) static SWITCHES: LazyLock<Script> = script!("scripts/switches.lua", announces);
pub(crate) static INVALIDATE: LazyLock<Script> = script!("scripts/invalidate.lua", announces);
pub(super) static PATTERN: LazyLock<Script> = script!("scripts/pattern.lua", announces);
pub(crate) static LIMIT: LazyLock<Script> = script!("scripts/limit.lua", announces);
pub(crate) static RATE: LazyLock<Script> = script!("scripts/rate.lua");
pub(crate) static HOLDERS: LazyLock<Script> = script!("scripts/holders.lua", announces);
pub(crate) static CHANGES: LazyLock<Script> = script!("scripts/changes.lua", announces);
pub(crate) static PRELOAD: LazyLock<Script> = script!("scripts/preload.lua", announces);

impl Request {
    pub(crate) fn millis(self, duration: Duration) -> Self {
        self.arg(duration.as_millis() as u64)
    }
}

pub(crate) fn hex(n: u64) -> [u8; 16] {
    std::array::from_fn(|at| b"0123456789abcdef"[(n >> (60 - 4 * at)) as usize & 15])
}
