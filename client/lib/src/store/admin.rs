//! Preparing a database to be a store, and its shards. These calls need no identity.

pub use super::shards::{Shard, Unmoved, add_shard, rebalance, replace_shard, shards};

use super::connection::{Statement, Waiting};
use super::conninfo::StoreAddress;
use super::stock;
use super::transaction::{Mode, Pool, Transaction};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use timecrypt_seal::error::{Error, ErrorKind, Result, printable};

/// What a store runs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StoreVersions {
    /// The version of PostgreSQL.
    pub postgresql: String,
    /// The version of TimescaleDB; empty if the database lacks it.
    pub timescaledb: String,
    /// Whether that is the Community edition, which has continuous aggregates.
    pub community: bool,
    /// The version of pg_timecrypt; empty for a stock store.
    pub pg_timecrypt: String,
}

pub(super) fn connect(address: &StoreAddress, mode: Mode) -> Transaction {
    Transaction::new(Pool::new(address.clone(), Waiting::default()), mode, Ok(()))
}

/// Runs some statements as one.
pub(super) fn script(sql: &str) -> Statement {
    Statement::new(format!("DO {}", escape_literal(&format!("BEGIN EXECUTE {}; END", escape_literal(sql)))))
}

/// Makes the database of `address` a store, or brings that up to date. It is safe to repeat.
///
/// A superuser gets the extension `pg_timecrypt` if the server has that and TimescaleDB, also in place of a stock store.
/// Any other role that may create schemas gets a stock store, which uses TimescaleDB if the database has it.
pub fn init(address: &StoreAddress) -> Result<StoreVersions> {
    prepare(address, true)
}

/// Like [`init`], and does not create the extension.
pub fn init_stock(address: &StoreAddress) -> Result<StoreVersions> {
    prepare(address, false)
}

const FACTS: &str = "SELECT current_setting('server_version_num')::integer >= 150000, \
    EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_timecrypt'), \
    current_setting('is_superuser')::boolean AND current_setting('timescaledb.disable_load', true) IS NOT NULL \
        AND EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_timecrypt') \
        AND NOT EXISTS (SELECT FROM pg_class WHERE oid = to_regclass('timecrypt_shards.statements_1'))";

/// The store's functions belong to no superuser, unless the database does.
const AS_OWNER: &str = "SELECT set_config('role', pg_get_userbyid(datdba), true) FROM pg_database \
                        WHERE datname = current_database() AND current_setting('is_superuser')::boolean";

fn prepare(address: &StoreAddress, wants_extension: bool) -> Result<StoreVersions> {
    let mut store = connect(address, Mode::Writing);
    store.queue(Statement::new("SET LOCAL search_path = pg_catalog, pg_temp"))?;
    store.queue(Statement::new("SELECT pg_advisory_xact_lock(hashtext('timecrypt.init'))"))?;
    let [is_supported, has_extension, can_have_it]: [bool; 3] =
        store.one(Statement::new(FACTS), |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))?;
    let is_stock = store.one(stock::version(), |row| stock::is_stock(row.get(0)?))?;
    if !is_supported {
        return Err(Error::new(ErrorKind::Store, "a store needs PostgreSQL 15 or later"));
    } else if has_extension {
        // Only the extension's owner may run ALTER EXTENSION, even if there is nothing to do.
        store.queue(Statement::new(
            "DO $$ BEGIN IF EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_timecrypt' \
             AND installed_version <> default_version) THEN ALTER EXTENSION pg_timecrypt UPDATE; END IF; END $$",
        ))?;
    } else if wants_extension && can_have_it {
        connect(address, Mode::Plain).execute(Statement::new("CREATE EXTENSION IF NOT EXISTS timescaledb"))?;
        let (aside, take_over) = match is_stock {
            true => (
                "DROP SCHEMA timecrypt_shards; ALTER SCHEMA timecrypt RENAME TO timecrypt_stock;",
                "SELECT timecrypt._take_over()",
            ),
            false => ("", ""),
        };
        store.queue(script(&format!(
            "{aside} SET LOCAL search_path TO DEFAULT; CREATE EXTENSION pg_timecrypt; {take_over}"
        )))?;
    } else if !is_stock {
        store.queue(Statement::new(AS_OWNER))?;
        store.queue(script(stock::SCRIPT))?;
    }
    store.commit().map_err(|error| match (error.kind(), error.hint()) {
        (ErrorKind::Store, None) if has_extension => {
            error.with_hint("If a newer release set it up, upgrade the server's pg_timecrypt.")
        }
        _ => error,
    })?;

    let sql = "SELECT current_setting('server_version'), coalesce(t.extversion, ''), coalesce(c.extversion, ''), \
               t.oid IS NOT NULL AND current_setting('timescaledb.license', true) = 'timescale' FROM (SELECT) AS one \
               LEFT JOIN pg_extension t ON t.extname = 'timescaledb' LEFT JOIN pg_extension c ON c.extname = 'pg_timecrypt'";
    store.one(Statement::new(sql), |row| {
        let text = |column: usize| row.get(column).map(printable);
        Ok(StoreVersions {
            postgresql: text(0)?,
            timescaledb: text(1)?,
            pg_timecrypt: text(2)?,
            community: row.get(3)?,
        })
    })
}

/// Makes an ordinary role that can log in and create encrypted tables. The server gets a SCRAM
/// verifier, and never the password.
pub fn add_user(address: &StoreAddress, role: &str, password: &str) -> Result<()> {
    let verifier = escape_literal(&postgres_protocol::password::scram_sha_256(password.as_bytes()));
    let (role, database) = (escape_identifier(role), escape_identifier(address.database()));
    let mut store = connect(address, Mode::Writing);
    store.queue(Statement::new(format!("CREATE ROLE {role} LOGIN PASSWORD {verifier}")))?;
    store.queue(Statement::new(format!("GRANT CONNECT, CREATE ON DATABASE {database} TO {role}")))?;
    store.commit()
}

/// A random password of 128 bits, in letters and digits.
pub fn random_password() -> Result<String> {
    timecrypt_seal::crypto::random::<16>().map(hex::encode)
}
