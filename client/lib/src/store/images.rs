//! The SQL of oblivious queries: images, their shares, and the copying of a table to a second store.

use super::EachValue;
use super::connection::{Started, Statement};
use super::extension::{Extension, call};
use std::time::Duration;
use timecrypt_core::ids::Hash;
use timecrypt_seal::error::Result;
use tokio_postgres::types::Type;

/// What a second store has of a table.
pub struct CopyState {
    pub columns: i32,
    /// The SHA-256 of each.
    pub entries: Vec<Vec<u8>>,
    pub tokens: Vec<Vec<u8>>,
    pub heads: Vec<Vec<u8>>,
    /// Of its newest image: the resolution in windows, and whether it has points.
    pub scope: (Option<i32>, Option<bool>),
}

/// In the FROM clause, the store would gather all rows before it sent one.
fn shares(table: Hash, root: Hash, batch: Vec<u8>) -> Statement {
    Statement::new("SELECT timecrypt.read_shares($1, $2, $3)").bytes(table).bytes(root).bytes(batch)
}

impl Extension {
    /// Gives the image's root and its number of pages.
    pub fn build_image(
        &mut self,
        table: Hash,
        resolution: Option<Duration>,
        with_points: Option<bool>,
    ) -> Result<(Vec<u8>, i32)> {
        let build = call(table, "build_image($1, make_interval(secs => $2), $3)");
        let build = build.bind(Type::FLOAT8, resolution.map(|every| every.as_secs_f64())).bind(Type::BOOL, with_points);
        self.0.one(build, |row| Ok((row.get(0)?, row.get(1)?)))
    }

    pub fn drop_images(&mut self, table: Hash) -> Result<()> {
        self.0.execute(call(table, "drop_images($1)"))
    }

    /// The roots of a table's images, newest first.
    pub fn read_roots(&mut self, table: Hash, visit: EachValue<'_>) -> Result<()> {
        self.0.values(call(table, "read_roots($1)"), visit)
    }

    pub fn read_manifest(&mut self, table: Hash, root: Hash) -> Result<Vec<u8>> {
        self.0.one(call(table, "read_manifest($1, $2)").bytes(root), |row| row.get(0))
    }

    pub fn read_pages(&mut self, table: Hash, root: Hash, numbers: Vec<i32>, visit: EachValue<'_>) -> Result<()> {
        self.0.values(call(table, "read_pages($1, $2, $3)").bytes(root).bind(Type::INT4_ARRAY, numbers), visit)
    }

    pub fn read_shares(&mut self, table: Hash, root: Hash, batch: Vec<u8>, visit: EachValue<'_>) -> Result<()> {
        self.0.values(shares(table, root, batch), visit)
    }

    /// Has the store work on a batch while the caller goes on, until [`Self::finish_shares`].
    pub fn start_shares(&mut self, table: Hash, root: Hash, batch: Vec<u8>) -> Result<Started> {
        self.0.start(shares(table, root, batch))
    }

    pub fn finish_shares(&mut self, started: Started, visit: EachValue<'_>) -> Result<()> {
        self.0.finish(started, |row| visit(row.get(0)?))
    }

    /// `None` if the store has no such table.
    pub fn read_salt(&mut self, table: Hash) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT (SELECT salt FROM timecrypt.catalog WHERE id = $1)";
        self.0.one(Statement::new(sql).bytes(table), |row| row.get(0))
    }

    /// Begins to list the rows of digests or of chunks that the signed `heads` hold and `known` ones do not.
    pub fn open_records(&mut self, table: Hash, heads: &[Vec<u8>], known: &[Vec<u8>], of_digests: bool) -> Result<()> {
        let sql = "DECLARE records NO SCROLL CURSOR FOR SELECT timecrypt.read_records($1, $2, $3, $4)";
        self.0
            .queue(Statement::new(sql).bytes(table).byte_arrays(heads).byte_arrays(known).bind(Type::BOOL, of_digests))
    }

    pub fn fetch_records(&mut self, pieces: usize, visit: EachValue<'_>) -> Result<()> {
        self.0.values(Statement::new(format!("FETCH {pieces} FROM records")), visit)
    }

    pub fn close_records(&mut self) -> Result<()> {
        self.0.queue(Statement::new("CLOSE records"))
    }

    pub fn begin_mirror(&mut self, table: Hash) -> Result<CopyState> {
        self.0.one(call(table, "begin_mirror($1)"), |row| {
            let scope = (row.get(4)?, row.get(5)?);
            Ok(CopyState { columns: row.get(0)?, entries: row.get(1)?, tokens: row.get(2)?, heads: row.get(3)?, scope })
        })
    }

    /// Lines up records that belong to no batch of this store.
    pub fn queue_mirrored(&mut self, table: Hash, number: i32, chunks: Vec<u8>, digests: Vec<u8>) -> Result<()> {
        self.0.queue(
            call(table, "put_piece($1, '', $2, '', $3, $4)").bind(Type::INT4, number).bytes(chunks).bytes(digests),
        )
    }

    /// Keeps the first `same` entries of the directory, appends `entries` and sets the heads.
    pub fn end_mirror(&mut self, table: Hash, same: usize, entries: &[Vec<u8>], heads: &[Vec<u8>]) -> Result<()> {
        let end = call(table, "end_mirror($1, $2, $3, $4)").bind(Type::INT8, same as i64);
        self.0.execute(end.byte_arrays(entries).byte_arrays(heads))
    }
}
