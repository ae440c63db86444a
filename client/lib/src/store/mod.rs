//! Talking to the store. All SQL is here, behind [`Store`].
//!
//! Nothing in here trusts or verifies what comes back: rows are passed on as they arrive, and the
//! caller must check them and bound their number.

pub mod admin;
mod balance;
mod calls;
#[cfg(feature = "public-key")]
pub mod column_keys;
pub mod connection;
pub mod conninfo;
mod dial;
pub mod feeds;
#[cfg(feature = "oblivious")]
pub mod images;
mod replicas;
mod shards;
mod stock;
pub mod transaction;

use std::sync::Arc;
use timecrypt_core::head::{Dead, Head};
use timecrypt_core::ids::ChainId;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::Result;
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

/// A head that a batch sets.
pub struct NewHead {
    pub head: Head,
    pub signed: Vec<u8>,
    /// The records that the one before had and this one lacks, each with whether they are of the tail.
    pub dead: Vec<(Dead, bool)>,
}

/// A signed batch with the heads that it sets.
pub struct NewBatch {
    pub signed: Vec<u8>,
    pub leaves: Vec<u8>,
    pub heads: Vec<NewHead>,
}

/// What a client needs of a store, on one connection at a time. Tables are named by their ids.
///
/// A method that begins with `queue` only lines its work up, within a transaction: a later call
/// reports its failure.
pub struct Store(Transaction);

impl Store {
    /// Connects when it is first used. If `permission` is an error, that use fails with it.
    pub fn open(pool: &Arc<Pool>, mode: Mode, permission: Result<()>) -> Self {
        Self(Transaction::new(pool.clone(), mode, permission))
    }
}
