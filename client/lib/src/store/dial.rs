//! Opens a connection to the first server of an address that takes one.

use super::connection::{describe, from_driver};
use super::conninfo::{Server, StoreAddress};
use super::meter::{Meter, Metered, Socket};
use super::passfile;
use super::tls::Tls;
use crate::error::{Error, ErrorKind, Result};
use rustix::net::sockopt;
use std::io;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::{ChannelBinding, Config, SslMode};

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
    if let Some(password) = passfile::password(address, server) {
        config.password(password);
    }
    let meter = Arc::<Meter>::default();
    let socket = open_socket(address, server).await.map_err(|cause| unreachable(server, cause))?;
    let connecting = config.connect_raw(Metered { socket, meter: meter.clone() }, tls.clone());
    let (client, connection) = connecting.await.map_err(|cause| match cause.as_db_error() {
        Some(_) => from_driver(cause, &meter),
        None => passfile::exposed(address).iter().fold(unreachable(server, describe(&cause)), |error, file| {
            error.with_hint(format!(
                "{} is not used while others have access to it: run `chmod 600` on it.",
                file.display()
            ))
        }),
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
    let (servers, mut failure) = (address.servers()?, Error::usage("the store address names no server"));
    for (target, server) in targets.iter().flat_map(|target| servers.iter().map(move |server| (target, server))) {
        let attempt = async {
            let dialed = dial_one(address, server).await?;
            if suits(&dialed, target).await? {
                Ok(dialed)
            } else {
                Err(unreachable(server, format_args!("it is not {target}")))
            }
        };
        match tokio::time::timeout(timeout, attempt).await.unwrap_or_else(|_| Err(unreachable(server, "timed out"))) {
            Err(error) if error.kind() == ErrorKind::Unavailable => failure = error,
            done => return done,
        }
    }
    Err(failure)
}
