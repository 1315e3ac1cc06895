//! What an error from Redis means for the backend.

use redis::ErrorKind;

use crate::RedisError;

/// These go by the text. An error from inside a script arrives as a plain `ERR` on Redis 6.2, and
/// one from TLS as an I/O error.
const DENIALS: &[&str] = &[
    "NOAUTH",
    "WRONGPASS",
    "NOPERM",
    "no permissions",
    "user executing the script",
    "ACL failure",
    "authentication failed",
    "invalid peer certificate",
    "received fatal alert",
];
const OUTAGES: &[&str] = &[
    "MISCONF",
    "NOREPLICAS",
    "READONLY",
    "LOADING",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "BUSY ",
    "max number of clients",
];

pub(super) fn classify(error: redis::RedisError) -> RedisError {
    let text = match error.code() {
        // An unknown command is echoed with its arguments, which may be a password or a value.
        Some(code) => {
            let detail = error.detail().unwrap_or_default();
            format!("{code} {}", detail.split(", with args").next().unwrap_or(detail))
        }
        None => error.to_string(),
    };
    match error.kind() {
        ErrorKind::AuthenticationFailed => RedisError::Denied(text.into()),
        ErrorKind::InvalidClientConfig => RedisError::Refused(text.into()),
        _ => by_text(&text, error.code().is_some()),
    }
}

/// For an error that a script caught.
pub(crate) fn from_script(text: &str) -> RedisError {
    by_text(text, true)
}

fn by_text(text: &str, is_reply: bool) -> RedisError {
    let mentions = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if mentions(DENIALS) {
        RedisError::Denied(text.into())
    } else if mentions(&["cluster support disabled"]) {
        RedisError::Refused("the server is not in a Cluster; remove the `cluster` option".into())
    } else if !is_reply || mentions(OUTAGES) {
        RedisError::Unreachable(text.into())
    } else {
        RedisError::Refused(text.into())
    }
}
