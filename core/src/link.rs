//! Where a record stands in its chain: nodes, links and runs.

use crate::codec::{Format, FormatError, Reader, Result, Writer, require};
use crate::ids::{ChainId, Nonce, Window};

/// Positions stay below this, so that arithmetic on them cannot overflow and they fit a `bigint`.
const SEQ_LIMIT: u64 = 1 << 62;

/// Reads a record's position in its chain. The first record has position 1.
#[inline(always)]
pub(crate) fn read_seq(reader: &mut Reader<'_>) -> Result<u64> {
    checked_seq(reader.unsigned()?)
}

#[inline(always)]
pub(crate) fn checked_seq(seq: u64) -> Result<u64> {
    require((1..SEQ_LIMIT).contains(&seq), "seq").map(|()| seq)
}

/// Consecutive records: their chain, and the first and last of their positions.
pub type Positions = (ChainId, u64, u64);

/// The name of one record within its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    /// The record's chain.
    pub chain: ChainId,
    /// Its position in the chain.
    pub seq: u64,
    /// The window that holds its points. Windows never decrease along a chain.
    pub window: Window,
    /// Its batch's nonce.
    pub nonce: Nonce,
}

impl Node {
    /// What stands for all rows that feeds have of a stream in `window`, as if they were one record.
    #[inline]
    pub fn fed(window: Window) -> Self {
        Self { chain: ChainId::FED, seq: window.0.abs_diff(Window::ALL.start.0) + 1, window, nonce: Nonce([0; 12]) }
    }

    /// Its own, as a stretch of one record.
    pub fn positions(&self) -> Positions {
        (self.chain, self.seq, self.seq)
    }

    /// The fixed-size form that keys are derived from.
    #[inline]
    pub fn to_bytes(&self) -> [u8; 36] {
        let mut bytes = [0; 36];
        bytes[..8].copy_from_slice(&self.chain.0.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.seq.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.window.0.to_le_bytes());
        bytes[24..].copy_from_slice(&self.nonce.0);
        bytes
    }

    /// Appends the stored form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.chain.0.to_le_bytes());
        self.write_position(out);
    }

    fn write_position(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.seq);
        out.put_signed(self.window.0);
        out.extend(self.nonce.0);
    }

    /// Reads the stored form.
    #[inline(always)]
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let chain = ChainId(i64::from_le_bytes(reader.array()?));
        Self::read_position(reader, chain)
    }

    #[inline(always)]
    fn read_position(reader: &mut Reader<'_>, chain: ChainId) -> Result<Self> {
        Ok(Self { chain, seq: read_seq(reader)?, window: Window::read(reader)?, nonce: Nonce(reader.array()?) })
    }
}

/// A record's node and its predecessor's, under a MAC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    /// The record.
    pub node: Node,
    /// The record before it. For a chain's first record: the same node with position 0.
    pub previous: Node,
    /// Whether the record took a random seed in place of its predecessor's.
    pub starts_run: bool,
    /// Authenticates the rest.
    pub mac: [u8; 16],
}

const STARTS_RUN: u8 = 1;
const OTHER_BATCH: u8 = 2;

impl Link {
    /// Appends the link as a fragment of another value.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.node.write(out);
        self.write_after_node(out);
    }

    pub(crate) fn write_after_node(&self, out: &mut Vec<u8>) {
        let other_batch = self.previous.nonce != self.node.nonce;
        out.push(if self.starts_run { STARTS_RUN } else { 0 } | if other_batch { OTHER_BATCH } else { 0 });
        out.put_unsigned(self.node.window.0.abs_diff(self.previous.window.0));
        if other_batch {
            out.extend(self.previous.nonce.0);
        }
        out.extend(self.mac);
    }

    /// Reads what [`Self::write`] appends.
    #[inline(always)]
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Self::read_after(Node::read(reader)?, reader)
    }

    #[inline(always)]
    pub(crate) fn read_after(node: Node, reader: &mut Reader<'_>) -> Result<Self> {
        let flags = reader.byte()?;
        require(flags <= STARTS_RUN | OTHER_BATCH, "link")?;
        let window = Window::checked(node.window.0.saturating_sub(reader.number()?))?;
        let mut previous = Node { seq: node.seq - 1, window, ..node };
        if flags & OTHER_BATCH != 0 {
            previous.nonce = Nonce(reader.array()?);
            require(previous.nonce != node.nonce, "link")?;
        }
        Ok(Self { node, previous, starts_run: flags & STARTS_RUN != 0, mac: reader.array()? })
    }

    /// The link as a value of its own.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(80);
        out.push(Format::LINK.version());
        self.write(&mut out);
        out
    }

    /// Reads what [`Self::encode`] gives.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Format::LINK.whole(bytes, Self::read)
    }
}

/// Consecutive records of one chain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    /// The link of the first.
    pub first: Link,
    /// The node of the last.
    pub last: Node,
}

impl From<Link> for Run {
    fn from(first: Link) -> Self {
        Self { first, last: first.node }
    }
}

impl Run {
    /// How many records it holds.
    #[inline]
    pub fn records(&self) -> u64 {
        self.last.seq - self.first.previous.seq
    }

    /// Those of its records.
    pub fn positions(&self) -> Positions {
        (self.last.chain, self.first.node.seq, self.last.seq)
    }

    /// Appends the run.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.first.write(out);
        let is_longer = self.last != self.first.node;
        out.push(is_longer.into());
        if is_longer {
            self.last.write_position(out);
        }
    }

    #[inline(always)]
    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let first = Link::read(reader)?;
        if !reader.flag()? {
            return Ok(first.into());
        }
        let last = Node::read_position(reader, first.node.chain)?;
        if last.seq > first.node.seq && last.window >= first.node.window {
            Ok(Self { first, last })
        } else {
            Err(FormatError::Invalid("run"))
        }
    }
}
