//! Stands in for `tls.rs` without the `tls` feature.

pub(super) use tokio_postgres::NoTls as Tls;
use tokio_postgres::config::SslMode;

use super::FeedError;
use super::url::TlsFiles;

pub(super) fn connector(mode: SslMode, files: &TlsFiles) -> Result<Tls, FeedError> {
    if mode == SslMode::Disable || (mode == SslMode::Prefer && *files == TlsFiles::default()) {
        return Ok(Tls);
    }
    Err(FeedError::Url("it asks for TLS, which needs the `tls` feature of cache-core".into()))
}
