//! Rows that wait to be written: any number, in any order, in bounded memory.

mod deferred;
pub mod in_doubt;
mod join;
#[cfg(feature = "internals")]
pub mod log;
pub mod removals;
pub mod spill;

use deferred::Deferred;
use in_doubt::SentBatches;
use removals::{Overlay, PendingRemoval, PendingRemovals, Trace};
use spill::{Block, Projection, SpillFile, SpoolReader};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use timecrypt_core::codec::Writer;
use timecrypt_core::ids::StreamId;
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::{Kind, Value};
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::stream::{Stream, put_tag};
use timecrypt_seal::schema::{Attribute, Column, Definition, Role};

const MEMORY_BYTES: usize = 48 << 20;
const TRACE_BYTES: usize = 4 << 20;
const BLOCK_ROWS: usize = 16 << 10;
const BLOCK_BYTES: usize = 256 << 10;

/// A stream within one [`Spool`], until that is written or cleared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpoolStream {
    index: usize,
    serial: u64,
}

/// A moment in the filling of a [`Spool`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub(super) i64);

impl Mark {
    /// Before any row.
    pub const START: Self = Self(0);
    /// After every row.
    pub const END: Self = Self(i64::MAX);
}

struct Buffer {
    /// Its id is not known yet.
    stream: Arc<Stream>,
    points: Points,
    blocks: Vec<Block>,
    rows: u64,
    removals: Vec<(Mark, PendingRemoval)>,
    has_taken: bool,
}

impl Buffer {
    fn is_filled(&self) -> bool {
        self.rows > 0 || !self.removals.is_empty() || self.has_taken
    }

    fn reader(&self, projection: Arc<Projection>, removals_before: Mark) -> SpoolReader {
        SpoolReader::new(projection, Overlay::new(&self.removals, removals_before), &self.blocks, &self.points)
    }
}

/// Rows that wait for [`Table::write`](crate::handle::Table::write), and any [edits](crate::write::removal::Edit) and
/// [deletions](crate::write::removal::Deletion) that are to take effect with them.
///
/// A spool needs no table and no connection. It sorts its rows by stream and time. Past 48 MiB it
/// keeps them in a temporary file, encrypted.
pub struct Spool {
    /// Tells its streams from those of other spools, and from those that it had before it was cleared.
    serial: u64,
    tags: Vec<(Arc<str>, Column)>,
    /// Each with its index among a buffer's columns, and the mark of its first value.
    fields: Vec<(Column, usize, Option<Mark>)>,
    /// No rows, of the columns that each buffer has.
    shape: Points,
    buffers: Vec<Buffer>,
    by_tags: HashMap<Vec<u8>, usize>,
    key: Vec<u8>,
    /// The buffer that was found last. Rows tend to come in runs of one stream.
    recent: usize,
    bytes: usize,
    most_bytes: usize,
    rows: u64,
    file: Option<Arc<SpillFile>>,
    /// Once a mark has been set: the column with each row's mark, and the latest mark.
    marks: Option<(usize, i64)>,
    undone: Vec<Range<i64>>,
    /// For each buffer that has rows, in order: the mark of its first, and its index.
    started: Vec<(Mark, usize)>,
    /// The earliest time that it has been given, and the latest.
    extent: [i64; 2],
    /// For each removal, in order: its mark and its buffer.
    with_removals: Vec<(Mark, usize)>,
    /// Their rows have the marks of the changes that met them.
    traces: [Option<Box<Spool>>; 3],
    pub(super) deferred: Deferred,
    pub(super) sent_batches: Option<SentBatches>,
}

fn count_differs(what: &str, given: usize, wanted: usize) -> Error {
    Error::usage(format!("a row has {given} {what}, and the spool has {wanted}"))
}

fn in_column(error: Error, column: &Column) -> Error {
    Error::new(error.kind(), format!("column {:?}: {}", column.name, error.message()))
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

impl std::ops::AddAssign for Written {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.skipped += other.skipped;
        self.deleted += other.deleted;
        self.new_streams += other.new_streams;
    }
}

