//! A batch's rows on their way to the store, which inserts one piece while the next is sealed.

use crate::store::{NewPiece, Store};
use timecrypt_core::codec::Format;
use timecrypt_core::ids::{ColumnId, Hash, Nonce, StreamId};
use timecrypt_core::link::Link;
use timecrypt_core::record::{Cells, Row};
use timecrypt_core::tree::Branch;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::directory::log;
use timecrypt_seal::error::Result;
use timecrypt_seal::record::grower::Nodes;
use timecrypt_seal::record::proof::{context_of, part_hashes, prove};

const PIECE_BYTES: usize = 1 << 20;
/// The first pieces are small, so that the store has work before a batch of middling size is sealed.
const FIRST_PIECES: usize = 8;
const FIRST_PIECE_BYTES: usize = 64 << 10;

/// A record's cells by column id: its chunks, digests and extremes. A list is empty if it has none.
pub struct Sealed<'a> {
    pub stream: StreamId,
    pub link: Link,
    pub cells: [Cells<'a>; 3],
}

impl Sealed<'_> {
    /// What its branch has the hashes of. In the tail, `previous` is the hash of the record before.
    pub fn parts(&self, previous: Option<&Hash>) -> [Vec<u8>; 3] {
        let context = context_of(&self.link, previous);
        let proof = |part: usize, context: &[u8]| {
            if self.cells[part].is_empty() { Vec::new() } else { prove(context, &self.cells[part]) }
        };
        [proof(0, &context), proof(1, &[]), proof(2, &context)]
    }

    /// The leaf that the log has for its row of chunks, or else for that of its digests.
    pub fn leaf(&self, of_chunks: bool) -> Hash {
        let (label, lists) =
            if of_chunks { (Label::CHUNKS, &self.cells[..1]) } else { (Label::DIGESTS, &self.cells[1..]) };
        let numbered = lists.iter().flat_map(|cells| (0..=u16::MAX).map(ColumnId).zip(cells.iter().copied()));
        log::record_leaf(label, self.stream, &self.link, numbered)
    }
}

pub struct Pieces {
    table: Hash,
    pub nonce: Nonce,
    chunks: Vec<u8>,
    digests: Vec<u8>,
    leaves: Vec<Hash>,
    pub nodes: Nodes,
    sent: usize,
    /// The leaf of each piece that has been sent with new records.
    pub logged: Vec<Hash>,
}

impl Pieces {
    pub fn new(table: Hash) -> Result<Self> {
        let (nonce, (leaves, nodes, sent, logged)) = (Nonce(timecrypt_seal::crypto::random()?), Default::default());
        Ok(Self {
            table,
            nonce,
            chunks: Format::PIECE.begin(),
            digests: Format::PIECE.begin(),
            leaves,
            nodes,
            sent,
            logged,
        })
    }

    /// Adds a new record, and gives its branch.
    pub fn add(&mut self, record: Sealed<'_>, previous: Option<&Hash>) -> Branch {
        let rows = [true, false].into_iter().zip(&record.cells).filter(|(_, cells)| !cells.is_empty());
        self.leaves.extend(rows.map(|(of_chunks, _)| record.leaf(of_chunks)));
        self.add_again(record, previous)
    }

    /// Likewise for one that the log has already.
    pub fn add_again(&mut self, record: Sealed<'_>, previous: Option<&Hash>) -> Branch {
        let (parts, Sealed { stream, link: Link { node: last, .. }, cells: [chunks, digests, extremes] }) =
            (record.parts(previous), record);
        let row = |parts: [&[u8]; 3], cells: &[&[u8]], extremes: &[&[u8]], out: &mut Vec<u8>| {
            let (cells, extremes) = (Cells::from_slice(cells), Cells::from_slice(extremes));
            Row { stream, level: 0, first_seq: last.seq, last, parts, cells, extremes }.write(out);
        };
        if !chunks.is_empty() {
            row([&parts[0], &[], &[]], &chunks, &[], &mut self.chunks);
        }
        if !digests.is_empty() {
            row([&[], &parts[1], &parts[2]], &digests, &extremes, &mut self.digests);
        }
        Branch::record(last, part_hashes(0, parts.each_ref().map(Vec::as_slice)))
    }

    fn queue(&mut self, store: &mut Store, with_nodes: bool) -> Result<()> {
        let [chunks, digests] =
            [&mut self.chunks, &mut self.digests].map(|rows| std::mem::replace(rows, Format::PIECE.begin()));
        let (leaves, mut nodes) = (std::mem::take(&mut self.leaves), Format::PIECE.begin());
        if with_nodes {
            std::mem::take(&mut self.nodes.rows).into_values().for_each(|rows| nodes.extend(rows));
        }
        let piece = NewPiece { number: self.logged.len(), leaves: log::encode_leaves(&leaves), chunks, digests, nodes };
        self.logged.extend((!leaves.is_empty()).then(|| log::piece_leaf(&leaves)));
        self.sent += 1;
        store.queue_piece(self.table, self.nonce, piece)
    }

    pub fn send_if_full(&mut self, store: &mut Store) -> Result<()> {
        let full = if self.sent < FIRST_PIECES { FIRST_PIECE_BYTES } else { PIECE_BYTES };
        if self.chunks.len() + self.digests.len() < full {
            return Ok(());
        }
        self.queue(store, self.nodes.rows.values().map(Vec::len).sum::<usize>() >= PIECE_BYTES / 2)?;
        store.send()
    }

    /// Lines up all that is left. The old versions of nodes go only now, since the batch may have read them.
    pub fn finish(&mut self, store: &mut Store) -> Result<()> {
        if self.chunks.len() + self.digests.len() > 2 || !self.nodes.rows.is_empty() {
            self.queue(store, true)?;
        }
        if self.nodes.retired.is_empty() { Ok(()) } else { store.queue_retired(self.table, &self.nodes.retired) }
    }
}
