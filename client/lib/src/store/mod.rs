//! Talking to the store. All SQL is here, behind [`Store`].
//!
//! Nothing in here trusts or verifies what comes back: rows are passed on as they arrive, and the
//! caller must check them and bound their number.

pub mod admin;
#[cfg(feature = "public-key")]
pub mod column_keys;
pub mod connection;
pub mod conninfo;
mod dial;
pub mod extension;
#[cfg(feature = "oblivious")]
pub mod images;
pub mod transaction;

use extension::Extension;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::fact::Pruned;
use timecrypt_core::ids::{ChainId, Hash, Nonce, StreamId};
use timecrypt_core::tree::Branch;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::crypto::lineage::Lineage;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::error::Result;
use timecrypt_seal::schema::Definition;
use transaction::{Mode, Pool, Transaction};

/// What a role of the store may do with a table. Reading ciphertext opens nothing without keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    None,
    /// Read it.
    Read,
    /// Read it and append batches.
    Append,
}

/// Takes each value of an answer as it arrives.
pub type EachValue<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A table that is listed, or with a tombstone one that was dropped.
pub struct TableRow<'a> {
    pub id: &'a [u8],
    pub name: &'a str,
    pub owner: &'a [u8],
    pub salt: &'a [u8],
    pub tombstone: Option<&'a [u8]>,
}

/// An event of the history, or a part of the event before.
pub struct HistoryRow<'a> {
    /// False for an event that waits for its position.
    pub is_placed: bool,
    pub kind: i32,
    pub body: &'a [u8],
}

/// What a [`StreamRow`] is.
#[derive(Clone, Copy)]
pub enum Kept {
    /// A row of the rollup with this width, in seconds.
    Rollup(i64),
    /// A node of this level.
    Node(i64),
    Record,
}

/// A rollup's row, a node or a record of one stream. Cells are by column id.
pub struct StreamRow<'a> {
    pub kept: Kept,
    /// Its time, but for a node.
    pub seconds: i64,
    pub chain: ChainId,
    /// The position of its last record, but for a rollup's row.
    pub seq: u64,
    /// What its branch has the hashes of.
    pub parts: [&'a [u8]; 3],
    pub chunks: Vec<&'a [u8]>,
    pub digests: Vec<&'a [u8]>,
    pub extremes: Vec<&'a [u8]>,
}

/// The newest list of a group that one role has stored.
pub struct GroupRow<'a> {
    pub signed: &'a [u8],
    pub role: &'a str,
    pub is_own_role: bool,
}

/// A member's sealed total of one bucket.
pub struct ContributionRow<'a> {
    pub bucket: Timestamp,
    pub member: usize,
    pub sealed: &'a [u8],
}

/// Some records and nodes of a batch, encoded.
pub struct NewPiece {
    pub number: usize,
    pub leaves: Vec<u8>,
    pub chunks: Vec<u8>,
    pub digests: Vec<u8>,
    pub nodes: Vec<u8>,
}

/// A signed batch with the heads that it sets, encoded.
pub struct NewBatch {
    pub signed: Vec<u8>,
    pub leaves: Vec<u8>,
    pub heads: Vec<Vec<u8>>,
    /// Whether the heads may leave out records that the ones before had.
    pub may_drop: bool,
}

/// What a client needs of a store, on one connection at a time. Tables are named by their ids.
///
/// A method that begins with `queue` only lines its work up, within a transaction: a later call
/// reports its failure.
pub trait Store: Send {
    fn mode(&self) -> Mode;
    /// Makes all further reads see one state.
    fn isolate(&mut self);
    /// Whether it holds a connection.
    #[cfg(feature = "internals")]
    fn has_begun(&self) -> bool;
    /// Lets the store work on what is queued while the caller goes on.
    fn send(&mut self) -> Result<()>;
    /// Waits for what is queued.
    fn drain(&mut self) -> Result<()>;
    /// Never sent twice: after a failure the transaction may have taken effect.
    fn commit(&mut self) -> Result<()>;
    /// The store's clock.
    fn now(&mut self) -> Result<Timestamp>;

