//! TLS, with rustls. It uses the process's crypto provider if there is one, and never installs one.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::socket::Stream;
use crate::redis::ConnectOptions;
use crate::{ConfigError, ConnectError};

pub(super) struct Tls(TlsConnector);

impl Tls {
    pub(super) fn new(options: &ConnectOptions) -> Result<Self, ConnectError> {
        // The parser's own error can quote the key, so it is not passed on.
        let invalid =
            || ConfigError::invalid("tls", "has a certificate or a key that is not valid PEM");
        Ok(Self(Arc::new(config(options).ok_or_else(invalid)?).into()))
    }

    pub(super) async fn connect(&self, host: &str, tcp: TcpStream) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.0.connect(name, tcp).await?))
    }
}

fn config(options: &ConnectOptions) -> Option<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &options.ca {
        Some(pem) => certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let provider = match CryptoProvider::get_default() {
        Some(chosen) => chosen.clone(),
        None => Arc::new(aws_lc_rs::default_provider()),
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .ok()?
        .with_root_certificates(roots);
    let Some((chain, key)) = &options.identity else { return Some(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(certificates(chain)?, PrivateKeyDer::from_pem_slice(key).ok()?)
        .ok()
}

fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    (!all.is_empty()).then_some(all)
}
