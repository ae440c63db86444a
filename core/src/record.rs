//! Records and nodes on their way to the store.
//!
//! A record travels as two rows: one of chunks, and one of digests and extremes unless it belongs
//! to the tail. A node is one row. A *piece* is a version byte and any number of rows of one kind.

use crate::codec::{Reader, Result, Writer};
use crate::ids::StreamId;
use crate::link::{Node, read_seq};
use smallvec::SmallVec;

/// One sealed value for each of some columns. An empty one stands for none.
pub type Cells<'a> = SmallVec<[&'a [u8]; 4]>;

/// Appends cells.
pub(crate) fn write_cells<T: AsRef<[u8]>>(out: &mut Vec<u8>, cells: &[T]) {
    out.put_list(cells, |out, cell| out.put_bytes(cell.as_ref()));
}

/// Reads cells. There is at most one for each column id.
#[inline]
pub fn read_cells<'a>(reader: &mut Reader<'a>) -> Result<Cells<'a>> {
    let count: u16 = reader.number()?;
    let mut cells = Cells::new();
    for _ in 0..count {
        cells.push(reader.bytes()?);
    }
    Ok(cells)
}

/// A row of `chunks`, `digests` or `nodes`. Cells are in the order of the column ids.
#[derive(Debug, Clone)]
pub struct Row<'a> {
    /// Its stream.
    pub stream: StreamId,
    /// The level of its branch.
    pub level: u8,
    /// The position of the branch's first record.
    pub first_seq: u64,
    /// The branch's last record.
    pub last: Node,
    /// By [`Part`](crate::tree::Part), what the branch has the hash of. Those of a record's other row are empty.
    pub parts: [&'a [u8]; 3],
    /// Its chunks, or its digests. A node leaves out digests that a rollup will have.
    pub cells: Cells<'a>,
    /// Its sealed extremes.
    pub extremes: Cells<'a>,
}

impl<'a> Row<'a> {
    /// Appends the row to a piece.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.stream.0);
        out.push(self.level);
        out.put_unsigned(self.first_seq);
        self.last.write(out);
        self.parts.iter().for_each(|part| out.put_bytes(part));
        write_cells(out, &self.cells);
        write_cells(out, &self.extremes);
    }

    /// Reads the next row of a piece.
    pub fn read(reader: &mut Reader<'a>) -> Result<Self> {
        Ok(Self {
            stream: StreamId(reader.array()?),
            level: reader.byte()?,
            first_seq: read_seq(reader)?,
            last: Node::read(reader)?,
            parts: [reader.bytes()?, reader.bytes()?, reader.bytes()?],
            cells: read_cells(reader)?,
            extremes: read_cells(reader)?,
        })
    }
}