impl Spool {
    /// A spool for rows with these tags and fields, each in the order in which they stand here.
    /// The time column may be among them. A table's other columns will be NULL.
    pub fn new(columns: &[Column]) -> Result<Self> {
        static SPOOLS: AtomicU64 = AtomicU64::new(0);
        let mut spool = Self {
            serial: SPOOLS.fetch_add(1, Relaxed),
            tags: Vec::new(),
            fields: Vec::new(),
            shape: Points::new([]),
            buffers: Vec::new(),
            by_tags: HashMap::new(),
            key: Vec::new(),
            recent: 0,
            bytes: 0,
            most_bytes: MEMORY_BYTES,
            rows: 0,
            file: None,
            marks: None,
            undone: Vec::new(),
            started: Vec::new(),
            extent: [i64::MAX, i64::MIN],
            with_removals: Vec::new(),
            traces: [None, None, None],
            deferred: Deferred::default(),
            sent_batches: None,
        };
        columns.iter().try_for_each(|column| spool.add_column(column)).map(|()| spool)
    }

    /// Adds a last tag or field, which is NULL in the rows so far.
    pub fn add_column(&mut self, column: &Column) -> Result<()> {
        column.check()?;
        if self.columns().any(|known| known.name == column.name) {
            return Err(Error::usage(format!("two columns are named {:?}", column.name)));
        }
        match column.role {
            Role::Time => {}
            Role::Tag => self.tags.push((column.name.as_str().into(), column.clone())),
            Role::Field => {
                let index = self.add_series(column.kind);
                self.fields.push((column.clone(), index, None));
            }
        }
        Ok(())
    }

    fn add_series(&mut self, kind: Kind) -> usize {
        for points in self.buffers.iter_mut().map(|buffer| &mut buffer.points).chain([&mut self.shape]) {
            points.columns.push(Series::of_nulls(kind, points.len()));
        }
        self.shape.columns.len() - 1
    }

