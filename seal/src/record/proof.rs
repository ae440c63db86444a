//! Makes and checks the proofs that bind cells to a branch.

use crate::error::{Result, verify};
use timecrypt_core::codec::Reader;
use timecrypt_core::ids::{ColumnId, Hash};
use timecrypt_core::link::Link;
use timecrypt_core::tree::{Branch, Part, Proof, cell_hash, part_hash};

pub fn part_hashes(level: u8, parts: [&[u8]; 3]) -> [Hash; 3] {
    Part::ALL.map(|part| part_hash(level, part, parts[part as usize]))
}

/// The proof of `cells`, which are by column id.
pub fn prove(context: &[u8], cells: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let numbered = (0..=u16::MAX).map(ColumnId).zip(cells.iter().map(AsRef::as_ref));
    Proof::encode(context, numbered.filter(|(_, cell)| !cell.is_empty()).map(|(id, cell)| (id, cell_hash(cell))))
}

/// The context of a record's chunks and extremes. In the tail, `previous` is the hash of the record before.
pub fn context_of(link: &Link, previous: Option<&Hash>) -> Vec<u8> {
    let mut context = Vec::with_capacity(112);
    link.write(&mut context);
    context.extend(previous.into_iter().flatten());
    context
}

/// The link in a record's context, and whatever follows it.
#[inline]
pub fn link_in<'a>(context: &'a [u8], record: &Branch) -> Result<(Link, Reader<'a>)> {
    let mut reader = Reader::new(context);
    let link = Link::read(&mut reader)?;
    verify(link.node == record.last, "A record has the link of another.").map(|()| (link, reader))
}

/// Fails unless `cells` are what `proof` has for `columns`, with an empty one where it has none.
#[inline]
pub fn check_cells(mut proof: Proof<'_>, columns: &[ColumnId], cells: &[&[u8]]) -> Result<()> {
    verify(cells.len() == columns.len(), "A row has other columns than were asked for.")?;
    columns.iter().zip(cells).try_for_each(|(&column, cell)| {
        let found = (!cell.is_empty()).then(|| cell_hash(cell));
        verify(proof.hash_of(column)? == found, "A value is not the one that its writer signed.")
    })
}
