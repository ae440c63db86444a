//! TLS with libpq's `sslmode`s and default files.

use super::conninfo::{Server, StoreAddress};
use crate::error::{Error, Result};
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use postgres_openssl::{TlsConnector, TlsStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::TlsConnect;

/// Which certificates may vouch for the server.
#[derive(Clone)]
enum Roots {
    Unchecked,
    System,
    File(PathBuf),
}

/// How to secure a connection to one server.
#[derive(Clone)]
pub struct Tls {
    pub mode: SslMode,
    host: String,
    checks_host: bool,
    roots: Roots,
    /// A file of revocation lists, and a folder of them.
    revoked: [Option<PathBuf>; 2],
    /// The oldest and the newest.
    versions: [Option<SslVersion>; 2],
    sends_name: bool,
    /// Set once the server has agreed to TLS.
    pub was_tried: Arc<AtomicBool>,
    certificate: Option<(PathBuf, PathBuf)>,
}

fn version(address: &StoreAddress, key: &str) -> Result<Option<SslVersion>> {
    let parse = |name: &str| match name.to_ascii_lowercase().as_str() {
        "tlsv1" => Ok(SslVersion::TLS1),
        "tlsv1.1" => Ok(SslVersion::TLS1_1),
        "tlsv1.2" => Ok(SslVersion::TLS1_2),
        "tlsv1.3" => Ok(SslVersion::TLS1_3),
        _ => Err(Error::usage(format!("invalid {key} {name:?}"))),
    };
    address.get(key).map(parse).transpose()
}

impl Tls {
    pub fn new(address: &StoreAddress, server: &Server) -> Result<Self> {
        let file = |key: &str, default: &str| {
            address.get(key).map(PathBuf::from).or(address.in_home(default).filter(|path| path.exists()))
        };
        let roots = match file("sslrootcert", ".postgresql/root.crt") {
            Some(path) if path == Path::new("system") => Roots::System,
            path => path.map_or(Roots::Unchecked, Roots::File),
        };
        let name =
            address.get("sslmode").unwrap_or(if matches!(roots, Roots::System) { "verify-full" } else { "prefer" });
        let mode = match (name, &roots) {
            _ if server.address.as_ref().unwrap_or(&server.host).starts_with('/') => SslMode::Disable,
            ("verify-ca" | "verify-full", Roots::Unchecked) => {
                return Err(Error::usage(format!("sslmode={name} needs a root certificate"))
                    .with_hint("Set sslrootcert to a file or to \"system\", or create ~/.postgresql/root.crt."));
            }
            ("verify-full", _) => SslMode::Require,
            (_, Roots::System) => return Err(Error::usage("sslrootcert=system needs sslmode=verify-full")),
            ("require" | "verify-ca", _) => SslMode::Require,
            ("prefer", _) => SslMode::Prefer,
            ("allow" | "disable", _) => SslMode::Disable,
            _ => return Err(Error::usage(format!("invalid sslmode {name:?}"))),
        };
        let certificate =
            match (file("sslcert", ".postgresql/postgresql.crt"), file("sslkey", ".postgresql/postgresql.key")) {
                (Some(_), None) => return Err(Error::usage("sslcert needs sslkey")),
                (certificate, key) => certificate.zip(key),
            };
        let lists = address.get("sslcrldir").map(PathBuf::from);
        let list = address.get("sslcrl").map(PathBuf::from);
        let list = if lists.is_some() { list } else { file("sslcrl", ".postgresql/root.crl") };
        if lists.is_some() && matches!(roots, Roots::System) {
            return Err(Error::usage("sslcrldir cannot be used with sslrootcert=system"));
        }
        Ok(Self {
            mode,
            host: server.host.clone(),
            checks_host: name == "verify-full",
            roots,
            revoked: [list, lists],
            versions: [
                version(address, "ssl_min_protocol_version")?.or(Some(SslVersion::TLS1_2)),
                version(address, "ssl_max_protocol_version")?,
            ],
            sends_name: address.get("sslsni").is_none_or(|value| value.starts_with('1')),
            was_tried: Arc::default(),
            certificate,
        })
    }

    fn trusted(&self, roots: &Path) -> Result<X509Store> {
        let name =
            |path: &Path| path.to_str().map(str::to_owned).ok_or_else(|| Error::file(path, "its name is not UTF-8"));
        let mut store = X509StoreBuilder::new()?;
        let lookup = store.add_lookup(X509Lookup::file())?;
        lookup
            .load_cert_file(name(roots)?, SslFiletype::PEM)
            .map_err(|_| Error::file(roots, "no certificate was found"))?;
        if let [Some(list), _] = &self.revoked {
            lookup
                .load_crl_file(name(list)?, SslFiletype::PEM)
                .map_err(|_| Error::file(list, "no revocation list was found"))?;
        }
        if let [_, Some(folder)] = &self.revoked {
            store.add_lookup(X509Lookup::hash_dir())?.add_dir(&name(folder)?, SslFiletype::PEM)?;
        }
        if self.revoked.iter().any(Option::is_some) {
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        Ok(store.build())
    }

    fn connector(&self) -> Result<TlsConnector> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        builder.set_min_proto_version(self.versions[0])?;
        builder.set_max_proto_version(self.versions[1])?;
        postgres_openssl::set_postgresql_alpn(&mut builder)?;
        match &self.roots {
            Roots::Unchecked => builder.set_verify(SslVerifyMode::NONE),
            Roots::System => {}
            Roots::File(roots) => builder.set_cert_store(self.trusted(roots)?),
        }
        if let Some((certificate, key)) = &self.certificate {
            // Root may let a group read its key.
            if key.metadata().is_ok_and(|file| file.mode() & if file.uid() == 0 { 0o037 } else { 0o077 } != 0) {
                return Err(Error::file(key, "other users of this machine have access to it"));
            }
            builder.set_certificate_chain_file(certificate).map_err(|cause| Error::file(certificate, cause))?;
            builder.set_private_key_file(key, SslFiletype::PEM).map_err(|cause| Error::file(key, cause))?;
        }
        let configured = builder.build().configure()?.use_server_name_indication(self.sends_name);
        Ok(TlsConnector::new(configured.verify_hostname(self.checks_host), &self.host))
    }
}

/// OpenSSL is set up only once the server agrees to TLS, since that takes longer than a query.
impl<S: AsyncRead + AsyncWrite + Unpin + Send + Sync + std::fmt::Debug + 'static> TlsConnect<S> for Tls {
    type Stream = TlsStream<S>;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Stream, Self::Error>> + Send>>;

    fn connect(self, stream: S) -> Self::Future {
        self.was_tried.store(true, Relaxed);
        Box::pin(async move { self.connector()?.connect(stream).await })
    }
}
