//! The tree that binds a chain's ciphertext to its head.
//!
//! A *branch* is a record or a *node*, which lists two or more branches as its children. Nodes follow
//! the ladder, so a node's digests are a row of a rollup. A branch has a hash for each of its three
//! parts, and a span has the branch at the top. Only ciphertext is hashed.

use crate::codec::{Format, Reader, Result, Writer, require};
use crate::ids::{ChainId, ColumnId, Hash, Nonce, Window};
use crate::ladder::ladder;
use crate::link::{Node, checked_seq, read_seq};
use sha2::{Digest, Sha256};
use std::ops::Range;

/// What one of a branch's hashes is of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// A node's list of children, or the proof of a record's chunks.
    Below = 0,
    /// The proof of its digests. A node's are the sums of its records'.
    Digests = 1,
    /// The proof of its sealed extremes.
    Extremes = 2,
}

impl Part {
    /// In the order of a branch's hashes.
    pub const ALL: [Self; 3] = [Self::Below, Self::Digests, Self::Extremes];
}

#[inline]
fn hash(kind: u8, bytes: &[u8]) -> Hash {
    Sha256::new().chain_update([kind]).chain_update(bytes).finalize().into()
}

/// What a proof says of a chunk, a digest or extremes.
#[inline]
pub fn cell_hash(cell: &[u8]) -> Hash {
    hash(2, cell)
}

/// What a branch of this level says of a part with these bytes. No bytes means no such part.
#[inline]
pub fn part_hash(level: u8, part: Part, bytes: &[u8]) -> Hash {
    match part {
        _ if bytes.is_empty() => Hash::default(),
        Part::Below if level > 0 => hash(4, bytes),
        _ => hash(3, bytes),
    }
}

/// Consecutive records of a chain, with the hashes that fix all their ciphertext.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Branch {
    /// 0 for a record. A node's is above its children's.
    pub level: u8,
    /// The position of its first record.
    pub first_seq: u64,
    /// The window of its first record.
    pub first_window: Window,
    /// Its last record.
    pub last: Node,
    /// By [`Part`], with zeros for one that it lacks.
    pub hashes: [Hash; 3],
}

impl Branch {
    /// That of a record.
    pub fn record(node: Node, hashes: [Hash; 3]) -> Self {
        Self { level: 0, first_seq: node.seq, first_window: node.window, last: node, hashes }
    }

    /// That of a record which has only chunks.
    pub fn in_tail(node: Node, hash: Hash) -> Self {
        Self::record(node, [hash, Hash::default(), Hash::default()])
    }

    /// Whether it has this part.
    #[inline]
    pub fn has(&self, part: Part) -> bool {
        self.hashes[part as usize] != Hash::default()
    }

    /// How many records it holds.
    #[inline]
    pub fn records(&self) -> u64 {
        self.last.seq - self.first_seq + 1
    }

    /// The windows that it can hold rows of, where each record holds those of `downsampled_width` or else one.
    #[inline]
    pub fn reach(&self, downsampled_width: u32) -> Range<Window> {
        self.first_window..self.last.window.plus(downsampled_width.max(1).into())
    }

