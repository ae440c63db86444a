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
use std::time::Duration;
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::{ChannelBinding, Config};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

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
        if let Ok(socket) = open_socket(&self.server).await {
            let socket = Metered { socket, meter: Arc::default() };
            // Whether it arrives or not, the connection is closed next.
            let _ = self.client.cancel_token().cancel_query_raw(socket, self.tls.clone()).await;
        }
    }
}

async fn open_socket(server: &Server) -> io::Result<Box<dyn Socket>> {
    let host = server.address.as_ref().unwrap_or(&server.host);
    if host.starts_with('/') {
        return Ok(Box::new(UnixStream::connect(format!("{host}/.s.PGSQL.{}", server.port)).await?));
    }
    // Resolved here, because tokio would start a thread, and the gateway must have none.
    let addresses: Vec<_> = (host.as_str(), server.port).to_socket_addrs()?.collect();
    let socket = TcpStream::connect(&addresses[..]).await?;
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_AFTER)?;
    Ok(Box::new(socket))
}

fn unreachable(server: &Server, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot reach the store at {}:{}: {cause}", server.host, server.port))
}

async fn dial_one(address: &StoreAddress, server: &Server) -> Result<Dialed> {
    let tls = Tls::new(address, server)?;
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
    let socket = open_socket(server).await.map_err(|cause| unreachable(server, cause))?;
    let connecting = config.connect_raw(Metered { socket, meter: meter.clone() }, tls.clone());
    let (client, connection) = connecting.await.map_err(|cause| match cause.as_db_error() {
        Some(_) => from_driver(cause, &meter),
        None => unreachable(server, describe(&cause)),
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
