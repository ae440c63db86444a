//! Statistics by bucket and tag.

use super::columns::Columns;
use super::gather::{Gathered, Gathering};
use super::gone::Gone;
use super::latest;
use super::leg::{Grain, Leg};
use super::note::Note;
use super::reach::Reach;
use super::selection::Selection;
use super::verify::ReadCounts;
use crate::data::buckets::Buckets;
use crate::data::tally::Statistic;
use crate::data::time::Timestamp;
use crate::data::value::Value;
use crate::derived::condition::Condition;
use crate::derived::histogram::{Bins, Histogram};
use crate::error::{ErrorKind, Result};
use crate::session::{Session, Snapshot};
use crate::table::freshness::check_age;
use crate::table::{State, Table};
use std::ops::Range;

#[derive(Debug, Clone)]
pub struct Measure {
    pub column: String,
    pub statistic: Statistic,
    pub condition: Option<Condition>,
}

/// Statistics to compute, like `SELECT … GROUP BY time_bucket(…), tags`.
#[derive(Clone, Default)]
pub struct Query<'a> {
    pub(crate) selection: Selection<'a>,
    pub(super) measures: Vec<Measure>,
    pub(super) histograms: Vec<(String, Option<Bins>)>,
    pub(super) by: Vec<String>,
    pub(super) buckets: Option<Buckets>,
    latest: Option<usize>,
    pub(super) label: Option<&'a (dyn Fn(Range<Timestamp>) -> Timestamp + Sync)>,
}

