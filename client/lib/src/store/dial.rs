//! Opens a connection to the first server of an address that takes one.

use super::connection::{Meter, Metered, Socket, describe, from_driver};
use super::conninfo::{self, Server, StoreAddress};
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use postgres_openssl::{TlsConnector, TlsStream};
use rustix::net::sockopt;
use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::{ChannelBinding, Config, SslMode};
use tokio_postgres::tls::TlsConnect;

const WAKING_PAUSE: Duration = Duration::from_millis(200);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// An open connection. A task on the current runtime drives it.
pub struct Dialed {
    pub client: Arc<tokio_postgres::Client>,
    pub meter: Arc<Meter>,
    server: Server,
    tls: Tls,
}

impl Dialed {
    /// Asks the server to stop the running statement.
    pub async fn cancel(&self) {
        if let Ok(socket) = open_socket(&StoreAddress::default(), &self.server).await {
            let socket = Metered { socket, meter: Arc::default() };
            // Whether it arrives or not, the connection is closed next.
            let _ = self.client.cancel_token().cancel_query_raw(socket, self.tls.clone()).await;
        }
    }
}

async fn open_socket(address: &StoreAddress, server: &Server) -> io::Result<Box<dyn Socket>> {
    let host = server.address.as_ref().unwrap_or(&server.host);
    if host.starts_with('/') {
        return Ok(Box::new(UnixStream::connect(format!("{host}/.s.PGSQL.{}", server.port)).await?));
    }
    // Resolved here, because tokio would start a thread, and the gateway must have none.
    let addresses: Vec<_> = (host.as_str(), server.port).to_socket_addrs()?.collect();
    let socket = TcpStream::connect(&addresses[..]).await?;
    socket.set_nodelay(true)?;
    keep_alive(&socket, address)?;
    Ok(Box::new(socket))
}

/// By default, a peer that is gone is noticed within a minute, whether or not data waits for it. As
/// in libpq, 0 leaves a setting to the system.
fn keep_alive(socket: &TcpStream, address: &StoreAddress) -> io::Result<()> {
    let setting =
        |key: &str, default: u32| Some(address.number(key).ok().flatten().unwrap_or(default)).filter(|&n| n > 0);
    if setting("keepalives", 1).is_none() {
        return Ok(());
    }
    let seconds = |count: u32| Duration::from_secs(count.into());
    sockopt::set_socket_keepalive(socket, true)?;
    setting("keepalives_idle", 30).map_or(Ok(()), |idle| sockopt::set_tcp_keepidle(socket, seconds(idle)))?;
    setting("keepalives_interval", 10).map_or(Ok(()), |every| sockopt::set_tcp_keepintvl(socket, seconds(every)))?;
    setting("keepalives_count", 3).map_or(Ok(()), |count| sockopt::set_tcp_keepcnt(socket, count))?;
    #[cfg(target_os = "linux")]
    setting("tcp_user_timeout", 60_000).map_or(Ok(()), |millis| sockopt::set_tcp_user_timeout(socket, millis))?;
    Ok(())
}

fn unreachable(server: &Server, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot reach the store at {}:{}: {cause}", server.host, server.port))
}

/// As in libpq, `prefer` tries again without TLS if that fails or is refused, and `allow` with it.
async fn dial_one(address: &StoreAddress, server: &Server) -> Result<Dialed> {
    let mut tls = Tls::new(address, server)?;
    let first = match dial_with(address, server, tls.clone()).await {
        Ok(dialed) => return Ok(dialed),
        Err(error) => error,
    };
    let is_refusal = first.sqlstate().is_some();
    tls.mode = match tls.mode {
        SslMode::Prefer if tls.was_tried.load(Relaxed) => SslMode::Disable,
        SslMode::Disable if is_refusal && address.get("sslmode") == Some("allow") => SslMode::Prefer,
        _ => return Err(first),
    };
    dial_with(address, server, tls).await.map_err(|second| match second.message() == first.message() {
        true => first,
        false => first.with_detail(format!("The other way, with or without TLS: {}.", second.message())),
    })
}

