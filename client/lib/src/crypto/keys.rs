//! The key hierarchy.
//!
//! ```text
//! owner's secret ─┬─ stream id key, directory key            (per table)
//!                 └─ root ── stream key ─┬─ link key          (per table and generation)
//!                                        ├─ a key tree for each column and purpose
//!                                        └─ an integrity key for each column and part
//! ```

use super::prf::{Key, Label};
use super::tree::KeyTree;
use timecrypt_core::ids::{ColumnId, Hash, StreamId};
use timecrypt_core::link::{Link, Node};

/// What a key tree opens. Separate trees let statistics be granted without points.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Chunks = 0,
    Extremes = 1,
    /// The part of a digest with the count and the sum.
    Totals = 2,
    /// The part of a digest with the sum of squares.
    Squares = 3,
}

/// The keys of one table, as its owner has them.
pub struct TableKeys {
    table: Hash,
    owner_secret: Key,
}

impl TableKeys {
    pub fn new(table: Hash, owner_secret: Key) -> Self {
        Self { table, owner_secret }
    }

    /// Whoever has the key behind this can test guesses of a stream's tags.
    pub fn stream_id(&self, encoded_tags: &[u8]) -> StreamId {
        let key = self.owner_secret.derive(Label::STREAM_IDS, &[&self.table]);
        let hash = key.keyed_hash(Label::STREAM_ID, &[encoded_tags]);
        StreamId(std::array::from_fn(|index| hash[index]))
    }

    /// The key for the tags in the directory entry with this random salt.
    pub fn entry_key(&self, salt: &[u8; 16]) -> Key {
        self.owner_secret.derive(Label::DIRECTORY, &[&self.table]).derive(Label::ENTRY_KEY, &[salt])
    }

    pub fn stream(&self, stream: StreamId, generation: u32) -> StreamKeys {
        let root = self.owner_secret.derive(Label::ROOT, &[&self.table, &generation.to_le_bytes()]);
        let key = root.derive(Label::STREAM, &[&stream.0]);
        StreamKeys { link: key.derive(Label::LINK_KEY, &[]), key }
    }
}

/// The keys of one stream in one generation.
pub struct StreamKeys {
    key: Key,
    link: Key,
}

impl StreamKeys {
    pub fn tree(&self, column: ColumnId, purpose: Purpose) -> KeyTree {
        KeyTree::new(self.key.derive(Label::TREE, &[&column.0.to_le_bytes(), &[purpose as u8]]))
    }

    pub fn integrity(&self, column: ColumnId, part: Purpose) -> Key {
        self.key.derive(Label::INTEGRITY, &[&column.0.to_le_bytes(), &[part as u8]])
    }

    pub fn link(&self, previous: Node, node: Node, starts_run: bool) -> Link {
        let mac = self.link.prf(Label::LINK, &[&node.to_bytes(), &previous.to_bytes(), &[starts_run.into()]]);
        Link { node, previous, starts_run, mac: std::array::from_fn(|index| mac[index]) }
    }

    pub fn is_genuine(&self, link: &Link) -> bool {
        openssl::memcmp::eq(&self.link(link.previous, link.node, link.starts_run).mac, &link.mac)
    }
}
