//! Requests to `limit.lua`, and its replies.

use std::time::{Duration, SystemTime};

use super::claim::{Claim, Terms};
use super::{Holder, PermitId, Usage};
use crate::RedisError;
use crate::redis::Remote;
use crate::redis::script::{LIMIT, Request, hex};

/// The letters that the script knows.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Op {
    Take = b't',
    Wait = b'w',
    Renew = b'n',
    Release = b'x',
    /// Also gives up a place in the queue.
    Withdraw = b'y',
    Revoke = b'r',
    SetMax = b's',
    ResetMax = b'c',
    List = b'l',
}

pub(super) struct Reply {
    pub(super) answers: Vec<u8>,
    /// While anyone is queued, the time until a permit expires unless it is renewed.
    pub(super) next_expiry: Option<Duration>,
    pub(super) usage: Usage,
    /// Each with the name that the script knows it by.
    pub(super) holders: Vec<(Holder, Vec<u8>)>,
}

pub(super) fn name_of(claim: &Claim, node: u64) -> Vec<u8> {
    let requested = claim.requested_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    [
        &hex(claim.id.0)[..],
        &hex(node),
        &hex(requested.as_millis() as u64)[4..],
        claim.label.as_bytes(),
    ]
    .concat()
}

pub(super) fn request(remote: &Remote, key: &str, terms: Terms, ops: &[(Op, Vec<u8>)]) -> Request {
    let letters: Vec<u8> = ops.iter().map(|(op, _)| *op as u8).collect();
    let request = LIMIT
        .on(key)
        .arg(terms.max)
        .millis(terms.lease)
        .arg(terms.max_queue)
        .arg(&remote.names.notices)
        .arg(letters);
    ops.iter().fold(request, |request, (_, argument)| request.arg(&argument[..]))
}

pub(super) async fn run(
    remote: &Remote,
    key: &str,
    terms: Terms,
    ops: &[(Op, Vec<u8>)],
) -> Result<Reply, RedisError> {
    type Fields = (Vec<u8>, i64, u32, usize, usize, Vec<(Vec<u8>, u64)>, bool);
    let (answers, next_expiry, limit, in_use, queued, holders, is_overridden): Fields =
        remote.link.run(&request(remote, key, terms, ops)).await?;
    Ok(Reply {
        answers,
        next_expiry: next_expiry.try_into().ok().map(Duration::from_millis),
        usage: Usage { limit, limit_in_code: terms.max, is_overridden, in_use, queued },
        holders: holders
            .iter()
            .filter_map(|(member, left)| holder(member.get(1..)?, *left))
            .collect(),
    })
}

fn holder(name: &[u8], millis_left: u64) -> Option<(Holder, Vec<u8>)> {
    let text = str::from_utf8(name).ok()?;
    let requested = u64::from_str_radix(text.get(32..44)?, 16).ok()?;
    let holder = Holder {
        id: text.get(..16)?.parse::<PermitId>().ok()?,
        node: Some(text.get(16..32)?.into()),
        label: text.get(44..)?.into(),
        requested_at: SystemTime::UNIX_EPOCH + Duration::from_millis(requested),
        expires_in: Duration::from_millis(millis_left),
    };
    Some((holder, name.to_vec()))
}