async fn dial_with(address: &StoreAddress, server: &Server, tls: Tls) -> Result<Dialed> {
    let mut config = Config::new();
    config.user(address.user()).dbname(address.database()).ssl_mode(tls.mode);
    config.application_name(address.get("application_name").unwrap_or("timecrypt"));
    config.channel_binding(match address.get("channel_binding") {
        None | Some("prefer") => ChannelBinding::Prefer,
        Some("require") => ChannelBinding::Require,
        Some("disable") => ChannelBinding::Disable,
        Some(other) => return Err(Error::usage(format!("invalid channel_binding {other:?}"))),
    });
    if let Some(options) = address.get("options") {
        config.options(options);
    }
    if let Some(password) = conninfo::find_password(address, server) {
        config.password(password);
    }
    let meter = Arc::<Meter>::default();
    let socket = open_socket(address, server).await.map_err(|cause| unreachable(server, cause))?;
    let connecting = config.connect_raw(Metered { socket, meter: meter.clone() }, tls.clone());
    let (client, connection) = connecting.await.map_err(|cause| match cause.as_db_error() {
        Some(_) => from_driver(cause, &meter),
        None => {
            conninfo::exposed_passfile(address).iter().fold(unreachable(server, describe(&cause)), |error, file| {
                error.with_hint(format!(
                    "{} is not used while others have access to it: run `chmod 600` on it.",
                    file.display()
                ))
            })
        }
    })?;
    tokio::spawn(connection);
    Ok(Dialed { client: Arc::new(client), meter, server: server.clone(), tls })
}

/// Whether the server is what `target_session_attrs` asks for.
async fn suits(dialed: &Dialed, target: &str) -> Result<bool> {
    let condition = match target {
        "any" => return Ok(true),
        "primary" => "NOT pg_catalog.pg_is_in_recovery()",
        "standby" => "pg_catalog.pg_is_in_recovery()",
        "read-write" => "NOT pg_catalog.current_setting('transaction_read_only')::boolean",
        "read-only" => "pg_catalog.current_setting('transaction_read_only')::boolean",
        _ => return Err(Error::usage(format!("invalid target_session_attrs {target:?}"))),
    };
    let row = dialed.client.query_typed_one(&format!("SELECT {condition}"), &[]).await;
    row.and_then(|row| row.try_get(0)).map_err(|cause| from_driver(cause, &dialed.meter))
}

pub async fn dial(address: &StoreAddress) -> Result<Dialed> {
    let timeout = match address.get("connect_timeout").map(str::parse::<i32>) {
        None => DEFAULT_CONNECT_TIMEOUT,
        Some(Ok(seconds)) => Duration::from_secs(if seconds > 0 { seconds } else { i32::MAX }.unsigned_abs().into()),
        Some(Err(_)) => return Err(Error::usage("connect_timeout is not a number of seconds")),
    };
    let targets = match address.get("target_session_attrs") {
        Some("prefer-standby") => vec!["standby", "any"],
        target => vec![target.unwrap_or("any")],
    };
    let (servers, start) = (address.servers()?, std::time::Instant::now());
    loop {
        let (mut failure, mut is_waking) = (Error::usage("the store address names no server"), false);
        for (target, server) in targets.iter().flat_map(|target| servers.iter().map(move |server| (target, server))) {
            let attempt = async {
                let dialed = dial_one(address, server).await?;
                if suits(&dialed, target).await? {
                    Ok(dialed)
                } else {
                    Err(unreachable(server, format_args!("it is not {target}")))
                }
            };
            match tokio::time::timeout(timeout, attempt).await.unwrap_or_else(|_| Err(unreachable(server, "timed out")))
            {
                Err(error) if error.kind() == ErrorKind::Unavailable => failure = error,
                done => return done,
            }
            is_waking |= failure.sqlstate() == Some("57P03");
        }
        // A host that suspends idle servers starts one for this very connection.
        if !is_waking || start.elapsed() >= timeout {
            return Err(failure);
        }
        tokio::time::sleep(WAKING_PAUSE).await;
    }
}

// TLS with libpq's `sslmode`s and default files.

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
