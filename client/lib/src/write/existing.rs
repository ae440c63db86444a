//! Compares new rows with those that a stream has at the same times.

use super::batch::Batch;
use crate::data::points::Points;
use crate::data::ranges::common;
use crate::data::time::Timestamp;
use crate::data::value::Value;
use crate::error::{Error, ErrorKind, Result};
use crate::read::scan::{Cursor, Order};
use crate::read::selection::Selection;
use crate::table::stream::Stream;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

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
        let may_overlap = batch.chains(stream.id).head.spans.iter().any(|span| span.overlaps(&windows));
        if !may_overlap || !matches!(existing, Existing::Skip | Existing::Append) {
            return Ok(None);
        }
        let (definition, asked) = (&batch.state.definition, std::slice::from_ref(&range));
        if !common(&definition.tier_times(), asked).is_empty() {
            return Err(definition
                .too_fine("telling new rows from stored ones", asked)
                .with_hint("Leave out the rows of that time."));
        }
        let indexed = batch.columns.iter().map(|slot| slot.column.name.clone()).zip(0..);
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
            if value.is_null() { "NULL".to_owned() } else { crate::error::printable(&value.to_string()) }
        };
        match self.fields.iter().zip(old.iter().zip(new)).find(|(_, (old, new))| old != new) {
            Some(((name, _), (old, new))) => {
                error.with_detail(format!("{name:?} is stored as {}, and is now {}.", show(old), show(new)))
            }
            None => error,
        }
    }
}
