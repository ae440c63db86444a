//! Brings a change up to date with what others have written to its windows since it read them.
//!
//! A stream then has three versions of each time's rows: those that the change read, those that it leaves, and
//! those that are stored now. What differs between the first and the last is applied to the second.

use super::batch::Batch;
use super::existing::{Queue, difference};
use super::keys::{keys_for, spans_streams};
use crate::handle::Table;
use crate::read::pager::Pager;
use crate::spool::removals::{Records, Trace, without};
use crate::spool::{Mark, Spool};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use timecrypt_core::ids::Window;
use timecrypt_core::link::Positions;
use timecrypt_seal::data::points::Points;
use timecrypt_seal::data::time::{Timestamp, union};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::stream::Stream;

impl Batch {
    /// Gives `rebased` the rows to write in place of those that `spool` has for `stream`, whose hidden windows
    /// now hold the records `found`. Fails if another write has changed a row that the spool removes.
    pub(super) fn rebase(
        &mut self,
        spool: &Spool,
        (stream, found): (&Arc<Stream>, Vec<Positions>),
        rebased: &mut Spool,
    ) -> Result<()> {
        let removals = spool.removals(stream);
        let unread = Records::joined(removals.iter().map(|(_, removal)| &removal.unread));
        let erased = union(removals.iter().filter_map(|(_, removal)| removal.erased.clone()));
        let outdated = removals.iter().filter(|(_, removal)| removal.is_outdated.load(Relaxed));
        let outdated = union(outdated.flat_map(|(_, removal)| &removal.stored).cloned());
        if !without(unread.clone(), &found).is_empty() {
            return Err(changed_meanwhile(&self.table, Some(stream)));
        }
        let stored = self.read_records(stream, without(found, &unread))?;
        let (columns, target) = (self.columns.clone(), rebased.stream_like(stream, &self.state.definition)?);
        let none = Points::new(columns[1..].iter().map(|attribute| attribute.column.kind));

        let keys = keys_for(&self.state.definition, spool);
        let (is_keyed, is_keyed_across) =
            (!keys.is_empty(), keys.iter().any(|key| spans_streams(key, &self.state.definition)));
        let mut queues = Vec::new();
        for of in [spool.trace(Trace::Read), spool.trace(Trace::Removed), Some(spool), Some(&stored)] {
            let reader = of.and_then(|of| Some(of.reader(of.find(stream)?, &columns, Mark::END)));
            queues.push(reader.transpose()?.map(Queue::new));
        }
        loop {
            let next = queues.iter_mut().flatten().map(Queue::next_time).collect::<Result<Vec<_>>>()?;
            let Some(time) = next.into_iter().flatten().min() else { return Ok(()) };
            let instant = time..Timestamp(time.0 + 1);
            let mut at = |index: usize| -> Result<Points> {
                let rows = queues[index].as_mut().map(|queue| queue.next_before(instant.end)).transpose()?;
                Ok(rows.flatten().unwrap_or_else(|| none.clone()))
            };
            let (read, removed, ours, theirs) = (at(0)?, at(1)?, at(2)?, at(3)?);
            let (gone, new) = (difference(&read, &theirs), difference(&theirs, &read));
            let [is_erased, is_outdated] =
                [&erased, &outdated].map(|all| all.iter().any(|times| times.contains(&time)));
            let is_shared = !gone.is_empty() && (is_erased || difference(&gone, &removed).len() < gone.len());
            // The check of keys does not see these windows.
            let is_unchecked =
                !new.is_empty() && (is_keyed_across || (is_keyed && !difference(&ours, &read).is_empty()));
            if is_shared || is_unchecked || ((is_outdated || spool.deferred.is_whole) && gone.len() + new.len() > 0) {
                return Err(changed_meanwhile(&self.table, Some(stream)));
            } else if is_erased && !new.is_empty() {
                // Their envelopes have gone with the range.
                self.note_change(stream.id, [instant]);
            }
            let mut rows = difference(&ours, &gone);
            rows.append(new);
            rebased.push_points(target, &columns, &rows)?;
        }
    }

    /// A spool with the rows of some records.
    fn read_records(&mut self, stream: &Arc<Stream>, records: Vec<Positions>) -> Result<Spool> {
        let mut spans = self.locked.chains(stream.id).base.iter().flat_map(|base| &base.head.spans);
        if spans.any(|span| span.downsampled_width > 0 && records.iter().any(|(chain, ..)| *chain == span.last.chain)) {
            return Err(changed_meanwhile(&self.table, Some(stream)));
        }
        let (mut rows, columns) = (Spool::new(&[])?, self.columns.clone());
        if !records.is_empty() {
            let target = rows.stream_like(stream, &self.state.definition)?;
            let mut pager = Pager::new(&self.table, columns.clone(), vec![stream.clone()], Window::ALL);
            pager.only = records;
            self.for_each_record(pager, |_, points| rows.push_points(target, &columns, &points))?;
        }
        Ok(rows)
    }
}

pub(super) fn changed_meanwhile(table: &Table, stream: Option<&Stream>) -> Error {
    let of = stream.filter(|stream| !stream.tags.is_empty()).map(|stream| format!(" of {stream}")).unwrap_or_default();
    Error::new(ErrorKind::Concurrent, format!("could not change {:?} due to a concurrent write", table.name()))
        .with_detail(format!("Rows{of} that this change relies on have been changed since it read them."))
        .with_hint("Nothing was changed. Try again from the start.")
}
