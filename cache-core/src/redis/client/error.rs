//! What an error from Redis means for the backend.

use redis::ErrorKind;

use crate::RedisError;

/// These go by the text. An error from inside a script arrives as a plain `ERR` on Redis 6.2, and
/// one from TLS or from a Cluster's first connection as an I/O error.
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
    let mentions = |words: &[&str]| words.iter().any(|word| text.contains(word));
    match error.kind() {
        kind if kind == ErrorKind::AuthenticationFailed || mentions(DENIALS) => {
            RedisError::Denied(text.into())
        }
        _ if mentions(&["cluster support disabled"]) => RedisError::Refused(
            "the server is not in a Cluster; remove the `cluster` option".into(),
        ),
        ErrorKind::InvalidClientConfig => RedisError::Refused(text.into()),
        _ if error.code().is_none() || mentions(OUTAGES) => RedisError::Unreachable(text.into()),
        _ => RedisError::Refused(text.into()),
    }
}