    /// Appends it, without its chain.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(self.level);
        out.put_unsigned(self.first_seq);
        out.put_signed(self.first_window.0);
        if self.level > 0 {
            out.put_unsigned(self.last.seq - self.first_seq);
            out.put_unsigned(self.last.window.0.abs_diff(self.first_window.0));
        }
        out.extend(self.last.nonce.0);
        out.extend_from_slice(self.hashes.as_flattened());
    }

    /// Reads what [`Self::write`] appends.
    #[inline]
    pub fn read(reader: &mut Reader<'_>, chain: ChainId) -> Result<Self> {
        let (level, first_seq, first_window) = (reader.byte()?, read_seq(reader)?, Window::read(reader)?);
        let (more, length) = if level > 0 { (reader.unsigned()?, reader.number()?) } else { (0, 0) };
        let (seq, window) =
            (checked_seq(first_seq.saturating_add(more))?, Window::checked(first_window.plus(length).0)?);
        let last = Node { chain, seq, window, nonce: Nonce(reader.array()?) };
        Ok(Self { level, first_seq, first_window, last, hashes: [reader.array()?, reader.array()?, reader.array()?] })
    }

    /// A node's part [`Part::Below`].
    pub fn encode_children(children: &[Self]) -> Vec<u8> {
        let mut out = Format::CHILDREN.begin();
        out.reserve(128 * children.len());
        children.iter().for_each(|child| child.write(&mut out));
        out
    }

    /// Reads its children, which must hold exactly its records, in order.
    pub fn children(&self, encoded: &[u8]) -> Result<Vec<Self>> {
        let (mut reader, mut children) = (Format::CHILDREN.reader(encoded)?, Vec::with_capacity(encoded.len() / 110));
        let (mut seq, mut window) = (self.first_seq, self.first_window);
        while !reader.rest().is_empty() {
            let child = Self::read(&mut reader, self.last.chain)?;
            let follows = if children.is_empty() { child.first_window == window } else { child.first_window >= window };
            require(follows && child.first_seq == seq && child.level < self.level, "list of children")?;
            (seq, window) = (child.last.seq + 1, child.last.window);
            children.push(child);
        }
        let is_whole = matches!(children[..], [_, .., last] if last.last == self.last);
        require(is_whole, "list of children").map(|()| children)
    }
}

/// The hash of each cell of one part of a branch, so that a reader of one column fetches no other.
#[derive(Debug, Clone)]
pub struct Proof<'a> {
    /// What else it takes to open the cells: a record's link, or a node's salt. In the tail, the hash of
    /// the record before follows the link.
    pub context: &'a [u8],
    hashes: Reader<'a>,
}

impl<'a> Proof<'a> {
    /// The stored form. `hashes` are in the order of their columns.
    pub fn encode(context: &[u8], hashes: impl Iterator<Item = (ColumnId, Hash)>) -> Vec<u8> {
        let mut out = Vec::with_capacity(256);
        out.push(Format::PROOF.version());
        out.put_bytes(context);
        for (column, hash) in hashes {
            out.put_unsigned(column.0.into());
            out.extend(hash);
        }
        out
    }

    /// Splits the stored form.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let mut hashes = Format::PROOF.reader(bytes)?;
        Ok(Self { context: hashes.bytes()?, hashes })
    }

    /// The hash of a column's cell; `None` proves that there is no such cell. Ask in the order of the ids.
    #[inline]
    pub fn hash_of(&mut self, column: ColumnId) -> Result<Option<Hash>> {
        while !self.hashes.rest().is_empty() {
            let mut ahead = self.hashes.clone();
            let (id, hash) = (ColumnId(ahead.number()?), ahead.array()?);
            require(ahead.rest().is_empty() || ahead.clone().number::<u16>()? > id.0, "order of columns")?;
            if id > column {
                break;
            }
            self.hashes = ahead;
            if id == column {
                return Ok(Some(hash));
            }
        }
        Ok(None)
    }
}

/// The level whose nodes are windows. Those below it divide the records of one window by their positions.
const WINDOW_LEVEL: u8 = 4;
/// A node has 2 to the power of this many children, where the ladder does not say.
const FAN_OUT_BITS: u32 = 5;

/// Which records share a node. Writers and the store know this, and readers need not.
#[derive(Debug, Clone)]
pub struct Levels {
    /// In windows: the ladder, and then wider ones.
    widths: Vec<i64>,
    rollups: usize,
}

impl Levels {
    /// For a table whose windows have this many seconds.
    pub fn new(window: u32) -> Self {
        let mut widths: Vec<i64> = ladder(window).iter().map(|width| (width / u64::from(window)) as i64).collect();
        let rollups = widths.len();
        while let Some(&widest) = widths.last().filter(|&&widest| widest < Window::ALL.end.0) {
            widths.push(widest << FAN_OUT_BITS);
        }
        Self { widths, rollups }
    }

