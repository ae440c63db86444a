//! The SQL of oblivious queries: storing images, and reading them and their shares.

use super::EachValue;
use super::connection::{Started, Statement};
use super::{Store, calls::call};
use timecrypt_core::ids::Hash;
use timecrypt_core::oblivious::image::{self, Scope};
use timecrypt_seal::error::Result;
use tokio_postgres::types::Type;

/// The image that a transaction is about to store.
pub struct NextImage {
    number: i64,
    /// The root of the newest one so far.
    pub newest: Option<Hash>,
    /// That one's resolution in windows, and whether it has points.
    pub scope: Option<(i64, bool)>,
    /// How many pages have been stored.
    pub pages: usize,
}

/// In the FROM clause, the store would gather all rows before it sent one.
fn shares(table: Hash, root: Hash, batch: Vec<u8>) -> Statement {
    Statement::new("SELECT timecrypt.read_shares($1, $2, $3)").bytes(table).bytes(root).bytes(batch)
}

impl Store {
    pub fn begin_image(&mut self, table: Hash, as_mirror: bool) -> Result<NextImage> {
        self.0.one(call(table, "begin_image($1, $2)").bind(Type::BOOL, as_mirror), |row| {
            let newest = row.get::<Option<&[u8]>>(1)?.and_then(|root| root.try_into().ok());
            let scope = row.get::<Option<i32>>(2)?.map(i64::from).zip(row.get(3)?);
            Ok(NextImage { number: row.get(0)?, newest, scope, pages: 0 })
        })
    }

    /// The store inserts them while the caller goes on.
    pub fn put_pages(&mut self, table: Hash, image: &mut NextImage, pages: Vec<Vec<u8>>) -> Result<()> {
        let put = call(table, "put_pages($1, $2, $3, $4)")
            .bind(Type::INT8, image.number)
            .bind(Type::INT4, image.pages as i32);
        image.pages += pages.len();
        self.0.drain()?;
        self.0.queue(put.bind(Type::BYTEA_ARRAY, pages)).and_then(|()| self.0.send())
    }

    pub fn end_image(&mut self, table: Hash, image: NextImage, scope: Scope, manifest: Vec<u8>) -> Result<()> {
        let end = call(table, "end_image($1, $2, $3, $4, $5, $6)").bind(Type::INT8, image.number);
        let end = end.bind(Type::INT4, scope.width as i32).bind(Type::BOOL, scope.has_points);
        self.0.execute(end.bytes(image::root(&manifest)).bytes(manifest))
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
}
