//! What can go wrong. A read never sees any of it, except [`WaitTimeout`].

use std::sync::Arc;

/// Why a write, or an operation on the backend, failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The invalidation applies on this node, and is retried while the process lives. Until it
    /// lands, other nodes may serve the old value.
    #[error("Redis has not confirmed the invalidation, which will be retried: {0}")]
    Unconfirmed(RedisError),
    /// Redis was needed, and failed.
    #[error(transparent)]
    Redis(#[from] RedisError),
    /// The key could not be serialized.
    #[error("the key cannot be encoded: {0}")]
    Key(Arc<str>),
    /// The value could not be serialized, or is too large.
    #[error("the value cannot be stored: {0}")]
    Value(Arc<str>),
    /// The settings are wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A later reload or `clear` overtook this reload, so its result was not published.
    #[error("the reload was overtaken by a later reload or a clear")]
    Superseded,
    /// There is no set to change.
    #[error(transparent)]
    NotLoaded(#[from] NotLoaded),
}

/// Why Redis did not do what was asked. It never holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RedisError {
    /// There is no connection, or it broke.
    #[error("Redis is unreachable: {0}")]
    Unreachable(Arc<str>),
    /// No reply came within `redis_timeout`.
    #[error("Redis did not answer in time")]
    Timeout,
    /// The credentials were refused, or the user lacks a right.
    #[error("Redis denied access: {0}")]
    Denied(Arc<str>),
    /// Redis answered with an error, such as being out of memory.
    #[error("Redis refused the request: {0}")]
    Refused(Arc<str>),
    /// The backend was shut down.
    #[error("the backend was shut down")]
    ShutDown,
}

impl RedisError {
    /// Whether Redis answered and said no, so that asking again will not help.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Denied(_) | Self::Refused(_))
    }
}

/// A setting that cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A value is out of range, or contradicts another.
    #[error("`{option}` {problem}")]
    Invalid {
        /// The setting's name.
        option: &'static str,
        /// What is wrong with it, and what would be right.
        problem: String,
    },
    /// The name is taken by a cache of another function, type or policy.
    #[error("two different caches are called `{name}`; give one of them another name")]
    NameTaken {
        /// The contested name.
        name: String,
    },
}

impl ConfigError {
    pub(crate) fn invalid(option: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { option, problem: problem.into() }
    }
}

/// Why [`Backend::connect`](crate::Backend::connect) failed. An unreachable server is no failure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The URL is not one for Redis.
    #[error("bad Redis URL ({0}); the form is redis://[user:password@]host[:port][/database]")]
    Url(Arc<str>),
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The config file is wrong.
    #[cfg(feature = "config")]
    #[error(transparent)]
    File(#[from] crate::FileError),
    /// Redis refused the credentials, or the user lacks a right.
    #[error(transparent)]
    Redis(#[from] RedisError),
}

/// Why [`Backend::install`](crate::Backend::install) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InstallError {
    /// There is an installed backend already.
    #[error("a backend is installed already")]
    AlreadyInstalled,
    /// Something has taken the in-process default, and would stay on it.
    #[error("`{name}` was used before a backend was installed; call `install` first in `main`")]
    AlreadyUsed {
        /// The cache or limiter that came first.
        name: String,
    },
}

/// Under the `lock` strategy, another caller was still loading when `wait` ran out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("timed out waiting for another caller's load")]
pub struct WaitTimeout;

/// No node has loaded the preloaded data, or this node cannot reach it yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("the preloaded data has not been loaded")]
pub struct NotLoaded;

/// Why preloaded data was not replaced. The snapshot before it stays current.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError<E> {
    /// The loader failed.
    #[error(transparent)]
    Origin(E),
    /// The result could not be published.
    #[error(transparent)]
    Backend(#[from] Error),
}
