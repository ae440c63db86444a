//! Compares new rows with those that a stream has at the same times.

use super::batch::Batch;
use crate::read::scan::{Cursor, Order};
use crate::read::selection::Selection;
use crate::spool::spill::SpoolReader;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::Writer;
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::time::{Timestamp, common};
use timecrypt_seal::data::value::Value;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::stream::Stream;

/// What a write does about rows that the table has already.
///
/// Rows are compared by stream, time and the spool's fields. Repeats count: of three equal rows of
/// which two are stored, one is new.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Existing {
    /// Nothing is compared, as with SQL's INSERT.
    #[default]
    Ignore,
    /// Stored rows are skipped. Where a stored row and a new one have the same stream and time and
    /// neither has its like, the write fails with [`ErrorKind::Conflict`].
    Skip,
    /// Stored rows are skipped, and rows that differ are both kept.
    Append,
    /// Each stream's rows from its first new time to its last are deleted.
    Replace,
}

type Row = Vec<Value<'static>>;

/// Filters one stream's new rows, which come in time order, against its stored ones.
pub struct Comparison {
    stream: Arc<Stream>,
    stored: Cursor,
    /// The fields that are compared: their names, and their indices among the batch's columns.
    fields: Vec<(String, usize)>,
    /// A stored row that is later than all new rows so far.
    ahead: Option<(Timestamp, Row)>,
    allows_conflicts: bool,
}

impl Comparison {
    /// `None` if the stream has no records in `range`.
    pub fn new(
        batch: &mut Batch,
        stream: &Arc<Stream>,
        range: Range<Timestamp>,
        names: &[&str],
        existing: Existing,
    ) -> Result<Option<Self>> {
        let windows = batch.state.definition.window.touched(&range);
        let may_overlap = batch.chains(stream.id).head.may_have(&windows);
        if !may_overlap || !matches!(existing, Existing::Skip | Existing::Append) {
            return Ok(None);
        }
        let (definition, asked) = (&batch.state.definition, std::slice::from_ref(&range));
        if !common(&definition.downsampled_times(), asked).is_empty() {
            return Err(definition
                .too_fine("telling new rows from stored ones", asked)
                .with_hint("Leave out the rows of that time."));
        }
        let indexed = batch.columns.iter().map(|attribute| attribute.column.name.clone()).zip(0..);
        let fields: Vec<(String, usize)> = indexed.filter(|(name, _)| names.contains(&name.as_str())).collect();
        let names: Vec<&str> = fields.iter().map(|(name, _)| name.as_str()).collect();
        let stored = Cursor::start(
            &batch.table,
            &mut batch.session,
            &batch.state,
            vec![stream.clone()],
            &Selection::all().from(range.start).to(range.end),
            &names,
            Order::Ascending,
        )?;
        Ok(Some(Self {
            stream: stream.clone(),
            stored,
            fields,
            ahead: None,
            allows_conflicts: existing == Existing::Append,
        }))
    }

    /// The stored rows at `time`, each with the number of its repeats.
    fn stored_at(&mut self, batch: &mut Batch, time: Timestamp) -> Result<BTreeMap<Row, usize>> {
        let mut rows = BTreeMap::new();
        loop {
            match self.ahead.take() {
                Some(later) if later.0 > time => {
                    self.ahead = Some(later);
                    return Ok(rows);
                }
                Some((at, row)) if at == time => *rows.entry(row).or_default() += 1,
                _ => {}
            }
            let Some(row) = self.stored.next(&mut |pager| pager.next(&mut batch.session))? else { return Ok(rows) };
            let values = || (0..self.fields.len()).map(|index| row.field(index).into_owned()).collect();
            self.ahead = (row.time() >= time).then(|| (row.time(), values()));
        }
    }

    /// The rows of `points` that are not stored. It must hold all new rows of each of its times.
    pub fn unstored(&mut self, batch: &mut Batch, points: &Points) -> Result<Points> {
        let (mut new, mut start) = (Vec::new(), 0);
        for same_time in points.times().chunk_by(|a, b| a == b) {
            let (time, known, rows) = (Timestamp(same_time[0]), new.len(), start..start + same_time.len());
            start = rows.end;
            let mut stored = self.stored_at(batch, time)?;
            let values = |row: usize| -> Row {
                self.fields.iter().map(|&(_, at)| points.columns[at].get(row).into_owned()).collect()
            };
            for row in rows {
                let like = if stored.is_empty() { None } else { stored.get_mut(&values(row)) };
                match like.filter(|repeats| **repeats > 0) {
                    Some(repeats) => *repeats -= 1,
                    None => new.push(row),
                }
            }
            let unmatched = stored.iter().find(|(_, repeats)| **repeats > 0).filter(|_| !self.allows_conflicts);
            if let Some(((old, _), &row)) = unmatched.zip(new.get(known)) {
                return Err(self.conflict(time, old, &values(row)));
            }
        }
        Ok(points.pick(&new))
    }

    fn conflict(&self, time: Timestamp, old: &Row, new: &Row) -> Error {
        let of = if self.stream.tags.is_empty() { String::new() } else { format!(" for {}", self.stream) };
        let error = Error::new(ErrorKind::Conflict, format!("a row at {time}{of} is stored with other values"));
        let show = |value: &Value<'_>| {
            if value.is_null() { "NULL".to_owned() } else { timecrypt_seal::error::printable(&value.to_string()) }
        };
        match self.fields.iter().zip(old.iter().zip(new)).find(|(_, (old, new))| old != new) {
            Some(((name, _), (old, new))) => {
                error.with_detail(format!("{name:?} is stored as {}, and is now {}.", show(old), show(new)))
            }
            None => error,
        }
    }
}

