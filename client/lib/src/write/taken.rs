//! Applies the rows that a spool has [taken out](crate::spool::Spool), for a read or for its write.

use super::rebase::changed_meanwhile;
use super::removal::{Edit, Remover, with_pending};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::read::selection::Selection;
use crate::spool::removals::{PendingRemoval, before};
use crate::spool::spill::SpoolReader;
use crate::spool::{Mark, Spool};
use std::ops::Range;
use std::sync::Arc;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{ErrorKind, Result};
use timecrypt_seal::schema::stream::Stream;
use timecrypt_seal::schema::{Attribute, Column, Definition};

/// A spool with `columns` and the rows of `readers`.
fn gather(
    columns: &[Column],
    (definition, attributes): &(Definition, Vec<Attribute>),
    readers: impl Iterator<Item = (Arc<Stream>, SpoolReader)>,
) -> Result<Spool> {
    let mut spool = Spool::new(columns)?;
    for (stream, mut reader) in readers {
        while let Some(points) = reader.next()? {
            let target = spool.stream_like(&stream, definition)?;
            spool.push_points(target, attributes, &points)?;
        }
    }
    Ok(spool)
}

/// The edit that removes the rows which are taken out at `mark`, of some times and streams.
fn edit_of(
    (spool, mark): (&Spool, Mark),
    stored: &Definition,
    times: Range<Timestamp>,
    filter: impl Fn(&Stream) -> bool,
) -> Result<Option<Edit>> {
    let Some((taken, marks)) = spool.taken(mark) else { return Ok(None) };
    let layout = with_pending(stored, &spool.used_columns())?;
    // A row with a value in a column that is newer than the spool is another row.
    let columns: Vec<_> = layout.0.live().map(|attribute| attribute.column.clone()).collect();
    let old = gather(&columns, &layout, taken.readers_within(&layout.1, (marks, times), filter)?)?;
    Ok((old.rows() > 0).then_some(Edit { old, new: Spool::new(&[])? }))
}

fn run(edit: &Edit, (table, state, session): (&Table, State, &mut Session), spool: &mut Spool) -> Result<()> {
    let applied = Remover::run((table, state, session), spool, &edit.old.used_columns(), |remover| remover.edit(edit));
    applied.map_err(|error| if error.kind() == ErrorKind::Conflict { changed_meanwhile(table, None) } else { error })
}

/// Makes an edit in `spool` of the rows that it has taken out so far.
pub(super) fn apply_taken((table, state, session): (&Table, State, &mut Session), spool: &mut Spool) -> Result<()> {
    let Some(edit) = edit_of((spool, Mark::END), &state.definition, Timestamp::STORABLE, |_| true)? else {
        return Ok(());
    };
    let mark = spool.mark();
    run(&edit, (table, state, session), spool)?;
    spool.deferred.applied.push(mark);
    Ok(())
}

/// If rows of `selection` have been taken out of its spool: a spool to read it with in that one's place.
pub(super) fn without_taken<S: std::ops::DerefMut<Target = Session>>(
    table: &Table,
    session: impl FnOnce() -> S,
    selection: &Selection<'_>,
) -> Result<Option<Spool>> {
    let Some((spool, mark)) = selection.pending else { return Ok(None) };
    let (definition, matches) = (table.state().definition, |stream: &Stream| selection.matches(stream));
    let Some(edit) = edit_of((spool, mark), &definition, selection.range.clone(), matches)? else { return Ok(None) };

    let layout = with_pending(&definition, &spool.used_columns())?;
    let mut copy = gather(&[], &layout, selection.pending_rows(&layout.1)?)?;
    for (_, stream) in spool.occupied().filter(|_| spool.has_removals()) {
        for (_, removal) in before(spool.removals(stream), mark) {
            let (target, stored) = (copy.stream_like(stream, &layout.0)?, removal.stored.clone());
            copy.add_removal(target, Mark::START, PendingRemoval { stored, ..PendingRemoval::default() });
        }
    }
    let mut stored = if spool.has_removals() { table.streams() } else { Vec::new() };
    stored.retain(|stream| !spool.removals(stream).is_empty());
    stored.sort_unstable_by_key(|stream| stream.id);
    let mut session = session();
    selection.note_outdated(table, &mut session, &stored)?;
    session.heads(table, Vec::new())?;
    run(&edit, (table, table.state(), &mut session), &mut copy).map(|()| Some(copy))
}

#[cfg(feature = "internals")]
impl crate::handle::session::Snapshot {
    /// If rows of `selection` have been taken out of its spool: a spool to read it with in that one's place, to its end.
    pub fn without_taken(&self, table: &Table, selection: &Selection<'_>) -> Result<Option<Spool>> {
        without_taken(table, || self.session(), selection)
    }
}