impl<'a> Query<'a> {
    /// A query of the rows in `selection`.
    pub fn new(selection: Selection<'a>) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Adds a statistic of a field, or of the time column.
    #[must_use]
    pub fn measure(mut self, column: &str, statistic: Statistic) -> Self {
        self.measures.push(Measure { column: column.to_owned(), statistic, condition: None });
        self
    }

    /// Like [`Self::measure`] with SQL's `FILTER (WHERE …)`. It reads points unless the filter is declared.
    #[must_use]
    pub fn measure_where(mut self, column: &str, statistic: Statistic, condition: Condition) -> Self {
        self.measures.push(Measure { column: column.to_owned(), statistic, condition: Some(condition) });
        self
    }

    /// Adds a histogram of a field, by default the one that was declared last. It reads points
    /// unless these bins are declared.
    #[must_use]
    pub fn histogram(mut self, field: &str, bins: Option<Bins>) -> Self {
        self.histograms.push((field.to_owned(), bins));
        self
    }

    /// Groups by a tag.
    #[must_use]
    pub fn by(mut self, tag: &str) -> Self {
        self.by.push(tag.to_owned());
        self
    }

    /// Groups by time.
    #[must_use]
    pub fn every(self, buckets: Buckets) -> Self {
        Self { buckets: Some(buckets), ..self }
    }

    /// Names buckets by `label` in place of their start. It is called with each stretch of time
    /// that has rows, one bucket and no change of the clocks. Stretches with one label are joined.
    #[must_use]
    #[cfg(feature = "internals")]
    pub fn labelled(self, label: &'a (dyn Fn(Range<Timestamp>) -> Timestamp + Sync)) -> Self {
        Self { label: Some(label), ..self }
    }

    /// Keeps only the latest `count` buckets that have rows. A reader of points reads little more than those.
    #[must_use]
    pub fn latest(self, count: usize) -> Self {
        Self { latest: Some(count), ..self }
    }

    pub(crate) fn run(&self, table: &Table, session: &mut Session) -> Result<Answer> {
        if let Some(second) = table.client().second().filter(|_| table.is_stored() && session.stand_in.is_none()) {
            return second.query(self, table, session);
        }
        let mut read = ReadCounts::default();
        let (mut rows, notes) = self.selection.resolve(table, session, |session, state, streams| {
            let columns = Columns::new(self, &state.definition)?;
            let needs = columns.needs(self.buckets.as_ref());
            let (legs, mut notes) = Reach::of(&state.directory).legs(table, &streams, &self.selection.range, &needs)?;
            let gone =
                Gone::find((table, state, session), (&self.selection, &streams), &mut notes, self.buckets.is_none())?;
            let mut legs = self.selection.unmasked(legs, state);
            let mut gather = |legs: &mut [Leg]| match self.gather(table, session, (state, &columns), legs, &mut read) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Decayed | ErrorKind::NotGranted)
                        && error.sqlstate().is_none() =>
                {
                    self.gather_with_extremes(table, session, state, legs, &mut read)?.ok_or(error)
                }
                gathered => gathered,
            };
            let gathered = match (&mut legs[..], self.buckets.as_ref().zip(self.latest)) {
                ([leg], Some(latest)) if matches!(leg.grain, Grain::Points) && self.selection.pending.is_none() => {
                    latest::search(leg, latest, state.definition.window, gather)?
                }
                (legs, _) => gather(legs)?,
            };
            if let Some(gone) = gone.times().filter(|gone| self.reaches_back_to(&gathered.rows, gone.end)) {
                return Err(Gone::error(&state.definition, gone));
            }
            notes.extend(gathered.notes);
            Ok((gathered.rows, notes))
        })?;
        rows.drain(..self.latest.map_or(0, |count| latest::start_of(&rows, count)));
        check_age(read.as_of, self.selection.max_age).map(|()| Answer { rows, notes, read })
    }

    /// Whether rows before `time` would count in an answer that has `rows` without them.
    fn reaches_back_to(&self, rows: &[AnswerRow], time: Timestamp) -> bool {
        let Some(count) = self.latest else { return true };
        let first = rows.chunk_by(|a, b| a.time == b.time).rev().nth(count.saturating_sub(1));
        first.and_then(|rows| rows[0].time).is_none_or(|start| start < time)
    }

    /// For sums over a bucket that has no points and holds NaN or an infinity. `None` if extremes do not help.
    fn gather_with_extremes(
        &self,
        table: &Table,
        session: &mut Session,
        state: &State,
        legs: &mut [Leg],
        read: &mut ReadCounts,
    ) -> Result<Option<Gathered>> {
        let (mut wider, of_sums) =
            (self.clone(), self.measures.iter().filter(|measure| measure.statistic.is_of_sums()));
        wider.measures.extend(of_sums.map(|measure| Measure { statistic: Statistic::Max, ..measure.clone() }));
        match wider.gather(table, session, (state, &Columns::new(&wider, &state.definition)?), legs, read) {
            Ok(mut gathered) => {
                gathered.rows.iter_mut().for_each(|row| row.values.truncate(self.measures.len()));
                Ok(Some(gathered))
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Decayed | ErrorKind::NotGranted | ErrorKind::NotOblivious) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn gather(
        &self,
        table: &Table,
        session: &mut Session,
        (state, columns): (&State, &Columns),
        legs: &mut [Leg],
        read: &mut ReadCounts,
    ) -> Result<Gathered> {
        // The first reply can show that some sums are not close enough. Those buckets are then
        // read from points, with all others again so that the answer is of one moment.
        for attempt in 0..3 {
            let mut gathering = Gathering::new(self, columns, state);
            gathering.read(table, session, legs, read)?;
            gathering.add_pending()?;
            match gathering.finish()? {
                Ok(gathered) => return Ok(gathered),
                Err(inexact) => legs.iter_mut().for_each(|leg| leg.read_points((attempt == 0).then_some(&inexact))),
            }
        }
        Err(crate::Error::unverified("The store sent sums where points were asked for."))
    }
}

/// One group of an answer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AnswerRow {
    /// The start of its bucket, if the query has buckets.
    pub time: Option<Timestamp>,
    /// The tags that the query groups by.
    pub tags: Vec<Value<'static>>,
    /// The query's statistics, each of the type that PostgreSQL gives it.
    pub values: Vec<Value<'static>>,
    /// The query's histograms.
    pub histograms: Vec<Histogram>,
}

/// A verified answer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Answer {
    /// The groups that have rows, by time and then by tags. As in SQL, a query that groups by
    /// nothing has exactly one.
    pub rows: Vec<AnswerRow>,
    /// What its reader should know about it.
    pub notes: Vec<Note>,
    /// What it took.
    pub read: ReadCounts,
}

impl Table {
    /// Whether digests hold what [`Query::measure_where`] would ask for.
    #[cfg(feature = "internals")]
    pub fn has_filter(&self, column: &str, statistic: Statistic, condition: &Condition) -> bool {
        let measure = Measure { column: column.to_owned(), statistic, condition: Some(condition.clone()) };
        self.state().definition.measured(&measure).is_ok_and(|slot| slot.has_digests())
    }

    /// Answers a query, usually in one round trip.
    pub fn query(&self, query: &Query<'_>) -> Result<Answer> {
        query.run(self, &mut Session::new(self.client()))
    }
}

impl Snapshot {
    /// Like [`Table::query`], in this snapshot.
    pub fn query(&self, table: &Table, query: &Query<'_>) -> Result<Answer> {
        query.run(table, &mut self.session())
    }
}

impl std::fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Query")
            .field("selection", &self.selection)
            .field("measures", &self.measures)
            .field("by", &self.by)
            .field("buckets", &self.buckets)
            .finish_non_exhaustive()
    }
}
