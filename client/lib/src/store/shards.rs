//! Adding shards to a stock store, and moving records to them. That takes no key.

use super::admin::{connect, script};
use super::calls::call;
use super::connection::{Row, Statement};
use super::conninfo::StoreAddress;
use super::stock;
use super::transaction::{Mode, Transaction};
use postgres_protocol::escape::escape_literal;
use std::time::{Duration, Instant};
use timecrypt_core::ids::Hash;
use timecrypt_seal::error::{Error, ErrorKind, Result, printable, verify};
use tokio_postgres::types::Type;

/// A step of a move gives way to other transactions, and is tried again after a pause, for this long.
const PATIENCE: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(250);
/// More than a store has shards, and than a table has parts to move.
const MOST_PARTS: usize = 64;
const MOST_TABLES: usize = 1_000_000;

/// What the coordinator is told of a shard's address. Files that it names are the coordinator's.
const SERVER_OPTIONS: [&str; 7] = ["host", "hostaddr", "port", "dbname", "sslmode", "sslrootcert", "channel_binding"];
/// So that a shard that is gone holds nothing up for long.
const TIMEOUTS: &str = "connect_timeout '10', keepalives_idle '30', keepalives_interval '10', keepalives_count '3', \
                        tcp_user_timeout '60000'";

/// A server that keeps some of a store's records.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Shard {
    /// What errors call it.
    pub name: String,
    /// Its host, port and database.
    pub address: String,
    /// How many of the twelve hash partitions belong on it.
    pub slots: u32,
}

/// A table with records that only another role can move.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Unmoved {
    /// Its name.
    pub table: String,
    /// The role that owns it in the store.
    pub role: String,
}

/// The role that owns the store, if that is not a superuser and this session's is.
const LESSER_OWNER: &str = "SELECT (SELECT rolname::text FROM pg_catalog.pg_namespace JOIN pg_catalog.pg_roles r ON r.oid = nspowner \
                            WHERE nspname = 'timecrypt' AND NOT rolsuper AND current_setting('is_superuser')::boolean)";

fn coordinator(address: &StoreAddress, mode: Mode) -> Result<Transaction> {
    let mut store = connect(address, mode);
    if !store.is_stock()? {
        return Err(Error::new(ErrorKind::Store, "only a stock store can have shards").with_hint(
            "Prepare a database with `timecrypt store init --stock`. A backup of a store with pg_timecrypt restores into it.",
        ));
    }
    match store.one(Statement::new(LESSER_OWNER), |row| Ok(row.get::<Option<&str>>(0)?.map(printable)))? {
        None => Ok(store),
        Some(owner) => Err(Error::new(
            ErrorKind::NotGranted,
            "a superuser does not run the functions of a store that another role owns",
        )
        .with_hint(format!("Connect as {owner:?}."))),
    }
}

/// Runs a statement in a transaction of its own, for as long as it takes.
pub(super) fn alone<T>(
    store: &mut Transaction,
    statement: Statement,
    read: impl FnOnce(Row) -> Result<T>,
) -> Result<T> {
    let mut store = store.begin_writing();
    store.queue(Statement::new("SET LOCAL statement_timeout = 0"))?;
    let outcome = store.one(statement, read)?;
    store.commit().map(|()| outcome)
}

/// Comes before anything is deleted from shards.
pub(super) fn tend(store: &mut Transaction) -> Result<()> {
    if alone(store, Statement::new("SELECT timecrypt.tend_shards()"), |row| row.get(0))? {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Store, "another copy of the coordinator may be using the shards")
        .with_detail("Until that is settled, they keep dead records, and none move.")
        .with_hint("After a failover or a restore, or once the copy is gone, run `timecrypt store add-shard` for each shard again."))
}

/// Prepares the database of a shard, unless it is one, and gives its token.
fn prepare(address: &StoreAddress) -> Result<String> {
    let mut shard = connect(address, Mode::Writing);
    shard.queue(Statement::new("SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('timecrypt.init'))"))?;
    let sql = "SELECT (SELECT pg_catalog.pg_get_userbyid(nspowner) = current_user FROM pg_catalog.pg_namespace \
               WHERE nspname = 'timecrypt_records')";
    match shard.one(Statement::new(sql), |row| row.get(0))? {
        None => shard.queue(script(stock::SHARD_SCRIPT))?,
        Some(true) => {}
        Some(false) => return Err(Error::new(ErrorKind::NotGranted, "another role has prepared it")),
    }
    let token = shard.one(Statement::new("SELECT token::text FROM timecrypt_records.identity"), |row| row.get(0))?;
    shard.commit().map(|()| token)
}

/// Makes the database at `shard` a shard of the stock store at `address`, and gives its name. The role there must be able
/// to create a schema, and both this machine and the coordinator must reach it so. For a shard that the store has, this
/// sets its password, and takes it over from any copy of the coordinator. [`rebalance`] then moves records to it.
pub fn add_shard(address: &StoreAddress, shard: &StoreAddress) -> Result<String> {
    attach(address, shard, false)
}

/// Like [`add_shard`], and a shard that the store has may be at a new address. That database must have all its records.
pub fn replace_shard(address: &StoreAddress, shard: &StoreAddress) -> Result<String> {
    attach(address, shard, true)
}

