//! The bulk writer: all rows of a spool, as one batch.

use super::batch::{Batch, not_authorised};
use super::existing::{Comparison, Existing};
use super::sorted::SpoolReader;
use super::spool::{Mark, Spool};
use super::together::write_spools;
use crate::data::points::Points;
use crate::data::time::{Timestamp, hull};
use crate::error::{Error, ErrorKind, Result};
use crate::table::definition::Column;
use crate::table::stream::Stream;
use crate::table::{State, Table};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// A digest for a single point costs many times the point. Fewer rows than this can go to the tail.
const TAIL_ROWS: u64 = 64;

/// How to write.
#[derive(Clone, Default)]
pub struct WriteOptions<'a> {
    existing: Existing,
    tail: bool,
    progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl<'a> WriteOptions<'a> {
    /// Every row is added, with digests.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what to do about rows that are stored already.
    #[must_use]
    pub fn existing(self, existing: Existing) -> Self {
        Self { existing, ..self }
    }

    /// Lets a stream with only a few rows go to its tail, which has no digests until it is
    /// compacted. This is for frequent small writes.
    #[must_use]
    pub fn tail(self) -> Self {
        Self { tail: true, ..self }
    }

    /// Calls `progress` now and then with the number of rows that have been dealt with.
    #[must_use]
    pub fn progress(self, progress: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { progress: Some(progress), ..self }
    }
}

/// What a write did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Written {
    /// Rows that were added, with those that an edit or a deletion had to write again.
    pub rows: u64,
    /// Rows that were stored already.
    pub skipped: u64,
    /// Stored rows that were replaced, deleted or written again.
    pub deleted: u64,
    /// Streams that the table did not have.
    pub new_streams: u64,
}

impl Table {
    /// An empty spool with all columns of this table.
    pub fn spool(&self) -> Result<Spool> {
        Spool::new(&self.columns())
    }

    /// Adds all rows of `spool`, or none, and empties it.
    pub fn write(&self, spool: &mut Spool) -> Result<Written> {
        self.write_with(spool, &WriteOptions::new())
    }

    /// Like [`Self::write`]. After an error the spool keeps its rows, and it is safe to write it
    /// again as it is, also after [`ErrorKind::InDoubt`]: no row is added twice.
    pub fn write_with(&self, spool: &mut Spool, options: &WriteOptions<'_>) -> Result<Written> {
        write_spools(std::iter::once((self, spool)), options)
    }

    /// Fails unless the table is this identity's own, or one that it has agreed to write to.
    pub(super) fn check_accepted(&self) -> Result<()> {
        if self.client().home().accepts_writing(self.owner(), self.name())? {
            return Ok(());
        }
        let message =
            format!("the table {:?} is another owner's, and writing to it has not been accepted here", self.name());
        Err(Error::new(ErrorKind::NotGranted, message)
            .with_detail(format!("Its owner, who can read all that is written to it, is {}.", self.owner()))
            .with_hint("If these rows are meant for that owner, run `timecrypt trust KEY --write TABLE`.")
            .temporary())
    }

    /// Settles the drafts that get their first value, and gives the spool's streams their ids.
    pub(super) fn prepare(&self, spool: &Spool) -> Result<Vec<Arc<Stream>>> {
        let used = spool.used_columns();
        let is_unknown = |column: &Column| self.state().definition.slot(&column.name).is_err();
        if used.iter().any(is_unknown) || self.state().directory.signer().is_err() {
            self.refresh()?;
            self.state().directory.signer()?;
        }
        self.check_accepted()?;
        used.iter().try_for_each(|column| self.state().definition.slot(&column.name).map(drop))?;
        self.add_columns(&used)?;
        self.name_streams(spool).or_else(|_| self.refresh().and_then(|()| self.name_streams(spool)))
    }

    pub(super) fn name_streams(&self, spool: &Spool) -> Result<Vec<Arc<Stream>>> {
        self.name_some(spool.occupied().map(|(_, stream)| stream))
    }

