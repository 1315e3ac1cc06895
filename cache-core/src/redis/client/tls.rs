//! Gives each kind of client the user's certificates. Without the `tls` feature there are none.

use redis::cluster::ClusterClientBuilder;
use redis::sentinel::SentinelClientBuilder;
use redis::{Client, ConnectionInfo, RedisResult};

use crate::redis::Settings;

#[cfg(feature = "tls")]
pub(super) struct Tls(Option<redis::TlsCertificates>);

#[cfg(feature = "tls")]
impl Tls {
    pub(super) fn new(settings: &Settings, is_used: bool) -> Self {
        if is_used {
            // rustls panics if it has to choose. This fails if the application has chosen already.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let identity = settings.identity.clone();
        Self((settings.ca.is_some() || identity.is_some()).then(|| redis::TlsCertificates {
            root_cert: settings.ca.clone(),
            client_tls: identity.map(|(client_cert, client_key)| redis::ClientTlsConfig {
                client_cert,
                client_key,
            }),
        }))
    }

    pub(super) fn client(&self, info: ConnectionInfo) -> RedisResult<Client> {
        match self.0.clone() {
            Some(certificates) => Client::build_with_tls(info, certificates),
            None => Client::open(info),
        }
    }

    pub(super) fn cluster(&self, builder: ClusterClientBuilder) -> ClusterClientBuilder {
        self.0.iter().cloned().fold(builder, ClusterClientBuilder::certs)
    }

    pub(super) fn sentinel(&self, builder: SentinelClientBuilder) -> SentinelClientBuilder {
        self.0.iter().fold(builder, |builder, certificates| {
            builder
                .set_client_to_redis_certificates(certificates.clone())
                .set_client_to_sentinel_certificates(certificates.clone())
        })
    }
}

#[cfg(not(feature = "tls"))]
pub(super) struct Tls;

#[cfg(not(feature = "tls"))]
impl Tls {
    pub(super) fn new(_: &Settings, _: bool) -> Self {
        Self
    }

    pub(super) fn client(&self, info: ConnectionInfo) -> RedisResult<Client> {
        Client::open(info)
    }

    pub(super) fn cluster(&self, builder: ClusterClientBuilder) -> ClusterClientBuilder {
        builder
    }

    pub(super) fn sentinel(&self, builder: SentinelClientBuilder) -> SentinelClientBuilder {
        builder
    }
}