    /// All tables and tombstones, or those of one name.
    fn tables(&mut self, name: Option<&str>, visit: &mut dyn FnMut(TableRow<'_>) -> Result<()>) -> Result<()>;
    #[cfg(feature = "internals")]
    fn may_create_tables(&mut self) -> Result<bool>;
    /// Fails unless the role owns the table.
    #[cfg(feature = "internals")]
    fn check_owner(&mut self, table: Hash) -> Result<()>;
    fn queue_table(&mut self, listing: &Listing, definition: &Definition) -> Result<()>;
    /// Adds the columns of `definition` from the id `first` on.
    fn queue_columns(&mut self, table: Hash, definition: &Definition, first: u16) -> Result<()>;
    fn drop_table(&mut self, table: Hash) -> Result<()>;
    fn queue_tombstone(&mut self, listing: &Listing, tombstone: Vec<u8>) -> Result<()>;
    /// With `may_lower`, the role loses any access beyond this one.
    fn set_access(&mut self, table: Hash, role: &str, access: Access, may_lower: bool) -> Result<()>;

    /// The frames of the reply to an encoded request.
    fn read(&mut self, table: Hash, request: Vec<u8>, visit: EachValue<'_>) -> Result<()>;
    fn read_tokens(&mut self, table: Hash, hashes: &[Hash], visit: EachValue<'_>) -> Result<()>;
    /// The whole history, or the event at one position.
    fn read_history(
        &mut self,
        table: Hash,
        position: Option<u64>,
        visit: &mut dyn FnMut(HistoryRow<'_>) -> Result<()>,
    ) -> Result<()>;
    /// Hashes of the history's tree, by level and index.
    fn read_tree(&mut self, table: Hash, nodes: &[(u32, u64)], visit: EachValue<'_>) -> Result<()>;
    /// All that is stored of one stream.
    fn read_stream(
        &mut self,
        table: Hash,
        stream: StreamId,
        visit: &mut dyn FnMut(StreamRow<'_>) -> Result<()>,
    ) -> Result<()>;

    /// Like [`Self::read_stream`] within a transaction, so that other statements can come between its
    /// rows. It ends the last such read.
    fn queue_stream_cursor(&mut self, table: Hash, stream: StreamId) -> Result<()>;
    fn fetch_stream(&mut self, rows: usize, visit: &mut dyn FnMut(StreamRow<'_>) -> Result<()>) -> Result<()>;

    fn queue_stream_locks(&mut self, table: Hash, streams: &[StreamId]) -> Result<()>;
    fn queue_directory_lock(&mut self, table: Hash) -> Result<()>;
    fn queue_token(&mut self, table: Hash, hash: Hash, token: Vec<u8>) -> Result<()>;
    /// Appends to a directory that must have `length` entries.
    fn queue_entries(&mut self, table: Hash, length: u64, entries: &[Vec<u8>]) -> Result<()>;
    fn queue_piece(&mut self, table: Hash, nonce: Nonce, piece: NewPiece) -> Result<()>;
    /// Nodes that were open, each with whether it stays.
    fn queue_retired(&mut self, table: Hash, nodes: &[(StreamId, Branch, bool)]) -> Result<()>;
    fn queue_batch(&mut self, table: Hash, nonce: Nonce, batch: NewBatch) -> Result<()>;
    /// Prepares for a write at these times, which are far apart.
    fn queue_partitions(&mut self, table: Hash, seconds: Vec<i64>) -> Result<()>;

    /// Gives a table of format 1 the relations of format 2, unless it has them.
    fn queue_upgrade(&mut self, table: Hash) -> Result<()>;
    /// Deletes all records of some streams, which the batch then stores again.
    fn queue_clearing(&mut self, table: Hash, streams: &[StreamId]) -> Result<()>;

    fn refresh_rollups(&mut self, table: Hash) -> Result<()>;
    /// Gives new entries and batches their positions in the history, and gives its size.
    fn extend_history(&mut self, table: Hash) -> Result<u64>;
    /// Keeps what an audit against a checkpoint needs, whose rows end before `until`.
    fn note_checkpoint(&mut self, table: Hash, events: u64, until: Timestamp) -> Result<()>;
    fn has_image(&mut self, table: Hash) -> Result<bool>;
    /// Deletes all tokens and images, and all that is kept of some streams.
    fn queue_restating(&mut self, table: Hash, retired: &[StreamId]) -> Result<()>;
    /// The position of a restatement before which the history is large, and is not needed for a checkpoint.
    fn prunable(&mut self, table: Hash, oldest_point: Timestamp) -> Result<Option<u64>>;
    fn queue_pruning(&mut self, table: Hash, pruned: &Pruned) -> Result<()>;
    fn drop_empty_partitions(&mut self, table: Hash) -> Result<()>;
    /// Packs one partition that ended at least `age` ago, and says whether there was one.
    fn move_to_columnstore(&mut self, table: Hash, age: Duration) -> Result<bool>;

    /// The lineages that are said to have one of these keys.
    fn lineages(&mut self, keys: &[PublicKey], visit: EachValue<'_>) -> Result<()>;
    fn queue_lineage(&mut self, lineage: &Lineage) -> Result<()>;

    fn groups(&mut self, owner: PublicKey, visit: &mut dyn FnMut(GroupRow<'_>) -> Result<()>) -> Result<()>;
    /// Stores a signed list in the name of `role`, or else of the client's own.
    fn put_group(
        &mut self,
        owner: PublicKey,
        version: (&str, u64),
        signed: Vec<u8>,
        role: Option<String>,
    ) -> Result<()>;
    fn contributions(
        &mut self,
        cohort: Hash,
        times: &Range<Timestamp>,
        visit: &mut dyn FnMut(ContributionRow<'_>) -> Result<()>,
    ) -> Result<()>;
    fn has_contributed(&mut self, cohort: Hash, member: usize) -> Result<bool>;
    /// Each comes with its bucket's start in microseconds. One that is there already is left alone.
    fn put_contributions(&mut self, cohort: Hash, member: usize, sealed: Vec<(i64, Vec<u8>)>) -> Result<()>;

    /// Images and public-key columns need pg_timecrypt itself, so another kind of store refuses this.
    #[cfg(any(feature = "oblivious", feature = "public-key"))]
    fn extension(&mut self) -> Result<&mut Extension>;
}

/// Connects when it is first used. If `permission` is an error, that use fails with it.
pub fn open(pool: &Arc<Pool>, mode: Mode, permission: Result<()>) -> Box<dyn Store> {
    Box::new(Extension(Transaction::new(pool.clone(), mode, permission)))
}