    pub(super) fn name_some<'a>(&self, streams: impl Iterator<Item = &'a Arc<Stream>>) -> Result<Vec<Arc<Stream>>> {
        let State { directory, definition } = self.state();
        // Without the key of stream ids, there are only those that tokens list.
        let mut listed = HashMap::new();
        for stream in if directory.keys.stream_id(&[]).is_none() { &directory.streams[..] } else { &[] } {
            listed.insert(stream.encode_tags(&definition)?, stream.id);
        }
        let named = |stream: &Arc<Stream>| {
            let tags = stream.encode_tags(&definition)?;
            let id = directory.keys.stream_id(&tags).or_else(|| listed.get(&tags).copied());
            Ok(Arc::new(Stream { id: id.ok_or_else(|| not_authorised(stream))?, ..Stream::clone(stream) }))
        };
        streams.map(named).collect()
    }
}

/// From the first row to just after the last. Rows that were taken back must not widen a deletion.
fn exact_range(mut reader: SpoolReader) -> Result<Option<Range<Timestamp>>> {
    let mut range = None;
    while let Some(points) = reader.next()? {
        let times = Timestamp(points.times()[0])..Timestamp(points.times()[points.len() - 1] + 1);
        range = range.into_iter().chain([times]).reduce(hull);
    }
    Ok(range)
}

fn instants(points: &Points) -> impl Iterator<Item = Range<Timestamp>> + Clone {
    points.times().iter().map(|&time| Timestamp(time)..Timestamp(time + 1))
}

/// Appends the spool's rows. Its masks must have been applied.
pub(super) fn fill(
    batch: &mut Batch,
    spool: &Spool,
    streams: &[Arc<Stream>],
    options: &WriteOptions<'_>,
) -> Result<Written> {
    if spool.has_masks() && options.existing != Existing::Ignore {
        return Err(Error::usage("a spool with edits or deletions cannot be compared with stored rows"));
    }
    let (mut written, columns) = (Written::default(), batch.columns.clone());
    let names: Vec<&str> = spool.columns().map(|column| column.name.as_str()).collect();
    let readers = spool.readers(&columns, Mark::END, |_| true)?;
    let mut times = spool.readers(&columns[..1], Mark::END, |_| true)?;
    for ((stream, (own, _)), (_, mut reader)) in streams.iter().zip(spool.occupied()).zip(readers) {
        let (rows, is_rewritten) = (spool.rows_of(own), !spool.masks(stream).is_empty());
        if is_rewritten && !batch.state.directory.envelopes_of(stream.id).is_empty() {
            let mut given = spool.given(own, &columns[..1])?;
            while let Some(points) = given.next()? {
                batch.note_change(stream.id, instants(&points));
            }
        }
        let mut comparison = Comparison::new(batch, stream, reader.range(), &names, options.existing)?;
        let (mut before, mut after) = (None, None);
        if options.existing == Existing::Replace {
            let Some(range) = times.next().map_or(Ok(None), |(_, times)| exact_range(times))? else { continue };
            let (deleted, [earlier, later]) = batch.delete(stream.id, &range)?;
            if deleted > 0 {
                let envelopes = batch.note_removal(stream.id, vec![range], &Vec::new());
                batch.drop_windows(envelopes, |_, _| {})?;
            }
            (before, after, written.deleted) = (Some(earlier), Some(later), written.deleted + deleted);
        }
        // Rows that had digests keep them, or readers of statistics would lose sight of them.
        let tail = options.tail && rows < TAIL_ROWS && options.existing != Existing::Replace && !is_rewritten;
        // A record in the tail would show that its stream has few rows.
        let tail = tail && batch.state.definition.chunk_bytes.is_none();
        let tail =
            tail && batch.state.definition.can_rewrite_from(batch.state.definition.window.window(reader.range().start));
        batch.append_all(stream.id, tail, |batch| {
            if before.is_some() {
                return Ok(before.take());
            }
            let Some(mut points) = reader.next()? else { return Ok(after.take()) };
            if let Some(comparison) = &mut comparison {
                let offered = points.len();
                points = comparison.unstored(batch, &points)?;
                written.skipped += (offered - points.len()) as u64;
            }
            if !is_rewritten {
                batch.note_change(stream.id, instants(&points));
            }
            written.rows += points.len() as u64;
            options.progress.inspect(|progress| progress(written.rows + written.skipped));
            Ok(Some(points))
        })?;
    }
    Ok(written)
}

impl std::ops::AddAssign for Written {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.skipped += other.skipped;
        self.deleted += other.deleted;
        self.new_streams += other.new_streams;
    }
}

impl std::fmt::Debug for WriteOptions<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WriteOptions")
            .field("existing", &self.existing)
            .field("tail", &self.tail)
            .finish_non_exhaustive()
    }
}
