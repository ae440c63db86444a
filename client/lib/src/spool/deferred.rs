//! What a spool only notes, and leaves to its write: rows to take out, and a change of the table itself.
//!
//! An [`Edit`](crate::write::removal::Edit) rewrites its windows at once, as they are then. A row that is *taken
//! out* costs nothing until the spool is read at that row's time or written, and meets the window as it is then.

use super::removals::Trace;
use super::{Mark, Spool};
use std::collections::HashSet;
use std::ops::Range;
use timecrypt_core::ids::{ColumnId, Hash};
use timecrypt_seal::schema::alteration::Alteration;

#[derive(Default)]
pub struct Deferred {
    /// For each buffer that has had a row taken out, in order: the mark of the first, and its index.
    pub(super) buffers: Vec<(Mark, usize)>,
    /// The rows that were taken out before each of these marks have become an edit there.
    pub applied: Vec<Mark>,
    /// The columns as they were named when stored rows were read into the spool.
    pub read_as: HashSet<(String, ColumnId)>,
    pub alteration: Option<Alteration>,
    /// Whether the spool replaces all rows of its table, so that none may have been added since it read them.
    pub is_whole: bool,
    /// The length and the last hash that the directory has if the alteration has taken effect.
    pub altered_at: Vec<(u64, Hash)>,
}

impl Spool {
    /// Takes out one row that is the same bit for bit, stored or pending. If the table has none when the spool is
    /// written, that fails with [`ErrorKind::Concurrent`](timecrypt_seal::error::ErrorKind::Concurrent).
    #[cfg(feature = "internals")]
    pub fn take_out(
        &mut self,
        time: timecrypt_seal::data::time::Timestamp,
        tags: &[timecrypt_seal::data::value::Value<'_>],
        fields: &[timecrypt_seal::data::value::Value<'_>],
    ) -> timecrypt_seal::error::Result<()> {
        let (index, widths) = (self.stream(tags)?.index, self.widths());
        if self.trace_mut(Trace::Taken)?.widths() != widths {
            let columns: Vec<_> = self.columns().cloned().collect();
            let taken = self.trace_mut(Trace::Taken)?;
            let known: Vec<_> = taken.columns().cloned().collect();
            columns.iter().filter(|column| !known.contains(column)).try_for_each(|column| taken.add_column(column))?;
        }
        self.trace_mut(Trace::Taken)?.push(time, tags, fields)?;
        if !std::mem::replace(&mut self.buffers[index].has_taken, true) {
            self.deferred.buffers.push((self.now(), index));
        }
        Ok(())
    }

    /// Has its write alter the table too, after its rows. `is_whole` says that it has deleted all rows and added them
    /// again, so that the write fails if the table has been given others.
    #[cfg(feature = "internals")]
    pub fn alter(&mut self, alteration: Alteration, is_whole: bool) {
        (self.deferred.alteration, self.deferred.is_whole) = (Some(alteration), is_whole);
    }

    /// The rows that have been taken out, and the marks of those that are still to be applied at `mark`.
    pub(crate) fn taken(&self, mark: Mark) -> Option<(&Self, Range<Mark>)> {
        let since = self.deferred.applied.iter().rev().find(|&&applied| applied < mark).map_or(Mark::START, |&at| at);
        self.trace(Trace::Taken).filter(|_| !self.deferred.buffers.is_empty()).map(|taken| (taken, since..mark))
    }

    pub(super) fn undo_deferred(&mut self, mark: Mark) {
        while let Some((_, buffer)) = self.deferred.buffers.pop_if(|(first, _)| *first >= mark) {
            self.buffers[buffer].has_taken = false;
        }
        self.deferred.applied.retain(|&applied| applied < mark);
    }
}
