//! What the store's `timecrypt.read` answers.
//!
//! A reply is a series of *frames*, each a version byte and any number of items. The directory
//! comes first. Streams follow in groups: all heads of a group, then parts of its branches, each
//! after the part that has its hash.

use crate::codec::{FormatError, Reader, Result, Writer};
use crate::record::{Cells, read_cells, write_cells};
use crate::tree::Part;

/// Names a branch within a stream: the index of its span in the head, its level and its last position.
pub type Address = (usize, u8, u64);

/// One part of one branch.
#[derive(Debug, Clone)]
pub struct Shown<'a> {
    /// An index into the request's streams.
    pub stream: usize,
    /// The branch.
    pub address: Address,
    /// Which part it is.
    pub part: Part,
    /// A node's children, or else the proof of the cells.
    pub bytes: &'a [u8],
    /// In the order of the request's columns. There are none with children, or in a tail beyond the plan.
    pub cells: Cells<'a>,
}

/// One item of a reply.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Item<'a> {
    /// The next directory entry that the reader lacks.
    Entry(&'a [u8]),
    /// The number of entries in the directory. It follows the last [`Item::Entry`].
    Directory(u64),
    /// The signed head of the stream with this index in the request.
    Head {
        stream: usize,
        head: &'a [u8],
    },
    Part(Shown<'a>),
    /// The request's budget ran out, and the reply ends here.
    OverBudget,
    /// The reply is complete. The numbers of rows that were summed are for diagnosis only.
    End {
        rollups: u64,
        digests: u64,
    },
}

impl<'a> Item<'a> {
    /// Appends the item to a frame.
    pub fn write(&self, out: &mut Vec<u8>) {
        let mut start = |kind: u8, number: u64| {
            out.push(kind);
            out.put_unsigned(number);
        };
        match self {
            Self::Entry(entry) => {
                out.push(0);
                out.put_bytes(entry);
            }
            Self::Directory(length) => start(1, *length),
            Self::Head { stream, head } => {
                start(2, *stream as u64);
                out.put_bytes(head);
            }
            Self::Part(Shown { stream, address: (span, level, seq), part, bytes, cells }) => {
                start(3 + *part as u8, *stream as u64);
                out.put_unsigned(*span as u64);
                out.push(*level);
                out.put_unsigned(*seq);
                out.put_bytes(bytes);
                write_cells(out, cells);
            }
            Self::OverBudget => out.push(6),
            Self::End { rollups, digests } => {
                start(7, *rollups);
                out.put_unsigned(*digests);
            }
        }
    }

    /// Reads the next item of a frame.
    #[inline]
    pub fn read(r: &mut Reader<'a>) -> Result<Self> {
        Ok(match r.byte()? {
            0 => Self::Entry(r.bytes()?),
            1 => Self::Directory(r.unsigned()?),
            2 => Self::Head { stream: r.number()?, head: r.bytes()? },
            kind @ 3..=5 => Self::Part(Shown {
                stream: r.number()?,
                address: (r.number()?, r.byte()?, r.unsigned()?),
                part: Part::ALL[usize::from(kind - 3)],
                bytes: r.bytes()?,
                cells: read_cells(r)?,
            }),
            6 => Self::OverBudget,
            7 => Self::End { rollups: r.unsigned()?, digests: r.unsigned()? },
            _ => return Err(FormatError::Invalid("kind of item")),
        })
    }
}
