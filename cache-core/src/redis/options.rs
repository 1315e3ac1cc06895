//! Where Redis is, and how to reach it. The options are not `Debug`, since they hold passwords.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::sealed::Sealed;

/// A user, unless it is the URL's, and a password; or why there are none.
type Login = Result<(Option<String>, String), String>;

#[derive(Clone, Default)]
pub(crate) struct ConnectOptions {
    pub(crate) topology: Topology,
    /// Further nodes of a Cluster, or further Sentinels.
    pub(crate) seeds: Vec<String>,
    /// The user and the password that the Sentinels themselves ask for.
    pub(crate) sentinel_auth: Option<(String, String)>,
    /// In PEM.
    pub(crate) ca: Option<Vec<u8>>,
    /// A certificate and its key, in PEM.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
    /// Asked for each connection.
    pub(crate) credentials: Option<Arc<dyn Fn() -> BoxFuture<'static, Login> + Send + Sync>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Topology {
    #[default]
    Standalone,
    Cluster,
    /// With the master's name.
    Sentinel(String),
}

/// What the closure of [`Builder::credentials`](crate::Builder::credentials) may give: a password,
/// a pair of a user and a password, or a `Result` of either.
pub trait Credentials: Sealed<Login> {
    #[doc(hidden)]
    fn into_login(self) -> Login;
}

impl Sealed<Login> for String {}
impl Sealed<Login> for &str {}
impl<User, Password> Sealed<Login> for (User, Password) {}
impl<T, E> Sealed<Login> for Result<T, E> {}

impl Credentials for String {
    fn into_login(self) -> Login {
        Ok((None, self))
    }
}

impl Credentials for &str {
    fn into_login(self) -> Login {
        self.to_owned().into_login()
    }
}

impl<User: Into<String>, Password: Into<String>> Credentials for (User, Password) {
    fn into_login(self) -> Login {
        Ok((Some(self.0.into()), self.1.into()))
    }
}

impl<T: Credentials, E: Display> Credentials for Result<T, E> {
    fn into_login(self) -> Login {
        self.map_err(|error| error.to_string())?.into_login()
    }
}

/// The address of one server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Endpoint {
    /// A server that this one has named. A Cluster leaves out a host name that it does not know.
    pub(crate) fn neighbour(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if matches!(host, "" | "?") => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.into(), port),
        }
    }
}

/// Some of a Cluster's slots, and the servers that have them.
#[derive(PartialEq)]
pub(crate) struct SlotRange {
    pub(crate) slots: RangeInclusive<u16>,
    pub(crate) master: Endpoint,
    pub(crate) replicas: Vec<Endpoint>,
}