    /// Its tags and then its fields.
    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.tags.iter().map(|(_, column)| column).chain(self.fields.iter().map(|(column, ..)| column))
    }

    /// The number of its tags and of its fields. An edit or a deletion can add some.
    #[inline]
    #[cfg(feature = "internals")]
    pub fn widths(&self) -> (usize, usize) {
        (self.tags.len(), self.fields.len())
    }

    /// Those of [`Self::columns`] that have had a value.
    pub fn used_columns(&self) -> Vec<Column> {
        let is_used =
            |name: &str| self.buffers.iter().any(|buffer| buffer.is_filled() && !buffer.stream.tag(name).is_null());
        let tags = self.tags.iter().filter(|(name, _)| is_used(name)).map(|(_, column)| column);
        tags.chain(self.fields.iter().filter(|(.., used)| used.is_some()).map(|(column, ..)| column)).cloned().collect()
    }

    /// How many rows have been pushed.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Whether it has been sent to the store, which may have kept it.
    #[cfg(feature = "internals")]
    pub fn is_in_doubt(&self) -> bool {
        self.sent_batches.as_ref().is_some_and(SentBatches::is_open)
    }

    /// How many combinations of tags it has seen.
    pub fn streams(&self) -> usize {
        self.buffers.len()
    }

    /// Those combinations.
    #[cfg(feature = "internals")]
    pub fn tag_sets(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.buffers.iter().map(|buffer| &buffer.stream)
    }

    /// The stream with these tags, for [`Self::push_to`].
    #[inline]
    pub fn stream(&mut self, tags: &[Value<'_>]) -> Result<SpoolStream> {
        if tags.len() != self.tags.len() {
            return Err(count_differs("tags", tags.len(), self.tags.len()));
        }
        let is_same = |(tag, (_, known)): (&Value<'_>, &(_, Value<'_>))| match (tag, known) {
            (Value::Text(tag), Value::Text(known)) => tag == known,
            (Value::Int(tag), Value::Int(known)) => tag == known,
            _ => false,
        };
        // A stream lists only the tags that are not NULL, so they line up only if none is.
        let recent = self.buffers.get(self.recent).map(|buffer| &buffer.stream.tags);
        if recent.is_some_and(|recent| recent.len() == tags.len() && tags.iter().zip(recent).all(is_same)) {
            return Ok(self.stream_at(self.recent));
        }
        self.look_up(tags)
    }

    #[inline]
    fn stream_at(&self, index: usize) -> SpoolStream {
        SpoolStream { index, serial: self.serial }
    }

    fn look_up(&mut self, tags: &[Value<'_>]) -> Result<SpoolStream> {
        self.key.clear();
        for (index, (value, (_, column))) in
            tags.iter().zip(&self.tags).enumerate().filter(|(_, (value, _))| !value.is_null())
        {
            self.key.put_unsigned(index as u64);
            put_tag(&mut self.key, &column.kind.accept(value).map_err(|error| in_column(error, column))?);
        }
        if let Some(&index) = self.by_tags.get(&self.key) {
            self.recent = index;
            return Ok(self.stream_at(index));
        }
        if self.key.len() > limits::TAG_BYTES {
            return Err(Error::limit(format!("the tags of a row take more than {} bytes", limits::TAG_BYTES)));
        } else if self.buffers.len() == limits::STREAMS {
            return Err(too_many_streams());
        }
        let named = self.tags.iter().zip(tags).filter(|(_, value)| !value.is_null());
        let tags = named.map(|((name, _), value)| (name.clone(), value.borrowed().into_owned())).collect();
        let stream = Arc::new(Stream { id: StreamId([0; 16]), tags, listed: 0 });
        self.by_tags.insert(self.key.clone(), self.buffers.len());
        self.buffers.push(Buffer {
            stream,
            points: self.shape.clone(),
            blocks: Vec::new(),
            rows: 0,
            removals: Vec::new(),
            has_taken: false,
        });
        Ok(self.stream_at(self.buffers.len() - 1))
    }

    /// The stream with the tags of `stream`, if it has one.
    pub(super) fn find(&self, stream: &Stream) -> Option<SpoolStream> {
        let (mut key, mut known) = (Vec::new(), 0);
        for (index, (name, _)) in self.tags.iter().enumerate().filter(|(_, (name, _))| !stream.tag(name).is_null()) {
            key.put_unsigned(index as u64);
            put_tag(&mut key, stream.tag(name));
            known += 1;
        }
        self.by_tags.get(&key).filter(|_| known == stream.tags.len()).map(|&index| self.stream_at(index))
    }

    /// Adds a column of a table, unless it has it.
    fn adopt(&mut self, attribute: &Attribute) -> Result<()> {
        let known =
            self.columns().find(|column| column.name == attribute.column.name).map(|column| attribute.expect(column));
        known.unwrap_or_else(|| self.add_column(&attribute.column))
    }

    /// The stream with the tags of `stream`, whose columns it takes from `definition` if it must.
    pub(super) fn stream_like(&mut self, stream: &Stream, definition: &Definition) -> Result<SpoolStream> {
        stream.tags().try_for_each(|(name, _)| self.adopt(definition.attribute_as(name, true)?))?;
        self.stream(&self.tags.iter().map(|(name, _)| stream.tag(name).borrowed()).collect::<Vec<_>>())
    }

    /// Adds a row. A row that is refused leaves the spool as it was.
    #[inline]
    pub fn push(&mut self, time: Timestamp, tags: &[Value<'_>], fields: &[Value<'_>]) -> Result<()> {
        let stream = self.stream(tags)?;
        self.push_to(stream, time, fields)
    }

    /// Like [`Self::push`], without looking the tags up.
    #[inline]
    pub fn push_to(&mut self, stream: SpoolStream, time: Timestamp, fields: &[Value<'_>]) -> Result<()> {
        if self.bytes > self.most_bytes {
            self.spill()?;
        }
        if fields.len() != self.fields.len() {
            return Err(count_differs("fields", fields.len(), self.fields.len()));
        } else if stream.serial != self.serial {
            return Err(Error::usage("the stream is of another spool, or of rows that have been written"));
        } else if !Timestamp::STORABLE.contains(&time) {
            return Err(Error::new(ErrorKind::BadValue, "a time lies outside the years 1 to 9998"));
        }
        let now = self.now();
        let buffer = &mut self.buffers[stream.index];
        let mut text = 0;
        let pushed = fields.iter().zip(&mut self.fields).try_for_each(|(value, (column, index, used))| {
            let series = &mut buffer.points.columns[*index];
            let before = series.text.len();
            series.push(&column.accept(value).map_err(|error| in_column(error, column))?);
            text += series.text.len() - before;
            if used.is_none() && !value.is_null() {
                *used = Some(now);
            }
            if text > limits::ROW_BYTES {
                Err(Error::limit(format!("a row has more than {} MiB of text", limits::ROW_BYTES >> 20)))
            } else {
                Ok(())
            }
        });
        if pushed.is_err() {
            let rows = buffer.points.len();
            buffer.points.columns.iter_mut().for_each(|series| series.truncate(rows));
            return pushed;
        }
        buffer.points.columns[0].words.push(time.0);
        if let Some((index, mark)) = self.marks {
            buffer.points.columns[index].words.push(mark);
        }
        self.bytes += 8 * buffer.points.columns.len() + text;
        self.extent = [self.extent[0].min(time.0), self.extent[1].max(time.0)];
        self.count(stream, 1);
        Ok(())
    }

    #[inline]
    fn now(&self) -> Mark {
        self.marks.map_or(Mark::START, |(_, latest)| Mark(latest))
    }

    #[inline]
    fn count(&mut self, stream: SpoolStream, rows: u64) {
        if self.buffers[stream.index].rows == 0 && rows > 0 {
            self.started.push((self.now(), stream.index));
        }
        self.buffers[stream.index].rows += rows;
        self.rows += rows;
    }

    /// The microseconds from the earliest row that was pushed to the latest.
    #[doc(hidden)]
    pub fn reach(&self) -> i64 {
        self.extent[1].saturating_sub(self.extent[0])
    }

    /// Adds rows whose columns are the time and this spool's fields. It must have no marks.
    pub(super) fn extend(&mut self, stream: SpoolStream, points: &Points) -> Result<()> {
        if self.bytes > self.most_bytes {
            self.spill()?;
        }
        self.fields.iter_mut().for_each(|(.., used)| *used = Some(Mark::START));
        self.buffers[stream.index].points.extend(points, 0..points.len());
        self.bytes += points.bytes(0..points.len());
        self.count(stream, points.len() as u64);
        Ok(())
    }

    /// Adds rows whose columns are the first of `attributes`. It gains the fields in which they have values.
    pub(super) fn push_points(&mut self, stream: SpoolStream, attributes: &[Attribute], points: &Points) -> Result<()> {
        if self.bytes > self.most_bytes {
            self.spill()?;
        }
        let rows = 0..points.len();
        let used = attributes.iter().zip(&points.columns).skip(1);
        let used: Vec<_> =
            used.filter(|(of, series)| !of.is_dropped && series.present(rows.clone()).next().is_some()).collect();
        used.iter().try_for_each(|(attribute, _)| self.adopt(attribute))?;
        let now = self.now();
        let columns = &mut self.buffers[stream.index].points.columns;
        columns[0].extend(&points.columns[0], rows.clone());
        for (column, index, since) in &mut self.fields {
            let given = used.iter().find(|(attribute, _)| attribute.column.name == column.name);
            match given {
                Some((_, series)) => columns[*index].extend(series, rows.clone()),
                None => rows.clone().for_each(|_| columns[*index].push(&Value::Null)),
            }
            *since = since.or(given.map(|_| now));
            self.bytes += given.map_or(0, |(_, series)| series.text.len());
        }
        if let Some((index, mark)) = self.marks {
            columns[index].words.extend(rows.clone().map(|_| mark));
        }
        self.bytes += 8 * columns.len() * rows.len();
        self.count(stream, rows.len() as u64);
        Ok(())
    }

    pub(super) fn add_removal(&mut self, stream: SpoolStream, mark: Mark, removal: PendingRemoval) {
        self.buffers[stream.index].removals.push((mark, removal));
        self.with_removals.push((mark, stream.index));
    }

    pub(super) fn trace(&self, trace: Trace) -> Option<&Self> {
        self.traces[trace as usize].as_deref()
    }

    /// For the change that began with the latest mark.
    pub(super) fn trace_mut(&mut self, trace: Trace) -> Result<&mut Self> {
        let now = self.now();
        let spool = match &mut self.traces[trace as usize] {
            Some(spool) => spool,
            none => none.insert(Box::new(Self { most_bytes: TRACE_BYTES, ..Self::new(&[])? })),
        };
        spool.set_mark(now);
        Ok(spool)
    }

    pub(super) fn has_removals(&self) -> bool {
        !self.with_removals.is_empty()
    }

    /// The removals of the stream with the tags of `stream`.
    pub(super) fn removals(&self, stream: &Stream) -> &PendingRemovals {
        let found = if self.has_removals() { self.find(stream) } else { None };
        found.map_or(&[], |found| &self.buffers[found.index].removals)
    }

    /// A number that grows with all that it is given.
    pub(super) fn size(&self) -> u64 {
        self.rows + self.with_removals.len() as u64 + self.trace(Trace::Taken).map_or(0, Self::size)
    }

    /// Undoes what a write has added after `mark`, when the spool had `rows`, so that its size is as before.
    pub(super) fn restore(&mut self, mark: Mark, rows: u64) {
        self.undo(mark);
        self.rows = rows;
    }

    fn spill(&mut self) -> Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(SpillFile::new()?)),
        };
        for Buffer { points, blocks, .. } in &mut self.buffers {
            points.sort();
            let (mut written, mut start) = (Vec::new(), 0);
            while start < points.len() {
                let end = start + points.fitting(start, BLOCK_ROWS, BLOCK_BYTES);
                written.push(file.write(points, start..end)?);
                start = end;
            }
            blocks.extend(written);
            // As much is likely to come again, and fresh pages cost more than filling them does.
            for series in &mut points.columns {
                series.words.shrink_to_fit();
                series.truncate(0);
                series.text.shrink_to_fit();
            }
        }
        self.bytes = 0;
        Ok(())
    }

    /// The present moment. Rows pushed from now on come after it.
    pub fn mark(&mut self) -> Mark {
        let mark = Mark(self.now().0 + 1);
        self.set_mark(mark);
        mark
    }

    fn set_mark(&mut self, mark: Mark) {
        let (index, _) = self.marks.unwrap_or_else(|| (self.add_series(Kind::BigInt), 0));
        self.marks = Some((index, mark.0));
    }

    /// Takes back the rows, edits and deletions that came after `mark`.
    pub fn undo(&mut self, mark: Mark) {
        while let Some((_, buffer)) = self.with_removals.pop_if(|(made, _)| *made >= mark) {
            self.buffers[buffer].removals.pop();
        }
        self.traces.iter_mut().flatten().for_each(|trace| trace.undo(mark));
        self.undo_deferred(mark);
        // A column or a stream that had only such rows must not reach the table.
        self.fields.iter_mut().for_each(|(.., used)| *used = used.filter(|used| *used < mark));
        while let Some((_, buffer)) = self.started.pop_if(|(first, _)| *first >= mark) {
            self.buffers[buffer].rows = 0;
        }
        let now = self.mark();
        self.undone.retain(|earlier| earlier.start < mark.0);
        self.undone.push(mark.0..now.0);
    }

    /// The rows before `mark`, with the columns `attributes`, time first.
    fn projection(&self, attributes: &[Attribute], mark: Mark) -> Result<Projection> {
        let source = |attribute: &Attribute| match self
            .fields
            .iter()
            .find(|(column, ..)| column.name == attribute.column.name)
        {
            Some((column, index, Some(_))) => attribute.expect(column).map(|()| (column.kind, Some(*index))),
            _ => Ok((attribute.column.kind, (attribute.column.role == Role::Time).then_some(0))),
        };
        Ok(Projection {
            file: self.file.clone(),
            shape: self.shape.clone(),
            columns: attributes.iter().map(source).collect::<Result<_>>()?,
            marks: self.marks.map(|(index, _)| index),
            hidden: self.undone.iter().cloned().chain(std::iter::once(mark.0..i64::MAX)).collect(),
            times: Timestamp::STORABLE,
        })
    }

    /// Reads a stream's rows as they were at `mark`, with the columns `attributes`, time first.
    pub(super) fn reader(&self, stream: SpoolStream, attributes: &[Attribute], mark: Mark) -> Result<SpoolReader> {
        Ok(self.buffers[stream.index].reader(Arc::new(self.projection(attributes, mark)?), mark))
    }

    /// Calls `visit` with all rows of each of [`Self::occupied`] in time order, until it gives false. It must only add rows,
    /// and have them all in memory.
    pub(super) fn each_stream(
        &self,
        attributes: &[Attribute],
        mut visit: impl FnMut(&Points) -> Result<bool>,
    ) -> Result<bool> {
        let projection = self.projection(attributes, Mark::END)?;
        let mut points = Points { columns: projection.columns.iter().map(|&(kind, _)| Series::new(kind)).collect() };
        for Buffer { points: all, .. } in self.buffers.iter().filter(|buffer| buffer.is_filled()) {
            let is_visible = |row: &usize| {
                let mark = projection.marks.map_or(0, |index| all.columns[index].words[*row]);
                !projection.hidden.iter().any(|hidden| hidden.contains(&mark))
            };
            points.columns.iter_mut().for_each(|series| series.truncate(0));
            for row in (0..all.len()).filter(is_visible) {
                for (series, (_, index)) in points.columns.iter_mut().zip(&projection.columns) {
                    series.push(&index.map_or(Value::Null, |index| all.columns[index].get(row)));
                }
            }
            points.sort();
            if !visit(&points)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads the rows that a stream was given, without those that a change only carried over.
    pub(super) fn given(&self, stream: SpoolStream, attributes: &[Attribute]) -> Result<SpoolReader> {
        let (buffer, mut projection) = (&self.buffers[stream.index], self.projection(attributes, Mark::END)?);
        projection.hidden.extend(buffer.removals.iter().map(|(mark, _)| mark.0..mark.0 + 1));
        Ok(buffer.reader(Arc::new(projection), Mark::START))
    }

    /// A [`Self::reader`] for each stream that has had rows or removals and that `filter` passes.
    pub(crate) fn readers(
        &self,
        attributes: &[Attribute],
        mark: Mark,
        filter: impl Fn(&Stream) -> bool,
    ) -> Result<impl Iterator<Item = (Arc<Stream>, SpoolReader)>> {
        self.readers_within(attributes, (Mark::START..mark, Timestamp::STORABLE), filter)
    }

    /// Like [`Self::readers`], of the rows that came between two marks and lie in a range of time.
    pub(crate) fn readers_within(
        &self,
        attributes: &[Attribute],
        (marks, times): (Range<Mark>, Range<Timestamp>),
        filter: impl Fn(&Stream) -> bool,
    ) -> Result<impl Iterator<Item = (Arc<Stream>, SpoolReader)>> {
        let mut projection = Projection { times, ..self.projection(attributes, marks.end)? };
        projection.hidden.push(0..marks.start.0);
        let projection = Arc::new(projection);
        let buffers = self.buffers.iter().filter(move |buffer| buffer.is_filled() && filter(&buffer.stream));
        Ok(buffers.map(move |buffer| (buffer.stream.clone(), buffer.reader(projection.clone(), marks.end))))
    }

    /// The streams that have had rows or removals, in the order of [`Self::readers`].
    pub(super) fn occupied(&self) -> impl Iterator<Item = (SpoolStream, &Arc<Stream>)> {
        self.occupied_from(0)
    }

    /// Those of [`Self::occupied`] that are not among the `first` that it has seen.
    pub(super) fn occupied_from(&self, first: usize) -> impl Iterator<Item = (SpoolStream, &Arc<Stream>)> {
        let filled = self.buffers.iter().enumerate().skip(first).filter(|(_, buffer)| buffer.is_filled());
        filled.map(|(index, buffer)| (self.stream_at(index), &buffer.stream))
    }

    /// The memory that its rows take, if they are all there.
    pub(super) fn unspilt_bytes(&self) -> Option<usize> {
        self.file.is_none().then_some(self.bytes)
    }

    /// How many rows a stream has been given.
    pub(super) fn rows_of(&self, stream: SpoolStream) -> u64 {
        self.buffers[stream.index].rows
    }

    /// Drops the rows, the changes and the streams, and keeps the columns.
    pub fn clear(&mut self) {
        let columns: Vec<_> = self.columns().cloned().collect();
        if let Ok(empty) = Self::new(&columns) {
            *self = empty;
        }
    }
}

pub(super) fn too_many_streams() -> Error {
    Error::limit(format!("a table can have at most {} streams", limits::STREAMS))
        .with_hint("A column with a different value in most rows should be a field, not a tag.")
}

impl std::fmt::Debug for Spool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Spool").field("rows", &self.rows).field("streams", &self.streams()).finish_non_exhaustive()
    }
}
