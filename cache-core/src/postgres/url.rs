//! Reads a URL, or `key=value` pairs, as other drivers take them.

use std::error::Error as _;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::TargetSessionAttrs;

use super::FeedError;

/// The PEM files that a URL names.
#[derive(Debug, Default, PartialEq)]
pub(super) struct TlsFiles {
    pub(super) ca: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
}

pub(super) fn parse(url: &str) -> Result<(Config, TlsFiles), FeedError> {
    let url = url.trim();
    let mut files = TlsFiles::default();
    let rest = if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        take_tls_options(url, " ", &mut files)
    } else if let Some((address, query)) = url.rsplit_once('?') {
        format!("{address}?{}", take_tls_options(query, "&", &mut files))
    } else {
        url.to_owned()
    };
    let mut config: Config = rest.parse().map_err(describe)?;
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        return Err(FeedError::Url("it names no host".into()));
    }
    if config.get_application_name().is_none() {
        config.application_name("cache feed");
    }
    // Of several hosts, this picks the primary.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    Ok((config, files))
}

/// Leaves the options that the client knows.
fn take_tls_options(options: &str, separator: &str, files: &mut TlsFiles) -> String {
    let path = |text: &str| PathBuf::from(&*percent_decode_str(text).decode_utf8_lossy());
    let mut rest = Vec::new();
    for option in options.split(separator) {
        match option.split_once('=') {
            // `require` checks the certificate and its name here.
            Some(("sslmode", "verify-ca" | "verify-full")) => rest.push("sslmode=require"),
            Some(("sslrootcert", "system")) => rest.push("sslmode=require"),
            Some(("sslrootcert", file)) => files.ca = Some(path(file)),
            Some(("sslcert", file)) => files.certificate = Some(path(file)),
            Some(("sslkey", file)) => files.key = Some(path(file)),
            _ => rest.push(option),
        }
    }
    rest.join(separator)
}

/// Most of the parser's own errors quote the text, which may be a part of the password.
fn describe(error: tokio_postgres::Error) -> FeedError {
    let cause = error.source().map(ToString::to_string).unwrap_or_default();
    FeedError::Url(if cause.starts_with("invalid value for option") {
        cause.into()
    } else if cause.starts_with("unknown option") {
        "it has an option that tokio-postgres does not know".into()
    } else {
        "the form is postgres://user[:password]@host[:port]/database".into()
    })
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::SslMode;

    use super::*;

    #[test]
    fn tls_options_are_taken_from_both_forms() {
        for url in [
            " postgres://app:a%20b@db/shop?sslrootcert=%2Fca.pem&sslmode=verify-full\n",
            "host=db user=app password='a b' sslmode=verify-ca sslrootcert=/ca.pem dbname=shop",
        ] {
            let (config, files) = parse(url).unwrap();
            assert_eq!(files, TlsFiles { ca: Some("/ca.pem".into()), ..TlsFiles::default() });
            assert_eq!(config.get_ssl_mode(), SslMode::Require);
            assert_eq!(config.get_password(), Some(&b"a b"[..]));
            assert_eq!(config.get_dbname(), Some("shop"));
        }
    }
}
