//! What the store's `timecrypt.read` answers.
//!
//! A reply is a series of *frames*, each a version byte and any number of items. The directory
//! comes first. Streams follow in groups: all heads of a group, then parts of its branches, each
//! after the part that has its hash. Numbers are big-endian and of fixed size, so that plain SQL can write them.

use crate::codec::{FormatError, Reader, Result};
use crate::record::Cells;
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

#[inline]
fn put_value(out: &mut Vec<u8>, value: &[u8]) {
    out.extend((value.len() as u32).to_be_bytes());
    out.extend_from_slice(value);
}

#[inline]
fn index(r: &mut Reader<'_>) -> Result<usize> {
    r.array().map(|bytes| u32::from_be_bytes(bytes) as usize)
}

#[inline]
fn value<'a>(r: &mut Reader<'a>) -> Result<&'a [u8]> {
    let length = index(r)?;
    r.take(length)
}

#[inline]
fn count(r: &mut Reader<'_>) -> Result<u64> {
    r.array().map(u64::from_be_bytes)
}

impl<'a> Item<'a> {
    /// Appends the item to a frame.
    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Entry(entry) => {
                out.push(0);
                put_value(out, entry);
            }
            Self::Directory(length) => {
                out.push(1);
                out.extend(length.to_be_bytes());
            }
            Self::Head { stream, head } => {
                out.push(2);
                out.extend((*stream as u32).to_be_bytes());
                put_value(out, head);
            }
            Self::Part(Shown { stream, address: (span, level, seq), part, bytes, cells }) => {
                out.extend([3 + *part as u8, *level]);
                out.extend((cells.len() as u16).to_be_bytes());
                [*stream, *span, bytes.len()].iter().for_each(|&number| out.extend((number as u32).to_be_bytes()));
                out.extend(seq.to_be_bytes());
                out.extend_from_slice(bytes);
                cells.iter().for_each(|cell| put_value(out, cell));
            }
            Self::OverBudget => out.push(6),
            Self::End { rollups, digests } => {
                out.push(7);
                [rollups, digests].iter().for_each(|count| out.extend(count.to_be_bytes()));
            }
        }
    }

    /// Reads the next item of a frame.
    #[inline]
    pub fn read(r: &mut Reader<'a>) -> Result<Self> {
        Ok(match r.byte()? {
            0 => Self::Entry(value(r)?),
            1 => Self::Directory(count(r)?),
            2 => Self::Head { stream: index(r)?, head: value(r)? },
            kind @ 3..=5 => {
                let (level, width, mut cells) = (r.byte()?, u16::from_be_bytes(r.array()?), Cells::new());
                let (stream, span, length, seq) = (index(r)?, index(r)?, index(r)?, count(r)?);
                let (part, bytes) = (Part::ALL[usize::from(kind - 3)], r.take(length)?);
                for _ in 0..width {
                    cells.push(value(r)?);
                }
                Self::Part(Shown { stream, address: (span, level, seq), part, bytes, cells })
            }
            6 => Self::OverBudget,
            7 => Self::End { rollups: count(r)?, digests: count(r)? },
            _ => return Err(FormatError::Invalid("kind of item")),
        })
    }
}
