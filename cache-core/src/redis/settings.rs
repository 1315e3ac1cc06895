//! Where Redis is, and how to reach it. Nothing here is `Debug`, since it holds passwords.

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) topology: Topology,
    /// Further nodes of a Cluster, or further Sentinels.
    pub(crate) seeds: Vec<String>,
    /// The user and the password that the Sentinels themselves ask for.
    pub(crate) sentinel_auth: Option<(String, String)>,
    /// In PEM.
    pub(crate) ca: Option<Vec<u8>>,
    /// A certificate and its key, in PEM.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Topology {
    #[default]
    Standalone,
    Cluster,
    /// With the master's name.
    Sentinel(String),
}