    /// The lowest level at which a record and the next share a node.
    #[inline]
    pub fn joining(&self, record: &Node, next: &Node) -> u8 {
        if record.window == next.window {
            return WINDOW_LEVEL.min(1 + ((record.seq ^ next.seq | 1).ilog2() / FAN_OUT_BITS) as u8);
        }
        let parts = |width: &&i64| record.window.0.div_euclid(**width) != next.window.0.div_euclid(**width);
        WINDOW_LEVEL + 1 + self.widths.iter().take_while(parts).count() as u8
    }

    /// Whether nodes of this level have digests and extremes. Above the ladder, the runs of their
    /// epochs would take as much room as their children.
    pub fn has_totals(&self, level: u8) -> bool {
        usize::from(level) <= usize::from(WINDOW_LEVEL) + self.rollups
    }

    /// The rollup that has the digests of this level's nodes: its number from 1, and its width in windows.
    pub fn rollup(&self, level: u8) -> Option<(usize, i64)> {
        let index = usize::from(level.checked_sub(WINDOW_LEVEL + 1)?);
        (index < self.rollups).then(|| (index + 1, self.widths[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::head::tests::node;

    fn branch(level: u8, first: u64, last: u64) -> Branch {
        Branch { level, first_seq: first, first_window: node(first).window, last: node(last), hashes: [[7; 32]; 3] }
    }

    #[test]
    fn children_hold_exactly_their_parent() {
        let parent = branch(6, 1, 5);
        let read = |children: &[Branch]| parent.children(&Branch::encode_children(children));
        let good = [branch(5, 1, 4), branch(0, 5, 5)];
        assert_eq!(read(&good), Ok(good.to_vec()));
        let early = Branch { first_window: Window(0), ..branch(5, 3, 5) };
        let bad: [&[Branch]; 7] = [
            &[],
            &[branch(5, 1, 5)],
            &[branch(6, 1, 4), branch(0, 5, 5)],
            &[branch(5, 1, 3), branch(0, 5, 5)],
            &[branch(5, 1, 3), branch(5, 3, 5)],
            &[branch(5, 1, 3), branch(0, 4, 4)],
            &[branch(5, 1, 2), early],
        ];
        bad.iter().for_each(|children| assert!(read(children).is_err(), "{children:?}"));
    }

    #[test]
    fn a_proof_has_one_hash_or_none_for_a_column() {
        let of = |ids: &[u16]| Proof::encode(b"link", ids.iter().map(|&id| (ColumnId(id), [id as u8; 32])));
        let (bytes, twice) = (of(&[0, 2, 200]), of(&[2, 2]));
        let mut proof = Proof::decode(&bytes).unwrap();
        let found = [1, 2, 3, 200, 201].map(|id| proof.hash_of(ColumnId(id)).unwrap().map(|hash| hash[0]));
        assert_eq!(found, [None, Some(2), None, Some(200), None]);
        assert!(Proof::decode(&twice).unwrap().hash_of(ColumnId(2)).is_err());
    }

    #[test]
    fn levels_follow_positions_and_then_the_ladder() {
        let levels = Levels::new(10);
        let at = |seq, window| Node { seq, window: Window(window), ..node(1) };
        let joining = |seq, from, to| levels.joining(&at(seq, from), &at(seq + 1, to));
        assert_eq!([1, 31, 1023, 32_767, (1 << 40) - 1].map(|seq| joining(seq, 0, 0)), [1, 2, 3, 4, 4]);
        assert_eq!(
            [59, 60, 360, 8640].map(|to| levels.rollup(joining(1, 0, to))),
            [Some((1, 60)), Some((2, 360)), Some((3, 8640)), Some((4, 276_480))]
        );
        assert!(!levels.has_totals(joining(1, -1, 0)));
    }
}
