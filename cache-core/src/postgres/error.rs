//! What can go wrong with a feed.

use std::error::Error as _;
use std::sync::Arc;

use tokio_postgres::error::SqlState;

use crate::{ConfigError, RedisError};

/// Why a feed from PostgreSQL cannot be installed, started or caught up. It never holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FeedError {
    /// The URL is not one for PostgreSQL, or asks for something that is not available.
    #[error("bad PostgreSQL URL: {0}")]
    Url(Arc<str>),
    /// The list of tables, or a pattern in it, is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The database has no such table. A view is not one.
    #[error("there is no table `{table}`; write its name in its own case, and without quotes")]
    UnknownTable {
        /// The name as it was given.
        table: String,
    },
    /// A pattern names a column that its table does not have.
    #[error("the table `{table}` has no column `{column}`")]
    UnknownColumn {
        /// The table's name as it was given.
        table: String,
        /// The name between the braces.
        column: String,
    },
    /// A table lacks its triggers, or they are disabled or were made for other patterns.
    #[error("the triggers on `{table}` are missing, disabled or out of date; run `install`")]
    NotInstalled {
        /// The table's name as it was given.
        table: String,
    },
    /// The feed is being read for caches that do not share this backend's invalidations.
    #[error(
        "the feed `{name}` is in use by a process that shares no Redis namespace with this one; \
         put both on Redis, or give each feed a `name` of its own"
    )]
    InUse {
        /// The feed's name.
        name: String,
    },
    /// There is no connection, or it broke or fell silent.
    #[error("PostgreSQL is unreachable: {0}")]
    Unreachable(Arc<str>),
    /// The credentials were refused, or the role lacks a right.
    #[error("PostgreSQL denied access: {0}")]
    Denied(Arc<str>),
    /// PostgreSQL answered with another error.
    #[error("PostgreSQL refused the request: {message}")]
    Refused {
        /// The SQLSTATE, such as `55P03` for a lock that was not granted in time.
        code: Arc<str>,
        /// PostgreSQL's own words.
        message: Arc<str>,
    },
    /// Redis has not confirmed the invalidations. The changes stay in the outbox.
    #[error(transparent)]
    Redis(#[from] RedisError),
    /// The backend was shut down, or the runtime that started the feed has ended.
    #[error("the feed has stopped")]
    Stopped,
}

impl FeedError {
    /// Not a `From`, which would make the client's version a part of this crate's API.
    pub(super) fn from_client(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            return Self::Unreachable(match error.source() {
                Some(cause) => format!("{error}: {cause}").into(),
                None => error.to_string().into(),
            });
        };
        let (code, message) = (refusal.code().code(), refusal.message().into());
        if code.starts_with("28") || *refusal.code() == SqlState::INSUFFICIENT_PRIVILEGE {
            Self::Denied(message)
        } else if code.starts_with("08") || code.starts_with("57P") {
            Self::Unreachable(message)
        } else {
            Self::Refused { code: code.into(), message }
        }
    }

    pub(super) fn silence() -> Self {
        Self::Unreachable("it did not answer in time".into())
    }

    pub(super) fn has_code(&self, state: &SqlState) -> bool {
        matches!(self, Self::Refused { code, .. } if **code == *state.code())
    }
}
