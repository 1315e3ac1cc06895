//! TLS, with rustls. It uses the process's crypto provider if there is one, and never installs one.

use std::path::Path;
use std::sync::Arc;

use tokio_postgres::config::SslMode;
pub(super) use tokio_postgres_rustls::MakeRustlsConnect as Tls;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::FeedError;
use super::url::TlsFiles;

pub(super) fn connector(mode: SslMode, files: &TlsFiles) -> Result<Tls, FeedError> {
    let provider = match CryptoProvider::get_default() {
        Some(chosen) => chosen.clone(),
        None => Arc::new(aws_lc_rs::default_provider()),
    };
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| FeedError::Url(format!("TLS cannot be set up: {error}").into()))?;

    let builder = if mode == SslMode::Require || files.ca.is_some() {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &files.ca {
            Some(file) => certificates(file, "sslrootcert")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        builder.with_root_certificates(roots)
    } else {
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer(algorithms)))
    };

    let mut config = match (&files.certificate, &files.key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(chain), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|_| unusable("sslkey"))?;
            builder
                .with_client_auth_cert(certificates(chain, "sslcert")?, key)
                .map_err(|_| unusable("sslkey"))?
        }
        _ => return Err(FeedError::Url("`sslcert` and `sslkey` go together".into())),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Tls::new(config))
}

fn certificates(file: &Path, option: &str) -> Result<Vec<CertificateDer<'static>>, FeedError> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(all) if !all.is_empty() => Ok(all),
        _ => Err(unusable(option)),
    }
}

/// The parser's own error can quote a key, so it is not passed on.
fn unusable(option: &str) -> FeedError {
    FeedError::Url(format!("the file in `{option}` cannot be read, or is not valid PEM").into())
}

/// For `sslmode=prefer`. That mode would go on without TLS if the server said so, and so a check of
/// the certificate would protect nothing. It would only refuse servers that libpq accepts.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
