//! Preparing a server to be a store. These calls need a superuser and no identity.

use super::connection::{Connection, Statement, Waiting};
use super::conninfo::StoreAddress;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use timecrypt_seal::error::{Error, ErrorKind, Result};

/// What a store runs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StoreVersions {
    /// The version of PostgreSQL.
    pub postgresql: String,
    /// The version of TimescaleDB.
    pub timescaledb: String,
    /// Whether that is the Community edition, which has continuous aggregates.
    pub community: bool,
    /// The version of pg_timecrypt.
    pub pg_timecrypt: String,
}

fn connect(address: &StoreAddress) -> Result<Connection> {
    Connection::open(address, Waiting::default())
}

/// Creates the extensions in the database of `address`, unless they are there, and updates
/// `pg_timecrypt` to the version that is installed on the server.
pub fn init(address: &StoreAddress) -> Result<StoreVersions> {
    let mut connection = connect(address)?;
    connection.queue(Statement::new("CREATE EXTENSION IF NOT EXISTS timescaledb"));
    connection.queue(Statement::new("CREATE EXTENSION IF NOT EXISTS pg_timecrypt"));
    connection.drain()?;
    // Only the extension's owner may run ALTER EXTENSION, even if there is nothing to do.
    connection.queue(Statement::new(
        "DO $$ BEGIN IF EXISTS (SELECT FROM pg_catalog.pg_available_extensions WHERE name = 'pg_timecrypt' \
         AND installed_version <> default_version) THEN ALTER EXTENSION pg_timecrypt UPDATE; END IF; END $$",
    ));
    connection.drain().map_err(|error| match (error.kind(), error.hint()) {
        (ErrorKind::Store, None) => error.with_hint("If a newer release set it up, upgrade the server's pg_timecrypt."),
        _ => error,
    })?;
    let sql = "SELECT current_setting('server_version'), current_setting('timescaledb.license') = 'timescale', t.extversion, \
               c.extversion FROM pg_extension t, pg_extension c WHERE t.extname = 'timescaledb' AND c.extname = 'pg_timecrypt'";
    let mut versions = None;
    connection.query(&Statement::new(sql), |row| {
        let text = |column: usize| row.get(column).map(timecrypt_seal::error::printable);
        versions = Some(StoreVersions {
            postgresql: text(0)?,
            community: row.get(1)?,
            timescaledb: text(2)?,
            pg_timecrypt: text(3)?,
        });
        Ok(())
    })?;
    versions.ok_or_else(|| Error::new(ErrorKind::Store, "the store does not list the extensions that it created"))
}

/// Makes an ordinary role that can log in and create encrypted tables. The server gets a SCRAM
/// verifier, and never the password.
pub fn add_user(address: &StoreAddress, role: &str, password: &str) -> Result<()> {
    let verifier = escape_literal(&postgres_protocol::password::scram_sha_256(password.as_bytes()));
    let (role, database) = (escape_identifier(role), escape_identifier(address.database()));
    let mut connection = connect(address)?;
    connection.queue(Statement::new("BEGIN"));
    connection.queue(Statement::new(format!("CREATE ROLE {role} LOGIN PASSWORD {verifier}")));
    connection.queue(Statement::new(format!("GRANT CONNECT, CREATE ON DATABASE {database} TO {role}")));
    connection.queue(Statement::new("COMMIT"));
    connection.drain()
}

/// A random password of 128 bits, in letters and digits.
pub fn random_password() -> Result<String> {
    timecrypt_seal::crypto::random::<16>().map(hex::encode)
}
