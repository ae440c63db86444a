//! The plaintext peer, and what is asked of the servers between measurements.

use std::io::{BufRead, Write};

use timecrypt_testkit::{Database, Store, connect, text, variable};

use crate::Result;
use crate::answers::Answer;
use crate::samples::timed;

const STORE: &str = "TIMECRYPT_TEST_STORE";
const GATEWAY: &str = "TIMECRYPT_TEST_GATEWAY";

/// The versions and the machine.
pub fn describe() -> Result<String> {
    let versions = text(
        &mut connect(&variable(STORE)),
        "SELECT format('PostgreSQL %s, TimescaleDB %s (%s edition)', split_part(current_setting('server_version'), ' ', 1),
                       default_version, CASE current_setting('timescaledb.license') WHEN 'apache' THEN 'Apache' ELSE 'Community' END)
         FROM pg_available_extensions WHERE name = 'timescaledb'",
    );
    let cores = std::thread::available_parallelism()?;
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!("{versions}; {cores} cores of {}", model.map_or(std::env::consts::ARCH, |(_, model)| model)))
}

/// On the store's server, in a database with neither extension.
pub fn stock_store() -> Store {
    Store::stock(Database::new(STORE))
}

pub fn is_community() -> bool {
    text(&mut connect(&variable(STORE)), "SHOW timescaledb.license") == "timescale"
}

/// The seconds that a load takes. What earlier work left unwritten is flushed first, off its bill.
pub fn timed_load(load: impl FnOnce() -> Result) -> Result<f64> {
    for server in [STORE, GATEWAY] {
        connect(&variable(server)).batch_execute("CHECKPOINT")?;
    }
    Ok(timed(load)?.0)
}

/// Sends `data` to a COPY FROM STDIN, in pieces large enough that the sender costs next to nothing.
pub fn copy(connection: &mut postgres::Client, statement: &str, mut data: impl BufRead) -> Result {
    let mut writer = connection.copy_in(statement)?;
    while let piece @ [_, ..] = data.fill_buf()? {
        let length = piece.len().min(1 << 16);
        writer.write_all(&piece[..length])?;
        data.consume(length);
    }
    Ok(writer.finish().map(drop)?)
}

/// Does now what autovacuum would do in the middle of a measurement.
pub fn settle(database: &Database) -> Result {
    Ok(database.admin().batch_execute("VACUUM ANALYZE")?)
}

/// An encrypted table's chunks, digests, rollups and log, with their indexes.
pub fn stored_bytes(store: &Store, table: &str) -> Result<f64> {
    let sql = "SELECT total_bytes::float8 FROM timecrypt.tables WHERE name = $1";
    Ok(store.owner.sql().query_one(sql, &[&table])?.try_get(0)?)
}

/// A plaintext hypertable with its default index, in a database of its own on the store's server.
pub struct Plain {
    table: &'static str,
    columns: String,
    connection: postgres::Client,
    pub database: Database,
}

impl Plain {
    pub fn new(table: &'static str, columns: &str) -> Result<Self> {
        let database = Database::new(STORE);
        let mut connection = database.admin();
        connection.batch_execute("CREATE EXTENSION timescaledb")?;
        Ok(Self { table, columns: columns.into(), connection, database })
    }

    /// Starts a round with an empty table, which gives autovacuum no work while the others load.
    pub fn empty(&mut self) -> Result {
        let Self { table, columns, connection, .. } = self;
        Ok(connection.batch_execute(&format!(
            "DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({columns}); SELECT create_hypertable('{table}', 'time')"
        ))?)
    }

    pub fn copy(&mut self, options: &str, data: impl BufRead) -> Result {
        copy(&mut self.connection, &format!("COPY {} FROM STDIN ({options})", self.table), data)
    }

    /// The seconds that COPY with these options takes.
    pub fn timed_copy(&mut self, options: &str, data: impl BufRead) -> Result<f64> {
        timed_load(|| self.copy(options, data))
    }

    /// Loads quickly, for queries that read every row and so have no use for the index.
    pub fn fill_for_scans(&mut self, options: &str, data: impl BufRead) -> Result {
        self.empty()?;
        self.connection.batch_execute(&format!("DROP INDEX {}_time_idx", self.table))?;
        self.timed_copy(options, data)?;
        settle(&self.database)
    }

    pub fn answer(&mut self, sql: &str) -> Result<Answer> {
        Answer::of_sql(&mut self.connection, sql)
    }

    pub fn bytes(&mut self) -> Result<f64> {
        Ok(self.connection.query_one(&format!("SELECT hypertable_size('{}')::float8", self.table), &[])?.try_get(0)?)
    }
}