fn attach(address: &StoreAddress, shard: &StoreAddress, may_replace: bool) -> Result<String> {
    let (mut store, settings) = (coordinator(address, Mode::Writing)?, shard.settings());
    let options = |names: &[&str]| {
        let given = settings.iter().filter(|(key, _)| names.contains(&key.as_str()));
        given.map(|(key, value)| format!("{key} {}", escape_literal(value))).collect::<Vec<_>>().join(", ")
    };
    let token = prepare(shard).map_err(|error| error.about(format_args!("the shard")))?;
    store.queue(Statement::new("CREATE EXTENSION IF NOT EXISTS postgres_fdw"))?;
    let add = Statement::new("SELECT pg_catalog.concat('shard_', timecrypt.add_shard($1::uuid, $2, $3, $4, $5))")
        .bind(Type::TEXT, token)
        .bind(Type::TEXT, shard.to_string())
        .bind(Type::TEXT, format!("{}, {TIMEOUTS}", options(&SERVER_OPTIONS)))
        .bind(Type::TEXT, options(&["user", "password"]))
        .bind(Type::BOOL, may_replace);
    let name = store.one(add, |row| row.get(0).map(printable)).map_err(|error| match error.sqlstate() {
        Some("42501") => error.with_hint(
            "Shards are added by the role that prepared the store. An administrator first creates the extension \
             postgres_fdw, and grants that role USAGE on its foreign data wrapper.",
        ),
        Some("42710") => error
            .with_hint("If the shard has moved there, add it with --replace. For a new shard, take an empty database."),
        _ => error,
    })?;
    store.commit().map(|()| name)
}

/// The shards of the store at `address`, as it says.
pub fn shards(address: &StoreAddress) -> Result<Vec<Shard>> {
    let (mut store, mut shards) = (connect(address, Mode::Plain), Vec::new());
    let sql = "SELECT pg_catalog.concat('shard_', number), address, (SELECT count(*) FROM timecrypt.slots WHERE shard = number)::oid \
               FROM timecrypt.shards ORDER BY number";
    if store.is_stock()? {
        store.query(Statement::new(sql), |row| {
            shards.push(Shard { name: printable(row.get(0)?), address: printable(row.get(1)?), slots: row.get(2)? });
            verify(shards.len() <= MOST_PARTS, "The list of shards does not end.")
        })?;
    }
    Ok(shards)
}

/// Repeats a step until it neither gives `None` nor finds the table held.
fn patiently<T>(store: &mut Transaction, mut step: impl FnMut(&mut Transaction) -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match step(store) {
            Ok(Some(done)) => return Ok(done),
            Err(error) if !matches!(error.sqlstate(), Some("55P03" | "40P01" | "40001")) => return Err(error),
            _ => std::thread::sleep(PAUSE),
        }
    }
    Err(Error::new(ErrorKind::Unavailable, "a transaction has kept records from moving for ten minutes"))
}

/// Moves the next part of a table that this role can, and says whether there was one.
fn move_part(store: &mut Transaction, table: Hash) -> Result<bool> {
    let begin = |store: &mut _| alone(store, call(table, "begin_move($1)"), |row| row.get(0).map(Some));
    let Some::<String>(leaving) = patiently(store, begin)? else { return Ok(false) };
    let of_part = |function: &str| call(table, function).bind(Type::TEXT, leaving.clone());
    let copied: String = patiently(store, |store| {
        alone(store, of_part("copy_leaving($1, $2)"), |_| Ok(()))?;
        store.one(Statement::new("SELECT pg_catalog.pg_current_xact_id()::text"), |row| row.get(0))
    })?;
    let end = of_part("end_move($1, $2, $3::xid8)").bind(Type::TEXT, copied);
    patiently(store, |store| alone(store, end.clone(), |row| Ok(row.get::<bool>(0)?.then_some(true))))
}

const UNBALANCED: &str = "timecrypt.unbalanced";
const OWN: &str = "(SELECT id, name, pg_catalog.pg_get_userbyid(timecrypt._owner(t)) AS owner FROM timecrypt.catalog t) AS t \
                   WHERE owner = current_user";

fn tables(store: &mut Transaction, among: &str) -> Result<Vec<(Hash, Unmoved)>> {
    let (sql, mut tables) = (format!("SELECT id, name, owner::text FROM {among} ORDER BY name, id"), Vec::new());
    store.query(Statement::new(sql), |row| {
        let id = row.get::<&[u8]>(0)?.try_into().map_err(|_| Error::unverified("A table has no id."))?;
        let text = |column: usize| Ok::<_, Error>(printable(row.get::<Option<&str>>(column)?.unwrap_or_default()));
        tables.push((id, Unmoved { table: text(1)?, role: text(2)? }));
        verify(tables.len() <= MOST_TABLES, "The list of tables does not end.")
    })?;
    Ok(tables)
}

fn unless_dropped(outcome: Result<bool>) -> Result<bool> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(false) } else { Err(error) })
}

/// Moves records to the shards on which they belong, while others read and write. `progress` gets the name of each table
/// as it begins. It can be stopped at any point, and repeated. In this role's own tables it also finds what failed
/// commits have left on shards, for maintenance to delete.
///
/// A table first leaves the coordinator in the role that owns it there. Later moves take the role that prepared
/// the store. This gives the tables that wait for another role.
pub fn rebalance(address: &StoreAddress, mut progress: impl FnMut(&str)) -> Result<Vec<Unmoved>> {
    let mut store = coordinator(address, Mode::Plain)?;
    tend(&mut store)?;
    for (id, Unmoved { table, .. }) in tables(&mut store, UNBALANCED)? {
        progress(&table);
        for _ in 0..MOST_PARTS {
            if !unless_dropped(move_part(&mut store, id))? {
                break;
            }
        }
    }
    for (id, _) in tables(&mut store, OWN)? {
        unless_dropped(patiently(&mut store, |store| alone(store, call(id, "find_garbage($1)"), |_| Ok(Some(true)))))?;
    }
    tend(&mut store)?;
    Ok(tables(&mut store, UNBALANCED)?.into_iter().map(|(_, unmoved)| unmoved).collect())
}