// Takes one stream's old rows out of the rows that it has. Of equal rows, each takes one.

/// A spool's rows, given out up to a time.
pub struct Queue {
    reader: SpoolReader,
    stretch: Points,
    given: usize,
}

impl Queue {
    pub fn new(reader: SpoolReader) -> Self {
        Self { reader, stretch: Points::new([]), given: 0 }
    }

    /// The time of the next row.
    pub fn next_time(&mut self) -> Result<Option<Timestamp>> {
        if self.given == self.stretch.len() {
            let Some(stretch) = self.reader.next()? else { return Ok(None) };
            (self.stretch, self.given) = (stretch, 0);
        }
        Ok(Some(Timestamp(self.stretch.times()[self.given])))
    }

    /// Some of the next rows; `None` once all before `end` have been given.
    pub fn next_before(&mut self, end: Timestamp) -> Result<Option<Points>> {
        self.next_time()?;
        let rows = self.given..self.given + self.stretch.times()[self.given..].partition_point(|&time| time < end.0);
        self.given = rows.end;
        Ok((!rows.is_empty()).then(|| self.stretch.slice(rows)))
    }
}

pub struct Matcher<'a> {
    old: Queue,
    attributes: &'a [Attribute],
    /// The old rows that have been read and not met yet, with the number of their repeats.
    waiting: BTreeMap<(i64, Vec<u8>), usize>,
}

/// Unlike SQL's equality, it tells 0 from -0 and 1.0 from 1.00. Columns that `points` lacks are NULL.
fn key(points: &Points, row: usize) -> (i64, Vec<u8>) {
    let mut key = Vec::new();
    for (column, series) in points.columns.iter().enumerate().skip(1).filter(|(_, series)| !series.is_null(row)) {
        key.put_unsigned(column as u64);
        match series.get(row) {
            Value::Text(text) | Value::Numeric(text) => key.put_bytes(text.as_bytes()),
            Value::Float(x) if x.is_nan() => key.extend(f64::NAN.to_le_bytes()),
            _ => key.extend(series.words[row].to_le_bytes()),
        }
    }
    (points.times()[row], key)
}

/// The rows of `points` that are left once each of `taken` has taken one that is the same.
pub fn difference(points: &Points, taken: &Points) -> Points {
    let mut counts = BTreeMap::<_, isize>::new();
    (0..taken.len()).for_each(|row| *counts.entry(key(taken, row)).or_default() += 1);
    let mut is_left =
        |row: usize| counts.get_mut(&key(points, row)).is_none_or(|count| std::mem::replace(count, *count - 1) <= 0);
    points.pick(&(0..points.len()).filter(|&row| is_left(row)).collect::<Vec<_>>())
}

impl<'a> Matcher<'a> {
    pub fn new(old: SpoolReader, attributes: &'a [Attribute]) -> Self {
        Self { old: Queue::new(old), attributes, waiting: BTreeMap::new() }
    }

    fn read_until(&mut self, end: Timestamp) -> Result<()> {
        while let Some(old) = self.old.next_before(end)? {
            (0..old.len()).for_each(|row| *self.waiting.entry(key(&old, row)).or_default() += 1);
        }
        Ok(())
    }

    fn take(&mut self, key: &(i64, Vec<u8>)) -> bool {
        match self.waiting.get_mut(key) {
            None => return false,
            Some(1) => drop(self.waiting.remove(key)),
            Some(repeats) => *repeats -= 1,
        }
        true
    }

    /// The rows of `points` that stay, and those that go.
    pub fn sift(&mut self, mut points: Points) -> Result<(Points, Points)> {
        let Some(&last) = points.times().last() else { return Ok((points.emptied(), points)) };
        self.read_until(Timestamp(last + 1))?;
        let rows = points.len();
        for (series, _) in points.columns.iter_mut().zip(self.attributes).filter(|(_, of)| of.is_dropped) {
            *series = Series::of_nulls(series.kind, rows);
        }
        let mut goes = |row: usize| {
            let time = points.times()[row];
            self.waiting.range((time, Vec::new())..).next().is_some_and(|((next, _), _)| *next == time)
                && self.take(&key(&points, row))
        };
        let (gone, kept): (Vec<usize>, Vec<usize>) = (0..points.len()).partition(|&row| goes(row));
        let gone = points.pick(&gone);
        Ok((if gone.is_empty() { points } else { points.pick(&kept) }, gone))
    }

    /// Fails unless every old row has been met.
    pub fn finish(mut self, stream: &Stream) -> Result<()> {
        let unread = self.old.next_before(Timestamp(i64::MAX))?.map(|points| points.times()[0]);
        let Some(time) = self.waiting.keys().next().map(|(time, _)| *time).or(unread) else { return Ok(()) };
        let of = if stream.tags.is_empty() { String::new() } else { format!(" for {stream}") };
        Err(Error::new(
            ErrorKind::Conflict,
            format!("a row at {}{of} that is to be changed is not there", Timestamp(time)),
        ))
    }
}
